"""Syncing to the disk in the background, and removing a checkpoint only after that.

A commit or a rename already survives any kill. This thread makes it survive a power cut too,
without making trials wait for the disk. Each round has three stages, whose order matters:

1. Sync the new checkpoints, so that the record on the disk will name only whole ones.
2. Sync the record, so that no power cut can bring back a state that names a released checkpoint.
3. Remove the checkpoints that had been released before the round began.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from budwood import files
from budwood.layout import Layout
from budwood.system.disk import flush_drive

_INTERVAL = 0.5
"""The seconds for which work is gathered before a round begins."""
_LINGER_SECONDS = 1.0
"""A released checkpoint stays this long, as a disk may confirm a sync while it still caches."""
_MAX_LINGERING_BYTES = 64 << 20
"""If more than this waits to be removed, the next round starts at once and removes all of it."""


class _Release(NamedTuple):
    """The size of a checkpoint that waits to be removed, and the time at which it was released."""

    size: int
    time: float


class Syncer:
    """Runs the rounds in a thread. After an error nothing more is removed, and `error` is set."""

    def __init__(self, layout: Layout, remove: Callable[[list[str]], list[str]]) -> None:
        """`remove` removes the checkpoints with the given ids, and returns those that are gone."""
        self._layout = layout
        self._remove = remove

        self._lock = threading.Lock()
        self._unsynced: list[str] = []
        self._released: dict[str, _Release] = {}
        self._released_bytes = 0

        self._has_work = threading.Event()
        self._is_urgent = threading.Event()
        self._is_flushing = False
        self._thread: threading.Thread | None = None

        self.synced: deque[str] = deque()
        """The ids of the checkpoints that have been synced, for the caller to take out."""
        self.removed: deque[str] = deque()
        """The ids of the checkpoints that have been removed, for the caller to take out."""
        self.error: OSError | None = None

    def sync_soon(self, checkpoint_ids: list[str]) -> None:
        """Have the next round sync these checkpoints, and then the record."""
        if checkpoint_ids:
            with self._lock:
                self._unsynced += checkpoint_ids
        self._wake()

    def remove_after_sync(self, checkpoint_id: str, size: int) -> None:
        """Have a checkpoint removed once the commit that released it is on the disk."""
        with self._lock:
            if checkpoint_id not in self._released:
                self._released[checkpoint_id] = _Release(size, time.monotonic())
                self._released_bytes += size
            if self._released_bytes > _MAX_LINGERING_BYTES:
                self._is_urgent.set()
        self._wake()

    def sync_checkpoints(self, checkpoint_ids: list[str]) -> None:
        """Sync these checkpoints in the caller's thread."""
        checkpoint_ids = self._layout.checkpoints_to_look_for(checkpoint_ids)
        # A checkpoint that is missing shows up as damaged when it is read.
        for checkpoint_id in checkpoint_ids:
            with suppress(FileNotFoundError):
                files.sync_tree(self._layout.checkpoint(checkpoint_id))
        if checkpoint_ids:
            with suppress(FileNotFoundError):
                files.sync_folder(self._layout.checkpoints)
                flush_drive(self._layout.checkpoints)

    def sync_new_record(self) -> None:
        """Sync the record, and the name of the run folder itself, in the caller's thread."""
        files.sync_folder(self._layout.root.parent)
        self._sync_record()

    def flush(self) -> None:
        """Finish all the work, and end the thread."""
        if self._thread is not None:
            self._is_flushing = True
            self._has_work.set()
            self._is_urgent.set()
            self._thread.join()
            self._thread = None
            self._is_flushing = False

    def _wake(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="budwood-sync", daemon=True)
            self._thread.start()
        if not self._has_work.is_set():  # Setting takes a lock, and this runs at every commit.
            self._has_work.set()

    def _work(self) -> None:
        is_last_round = False
        while not (is_last_round or self.error):
            self._has_work.wait()
            self._is_urgent.wait(_INTERVAL)
            self._has_work.clear()
            self._is_urgent.clear()
            is_last_round = self._is_flushing
            try:
                self._run_round(is_last_round)
            except OSError as error:
                self.error = error

    def _run_round(self, is_last: bool) -> None:
        # Both lists are taken at one moment, so that the successor of each checkpoint that this
        # round removes is synced by this round at the latest.
        with self._lock:
            to_sync = [name for name in self._unsynced if name not in self._released]
            self._unsynced = []
            removes_all = is_last or self._released_bytes > _MAX_LINGERING_BYTES
            to_remove = self._take_removable(removes_all)
        self.sync_checkpoints(to_sync)
        self._sync_record()
        self.synced.extend(to_sync)
        self.removed.extend(self._remove(to_remove))
        if self._released:
            self._has_work.set()

    def _take_removable(self, takes_all: bool) -> list[str]:
        """Take the released checkpoints that have lingered long enough off the list."""
        cutoff = time.monotonic() - _LINGER_SECONDS
        removable = [
            checkpoint_id
            for checkpoint_id, release in self._released.items()
            if takes_all or release.time < cutoff
        ]
        for checkpoint_id in removable:
            self._released_bytes -= self._released.pop(checkpoint_id).size
        return removable

    def _sync_record(self) -> None:
        # Only the write-ahead log is synced. The record's own file must not be opened here,
        # because closing it would drop SQLite's locks. Where there is no log, SQLite has synced
        # each commit itself.
        record = self._layout.record
        with suppress(FileNotFoundError):
            files.sync_file(record.with_name(f"{record.name}-wal"))
        files.sync_folder(self._layout.root)
        flush_drive(self._layout.root)
