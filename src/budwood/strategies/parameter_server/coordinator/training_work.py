"""One call of `bw.batches` under a parameter server: which gradients make which update.

In async mode, each batch is one lease, and its gradient is an update by itself. In sync mode, a
batch is cut into several leases, and their gradients together are one update.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from budwood.data.order import Order
from budwood.data.position import Cursor, batch_part
from budwood.strategies.parameter_server.coordinator.task_queue import Lease, TaskQueue
from budwood.strategies.parameter_server.messages import BatchResult
from budwood.strategies.settings import ParameterServer

_BATCHES_IN_A_TASK = 16
_MOST_TASKS = 4096


@dataclass
class TrainingProgress:
    """How far the call has got. A checkpoint needs nothing else to go on with the call."""

    key: str
    """The data set's key in the data position."""
    order: Order
    batch_size: int
    later_batches: int
    """The number of the call's batches that come after the current pass."""
    cursor: Cursor
    """Where those later batches begin."""
    epoch: int = 0
    """The epoch of the current pass."""
    unfinished: list[range] = field(default_factory=list)
    """The positions that are left of the current pass. This is up to date only in a checkpoint."""
    next_index: int = 0
    """The index of the first batch that is not done."""
    done_early: set[int] = field(default_factory=set)
    """The indexes above `next_index` of the batches that are done."""
    drop_last: bool = False

    @property
    def batches_done(self) -> int:
        return self.next_index + len(self.done_early)

    def note_done(self, index: int) -> None:
        self.done_early.add(index)
        while self.next_index in self.done_early:
            self.done_early.remove(self.next_index)
            self.next_index += 1


class FinishedLease(NamedTuple):
    """A lease, and what the loop's body did with its samples."""

    lease: Lease
    result: BatchResult | None
    """This is None if the samples are skipped, because they kept failing."""


Update = list[FinishedLease]
"""The leases of one batch."""


