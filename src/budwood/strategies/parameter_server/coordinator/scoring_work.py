"""One evaluation under a parameter server: a call of `evaluate`, or one run of a monitor."""

from __future__ import annotations

from budwood.strategies.parameter_server.coordinator.task_queue import Lease, TaskQueue


class ScoringWork:
    """Leases each batch to be scored, and then one last job that merges all the scores.

    The position of a job is the number of its batch. The merging job has the next position after
    those. Only workers have the user's code, so the scores and the result stay pickles here.

    Attributes:
        version: The version of the model that is scored.
        monitor: The number of the monitor, or None for a call of `evaluate`.
        result: The merged scores, once the evaluation is over.
    """

    def __init__(self, batch_count: int, version: int, monitor: int | None = None) -> None:
        self.version = version
        self.monitor = monitor
        self.result: bytes | None = None
        self.tasks = TaskQueue([range(batch_count)])
        self._batch_count = batch_count
        self._scores: dict[int, bytes] = {}

    def lease(self, worker: int, now: float) -> Lease | None:
        """Returns None if no job is free at present."""
        if self.tasks.free_count == 0:
            return None
        return self.tasks.lease(worker, 1, now)

    def scores_to_merge(self, lease: Lease) -> list[bytes] | None:
        """Returns None if the lease is for scoring a batch."""
        if not self._is_for_merging(lease):
            return None
        return [self._scores[number] for number in range(self._batch_count)]

    def take_result(self, lease: Lease, result: bytes) -> None:
        if self._is_for_merging(lease):
            self.result = result
            self._scores = {}
            return
        self._scores[lease.first_position] = result
        if len(self._scores) == self._batch_count:
            self.tasks.add([range(self._batch_count, self._batch_count + 1)])

    def _is_for_merging(self, lease: Lease) -> bool:
        return lease.first_position == self._batch_count
