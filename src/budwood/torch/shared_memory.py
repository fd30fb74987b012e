"""All-reduce on one host, through memory that has no name and so cannot be left behind.

Each rank copies its gradients to its own row. After one exchange of messages, each sums its stretch
of all the rows into the last one, and after a second all read that. No row is written again before
the next exchange has shown that everybody is done with it.
"""

from __future__ import annotations

import mmap
import os
from typing import Any

import torch

from budwood.data.position import part
from budwood.files import anonymous_file
from budwood.torch.reducers import Bucket, Reducer
from budwood.transport.communicator import GroupCommunicator


class SharedMemory(Reducer):
    def __init__(
        self, team: GroupCommunicator, parameters: list[Any], sparse: frozenset[int]
    ) -> None:
        super().__init__(team, parameters, sparse)
        self._own: dict[int, Any] = {}
        self._result: dict[int, Any] = {}
        self._stretches: list[list[Any]] = []
        for bucket in filter(lambda bucket: bucket.size, self.buckets):
            rows = self._rows(bucket)
            self._own |= bucket.views(rows[team.rank])
            self._result |= bucket.views(rows[-1])
            self._stretches.append(list(rows[:, part(bucket.size, team.rank, team.size)]))

    def _rows(self, bucket: Bucket) -> Any:
        team = self.team
        length = (team.size + 1) * bucket.size * bucket.dtype.itemsize
        if team.rank == 0:
            with anonymous_file() as file:
                file.truncate(length)
                descriptor = team.mesh.share_descriptor(file.fileno(), team.patience)
        else:
            descriptor = team.mesh.share_descriptor(None, team.patience)
        try:
            memory = mmap.mmap(descriptor, length)
        finally:
            os.close(descriptor)
        return torch.frombuffer(memory, dtype=bucket.dtype).view(team.size + 1, bucket.size)

    def _send(self, scale: float) -> bool:
        self.fill(self._own)
        return False

    def _sum(self, shares: list[float], scale: float, redo: bool) -> dict[int, Any]:
        for first, *others, result in self._stretches:
            torch.mul(first, shares[0], out=result)
            for row, share in zip(others, shares[1:], strict=True):
                result.add_(row, alpha=share)
        self.team.gather("the sum of the gradients", None)
        return self._result