class TrainingWork:
    """Leases the batches of one call, and collects the workers' results into updates.

    A pass is finished before the next begins, so only the last batch of a pass can be smaller.
    """

    def __init__(self, progress: TrainingProgress, settings: ParameterServer) -> None:
        self.progress = progress
        self.tasks = TaskQueue(progress.unfinished)
        self._settings = settings
        self._is_sync = settings.mode == "sync"
        self._staged: Update = []
        """The results that are in the next update so far."""
        self._missing_sizes: Counter[int] = Counter()
        """In sync mode, the number of gradients of each size that the next update still lacks."""
        self._begin_update()

    @property
    def is_over(self) -> bool:
        return self.tasks.free_count == 0 and not self.tasks.all_leases and not self._staged

    @property
    def open_leases(self) -> set[int]:
        """The numbers of the leases whose gradients may yet be in an update."""
        leased = {lease.number for lease in self.tasks.all_leases}
        return leased | {staged.lease.number for staged in self._staged}

    def progress_to_save(self) -> TrainingProgress:
        """A gradient that is staged is not in the model yet, so its samples count as unfinished."""
        staged = [positions for each in self._staged for positions in each.lease.ranges]
        self.progress.unfinished = staged + self.tasks.unfinished()
        return self.progress

    # Planning.

    def _begin_update(self) -> None:
        if self.is_over and self.progress.later_batches > 0:
            self._begin_pass()
        if self._is_sync:
            batch_size = self.progress.batch_size
            length = min(self.tasks.free_count, batch_size)
            count = self._settings.gradients
            slices = [batch_part(length, n, count, batch_size=batch_size) for n in range(count)]
            sizes = [samples.stop - samples.start for samples in slices]
            self._missing_sizes = Counter(size for size in sizes if size > 0)

    def _begin_pass(self) -> None:
        """Queue the positions from the cursor to the end of the epoch or of the call."""
        progress = self.progress
        cursor, end_of_pass = progress.cursor.rest_of_pass(
            progress.batch_size, progress.order.length, progress.drop_last
        )
        start = cursor.offset
        stop = min(start + progress.later_batches * progress.batch_size, end_of_pass)
        progress.epoch = cursor.epoch
        progress.later_batches -= math.ceil((stop - start) / progress.batch_size)
        progress.cursor = cursor.after(stop - start, end_of_pass)
        edges = [start, *self._task_edges_between(start, stop), stop]
        self.tasks.add(range(first, end) for first, end in pairwise(edges))

    def _task_edges_between(self, start: int, stop: int) -> list[int]:
        progress = self.progress
        task_size = self._settings.task_size
        if task_size is None:
            has_several_blocks = len(progress.order.edges) > 2
            if has_several_blocks:
                # With a task for each block, only one worker has to read that block.
                block_starts = progress.order.blocks(progress.epoch).starts
                return [position for position in block_starts if start < position < stop]
            task_size = max(_BATCHES_IN_A_TASK * progress.batch_size, stop // _MOST_TASKS)
        return list(range(start + task_size, stop, task_size))

    # Leasing.

    def lease(self, worker: int, now: float, *, is_ahead: bool = False) -> Lease | None:
        """Returns None if there is nothing for the worker to do at present."""
        if self._is_sync:
            size = self._size_in_sync_mode(worker)
            batch_index = self.progress.next_index
        else:
            size = min(self.tasks.free_count, self.progress.batch_size)
            batch_index = self._first_free_batch_index()
        if not 0 < size <= self.tasks.free_count:
            return None
        lease = self.tasks.lease(worker, size, now, is_ahead=is_ahead)
        lease.batch_index = batch_index
        return lease

    def may_lease_ahead(self, trainers: int) -> bool:
        """Whether one of so many workers may be leased a batch while it is at work on another.

        That lets each gradient fall behind by up to twice as many versions.
        """
        settings = self._settings
        if self._is_sync or settings.staleness_lr:
            return False
        if settings.max_staleness is None:
            if trainers == 1:
                return False  # A lone worker equals a plain loop, unless the user allows otherwise.
        elif settings.max_staleness < 2 * trainers - 1:
            return False
        # The last batches of a pass are left for the workers that come free first.
        return self.tasks.free_count > (trainers - 1) * self.progress.batch_size

    def upcoming(self, lease: Lease, trainers: int) -> range | None:
        """Returns the positions for which the lease's worker should fetch rows ahead, if any."""
        if self._is_sync or trainers == 1 or self.may_lease_ahead(trainers):
            return self.tasks.likely_after(lease)
        return None  # By the worker's next lease, the other workers will have changed too much.

    def _size_in_sync_mode(self, worker: int) -> int:
        """A worker that would have no part in the update is a backup for a slower worker."""
        leased_sizes = Counter(lease.size for lease in self.tasks.leases.values())
        unleased_sizes = self._missing_sizes - leased_sizes
        if unleased_sizes:
            return max(unleased_sizes)
        if any(staged.lease.worker == worker for staged in self._staged):
            return 0
        return max(self._missing_sizes, default=0)

    def _first_free_batch_index(self) -> int:
        leased = {lease.batch_index for lease in self.tasks.all_leases}
        index = self.progress.next_index
        while index in leased or index in self.progress.done_early:
            index += 1
        return index

    @property
    def place_of_newest_lease(self) -> int:
        """The number of leases of the same update that came before the newest lease."""
        if not self._is_sync:
            return 0
        return len(self._staged) + len(self.tasks.leases) - 1

    # Taking results.

    def has_room_for(self, lease: Lease) -> bool:
        """Returns whether the next update lacks a gradient of the lease's size."""
        return not self._is_sync or self._missing_sizes[lease.size] > 0

    def accepts(self, lease: Lease, version: int) -> bool:
        """Returns whether the lease's gradient may be applied to this version of the model."""
        max_staleness = self._settings.max_staleness
        is_too_stale = max_staleness is not None and version - lease.version > max_staleness
        return self.has_room_for(lease) and not is_too_stale

    def stage(self, lease: Lease, result: BatchResult | None) -> Update | None:
        """Take an accepted result. Returns the update, if the result completes it."""
        self._staged.append(FinishedLease(lease, result))
        if self._is_sync:
            self._missing_sizes -= Counter([lease.size])
        if self._missing_sizes:
            return None
        return self._complete_update()

    def break_off(self) -> Update | None:
        """Leave the rest of the call out. Returns the partial update, if there is one."""
        self.tasks = TaskQueue()
        self.progress.later_batches = 0
        if not self._staged:
            return None
        return self._complete_update()

    def _complete_update(self) -> Update:
        update = self._staged
        self._staged = []
        if self._is_sync:
            # The gradients that the other workers are still computing will be stale.
            for worker in list(self.tasks.leases):
                self.tasks.revoke(worker)
        self.progress.note_done(update[0].lease.batch_index)
        self._begin_update()
        return update
