"""Summing the ranks' gradients: the part that is the same for every transport.

Dense gradients lie side by side in flat buckets. Sparse ones travel with the ranks' notes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from budwood.torch import packing
from budwood.torch.replicas import layers_of
from budwood.transport.communicator import GroupCommunicator

Note = tuple[list[int], dict[int, Any], bool]
"""The parameters with no dense gradient, the gradients outside the buckets, and whether to redo."""


@dataclass
class Bucket:
    dtype: Any
    size: int = 0
    places: dict[int, tuple[int, Any]] = field(default_factory=dict)
    """For the index of each parameter, its offset and its shape."""

    def views(self, flat: Any) -> dict[int, Any]:
        return {
            i: flat[at : at + shape.numel()].view(shape) for i, (at, shape) in self.places.items()
        }


class Reducer:
    bucket_bytes = 1 << 62

    def __init__(
        self, team: GroupCommunicator, parameters: list[Any], sparse: frozenset[int]
    ) -> None:
        self.team, self.parameters, self._sparse = team, parameters, sparse
        self.buckets: list[Bucket] = []
        filling: dict[Any, Bucket] = {}
        # In the order in which the backward pass is likely to finish them.
        for index, parameter in reversed(list(enumerate(parameters))):
            if index not in sparse:
                bucket = filling.get(parameter.dtype)
                if bucket is None or bucket.size * bucket.dtype.itemsize >= self.bucket_bytes:
                    bucket = filling[parameter.dtype] = Bucket(parameter.dtype)
                    self.buckets.append(bucket)
                bucket.places[index] = bucket.size, parameter.shape
                bucket.size += parameter.numel()

    def overlap(self, scale: float) -> None:
        """The last backward pass of this batch is about to begin."""

    def end_overlap(self) -> None:
        pass

    def _send(self, scale: float) -> bool:
        """Put this rank's buckets where the others can have them. Returns whether to redo it."""
        raise NotImplementedError

    def _sum(self, shares: list[float], scale: float, redo: bool) -> dict[int, Any]:
        """The dense gradients: the sum of each rank's times its share."""
        raise NotImplementedError

    def fill(self, views: dict[int, Any]) -> None:
        for index, view in views.items():
            gradient = self.parameters[index].grad
            view.zero_() if gradient is None or gradient.is_sparse else view.copy_(gradient)

    def contribute(self, scale: float) -> Note:
        absent, loose = [], {}
        for index, parameter in enumerate(self.parameters):
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse or index in self._sparse:
                absent.append(index)
                if gradient is not None:
                    loose[index] = packing.pack(gradient)
        return absent, loose, self._send(scale)

    def reduce(self, shares: list[float], scale: float, notes: Sequence[Note]) -> list[Any]:
        dense = self._sum(shares, scale, any(redo for *_, redo in notes))
        unused = set(notes[0][0]).intersection(*(absent for absent, *_ in notes))
        gradients = [None if i in unused else dense[i] for i in range(len(self.parameters))]
        for share, (_, loose, _) in zip(shares, notes, strict=True):
            for index, packed in loose.items():
                gradients[index] = packing.add(
                    gradients[index], packed, share, self.parameters[index]
                )
        return gradients


def reducer_for(team: GroupCommunicator, modules: list[Any], parameters: list[Any]) -> Reducer:
    """One lasts as long as the membership and the set of trained parameters do."""
    layout = tuple((parameter.shape, parameter.dtype) for parameter in parameters)
    if (reducer := team.mesh.cache.get(layout)) is None:
        tables = {
            id(layer.weight)
            for layer in layers_of(modules)
            if getattr(layer, "sparse", None) is True and hasattr(layer, "weight")
        }
        sparse = frozenset(i for i, parameter in enumerate(parameters) if id(parameter) in tables)
        team.gather(f"backward of {sum(shape.numel() for shape, _ in layout)} numbers", None)
        reducer = team.mesh.cache[layout] = _kind(team, parameters)(team, parameters, sparse)
    assert isinstance(reducer, Reducer)
    reducer.parameters = parameters
    return reducer


def _kind(team: GroupCommunicator, parameters: list[Any]) -> type[Reducer]:
    from budwood.torch.process_groups import Gloo, Nccl
    from budwood.torch.shared_memory import SharedMemory

    transport = team.transport
    on_gpus = bool(parameters) and all(parameter.is_cuda for parameter in parameters)
    if transport == "auto":
        whole_gpus = on_gpus and team.has_whole_gpus
        transport = "nccl" if whole_gpus else "shared" if team.on_one_host else "gloo"
    if transport == "shared" and not team.on_one_host:
        raise ValueError('transport="shared" cannot join workers on several hosts: use "auto"')
    if transport == "nccl" and not on_gpus:
        raise ValueError('transport="nccl" needs a model that is on a GPU')
    return {"shared": SharedMemory, "gloo": Gloo, "nccl": Nccl}[transport]
