"""The driver's hold on a run folder: the only writer of its record."""

from __future__ import annotations

import os
import re
import shutil
import sqlite3
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from budwood import jsontext
from budwood.checkpoints.remote import Remote
from budwood.core.commands import Supersede, Write, WriteDecision, WriteReport, WriteTrial
from budwood.core.model import TrialRecord
from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.store import lock
from budwood.store.reader import Reader
from budwood.store.schema import TABLES, RunRecord, is_initialised, storage_errors
from budwood.store.syncer import Syncer

if TYPE_CHECKING:
    from concurrent.futures import Executor

_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs|cifs|smb|lustre|gpfs|ceph|beegfs|fuse|9p|afs|weka|panfs|pvfs"
)
_encode = msgspec.json.Encoder().encode
_RUN = "REPLACE INTO run VALUES (0, ?)"
_TRIAL = "REPLACE INTO trials VALUES (?, ?)"
_REPORT = "INSERT INTO reports VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0, ?)"
_DECISION = "INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?)"
_SUPERSEDE = "UPDATE reports SET superseded = 1 WHERE trial = ? AND step >= ? AND (rank < 0) = ?"


def file_system(path: Path) -> str:
    """The type of the file system that holds `path`."""
    if sys.platform == "linux":
        with open("/proc/self/mounts", errors="replace") as table:
            mounts = {row[1].replace("\\040", " "): row[2] for row in map(str.split, table)}
    else:
        import psutil

        mounts = {disk.mountpoint: disk.fstype for disk in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((mounts[str(up)] for up in (path, *path.parents) if str(up) in mounts), "")


def require_run_or_empty(layout: Layout) -> None:
    root = layout.root
    with storage_errors(layout, "open"):
        if root.exists() and not root.is_dir():
            raise StorageError(f"{root} is a file, not a run folder: choose another path")
        for path in (root, layout.record):
            if path.exists() and not os.access(path, os.W_OK):
                raise StorageError(
                    f"{path} is read-only. bw.load can read the run; to continue it, copy the "
                    "folder to a place that can be written"
                )
        if root.is_dir() and not layout.record.exists():
            names = [n for n in os.listdir(root) if n != layout.lock.name and not n.startswith(".")]
            if names:
                raise StorageError(
                    f"{root} is not a run folder, and is not empty (it holds {min(names)!r}): "
                    "choose a new or empty folder"
                )


class Store:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._trials: dict[int, TrialRecord] = {}
        self._rows: list[tuple[str, list[tuple[object, ...]]]] = []
        self._known: set[str] = set()
        """The checkpoints that the record refers to."""
        self._remote: tuple[Remote, Executor] | None = None
        require_run_or_empty(layout)
        with storage_errors(layout, "write to"), ExitStack() as stack:
            layout.root.mkdir(parents=True, exist_ok=True)
            stack.callback(lock.acquire(layout).close)
            self._db = sqlite3.connect(
                layout.record, timeout=60, isolation_level=None, check_same_thread=False
            )
            stack.callback(self._db.close)
            self._prepare()
            self._held = stack.pop_all()
        self._syncer = Syncer(layout.record.with_name(f"{layout.record.name}-wal"))
        self.reader = Reader(self._db)

    def _prepare(self) -> None:
        self._db.execute("PRAGMA page_size = 2048")  # Each commit logs a few whole pages.
        initialised = is_initialised(self._db, self.layout)
        if _NETWORK_FILE_SYSTEM.search(file_system(self.layout.root)):
            # WAL needs memory that is shared by every reader, which hosts cannot have.
            self._db.execute("PRAGMA journal_mode = TRUNCATE")
        else:
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            self._db.execute("PRAGMA wal_autocheckpoint = 4000")
        if not initialised:
            self._db.executescript(f"BEGIN; {TABLES} COMMIT;")
        self.layout.logs.mkdir(exist_ok=True)

    def use_remote(self, url: str, is_new: bool) -> None:
        from concurrent.futures import ThreadPoolExecutor

        remote = Remote(url)
        remote.create() if is_new else remote.require_mark()
        self._remote = remote, self._held.enter_context(ThreadPoolExecutor(4, "budwood-remote"))
        self.layout.remote = url

    def tidy(self, trials: list[TrialRecord]) -> None:
        """Remove what killed processes left: checkpoints that never made it into the record."""
        self._known = {c.id for t in trials for c in (*t.checkpoints, t.origin) if c is not None}
        shutil.rmtree(self.layout.scratch, ignore_errors=True)
        self.take_resize()
        self.layout.stop.unlink(missing_ok=True)
        names = os.listdir(self.layout.checkpoints) if self.layout.checkpoints.is_dir() else []
        for name in {*names, *(self._remote[0].ids() if self._remote else ())} - self._known:
            self.discard(name)

    def is_asked_to_stop(self) -> bool:
        return os.path.exists(self.layout.stop)

    def take_resize(self) -> int | None:
        """The number of workers that has been asked for since the last call."""
        taken = self.layout.resize.with_name(".resize")
        with suppress(FileNotFoundError, ValueError):
            try:
                return int(self.layout.resize.replace(taken).read_text())
            finally:
                taken.unlink()
        return None

    def discard(self, checkpoint_id: str) -> None:
        self._known.discard(checkpoint_id)
        shutil.rmtree(self.layout.checkpoint(checkpoint_id), ignore_errors=True)
        if self._remote is not None:
            remote, threads = self._remote
            threads.submit(remote.remove, checkpoint_id)

    def write_run(self, run: RunRecord) -> None:
        self._add(_RUN, (_encode(run).decode(),))

    def write(self, write: Write) -> None:
        """Add to the next commit."""
        if isinstance(write, WriteTrial):
            self._trials[write.trial.id] = write.trial
        elif isinstance(write, WriteReport):
            report = write.report
            row = (
                write.trial,
                write.attempt,
                write.sequence,
                report.step,
                jsontext.dumps(report.metrics),
                report.step_seconds,
                report.total_seconds,
                report.timestamp,
                write.rank,
            )
            self._add(_REPORT, row)
        elif isinstance(write, WriteDecision):
            self._add(_DECISION, (write.trial, write.step, write.action, write.reason))
        elif isinstance(write, Supersede):
            self._add(_SUPERSEDE, (write.trial, write.from_step, write.evaluations))

    def _add(self, statement: str, row: tuple[object, ...]) -> None:
        if not self._rows or self._rows[-1][0] is not statement:
            self._rows.append((statement, []))
        self._rows[-1][1].append(row)

    @property
    def has_changes(self) -> bool:
        return bool(self._trials or self._rows)

    def commit(self) -> None:
        if not self.has_changes:
            return
        execute, new = self._db.execute, []
        trials, self._trials, rows, self._rows = self._trials, {}, self._rows, []
        try:
            execute("BEGIN IMMEDIATE")
            for statement, group in rows:
                self._db.executemany(statement, group)
            for trial in trials.values():
                execute(_TRIAL, (trial.id, _encode(trial).decode()))
                for checkpoint in (*trial.checkpoints, trial.origin):
                    if checkpoint and checkpoint.committed and checkpoint.id not in self._known:
                        self._known.add(checkpoint.id)
                        new.append(self.layout.checkpoint(checkpoint.id))
            execute("COMMIT")
            if self._syncer.error:
                raise self._syncer.error
        except (sqlite3.Error, OSError):
            with storage_errors(self.layout, "write to"):
                raise
        self._syncer.soon(*new)

    def close(self) -> None:
        """Whatever was not committed is dropped."""
        self._syncer.close()
        with self._held, suppress(sqlite3.Error):
            self._db.rollback()
            # A record out of WAL mode is one file, and opens on a read-only disk too.
            self._db.execute("PRAGMA busy_timeout = 0")
            self._db.execute("PRAGMA journal_mode = DELETE")
