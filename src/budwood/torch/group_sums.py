"""The sums of the ranks' gradients, and putting them into a rank's model."""

from __future__ import annotations

from typing import Any, NamedTuple

from budwood.tables.table import SparseGradient
from budwood.torch.embedding import embeddings_in
from budwood.torch.replicas import BufferValues, Replica


class GroupSums(NamedTuple):
    """What every rank of a group puts into its model."""

    gradients: list[Any]
    embedding_gradients: list[SparseGradient | None]
    leaders_buffers: BufferValues

    def put_into(self, parameters: list[Any], replica: Replica) -> None:
        for parameter, gradient in zip(parameters, self.gradients, strict=False):
            _copy_gradient(parameter, gradient)
        if self.embedding_gradients:
            layers = embeddings_in(parameters)
            for layer, gradient in zip(layers, self.embedding_gradients, strict=True):
                layer._set_gradient(gradient)
        if self.leaders_buffers:
            replica.set_buffers(self.leaders_buffers)


def _copy_gradient(parameter: Any, gradient: Any) -> None:
    """The parameter gets a copy, since the result must stay as it is for a peer that missed it."""
    current = parameter.grad
    if gradient is None:
        parameter.grad = None
    elif current is None or current.is_sparse or gradient.is_sparse:
        parameter.grad = gradient.to(parameter.device, copy=True)
    else:
        current.copy_(gradient)
