"""One training step of a framework, as one worker of a group takes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, TypeVar

from budwood.integrations._groups.batches import WholeBatch
from budwood.integrations._groups.undo import Undo
from budwood.torch.embedding import embeddings_in
from budwood.torch.model_parts import ModelParts, parts_of
from budwood.torch.prepared.fetching import Share
from budwood.torch.prepared.loss_check import has_another_divisor, is_a_sum, terms_of
from budwood.torch.prepared.sharing import Slice, share_gradients
from budwood.transport.communicator import GroupCommunicator
from budwood.trial.session import Session
from budwood.trial.state import rng

T = TypeVar("T")
_MEAN_REDUCTION = 1
"""This is torch's number for `reduction="mean"`."""
_CANNOT_REDO = (
    "a worker was lost with its slice of a batch, and the training step had already changed "
    "weights, so it could not be called again"
)
_IS_A_SUM = (
    "the loss is a sum, and the workers' gradients are averaged, so they are too small by the "
    "number of workers. Take the mean, and multiply it by the size of the whole batch"
)
_HAS_SEVERAL_DIVISORS = (
    "the loss adds a cross-entropy with class weights or ignored targets to other terms. Each "
    "worker divides by the count of its own slice, so the gradient differs a little from that of "
    "one process"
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
        place = session.launch.place
        communicator = session.strategy.communicator
        assert place is not None and isinstance(communicator, GroupCommunicator)
        self._parts = session.parts
        self._communicator = communicator
        self._model = model
        self._owners = owners
        self.share = None if place.joining else Share(place.rank, place.size)
        """This follows the membership of the last operation. A new worker has no slice at first."""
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

    def run(self, batch: WholeBatch, train: Callable[[Share | None], T]) -> T:
        """`train` loads the slice of the share that it is given, and takes the step with it."""
        self._parts.data_position.batches += 1
        self._parts.driver.count_samples(batch.length)
        self._batch = batch
        try:
            while True:
                try:
                    return self._call(batch, train)
                except _SliceLost:
                    self._undo_step()
        finally:
            self._batch = None
            self._undo = None
            self._fingerprint_at_loss = None

    def _call(self, batch: WholeBatch, train: Callable[[Share | None], T]) -> T:
        self._own = batch.part(self.share)
        self._undo = Undo(self._owners())
        self.backward_passes = 0
        # The workers draw different amounts, which must not move the generators that they share.
        with rng.apart(batch.seed) as reseed:
            reseed(self._own.start, self._own.stop)
            return train(self.share)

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
        weight = 0.0
        if self.samples:
            weight = self._weight_of(loss if unscaled_loss is None else unscaled_loss)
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
        self._follow_membership()
        if not outcome.is_whole:
            if embeddings_in(model.parameters):
                self._give_up()
            _take_gradients(model)
        _add_gradients(accumulated)
        if not outcome.is_whole:
            raise _SliceLost
        self.backward_passes += 1
        return [each.notes for each in outcome.slices if each.notes.samples]

    def exchange(self, purpose: str, value: Any) -> list[Notes]:
        """Like `backward`, with no gradients. The notes of a lost worker are missing."""
        notes = Notes(self.samples, self.samples, None, value)
        every_workers = self._communicator.run(lambda: self._communicator.gather(purpose, notes))
        self._follow_membership()
        return [each for each in every_workers if each.samples]

    def sum_over_slices(self, purpose: str, count: Callable[[Share], float | None]) -> float | None:
        """Between two steps: add up what `count` gives for each worker's share."""
        communicator = self._communicator

        def operation() -> list[float | None]:
            self._follow_membership()
            assert self.share is not None
            return communicator.gather(purpose, count(self.share))

        counts = [each for each in communicator.run(operation) if each is not None]
        return sum(counts) if counts else None

    def _follow_membership(self) -> None:
        self.share = Share(self._communicator.rank, self._communicator.size)

    def _weight_of(self, loss: Any) -> float:
        """A lone cross-entropy knows its own divisor, such as the tokens that are not padding."""
        terms = terms_of(getattr(loss, "grad_fn", None))
        if len(terms) == 1 and _is_a_mean_cross_entropy(terms[0]):
            return float(terms[0]._saved_total_weight)
        if self._communicator.size > 1:
            if terms and all(map(is_a_sum, terms)):
                self.warn_once(_IS_A_SUM)
            elif any(map(has_another_divisor, terms)):
                self.warn_once(_HAS_SEVERAL_DIVISORS)
        return self.samples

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


def _is_a_mean_cross_entropy(node: Any) -> bool:
    return bool(node.name().startswith("NllLoss") and node._saved_reduction == _MEAN_REDUCTION)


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
