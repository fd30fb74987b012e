"""All-reduce on one host, through memory that has no name and so cannot be left behind.

For each bucket, the memory has one row for each rank and a last row for the result. Each rank
copies its gradients to its own row. After one exchange of messages, each rank sums its share of the
columns into the last row, and after a second exchange all ranks read that row. No row is written
again before the next exchange has shown that every rank is done with it.
"""

from __future__ import annotations

import math
import mmap
import os
from typing import Any

import torch

from budwood.data.position import part
from budwood.system.disk import anonymous_file
from budwood.torch.reducers.base import Bucket, Reducer, TensorsByParameter
from budwood.transport.communicator import GroupCommunicator


class SharedMemoryReducer(Reducer):
    """Sums the buckets in memory that all ranks have mapped."""

    def __init__(
        self, communicator: GroupCommunicator, parameters: list[Any], sparse: frozenset[int]
    ) -> None:
        super().__init__(communicator, parameters, sparse)
        self._own_gradients: TensorsByParameter = {}
        self._summed_gradients: TensorsByParameter = {}
        self._rows_to_sum: list[list[Any]] = []
        """For each bucket, all of its rows, cut down to the columns that this rank sums."""
        for bucket in self._buckets:
            if bucket.size == 0:
                continue
            rows = self._map_rows(bucket)
            self._own_gradients |= bucket.views(rows[communicator.rank])
            self._summed_gradients |= bucket.views(rows[-1])
            own_columns = part(bucket.size, communicator.rank, communicator.size)
            self._rows_to_sum.append(list(rows[:, own_columns]))

    def _map_rows(self, bucket: Bucket) -> Any:
        row_count = self._communicator.size + 1
        length = row_count * bucket.size_in_bytes
        descriptor = self._open_shared_file(length)
        try:
            memory = mmap.mmap(descriptor, length)
        finally:
            os.close(descriptor)
        return torch.frombuffer(memory, dtype=bucket.dtype).view(row_count, bucket.size)

    def _open_shared_file(self, length: int) -> int:
        """The leader makes the file. Returns this rank's own descriptor for it."""
        communicator = self._communicator
        if communicator.rank != 0:
            return communicator.mesh.share_descriptor(None, communicator.patience)
        with anonymous_file() as file:
            file.truncate(length)
            return communicator.mesh.share_descriptor(file.fileno(), communicator.patience)

    def _send_buckets(self, prescale: float) -> bool:
        self._copy_gradients_into(self._own_gradients)
        return False

    def _sum_buckets(
        self, factors: list[float], postscale: float, must_resend: bool
    ) -> TensorsByParameter:
        for first_row, *other_rows, result in self._rows_to_sum:
            if len(other_rows) == 1 and math.isclose(sum(factors), 1, rel_tol=1e-15):
                # The mean of two rows takes one pass over the memory, and not two.
                torch.lerp(first_row, other_rows[0], factors[1], out=result)
                continue
            torch.mul(first_row, factors[0], out=result)
            for row, factor in zip(other_rows, factors[1:], strict=True):
                result.add_(row, alpha=factor)
        self._communicator.gather("the sum of the gradients", None)
        return self._summed_gradients
