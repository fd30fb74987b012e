"""Dynamic sharding: which records of a pass are free, and which worker has which.

A task is a range of positions. A worker goes through its task a batch at a time, and each batch
is leased. So what a lost worker has finished stays finished, and the rest goes to others.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

_OVERDUE = 10
"""A lease is taken over once it has lasted this many times as long as they usually do."""
_NEVER_OVERDUE_BEFORE = 1.0


@dataclass(slots=True)
class Lease:
    worker: int
    ranges: list[range]
    since: float
    number: int = 0
    """No other lease of the attempt has it."""
    version: int = 0
    index: int = 0
    """Of its batch, in its call."""

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges))


class Tasks:
    def __init__(self, tasks: Iterable[range] = ()) -> None:
        self.out: dict[int, Lease] = {}
        self._free: deque[range] = deque()
        self._again: deque[range] = deque()
        self._own: dict[int, range] = {}
        self.available = 0
        """The records that are neither out nor done."""
        self._failures: Counter[int] = Counter()
        self._usual: float | None = None
        self._takeovers = 0
        self.add(tasks)

    def add(self, tasks: Iterable[range]) -> None:
        self._failures.clear()
        for task in filter(None, tasks):
            self._free.append(task)
            self.available += len(task)

    def lease(self, worker: int, count: int, now: float) -> Lease:
        """What has to be done again comes first, then the worker's own task, then a new one."""
        lease = self.out[worker] = Lease(worker, [], now)
        self.available -= count
        while count:
            if self._again:
                source = self._again.popleft()
                self._again.extendleft(filter(None, [source[count:]]))
            else:
                source = self._own.get(worker) or self._next_task(count)
                self._own[worker] = source[count:]
            lease.ranges.append(source[:count])
            count -= len(lease.ranges[-1])
        return lease

    def _next_task(self, count: int) -> range:
        """With none left, it is the later half of the longest that is under way."""
        if self._free:
            return self._free.popleft()
        other = max(self._own, key=lambda worker: len(self._own[worker]))
        task = self._own[other]
        self._own[other] = task[: len(task) // 2 // count * count]
        return task[len(self._own[other]) :]

    def redeem(self, worker: int, now: float) -> Lease | None:
        """The worker is back with its result. None if its lease has been revoked."""
        if (lease := self.out.pop(worker, None)) is not None:
            took = now - lease.since
            self._usual = took if self._usual is None else 0.8 * self._usual + 0.2 * took
            self._takeovers = 0
        return lease

    def give_back(self, lease: Lease) -> None:
        self._again.extendleft(reversed(lease.ranges))
        self.available += lease.size

    def revoke(self, worker: int) -> None:
        if lease := self.out.pop(worker, None):
            self.give_back(lease)

    def release(self, worker: int) -> None:
        """The worker has gone, so its task is free too."""
        self.revoke(worker)
        self._free.extendleft(filter(None, [self._own.pop(worker, range(0))]))

    def failed(self, lease: Lease) -> int:
        """How often those records have failed. As they go out again first, they stay together."""
        self._failures[lease.ranges[0].start] += 1
        return self._failures[lease.ranges[0].start]

    def take_over(self, now: float) -> int | None:
        """For a worker with nothing to do: revoke a lease that is overdue, and say whose."""
        if self._usual is None or not self.out:
            return None
        oldest = min(self.out.values(), key=lambda lease: lease.since)
        # The limit doubles, or a batch that really is slow would be passed round for ever.
        limit = max(_OVERDUE * self._usual, _NEVER_OVERDUE_BEFORE) * 2**self._takeovers
        if now - oldest.since < limit:
            return None
        self._takeovers += 1
        self.release(oldest.worker)
        return oldest.worker

    def left(self) -> list[range]:
        """All that is not done."""
        out = (own for lease in self.out.values() for own in lease.ranges)
        return [*out, *self._again, *filter(None, self._own.values()), *self._free]
