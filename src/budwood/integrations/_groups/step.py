"""One training step of a framework, as one worker of a group takes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, TypeVar

from budwood.integrations._groups.batches import WholeBatch
from budwood.integrations._groups.loss_weight import weight_of
from budwood.integrations._groups.slicing import Slicer
from budwood.integrations._groups.undo import Undo
from budwood.torch.embedding import embeddings_in
from budwood.torch.model_parts import ModelParts, parts_of
from budwood.torch.prepared.sharing import Slice, share_gradients
from budwood.transport.communicator import GroupCommunicator
from budwood.trial.session import Session
from budwood.trial.state import rng

T = TypeVar("T")
_CANNOT_REDO = (
    "a worker was lost with its slice of a batch, and the training step had already changed "
    "weights, so it could not be called again"
)
_DIVIDES_BY_THE_WHOLE_BATCH = (
    "the loss is a sum over the worker's slice, divided by the size of the whole batch. The "
    "workers' gradients are averaged, so they are too small. Divide by the length of the data "
    "that the step has been given"
)
_UNEVEN_SLICES = (
    "the batches of the training loaders do not divide among the workers in the same proportions, "
    "so some samples count a little more than in one process. Use batch sizes that the number of "
    "workers divides"
)


class _SliceLost(BaseException):
    """Ends a training step early. The `except Exception` of a user's step must not catch it."""


class Notes(NamedTuple):
    """What one worker tells the others about its slice."""

    samples: int
    weight: float
    """The number by which the slice's loss was divided: its samples, or its tokens."""
    loss: float | None
    value: Any
    """Whatever the framework adds, such as what the step has logged."""


