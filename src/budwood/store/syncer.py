"""Syncing to the disk in the background, and removing a checkpoint only after that.

A commit or a rename already survives any kill. This thread makes it survive a power cut too,
without making trials wait for the disk. Each round syncs the new checkpoints, then the record, and
only then removes the checkpoints that the record had let go of before the round began.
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

_INTERVAL = 0.5
_LINGER_SECONDS = 1.0
"""Seconds that a released checkpoint stays, as a disk may confirm a sync while it still caches."""
_MAX_LINGERING_BYTES = 64 << 20
"""Bytes. If more than this waits to be removed, the next round starts at once and removes all."""


class _Released(NamedTuple):
    size: int
    since: float


class Syncer:
    """Owns the thread. After an error it removes nothing more, and `error` holds the cause."""

    def __init__(self, layout: Layout, remove: Callable[[list[str]], list[str]]) -> None:
        """`remove` removes the checkpoints with these ids, and returns those that are gone."""
        self._layout = layout
        self._remove = remove
        self._lock = threading.Lock()
        self._new: list[str] = []
        self._released: dict[str, _Released] = {}
        self._released_bytes = 0
        self._has_work = threading.Event()
        self._is_urgent = threading.Event()
        self._is_flushing = False
        self._thread: threading.Thread | None = None
        self.synced: deque[str] = deque()
        self.removed: deque[str] = deque()
        """The ids of the checkpoints that have been dealt with, for the caller to take out."""
        self.error: OSError | None = None

    def sync_soon(self, checkpoint_ids: list[str]) -> None:
        """Sync these checkpoints, and then the record."""
        if checkpoint_ids:
            with self._lock:
                self._new += checkpoint_ids
        self._wake()

    def remove_after_sync(self, checkpoint_id: str, size: int) -> None:
        with self._lock:
            if checkpoint_id not in self._released:
                self._released[checkpoint_id] = _Released(size, time.monotonic())
                self._released_bytes += size
            if self._released_bytes > _MAX_LINGERING_BYTES:
                self._is_urgent.set()
        self._wake()

    def sync_checkpoint(self, checkpoint_id: str) -> None:
        """Sync one checkpoint in the caller's thread."""
        # One that is missing is found out as damage. With a URL, most are not here at all.
        with suppress(FileNotFoundError):
            files.sync_tree(self._layout.checkpoint(checkpoint_id))
            files.sync_folder(self._layout.checkpoints)

    def sync_new_record(self) -> None:
        """Sync the record, and the run folder itself, in the caller's thread."""
        self._sync_record()
        files.sync_folder(self._layout.root.parent)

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
        if not self._has_work.is_set():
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
                self._round(is_last_round)
            except OSError as error:
                self.error = error

    def _round(self, is_last: bool) -> None:
        with self._lock:
            new = [checkpoint for checkpoint in self._new if checkpoint not in self._released]
            self._new = []
            due = self._take_due(is_last or self._released_bytes > _MAX_LINGERING_BYTES)
        for checkpoint_id in new:
            self.sync_checkpoint(checkpoint_id)
        self._sync_record()
        self.synced.extend(new)
        self.removed.extend(self._remove(due))
        if self._released:
            self._has_work.set()

    def _take_due(self, everything: bool) -> list[str]:
        before = time.monotonic() - _LINGER_SECONDS
        due = [name for name, own in self._released.items() if everything or own.since < before]
        for checkpoint_id in due:
            self._released_bytes -= self._released.pop(checkpoint_id).size
        return due

    def _sync_record(self) -> None:
        # The record's own file must not be opened here: closing it would drop SQLite's locks.
        # With no write-ahead log, SQLite has synced each commit itself.
        record = self._layout.record
        with suppress(FileNotFoundError):
            files.sync_file(record.with_name(f"{record.name}-wal"))
        files.sync_folder(self._layout.root)
