"""The driver's hold on a run folder: the only writer of its record."""

from __future__ import annotations

import os
import shutil
import sqlite3
from contextlib import ExitStack, suppress

import msgspec

from budwood import jsontext
from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.protocol.commands import Supersede, Write, WriteDecision, WriteReport, WriteTrial
from budwood.protocol.records import TrialRecord
from budwood.store import file_systems, lock
from budwood.store.checkpoints import CheckpointStore
from budwood.store.reader import Reader
from budwood.store.schema import (
    FORMAT,
    MIGRATIONS,
    TABLES,
    RunRecord,
    check_record_file,
    is_initialised,
    refuse_empty_record,
    storage_errors,
    unusable_record,
)

_encode = msgspec.json.Encoder().encode
_RUN = "REPLACE INTO run VALUES (0, ?)"
_TRIAL = "REPLACE INTO trials VALUES (?, ?)"
_REPORT = "INSERT INTO reports VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0, ?)"
_DECISION = "INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?)"
_SUPERSEDE = """
UPDATE reports SET superseded = 1
WHERE trial = ? AND step >= ? AND (rank < 0) = ? AND attempt < coalesce(?, attempt + 1)
"""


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
        if layout.checkpoints.is_symlink() and not layout.checkpoints.exists():
            raise StorageError(
                f"{layout.checkpoints} is a link to {layout.checkpoints.readlink()}, which is not "
                "there: mount that storage, or remove the link to go on without the checkpoints"
            )
        check_record_file(layout)
        if root.is_dir() and not layout.record.exists():
            names = [n for n in os.listdir(root) if n != layout.lock.name and not n.startswith(".")]
            if names:
                raise StorageError(
                    f"{root} is not a run folder, and is not empty (it holds {min(names)!r}): "
                    "choose a new or empty folder"
                )


class Store:
    """Holds the lock of a run folder, and commits the core's changes to the record."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._trials: dict[int, TrialRecord] = {}
        self._rows: list[tuple[str, list[tuple[object, ...]]]] = []
        require_run_or_empty(layout)
        with storage_errors(layout, "write to"), ExitStack() as stack:
            layout.root.mkdir(parents=True, exist_ok=True)
            stack.callback(lock.acquire(layout).close)
            self._db = sqlite3.connect(
                layout.record, timeout=60, isolation_level=None, check_same_thread=False
            )
            stack.callback(self._db.close)
            self._prepare()
            self.checkpoints = CheckpointStore(layout, self._db, stack.enter_context(ExitStack()))
            self._held = stack.pop_all()
        self.reader = Reader(self._db)

    def _prepare(self) -> None:
        db = self._db
        db.execute("PRAGMA page_size = 2048")  # Each commit logs a few whole pages.
        initialised = is_initialised(db, self.layout)
        if initialised and (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise unusable_record(self.layout, f"damaged ({' '.join(verdict.split())})")
        self._has_trials = initialised and bool(db.execute("SELECT 1 FROM trials").fetchone())
        if not self._has_trials:
            refuse_empty_record(self.layout)
        if file_systems.is_local(self.layout.root):
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA wal_autocheckpoint = 4000")
        else:
            # WAL needs memory that is shared by every reader, which hosts cannot have.
            db.execute("PRAGMA journal_mode = TRUNCATE")
        if not initialised:
            db.executescript(f"BEGIN; {TABLES} COMMIT;")
        for old in range(db.execute("PRAGMA user_version").fetchone()[0], FORMAT):
            db.executescript(f"BEGIN; {MIGRATIONS[old]} PRAGMA user_version = {old + 1}; COMMIT;")
        self.layout.logs.mkdir(exist_ok=True)

    def tidy(self, trials: list[TrialRecord]) -> list[str]:
        """Clear up after killed processes. Returns the checkpoints that were set aside."""
        with storage_errors(self.layout, "write to"):
            shutil.rmtree(self.layout.scratch, ignore_errors=True)
            self.take_resize()
            self.layout.stop.unlink(missing_ok=True)
            return self.checkpoints.clear_unknown(trials)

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
        """Call this after the commit in which the last trial let go of the checkpoint."""
        self.checkpoints.discard(checkpoint_id)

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
            self._add(
                _SUPERSEDE, (write.trial, write.from_step, write.evaluations, write.before_attempt)
            )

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
        trials = list(self._trials.values())
        rows = self._rows
        self._trials = {}
        self._rows = []
        try:
            self._db.execute("BEGIN IMMEDIATE")
            for statement, group in rows:
                self._db.executemany(statement, group)
            for trial in trials:
                self._db.execute(_TRIAL, (trial.id, _encode(trial).decode()))
            self.checkpoints.before_commit(trials)
            self._db.execute("COMMIT")
            self.checkpoints.after_commit()
            if trials and not self._has_trials:
                # From here on, not even a power cut leaves checkpoints beside an empty record.
                self._has_trials = True
                self.checkpoints.syncer.sync_new_record()
        except (sqlite3.Error, OSError):
            with storage_errors(self.layout, "write to"):
                raise

    def flush(self) -> None:
        """Return once all that was committed is on the disk, and all that was let go is removed."""
        with storage_errors(self.layout, "write to"):
            self.checkpoints.flush()

    def close(self) -> None:
        """Whatever was not committed is dropped."""
        with self._held, suppress(sqlite3.Error):
            with suppress(StorageError):  # The next driver syncs and removes what is left.
                self.flush()
            self._db.rollback()
            # A record out of WAL mode is one file, and opens on a read-only disk too.
            self._db.execute("PRAGMA busy_timeout = 0")
            self._db.execute("PRAGMA journal_mode = DELETE")