class SharedStep:
    """Runs a framework's training step on this worker's slice, until the batch is whole."""

    def __init__(
        self,
        session: Session,
        model: Callable[[], list[Any]],
        owners: Callable[[], Iterable[Any]],
    ) -> None:
        """`model` gives the modules and parameters, and `owners` all that a step may change."""
        communicator = session.strategy.communicator
        assert isinstance(communicator, GroupCommunicator)
        self._parts = session.parts
        self._communicator = communicator
        self._model = model
        self._owners = owners
        self.slicer = Slicer(communicator)
        self.backward_passes = 0
        """The backward passes that have been shared in the current call of the step."""
        self._batch: WholeBatch | None = None
        self._own = slice(0, 0)
        self._undo: Undo | None = None
        self._fingerprint_at_loss: list[Any] | None = None
        self._warnings: set[str] = set()

    @property
    def is_in_step(self) -> bool:
        return self._batch is not None

    @property
    def samples(self) -> int:
        """The length of this worker's slice of the current batch."""
        return int(self._own.stop - self._own.start)

    def run(self, batches: list[WholeBatch], train: Callable[[dict[WholeBatch, Any]], T]) -> T:
        """`train` takes the step, with this worker's slice of each of the loaders' batches."""
        self._parts.data_position.batches += 1
        self._parts.driver.count_samples(batches[0].length)
        self._batch = batches[0]
        try:
            while True:
                try:
                    return self._call(batches, train)
                except _SliceLost:
                    self._undo_step()
        finally:
            self._batch = None
            self._undo = None
            self._fingerprint_at_loss = None

    def _call(self, batches: list[WholeBatch], train: Callable[[dict[WholeBatch, Any]], T]) -> T:
        slicer = self.slicer
        slicer.agree(batches)
        if len({slicer.samples(batch) / batch.length for batch in batches}) > 1:
            self.warn_once(_UNEVEN_SLICES)
        slices = {batch: slicer.load(batch) for batch in batches}
        for batch in batches:
            batch.forget()  # The step may change its data, so a second call loads the data anew.
        self._own = batches[0].part(slicer.share)
        self._undo = Undo(self._owners())
        self.backward_passes = 0
        # The workers draw different amounts, which must not move the generators that they share.
        with rng.apart(batches[0].seed) as reseed:
            reseed(self._own.start, self._own.stop)
            return train(slices)

    def _undo_step(self) -> None:
        assert self._undo is not None
        if self.backward_passes > 0 or not self._undo.apply():
            self._give_up()
        self._fingerprint_at_loss = self._undo.fingerprint()

    def _give_up(self) -> NoReturn:
        """End the attempt, so that the trial goes on from its last checkpoint."""
        self._parts.exit_state.fail("lost", _CANNOT_REDO)

    def backward(
        self, backward: Callable[[], object], loss: Any, value: Any, unscaled_loss: Any = None
    ) -> list[Notes]:
        """Run the backward pass, and give each parameter the gradient of the whole batch.

        Returns the notes of every worker that has samples, each with the `value` that it gave.
        `unscaled_loss` is the loss before the framework has divided it for accumulation.
        """
        batch = self._batch
        assert batch is not None and self._undo is not None
        if self._fingerprint_at_loss is not None:
            if self._fingerprint_at_loss != self._undo.fingerprint():
                self._give_up()  # The step has made its change, such as a moving average, twice.
            self._fingerprint_at_loss = None
        weight: float = self.samples
        if 0 < self.samples < batch.length:
            judged = loss if unscaled_loss is None else unscaled_loss
            weight = weight_of(judged, self.samples, self.warn_once)
        own = Slice(
            batch_index=self._parts.data_position.batches - 1,
            batch_length=batch.length,
            batch_digest=batch.digest,
            samples=self._own,
            weight=weight,
            mark=None,
            is_mark_due=False,
            notes=Notes(self.samples, weight, _as_number(loss), value),
        )
        model = parts_of(self._model())
        accumulated = _take_gradients(model)
        backward()
        outcome = share_gradients(self._communicator, model, model.modules, own)
        if not outcome.is_whole:
            if embeddings_in(model.parameters):
                self._give_up()
            _take_gradients(model)
        _add_gradients(accumulated)
        if not outcome.is_whole:
            raise _SliceLost
        self.backward_passes += 1
        notes = [each.notes for each in outcome.slices if each.notes.samples]
        is_first_batch = self._parts.data_position.batches == 1
        if is_first_batch and len(notes) > 1 and {each.weight for each in notes} == {batch.length}:
            self.warn_once(_DIVIDES_BY_THE_WHOLE_BATCH)
        return notes

    def exchange(self, purpose: str, value: Any) -> list[Notes]:
        """Like `backward`, with no gradients. The notes of a lost worker are missing."""
        notes = Notes(self.samples, self.samples, None, value)
        every_workers = self._communicator.run(lambda: self._communicator.gather(purpose, notes))
        return [each for each in every_workers if each.samples]

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._parts.driver.warn(text)


def weighted_mean(values: Iterable[tuple[float, float]]) -> float:
    """Takes pairs of a value and its weight. A value that all pairs share is returned as it is."""
    counted = [(value, weight) for value, weight in values if weight]
    if not counted:
        return math.nan
    if len({value for value, _ in counted}) == 1:
        return counted[0][0]
    return sum(value * weight for value, weight in counted) / sum(weight for _, weight in counted)


def whole_loss(notes: list[Notes]) -> float:
    return weighted_mean((each.loss, each.weight) for each in notes if each.loss is not None)


def _as_number(loss: Any) -> float | None:
    return float(loss.detach()) if loss.numel() == 1 else None


def _take_gradients(model: ModelParts) -> list[tuple[Any, Any]]:
    taken = [(each, each.grad) for each in model.parameters if each.grad is not None]
    for parameter, _ in taken:
        parameter.grad = None
    return taken


def _add_gradients(taken: list[tuple[Any, Any]]) -> None:
    for parameter, earlier in taken:
        if parameter.grad is None:
            parameter.grad = earlier
        elif parameter.grad.is_sparse:
            parameter.grad = earlier + parameter.grad
        else:
            parameter.grad.add_(earlier)
