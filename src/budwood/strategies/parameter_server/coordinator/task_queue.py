"""Dynamic sharding: which positions of a pass are free, and which worker has which.

A *task* is a range of positions. A worker goes through its task a batch at a time, and gets a
*lease* on each batch. So what a lost worker has finished stays finished, and the rest of its task
goes to other workers.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

_OVERDUE_FACTOR = 10
"""A lease is overdue once it has lasted this many times as long as leases usually do."""
_SHORTEST_OVERDUE_SECONDS = 1.0
_WEIGHT_OF_LATEST_DURATION = 0.2


@dataclass(slots=True)
class Lease:
    """The positions that one worker has been given for one job."""

    worker: int
    ranges: list[range]
    start_time: float
    number: int = 0
    """A number that no other lease of the attempt has."""
    version: int = 0
    """The version of the model that the worker computes with."""
    batch_index: int = 0
    """The index of the lease's batch within its call of `bw.batches`."""

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges))

    @property
    def first_position(self) -> int:
        return self.ranges[0].start


class TaskQueue:
    """Leases the positions of some tasks to workers, so that each position is done exactly once.

    Attributes:
        leases: The lease that each worker is at work on.
        leases_ahead: The lease that a worker will begin as it hands in the result of that work.
        free_count: The number of positions that are neither leased nor done.
    """

    def __init__(self, tasks: Iterable[range] = ()) -> None:
        self.leases: dict[int, Lease] = {}
        self.leases_ahead: dict[int, Lease] = {}
        self.free_count = 0
        self._unassigned: deque[range] = deque()
        self._assigned: dict[int, range] = {}
        """For each worker, the rest of its task."""
        self._to_redo: deque[range] = deque()
        """The positions of leases that were given back."""
        self._failures: Counter[int] = Counter()
        """How often a lease has failed, by its first position."""
        self._usual_seconds: float | None = None
        """A moving average of how long a lease lasts."""
        self._overdue_in_a_row = 0
        self.add(tasks)

    def add(self, tasks: Iterable[range]) -> None:
        """Add the tasks of a new pass. The earlier tasks must all be done."""
        self._failures.clear()
        for task in tasks:
            if task:
                self._unassigned.append(task)
                self.free_count += len(task)

    @property
    def all_leases(self) -> list[Lease]:
        return [*self.leases.values(), *self.leases_ahead.values()]

    def unfinished(self) -> list[range]:
        """Returns all positions that are not done, whether or not they are leased."""
        leased = [positions for lease in self.all_leases for positions in lease.ranges]
        assigned = [task for task in self._assigned.values() if task]
        return [*leased, *self._to_redo, *assigned, *self._unassigned]

    # Handing positions out.

    def lease(self, worker: int, size: int, now: float, *, is_ahead: bool = False) -> Lease:
        """Lease `size` positions, which must not be more than `free_count`."""
        lease = Lease(worker, [], now)
        missing = size
        while missing > 0:
            positions = self._take_positions(worker, missing)
            lease.ranges.append(positions)
            missing -= len(positions)
        leases = self.leases_ahead if is_ahead else self.leases
        leases[worker] = lease
        self.free_count -= size
        return lease

    def likely_after(self, lease: Lease) -> range | None:
        """Returns the positions that the lease's worker is likely to get next, if that is known.

        A lease that has failed gets None, so that nothing but its own records can fail it again.
        """
        if self._to_redo or lease.first_position in self._failures:
            return None
        if not self._assigned.get(lease.worker) and self._unassigned:
            self._assigned[lease.worker] = self._unassigned.popleft()
        positions = self._assigned.get(lease.worker, range(0))[: lease.size]
        return positions if 0 < len(positions) == min(lease.size, self.free_count) else None

    def _take_positions(self, worker: int, most: int) -> range:
        """Positions to redo come first, then the worker's own task, and then a new task."""
        if self._to_redo:
            positions = self._to_redo.popleft()
            if len(positions) > most:
                self._to_redo.appendleft(positions[most:])
        else:
            positions = self._assigned.get(worker) or self._next_task(most)
            self._assigned[worker] = positions[most:]
        return positions[:most]

    def _next_task(self, batch_size: int) -> range:
        """If all tasks are assigned, the longest is split, and its later half is returned."""
        if self._unassigned:
            return self._unassigned.popleft()
        busiest = max(self._assigned, key=lambda worker: len(self._assigned[worker]))
        task = self._assigned[busiest]
        batches_kept = len(task) // 2 // batch_size
        cut = batches_kept * batch_size
        self._assigned[busiest] = task[:cut]
        return task[cut:]

    # Taking positions back.

    def finish_lease(self, worker: int, now: float) -> Lease | None:
        """The worker is back with its result. Returns its lease, or None if that was revoked."""
        lease = self.leases.pop(worker, None)
        if lease is not None:
            self._note_duration(now - lease.start_time)
            self._overdue_in_a_row = 0
        if worker in self.leases_ahead:
            self.leases[worker] = self.leases_ahead.pop(worker)
            self.leases[worker].start_time = now
        return lease

    def _note_duration(self, seconds: float) -> None:
        if self._usual_seconds is None:
            self._usual_seconds = seconds
        else:
            self._usual_seconds += _WEIGHT_OF_LATEST_DURATION * (seconds - self._usual_seconds)

    def give_back(self, lease: Lease) -> None:
        """The lease has ended with no usable result, so its positions are the next to be leased."""
        self._to_redo.extendleft(reversed(lease.ranges))
        self.free_count += lease.size

    def revoke(self, worker: int) -> None:
        """End the worker's leases, if it has any. The worker keeps its task."""
        for leases in (self.leases_ahead, self.leases):
            if worker in leases:
                self.give_back(leases.pop(worker))

    def release(self, worker: int) -> None:
        """The worker has gone, so both its leases and its task are free."""
        self.revoke(worker)
        task = self._assigned.pop(worker, None)
        if task:
            self._unassigned.appendleft(task)

    def release_overdue(self, now: float) -> int | None:
        """Release the worker with the oldest lease if that is overdue, and return the worker."""
        if self._usual_seconds is None or not self.all_leases:
            return None
        oldest = min(self.all_leases, key=lambda lease: lease.start_time)
        limit = max(_OVERDUE_FACTOR * self._usual_seconds, _SHORTEST_OVERDUE_SECONDS)
        # The limit doubles each time, or a batch that really is slow would go round for ever.
        if now - oldest.start_time < limit * 2**self._overdue_in_a_row:
            return None
        self._overdue_in_a_row += 1
        self.release(oldest.worker)
        return oldest.worker

    def count_failure(self, lease: Lease) -> int:
        """Returns how often the lease's positions have failed, including this time.

        The first position stands for all, since positions that are given back stay together.
        """
        self._failures[lease.first_position] += 1
        return self._failures[lease.first_position]
