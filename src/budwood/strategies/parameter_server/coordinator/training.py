"""One call of `bw.batches` under a parameter server: which gradients make which update."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from budwood.data.order import Order
from budwood.data.position import Cursor, part
from budwood.strategies.parameter_server.coordinator.tasks import Lease, Tasks
from budwood.strategies.settings import ParameterServer

_BATCHES_IN_A_TASK = 16
_MOST_TASKS = 4096


@dataclass
class Progress:
    """How far the call has got. It is all that a checkpoint needs."""

    key: str
    order: Order
    batch_size: int
    batches: int
    """Those that no pass has begun to cover."""
    cursor: Cursor
    """Where those begin."""
    epoch: int = 0
    left: list[range] = field(default_factory=list)
    next_index: int = 0
    """The first batch that is not done."""
    early: set[int] = field(default_factory=set)
    """Later ones that are."""

    @property
    def done(self) -> int:
        return self.next_index + len(self.early)

    def note_done(self, index: int) -> None:
        self.early.add(index)
        while self.next_index in self.early:
            self.early.remove(self.next_index)
            self.next_index += 1


Update = list[tuple[Lease, Any]]
"""The leases of one batch, each with what came of it."""


class Training:
    """A pass is finished before the next begins, so only its last update can be a partial one."""

    def __init__(self, progress: Progress, strategy: ParameterServer) -> None:
        self.progress, self._strategy = progress, strategy
        self._is_sync = strategy.mode == "sync"
        self.tasks = Tasks(progress.left)
        self._wanted: Counter[int] = Counter()
        """In sync mode, the sizes of the gradients that the update still lacks."""
        self._staged: Update = []
        self._go_on()

    @property
    def is_over(self) -> bool:
        return not (self.tasks.available or self.tasks.out or self._staged)

    def _go_on(self) -> None:
        progress = self.progress
        if self.is_over and progress.batches:
            (progress.epoch, start), size = progress.cursor, progress.batch_size
            stop = min(start + progress.batches * size, progress.order.length)
            progress.batches -= -(-(stop - start) // size)
            progress.cursor = progress.cursor.after(stop - start, progress.order.length)
            self.tasks.add(self._cut(start, stop))
        samples, count = min(self.tasks.available, progress.batch_size), self._strategy.gradients
        shares = (part(samples, n, count) for n in range(count if self._is_sync else 0))
        self._wanted = Counter(filter(None, (share.stop - share.start for share in shares)))

    def _cut(self, start: int, stop: int) -> list[range]:
        progress, size = self.progress, self._strategy.task_size
        if size is None and len(progress.order.edges) > 2:
            cuts = [at for at in progress.order.blocks(progress.epoch).starts if start < at < stop]
        else:
            size = size or max(_BATCHES_IN_A_TASK * progress.batch_size, stop // _MOST_TASKS)
            cuts = list(range(start + size, stop, size))
        return [range(*pair) for pair in pairwise([start, *cuts, stop])]

    def lease(self, worker: int, now: float) -> Lease | None:
        """In sync mode, a worker that would have no part in the update doubles for another."""
        tasks, size = self.tasks, min(self.tasks.available, self.progress.batch_size)
        if self._is_sync:
            unassigned = self._wanted - Counter(lease.size for lease in tasks.out.values())
            has_had_one = any(lease.worker == worker for lease, _ in self._staged)
            size = max(unassigned or (() if has_had_one else self._wanted), default=0)
        if not 0 < size <= tasks.available:
            return None
        out = () if self._is_sync else (lease.index for lease in tasks.out.values())
        taken, index = {*self.progress.early, *out}, self.progress.next_index
        while index in taken:
            index += 1
        (lease := tasks.lease(worker, size, now)).index = index
        return lease

    @property
    def share(self) -> int:
        """The place of the newest lease in its update."""
        return self._is_sync * (len(self.tasks.out) - 1 + len(self._staged))

    def has_room_for(self, lease: Lease) -> bool:
        return not self._is_sync or self._wanted[lease.size] > 0

    def accepts(self, lease: Lease, version: int) -> bool:
        bound = self._strategy.max_staleness
        return self.has_room_for(lease) and (bound is None or version - lease.version <= bound)

    def stage(self, lease: Lease, result: Any) -> Update | None:
        """Take an accepted result. Returns the update, if that completes one."""
        self._staged.append((lease, result))
        self._wanted -= Counter([lease.size])
        return None if self._wanted else self._complete()

    def _complete(self) -> Update:
        update, self._staged = self._staged, []
        for worker in list(self.tasks.out) if self._is_sync else ():
            self.tasks.revoke(worker)  # What they compute is stale.
        self.progress.note_done(update[0][0].index)
        self._go_on()
        return update

    def break_off(self) -> Update | None:
        """The rest of the pass is left out. Returns the partial update, if there is one."""
        self.tasks, self.progress.batches = Tasks(), 0
        return self._complete() if self._staged else None

    @property
    def open_leases(self) -> set[int]:
        staged = (lease for lease, _ in self._staged)
        return {lease.number for lease in (*self.tasks.out.values(), *staged)}

    def state(self) -> Progress:
        """A gradient that is staged is not yet in the model, so its records count as left."""
        staged = [own for lease, _ in self._staged for own in lease.ranges]
        self.progress.left = staged + self.tasks.left()
        return self.progress
