"""Flushing to the disk in the background.

A commit or a rename already survives any kill. This thread makes it survive a power cut too,
without making trials wait for the disk.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

_INTERVAL = 0.5


def _sync(path: Path) -> None:
    # Retention may have removed it already, and some systems cannot sync a folder.
    with suppress(FileNotFoundError, PermissionError, IsADirectoryError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Syncer:
    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._folders: deque[Path] = deque()
        self._wanted = threading.Event()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self.error: OSError | None = None

    def soon(self, *checkpoints: Path) -> None:
        """Sync these, and then the record's journal."""
        self._folders.extend(checkpoints)
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="budwood-sync", daemon=True)
            self._thread.start()
        if not self._wanted.is_set():
            self._wanted.set()

    def close(self) -> None:
        self._closing.set()
        self._wanted.set()
        if self._thread is not None:
            self._thread.join()

    def _work(self) -> None:
        while not self._closing.is_set():
            self._wanted.wait()
            self._closing.wait(_INTERVAL)
            self._wanted.clear()
            self._sync_all()
        self._sync_all()

    def _sync_all(self) -> None:
        try:
            for _ in range(len(self._folders)):
                folder = self._folders.popleft()
                for parent, _, names in os.walk(folder):
                    for path in (*(Path(parent, name) for name in names), Path(parent)):
                        _sync(path)
                _sync(folder.parent)
            _sync(self._journal)
        except OSError as error:
            self.error = error
