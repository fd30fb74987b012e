"""All-reduce between two ranks on one host, which takes one exchange of messages in place of two.

Each rank writes its scaled gradients to a row of shared memory. After the exchange, each rank adds
the two rows straight into its own gradients. A plain addition gives both the very same bits.

The ranks take turns with two sets of rows. So no row is written again before the next exchange has
shown that both ranks are done with it.
"""

from __future__ import annotations

from typing import Any

import torch

from budwood.torch.reducers.base import Reducer, TensorsByParameter
from budwood.torch.reducers.shared_memory import map_rows
from budwood.transport.communicator import GroupCommunicator

_RANKS = 2
_TURNS = 2


def suits_a_pair(communicator: GroupCommunicator, parameters: list[Any]) -> bool:
    """A gradient of 16 bits might overflow as it is scaled."""
    return communicator.size == _RANKS and all(
        parameter.is_cpu and parameter.dtype in (torch.float32, torch.float64)
        for parameter in parameters
    )


class PendingSum:
    """A gradient that is yet to be added up. It lasts until the next but one backward pass."""

    is_sparse = False

    def __init__(self, first: Any, second: Any, postscale: float) -> None:
        self._first = first
        self._second = second
        self._postscale = postscale

    def write_into(self, tensor: Any) -> Any:
        torch.add(self._first, self._second, out=tensor)
        return tensor if self._postscale == 1 else tensor.mul_(self._postscale)

    def cpu(self) -> Any:
        return self.write_into(torch.empty_like(self._first))

    def to(self, device: Any, copy: bool) -> Any:
        return self.cpu().to(device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A rank that has missed the sum gets it as a tensor."""
        return self.cpu().__reduce_ex__(protocol)


class PairReducer(Reducer):
    """Leaves the sums pending, in memory that both ranks have mapped."""

    def __init__(
        self, communicator: GroupCommunicator, parameters: list[Any], sparse: frozenset[int]
    ) -> None:
        super().__init__(communicator, parameters, sparse)
        self._turn = 0
        self._views: list[list[TensorsByParameter]] = [[{}, {}] for _ in range(_TURNS)]
        """For each turn and rank, the place of each parameter's gradient."""
        for bucket in self._buckets:
            if bucket.size == 0:
                continue
            for number, row in enumerate(map_rows(communicator, bucket, _TURNS * _RANKS)):
                turn, rank = divmod(number, _RANKS)
                self._views[turn][rank] |= bucket.views(row)

    def _send_buckets(self, prescale: float) -> bool:
        for index, view in self._views[self._turn][self._communicator.rank].items():
            gradient = self.parameters[index].grad
            if gradient is None or gradient.is_sparse:
                view.zero_()
            else:
                torch.mul(gradient.detach(), prescale, out=view)
        return False

    def _sum_buckets(
        self, factors: list[float], postscale: float, must_resend: bool
    ) -> TensorsByParameter:
        first, second = self._views[self._turn]
        self._turn = (self._turn + 1) % _TURNS
        return {index: PendingSum(first[index], second[index], postscale) for index in first}
