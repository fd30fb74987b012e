"""`backward`: the gradient of a global batch, whichever workers share the batch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch

from budwood.tables.table import SparseGradient, weighted_sum
from budwood.torch.accumulation import EarlierGradients, tracker_of
from budwood.torch.deferred_loss import defer
from budwood.torch.embedding import embeddings_in
from budwood.torch.group_sums import GroupSums
from budwood.torch.model_parts import ModelParts, parts_of
from budwood.torch.reducers.base import Contribution, Reducer
from budwood.torch.reducers.selection import reducer_for
from budwood.torch.replicas import BufferValues, Replica
from budwood.torch.weighted_means import mean_and_weight
from budwood.transport.communicator import Communicator, GroupCommunicator
from budwood.trial import calls
from budwood.trial.batch_loop import Batch
from budwood.trial.loading import pieces
from budwood.trial.session import Session
from budwood.trial.state import rng
from budwood.validate import require_bool, require_int


def backward(
    model: Any,
    loss: Callable[[Any], Any],
    batch: Batch,
    *,
    micro_batch_size: int | None = None,
    scaler: Any = None,
    accumulate: bool | None = None,
) -> torch.Tensor:
    """Set the model's `.grad` to the gradient of the whole batch, and return the batch's loss.

    Args:
        model: A module, or a list of modules or parameters.
        loss: A function that takes this worker's slice of the data, and returns the mean loss. If
            the mean is over tokens or has class weights, the function returns `(mean, weight)`. The
            function is called again if a worker is lost, so it should have no side effects.
        batch: A batch from `bw.batches`.
        micro_batch_size: The most samples that one call of `loss` is given.
        scaler: A `torch.amp.GradScaler`. The gradients are left scaled, ready for `scaler.step`.
        accumulate: Whether to add to the gradients that no update has used yet, or to replace those
            gradients. By default, `backward` guesses and warns. Gradients that an update has used
            are always replaced.

    >>> import budwood as bw
    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> for batch in bw.batches(torch.tensor([[1.0], [3.0]]), batch_size=2):
    ...     _ = backward(model, lambda x: model(x).mean(), batch)
    >>> model.weight.grad
    tensor([[2.]])
    """
    if not isinstance(batch, Batch) or not callable(loss):
        raise TypeError(
            "backward(model, loss, batch) takes a function that computes the loss, and a batch of "
            f"bw.batches; not {type(loss).__name__} and {type(batch).__name__}"
        )
    if micro_batch_size is not None:
        require_int("micro_batch_size", micro_batch_size, least=1)
    if accumulate is not None:
        require_bool("accumulate", accumulate)
    session = calls.running_session("backward(accumulate=True)" if accumulate else "backward")
    computation = _BatchGradient(session, parts_of(model), loss, batch, micro_batch_size, scaler)
    batch._loader.micro_batch_size = micro_batch_size
    batch._backward_calls += 1
    if session is not None:
        session.strategy.before_backward()
    if accumulate is False or (session is not None and not session.strategy.can_accumulate):
        return computation.run()
    return computation.run_on_unused_gradients(accumulate, sys._getframe(1).f_code)


@dataclass(slots=True)
class _SliceTotals:
    """What one rank has computed for its slice of the batch, beside the gradients."""

    weighted_loss: float = 0
    """The sum of each micro-batch's mean loss times its weight, for those that have been read."""
    unread_losses: list[tuple[Any, float]] = field(default_factory=list)
    """The mean losses that are still on their device, each with its weight."""
    weight: float = 0
    divisor: float = 0
    """The rank's gradients are those of `weighted_loss / divisor`."""
    has_graph: bool = False
    """The loss of at least one micro-batch depends on a parameter that is trained."""

    def add_loss(self, mean: Any, weight: float) -> None:
        self.weight += weight
        if _is_free_to_read(mean):
            self.weighted_loss += mean.item() * weight
        else:
            # A compiled model may use the memory of its output again.
            self.unread_losses.append((mean.detach().clone(), weight))

    def read_losses(self) -> None:
        """This waits for the device, if any loss is still there."""
        for mean, weight in self.unread_losses:
            self.weighted_loss += mean.item() * weight
        self.unread_losses = []

    def mean_loss(self) -> float:
        self.read_losses()
        return self.weighted_loss / (self.weight or 1)


