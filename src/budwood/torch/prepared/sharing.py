"""Summing the workers' gradients at the end of a plain `loss.backward()`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from budwood.tables.table import SparseGradient, weighted_sum
from budwood.torch.embedding import embeddings_in
from budwood.torch.group_sums import GroupSums
from budwood.torch.model_parts import ModelParts
from budwood.torch.reducers.base import Contribution
from budwood.torch.reducers.selection import reducer_for
from budwood.torch.replicas import BufferValues, Replica
from budwood.transport.communicator import Communicator, GroupCommunicator

_NOT_PREPARED = (
    "an optimizer updates a parameter of the shape {shape} that was not given to prepare, so each "
    "worker would train it on its own slice. Give every trained module: prepare([a, b], loader)"
)
_OTHER_BATCHES = (
    "the workers' loaders give different batches. Seed the sampler or the stream alike on every "
    "worker, and do not split the data by rank: prepare gives each worker its own slice, and its "
    "own random numbers inside the loop"
)


class BackwardHooks:
    """Calls a function once in each backward pass, when all the gradients are there.

    It also refuses an optimizer's step with a gradient that it has not covered.
    """

    def __init__(self, on_gradients: Callable[[], None]) -> None:
        self._on_gradients = on_gradients
        self._handles = WeakIdKeyDictionary()
        self._covered: list[Any] = []
        self._queued_for_pass: int | None = None
        self._step_handle: Any = None
        self._checked_optimizers: WeakSet[Any] = WeakSet()

    def cover(self, parameters: list[Any]) -> None:
        """This is called for each batch, as the loop may unfreeze or add parameters."""
        if self._step_handle is None:
            self._step_handle = register_optimizer_step_pre_hook(self._require_covered)
        is_as_before = len(parameters) == len(self._covered)
        if is_as_before and all(map(is_, parameters, self._covered)):
            return
        self._covered = parameters
        for parameter in parameters:
            if parameter not in self._handles:
                self._handles[parameter] = parameter.register_post_accumulate_grad_hook(self._queue)

    def _queue(self, _: Any) -> None:
        backward_pass = torch._C._current_graph_task_id()
        if self._queued_for_pass != backward_pass:
            self._queued_for_pass = backward_pass
            torch.autograd.Variable._execution_engine.queue_callback(self._on_gradients)

    def _require_covered(self, optimizer: Any, *_: Any) -> None:
        if optimizer in self._checked_optimizers:
            return
        self._checked_optimizers.add(optimizer)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                is_trained = parameter.requires_grad and parameter.grad is not None
                # An optimizer of the slice itself, as for an adversarial example, is no fault.
                is_a_weight = isinstance(parameter, torch.nn.Parameter)
                if is_trained and is_a_weight and parameter not in self._handles:
                    raise RuntimeError(_NOT_PREPARED.format(shape=tuple(parameter.shape)))

    def remove(self) -> None:
        if self._step_handle is not None:
            self._step_handle.remove()
            self._step_handle = None
        for handle in self._handles.values():
            handle.remove()
        self._handles.clear()
        self._covered = []


@dataclass
class Slice:
    """What one worker has of the batch that is under way."""

    batch_index: int
    batch_length: int
    batch_digest: int
    """A hash of the indexes of the whole batch."""
    samples: slice
    weight: float
    mark: int | None
    """The batch to which this worker could rewind."""
    is_mark_due: bool
    notes: Any = None
    """Whatever else the peers must have together with the gradients."""


class _Message(NamedTuple):
    """What each rank sends to its peers."""

    own: Slice
    contribution: Contribution
    checksum: str
    buffers: BufferValues
    embedding_gradients: list[SparseGradient | None]

    def to_plain(self) -> tuple[Any, ...]:
        """Pickle takes several times as long over a class of ours as over the built-in ones."""
        fields = vars(self.own) | {"samples": (self.own.samples.start, self.own.samples.stop)}
        return fields, tuple(self.contribution), *self[2:]

    @classmethod
    def from_plain(cls, plain: tuple[Any, ...]) -> _Message:
        fields, contribution, *rest = plain
        own = Slice(**fields | {"samples": slice(*fields["samples"])})
        return cls(own, Contribution(*contribution), *rest)


class Outcome(NamedTuple):
    """The result of sharing one backward pass, which is the same on every rank."""

    is_whole: bool
    """The slices make up the batch. They do not if a worker was lost with its slice."""
    can_rewind: bool
    should_mark: bool
    sums: GroupSums
    slices: list[Slice]
    """What each rank that took part has of the batch."""


def share_gradients(
    communicator: GroupCommunicator,
    model: ModelParts,
    modules: list[Any],
    own: Slice,
    on_loss: Callable[[Outcome, Replica], None] | None = None,
) -> Outcome:
    """Give each parameter the mean of the ranks' gradients, by the weights of their slices.

    Gradients that were accumulated earlier are the same on every rank, so the mean keeps them.
    If the slices do not make up the batch, `on_loss` is called while the model is still unchanged.
    """
    replica = Replica(communicator, modules, model.parameters)
    rows = [layer._take_gradient() for layer in embeddings_in(model.parameters)]

    def operation() -> Outcome:
        if communicator.size == 1:
            return _outcome([own], GroupSums([], rows, {}))
        reducer = reducer_for(communicator, model)
        contribution = reducer.contribute(own.weight / own.batch_length)
        message = _Message(own, contribution, replica.checksum(), replica.changed_buffers(), rows)
        gathered = communicator.gather(f"backward() in batch {own.batch_index}", message.to_plain())
        messages = [_Message.from_plain(each) for each in gathered]
        slices = [each.own for each in messages]
        if any(each.batch_digest != own.batch_digest for each in slices):
            raise RuntimeError(_OTHER_BATCHES)
        replica.require_same([each.checksum for each in messages])

        total = sum(each.weight for each in slices) or 1
        factors = [each.weight / total for each in slices]
        contributions = [each.contribution for each in messages]
        gradients = reducer.reduce(contributions, factors, own.batch_length / total)
        by_layer = zip(*(each.embedding_gradients for each in messages), strict=True)
        summed_rows = [weighted_sum(zip(by_rank, factors, strict=True)) for by_rank in by_layer]
        return _outcome(slices, GroupSums(gradients, summed_rows, messages[0].buffers))

    outcome = communicator.run(operation)
    if on_loss is not None and not outcome.is_whole:
        on_loss(outcome, replica)
    outcome.sums.put_into(model.parameters, replica)
    return outcome


def share_mean(communicator: Communicator, own: Slice, value: float) -> tuple[float, Outcome]:
    """Returns the mean of the ranks' values, by the weights of their slices."""

    def operation() -> tuple[float, Outcome]:
        pairs = communicator.gather(f"mean() in batch {own.batch_index}", (own, value))
        slices = [each for each, _ in pairs]
        total = sum(each.weight * number for each, number in pairs if each.weight)
        mean = total / (sum(each.weight for each in slices) or math.nan)
        return mean, _outcome(slices, GroupSums([], [], {}))

    return communicator.run(operation)


def _outcome(slices: list[Slice], sums: GroupSums) -> Outcome:
    covered = 0
    for start, stop in sorted((each.samples.start, each.samples.stop) for each in slices):
        if start < stop:
            covered = stop if start == covered else -1
    marks = {each.mark for each in slices}
    return Outcome(
        is_whole=covered == slices[0].batch_length,
        can_rewind=len(marks) == 1 and None not in marks,
        should_mark=len(marks) > 1 or slices[0].is_mark_due,
        sums=sums,
        slices=slices,
    )
