"""The gradient of a global batch, whichever workers share it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from budwood.tables.table import SparseGradient, weighted_sum
from budwood.torch import replicas
from budwood.torch.embedding import Embedding, embeddings_in
from budwood.torch.reducers import Reducer, reducer_for
from budwood.torch.weighing import mean_and_weight
from budwood.transport.communicator import Communicator, GroupCommunicator
from budwood.trial import calls
from budwood.trial.batch_loop import Batch
from budwood.trial.loading import pieces
from budwood.trial.state import rng
from budwood.validate import require_int


@dataclass(slots=True)
class _Share:
    """What one rank has computed. Its gradients are its weighted sums, divided by `divisor`."""

    loss: float = 0
    weight: float = 0
    divisor: float = 0
    has_graph: bool = False


@dataclass(slots=True)
class _Result:
    loss: float
    gradients: list[Any] | None = None
    """None if they are in place already."""
    buffers: Any = None
    rows: list[SparseGradient | None] | None = None
    """For each `Embedding`."""


def backward(
    model: Any,
    loss: Callable[[Any], Any],
    batch: Batch,
    *,
    micro_batch_size: int | None = None,
    scaler: Any = None,
) -> torch.Tensor:
    """Set `model`'s `.grad` to the gradient of the whole batch, and return the batch's loss.

    `loss(data)` is called with this worker's slice, and again if a worker is lost, so it should
    change nothing. It returns a mean, or `(mean, weight)` if that is a mean over tokens or
    with class weights.

    Args:
        model: A module, or a list of modules or parameters.
        micro_batch_size: The most samples for one call of `loss`.
        scaler: A `torch.amp.GradScaler`. The gradients are left scaled, for `scaler.step`.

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
    session = calls.running_session("backward")
    team = Communicator() if session is None else session.strategy.communicator
    modules, parameters = replicas.parts_of(model)
    batch._loader.micro_batch_size = micro_batch_size
    batch._backward_calls += 1
    if session is not None:
        session.strategy.before_backward()

    def operation() -> _Result:
        for parameter in parameters:
            parameter.grad = None
        if team.size == 1:
            share = _accumulate(loss, batch, micro_batch_size, scaler, None)
            _require_a_graph([share])
            if share.weight != share.divisor:
                for gradient in (p.grad for p in parameters if p.grad is not None):
                    gradient.mul_(share.divisor / share.weight)
            batch._weight = share.weight
            return _Result(share.loss / (share.weight or 1))
        assert session is not None and isinstance(team, GroupCommunicator)
        reducer = reducer_for(team, modules, parameters)
        share = _accumulate(loss, batch, micro_batch_size, scaler, reducer)
        known = [*modules, *session.tracked_modules()]
        replica = replicas.Replica(team, known, parameters)
        return _combine(team, reducer, share, batch, replica, embeddings_in(parameters))

    result = team.run(operation)
    for parameter, gradient in zip(parameters, result.gradients or (), strict=False):
        _assign(parameter, gradient)
    for layer, rows in (
        zip(embeddings_in(parameters), result.rows, strict=True) if result.rows else ()
    ):
        layer._set_gradient(rows)
    if result.buffers is not None and session is not None:
        known = [*modules, *session.tracked_modules()]
        replicas.set_buffers(known, result.buffers)
    return torch.scalar_tensor(result.loss, dtype=torch.float64)


def _accumulate(
    loss: Callable[[Any], Any], batch: Batch, size: int | None, scaler: Any, reducer: Reducer | None
) -> _Share:
    own, share = batch.part, _Share()
    micro_batches = pieces(own, size)
    if scaler is not None and not micro_batches:
        scaler.scale(torch.zeros((), device=getattr(scaler, "_device", "cpu")))  # It starts lazily.
    with rng.apart(rng.own_seed()) as seed_for:
        try:
            for piece in micro_batches:
                batch._micro_batch, count = piece, piece.stop - piece.start
                data = batch.data
                seed_for(batch.index, batch._backward_calls, piece.start + batch._offset)
                mean, weight = mean_and_weight(loss(data), count, "loss")
                if not weight:
                    continue
                # A guess at the slice's weight keeps its gradients near their final size.
                share.divisor = share.divisor or weight * (own.stop - own.start) / count
                share.loss += mean.item() * weight
                share.weight += weight
                scaled = mean if weight == share.divisor else mean * (weight / share.divisor)
                if reducer is not None and piece is micro_batches[-1]:
                    reducer.overlap(share.divisor / len(batch))
                share.has_graph |= scaled.requires_grad
                if scaled.requires_grad:
                    (scaled if scaler is None else scaler.scale(scaled)).backward()
        finally:
            batch._micro_batch = None
            if reducer is not None:
                reducer.end_overlap()
    return share


def _combine(
    team: GroupCommunicator,
    reducer: Reducer,
    share: _Share,
    batch: Batch,
    replica: replicas.Replica,
    tables: list[Embedding],
) -> _Result:
    note = reducer.contribute(share.divisor / len(batch))
    own = (
        share,
        note,
        replica.checksum(),
        replica.buffers(),
        [each._take_gradient() for each in tables],
    )
    shares, notes, checksums, buffers, rows = zip(
        *team.gather(f"backward of batch {batch.index}", own), strict=True
    )
    replica.require_same(checksums)
    _require_a_graph(shares)
    total = sum(each.weight for each in shares) or 1
    factors = [each.divisor / total for each in shares]
    gradients = reducer.reduce(factors, len(batch) / total, notes)
    merged = [weighted_sum(zip(own, factors, strict=True)) for own in zip(*rows, strict=True)]
    return _Result(sum(each.loss for each in shares) / total, gradients, buffers[0], merged)


def _require_a_graph(shares: Sequence[_Share]) -> None:
    if any(share.weight for share in shares) and not any(share.has_graph for share in shares):
        raise RuntimeError("the loss does not require grad: is it detached, or the model frozen?")


def _assign(parameter: Any, gradient: Any) -> None:
    """Always as a copy: the result must stay as it is, for a peer that may have missed it."""
    own = parameter.grad
    if gradient is None:
        parameter.grad = None
    elif own is None or own.is_sparse or gradient.is_sparse:
        parameter.grad = gradient.to(parameter.device, copy=True)
    else:
        own.copy_(gradient)