class _RankMessage(NamedTuple):
    """What each rank sends to its peers once it has computed its slice."""

    totals: _SliceTotals
    contribution: Contribution
    checksum: str
    buffers: BufferValues
    embedding_gradients: list[SparseGradient | None]
    stream_checksum: int | None


class _Result(NamedTuple):
    """The result of the collective operation. A rank that missed it gets a peer's result."""

    loss: float | Callable[[], float]
    """A worker that is alone gives a function, if the loss is still on its device."""
    sums: GroupSums | None
    """This is None for a worker that is alone, whose gradients are in place already."""


class _BatchGradient:
    """One call of `backward`, as a collective operation that may run again with other ranks."""

    def __init__(
        self,
        session: Session | None,
        model: ModelParts,
        loss: Callable[[Any], Any],
        batch: Batch,
        micro_batch_size: int | None,
        scaler: Any,
    ) -> None:
        self._session = session
        self._communicator = Communicator() if session is None else session.strategy.communicator
        self._model = model
        self._loss = loss
        self._batch = batch
        self._micro_batch_size = micro_batch_size
        self._scaler = scaler

    def run(self) -> torch.Tensor:
        """Set the gradients, and return the batch's loss."""
        result = self._communicator.run(self._compute)
        if result.sums is not None:
            result.sums.put_into(self._model.parameters, self._replica())
        if callable(result.loss):
            return defer(result.loss)
        return torch.scalar_tensor(result.loss, dtype=torch.float64, device="cpu")

    def run_on_unused_gradients(self, accumulate: bool | None, caller: CodeType) -> torch.Tensor:
        """Like `run`, but gradients that still await an update may be added to."""
        parameters = self._model.parameters
        index = self._batch.index
        tracker = tracker_of(self._session)
        kept = tracker.take_unused(parameters, self._scaler)
        earlier = None
        if kept is not None and (
            accumulate or tracker.should_add_to(kept, index, caller, self._session)
        ):
            earlier = EarlierGradients(parameters, kept.is_wanted)
        try:
            return self.run()
        except BaseException:
            self._clear_gradients()  # The function may try the batch again, with less memory.
            raise
        finally:
            if earlier is not None:
                earlier.add_to_the_new()
            tracker.mark(parameters, self._scaler, index)

    def _clear_gradients(self) -> None:
        for parameter in self._model.parameters:
            parameter.grad = None

    def _compute(self) -> _Result:
        self._clear_gradients()
        if self._communicator.size == 1:
            return self._compute_alone()
        return self._compute_in_group()

    def _compute_alone(self) -> _Result:
        totals = self._compute_slice(reducer=None)
        _require_a_graph([totals])
        if totals.weight != totals.divisor:
            for parameter in self._model.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(totals.divisor / totals.weight)
        self._batch._weight = totals.weight
        return _Result(totals.mean_loss if totals.unread_losses else totals.mean_loss(), sums=None)

    def _compute_in_group(self) -> _Result:
        communicator = self._communicator
        assert isinstance(communicator, GroupCommunicator)
        reducer = reducer_for(communicator, self._model)
        totals = self._compute_slice(reducer)
        totals.read_losses()
        replica = self._replica()
        embeddings = embeddings_in(self._model.parameters)
        own_message = _RankMessage(
            totals=totals,
            contribution=reducer.contribute(self._prescale(totals)),
            checksum=replica.checksum(),
            buffers=replica.changed_buffers(),
            embedding_gradients=[layer._take_gradient() for layer in embeddings],
            stream_checksum=self._batch._stream_checksum,
        )
        messages = communicator.gather(f"backward of batch {self._batch.index}", own_message)
        _require_one_stream(messages)
        replica.require_same([message.checksum for message in messages])
        return self._sum_over_ranks(messages, reducer)

    def _sum_over_ranks(self, messages: list[_RankMessage], reducer: Reducer) -> _Result:
        all_totals = [message.totals for message in messages]
        _require_a_graph(all_totals)
        batch_weight = sum(totals.weight for totals in all_totals) or 1
        batch_loss = sum(totals.weighted_loss for totals in all_totals) / batch_weight
        factors = [totals.divisor / batch_weight for totals in all_totals]

        contributions = [message.contribution for message in messages]
        gradients = reducer.reduce(contributions, factors, len(self._batch) / batch_weight)
        by_embedding = zip(*(message.embedding_gradients for message in messages), strict=True)
        embedding_gradients = [
            weighted_sum(zip(by_rank, factors, strict=True)) for by_rank in by_embedding
        ]
        return _Result(batch_loss, GroupSums(gradients, embedding_gradients, messages[0].buffers))

    def _prescale(self, totals: _SliceTotals) -> float:
        """Returns this rank's factor in the sum, if the batch's weight is its number of samples."""
        return totals.divisor / len(self._batch)

    def _compute_slice(self, reducer: Reducer | None) -> _SliceTotals:
        """Accumulate the gradients of this rank's slice, one micro-batch at a time."""
        batch = self._batch
        own_slice = batch.part
        micro_batches = pieces(own_slice, self._micro_batch_size)
        if self._scaler is not None and not micro_batches:
            _start_scaler(self._scaler)

        totals = _SliceTotals()
        with rng.apart(rng.own_seed()) as reseed:
            try:
                for micro_batch in micro_batches:
                    mean, weight = self._loss_of(micro_batch, reseed)
                    if weight == 0:
                        continue
                    if totals.divisor == 0:
                        # A guess at the slice's weight keeps the gradients near their final size.
                        totals.divisor = weight * _length(own_slice) / _length(micro_batch)
                    if reducer is not None and micro_batch is micro_batches[-1]:
                        reducer.begin_overlap(self._prescale(totals))
                    self._backpropagate(mean, weight, totals)
            finally:
                batch._micro_batch = None
                if reducer is not None:
                    reducer.end_overlap()
        return totals

    def _loss_of(self, micro_batch: slice, reseed: Callable[..., None]) -> tuple[Any, float]:
        """Returns the micro-batch's mean loss, and the weight of that mean."""
        batch = self._batch
        batch._micro_batch = micro_batch
        data = batch.data
        reseed(batch.index, batch._backward_calls, micro_batch.start + batch._offset)
        return mean_and_weight(self._loss(data), _length(micro_batch), "loss", must_be_tensor=True)

    def _backpropagate(self, mean: Any, weight: float, totals: _SliceTotals) -> None:
        totals.add_loss(mean, weight)
        loss = mean if weight == totals.divisor else mean * (weight / totals.divisor)
        if not loss.requires_grad:
            return
        totals.has_graph = True
        if self._scaler is not None:
            loss = self._scaler.scale(loss)
        loss.backward()

    def _replica(self) -> Replica:
        """The replica also covers the modules of `bw.steps` that `backward` was not given."""
        assert self._session is not None
        modules = [*self._model.modules, *self._session.tracked_modules()]
        return Replica(self._communicator, modules, self._model.parameters)


def _is_free_to_read(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def _length(samples: slice) -> int:
    return int(samples.stop - samples.start)


def _start_scaler(scaler: Any) -> None:
    """A scaler refuses to step before it has scaled something, as on a rank with no samples."""
    scaler.scale(torch.zeros((), device=getattr(scaler, "_device", "cpu")))


def _require_one_stream(messages: Sequence[_RankMessage]) -> None:
    if any(message.stream_checksum != messages[0].stream_checksum for message in messages):
        raise RuntimeError(
            "the stream gives each worker other samples. bw.batches divides each batch among the "
            "workers, so do not split the stream by rank, and give its shuffling a fixed seed"
        )


def _require_a_graph(all_totals: Sequence[_SliceTotals]) -> None:
    if any(totals.has_graph for totals in all_totals):
        return
    if any(totals.weight > 0 for totals in all_totals):
        raise RuntimeError("the loss does not require grad: is it detached, or the model frozen?")
