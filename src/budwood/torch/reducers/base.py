"""The part of summing the ranks' gradients that is the same for every transport.

Dense gradients lie side by side in flat buckets, which the transport sums. Sparse gradients travel
in the `Contribution` that each rank sends to its peers through the mesh.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from budwood.torch import packing
from budwood.transport.communicator import GroupCommunicator

TensorsByParameter = dict[int, Any]
"""A tensor for each of some parameters, by the parameter's index."""


class Contribution(NamedTuple):
    """What one rank tells its peers about its gradients."""

    not_in_buckets: list[int]
    """The indexes of the parameters for which the rank's buckets hold no gradient."""
    packed_gradients: dict[int, packing.Packed]
    """The gradients that those parameters do have."""
    must_resend: bool
    """A gradient has changed after its bucket was sent, so all ranks must send theirs again."""


class _Place(NamedTuple):
    """Where one parameter's gradient lies in its bucket."""

    offset: int
    shape: Any


@dataclass
class Bucket:
    """The layout of a flat tensor that holds the gradients of several parameters."""

    dtype: Any
    size: int = 0
    """The number of elements."""
    places: dict[int, _Place] = field(default_factory=dict)
    """The place of each parameter, by the parameter's index."""

    @property
    def size_in_bytes(self) -> int:
        return int(self.size * self.dtype.itemsize)

    def add(self, index: int, parameter: Any) -> None:
        self.places[index] = _Place(self.size, parameter.shape)
        self.size += parameter.numel()

    def views(self, flat: Any) -> TensorsByParameter:
        """Returns each parameter's part of the flat tensor, in the parameter's shape."""
        return {
            index: flat[offset : offset + shape.numel()].view(shape)
            for index, (offset, shape) in self.places.items()
        }


class Reducer:
    """Sums the gradients of a list of parameters over the ranks, with a factor for each rank.

    The factors are known only once the ranks have exchanged their contributions. For a transport
    that sends before that, each factor is also given in two parts: the rank's own `prescale`,
    which it knows early, times a `postscale` that is the same for all ranks.
    """

    bucket_bytes = 1 << 62
    """A bucket is full at this size. By default, there is one bucket for each dtype."""

    def __init__(
        self, communicator: GroupCommunicator, parameters: list[Any], sparse: frozenset[int]
    ) -> None:
        """`sparse` holds the indexes of the parameters that get no room in a bucket."""
        self.parameters = parameters
        self._communicator = communicator
        self._sparse = sparse
        self._buckets = self._lay_out_buckets()

    def _lay_out_buckets(self) -> list[Bucket]:
        buckets = []
        open_buckets: dict[Any, Bucket] = {}
        # The backward pass is likely to finish the last parameters first.
        for index, parameter in reversed(list(enumerate(self.parameters))):
            if index in self._sparse:
                continue
            bucket = open_buckets.get(parameter.dtype)
            if bucket is None or bucket.size_in_bytes >= self.bucket_bytes:
                bucket = Bucket(parameter.dtype)
                open_buckets[parameter.dtype] = bucket
                buckets.append(bucket)
            bucket.add(index, parameter)
        return buckets

    def begin_overlap(self, prescale: float) -> None:
        """The batch's last backward pass is about to begin, so finished buckets may be sent."""

    def end_overlap(self) -> None:
        """The batch's backward passes are over, or have failed."""

    def contribute(self, prescale: float) -> Contribution:
        """Send this rank's buckets. Returns what its peers must be told."""
        not_in_buckets = []
        packed_gradients = {}
        for index, parameter in enumerate(self.parameters):
            gradient = parameter.grad
            if gradient is None:
                not_in_buckets.append(index)
            elif gradient.is_sparse or index in self._sparse:
                not_in_buckets.append(index)
                packed_gradients[index] = packing.pack(gradient)
        must_resend = self._send_buckets(prescale)
        return Contribution(not_in_buckets, packed_gradients, must_resend)

    def reduce(
        self, contributions: Sequence[Contribution], factors: list[float], postscale: float
    ) -> list[Any]:
        """Returns the summed gradient of each parameter, or None where no rank has a gradient."""
        must_resend = any(each.must_resend for each in contributions)
        sums = self._sum_buckets(factors, postscale, must_resend)
        in_no_bucket = set.intersection(*(set(each.not_in_buckets) for each in contributions))
        gradients = [
            None if index in in_no_bucket else sums[index] for index in range(len(self.parameters))
        ]
        for contribution, factor in zip(contributions, factors, strict=True):
            for index, packed in contribution.packed_gradients.items():
                parameter = self.parameters[index]
                gradients[index] = packing.add(gradients[index], packed, factor, parameter)
        return gradients

    def _copy_gradients_into(self, views: TensorsByParameter) -> None:
        for index, view in views.items():
            gradient = self.parameters[index].grad
            if gradient is None or gradient.is_sparse:
                view.zero_()
            else:
                view.copy_(gradient)

    def _send_buckets(self, prescale: float) -> bool:
        """Put this rank's buckets where its peers get them. Returns whether any is out of date."""
        raise NotImplementedError

    def _sum_buckets(
        self, factors: list[float], postscale: float, must_resend: bool
    ) -> TensorsByParameter:
        """Returns the sum of the ranks' dense gradients, each multiplied by its rank's factor."""
        raise NotImplementedError
