"""One evaluation under a parameter server: each batch is leased, and then the merging of all."""

from __future__ import annotations

from budwood.strategies.parameter_server.coordinator.tasks import Lease, Tasks


class Scoring:
    def __init__(self, batches: int, version: int, monitor: int | None = None) -> None:
        self.batches, self.version, self.monitor = batches, version, monitor
        self.tasks = Tasks([range(batches)])
        self._parts: dict[int, bytes] = {}
        self.result: bytes | None = None

    @property
    def is_over(self) -> bool:
        return self.result is not None

    def lease(self, worker: int, now: float) -> Lease | None:
        return self.tasks.lease(worker, 1, now) if self.tasks.available else None

    def to_merge(self, lease: Lease) -> list[bytes] | None:
        """The parts, if the lease is for merging them."""
        if lease.ranges[0].start < self.batches:
            return None
        return [self._parts[number] for number in range(self.batches)]

    def take(self, lease: Lease, value: bytes) -> None:
        if (number := lease.ranges[0].start) == self.batches:
            self.result, self._parts = value, {}
            return
        self._parts[number] = value
        if len(self._parts) == self.batches:
            self.tasks.add([range(self.batches, self.batches + 1)])
