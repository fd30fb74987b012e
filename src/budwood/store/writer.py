"""Writing the record, and the driver's hold on a run folder as the record's only writer."""

from __future__ import annotations

import os
import shutil
import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec

from budwood import jsontext
from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.protocol.commands import (
    Supersede,
    SupersedeLastReport,
    Write,
    WriteDecision,
    WriteReport,
    WriteTrial,
)
from budwood.protocol.records import TrialRecord
from budwood.store import lock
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
from budwood.store.trial_rows import TrialWriter
from budwood.system import file_systems

_encode = msgspec.json.Encoder().encode
_WRITE_RUN = "REPLACE INTO run VALUES (0, ?)"
_ADD_REPORT = "INSERT INTO reports VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0, ?)"
_ADD_DECISION = "INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?)"
_SUPERSEDE = """
UPDATE reports SET superseded = 1
WHERE trial = ? AND step >= ? AND rank >= 0 AND attempt < coalesce(?, attempt + 1)
"""
_SUPERSEDE_EVALUATIONS = """
UPDATE reports INDEXED BY evaluations SET superseded = 1
WHERE trial = ? AND step >= ? AND rank < 0 AND attempt < coalesce(?, attempt + 1)
"""
_SUPERSEDE_LAST_REPORT = """
UPDATE reports SET superseded = 1 WHERE (trial, attempt, sequence) = (
    SELECT trial, attempt, sequence FROM reports WHERE trial = ? AND rank = 0 AND NOT superseded
    ORDER BY attempt DESC, sequence DESC LIMIT 1
)
"""


class _StatementBatch(NamedTuple):
    """Consecutive changes that share an SQL statement, and so can be executed in one call."""

    statement: str
    rows: list[tuple[object, ...]]


def require_run_or_empty(layout: Layout) -> None:
    """Raise StorageError unless the folder is missing, is empty, or is a run that can go on."""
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
                "there: mount that storage, or remove the link to continue without the checkpoints"
            )
        check_record_file(layout)
        if root.is_dir() and not layout.record.exists():
            visible_names = {name for name in os.listdir(root) if not name.startswith(".")}
            names = visible_names - {layout.lock.name, layout.tuners.name}
            # Another process may have made the record just now.
            if names and layout.record.name not in names:
                raise StorageError(
                    f"{root} is not a run folder, and is not empty (it holds {min(names)!r}): "
                    "choose a new or empty folder"
                )


class RecordWriter:
    """Commits the core's changes to the record. The caller keeps other writers away.

    Args:
        uses_log: Use a write-ahead log, which is safe only on a local file system.
        checks_all_pages: Read the whole record first, and refuse it if it is damaged.
    """

    def __init__(self, layout: Layout, *, uses_log: bool, checks_all_pages: bool = True) -> None:
        self.layout = layout
        self._changed_trials: dict[int, TrialRecord] = {}
        self._batches: list[_StatementBatch] = []
        self._has_trials = False
        with storage_errors(layout, "write to"), ExitStack() as stack:
            self._db = sqlite3.connect(
                layout.record, timeout=60, isolation_level=None, check_same_thread=False
            )
            stack.callback(self._db.close)
            self._prepare_record(uses_log, checks_all_pages)
            self.checkpoints = CheckpointStore(layout, self._db)
            self._resources = stack.pop_all()
        self._trial_writer = TrialWriter(self._db)
        self.reader = Reader(self._db)

    def _prepare_record(self, uses_log: bool, checks_all_pages: bool) -> None:
        """Check the record, and only then change it: a refused record must stay as it was."""
        db = self._db
        db.execute("PRAGMA page_size = 2048")  # Each commit logs whole pages, so small is quick.
        db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync ends in the drive's cache.
        has_tables = is_initialised(db, self.layout)
        if has_tables:
            if checks_all_pages:
                self._require_intact_record()
            self._has_trials = db.execute("SELECT 1 FROM trials").fetchone() is not None
        if not self._has_trials:
            refuse_empty_record(self.layout)
        self._set_journal_mode(uses_log)
        if not has_tables:
            db.executescript(f"BEGIN; {TABLES} COMMIT;")
        self._migrate()
        self.layout.logs.mkdir(exist_ok=True)

    def _require_intact_record(self) -> None:
        (finding,) = self._db.execute("PRAGMA quick_check(1)").fetchone()
        if finding != "ok":
            on_one_line = " ".join(finding.split())
            raise unusable_record(self.layout, f"damaged ({on_one_line})")

    def _set_journal_mode(self, uses_log: bool) -> None:
        if uses_log:
            # In this mode a commit does not wait for the disk. The syncer syncs the log later.
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            # Folding the log into the record does wait for the disk, so it is done seldom.
            self._db.execute("PRAGMA wal_autocheckpoint = 4000")
        else:
            # A write-ahead log needs memory that all readers share, which hosts cannot have.
            self._db.execute("PRAGMA journal_mode = TRUNCATE")

    def _migrate(self) -> None:
        """Bring the record to the newest format, with one transaction for each format between."""
        (recorded_format,) = self._db.execute("PRAGMA user_version").fetchone()
        for version in range(recorded_format, FORMAT):
            self._db.executescript(
                f"BEGIN; {MIGRATIONS[version]} PRAGMA user_version = {version + 1}; COMMIT;"
            )

    def write_run(self, run: RunRecord) -> None:
        """Add the run's own row to the next commit."""
        self._add(_WRITE_RUN, (_encode(run).decode(),))

    def write(self, write: Write) -> None:
        """Add one of the core's changes to the next commit."""
        if isinstance(write, WriteTrial):
            self._changed_trials[write.trial.id] = write.trial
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
            self._add(_ADD_REPORT, row)
        elif isinstance(write, WriteDecision):
            self._add(_ADD_DECISION, (write.trial, write.step, write.action, write.reason))
        elif isinstance(write, Supersede):
            statement = _SUPERSEDE_EVALUATIONS if write.evaluations else _SUPERSEDE
            self._add(statement, (write.trial, write.from_step, write.before_attempt))
        elif isinstance(write, SupersedeLastReport):
            self._add(_SUPERSEDE_LAST_REPORT, (write.trial,))

    def _add(self, statement: str, row: tuple[object, ...]) -> None:
        if not self._batches or self._batches[-1].statement is not statement:
            self._batches.append(_StatementBatch(statement, []))
        self._batches[-1].rows.append(row)

    @property
    def has_changes(self) -> bool:
        return bool(self._changed_trials or self._batches)

    def commit(self) -> None:
        """Write all the changes in one transaction, which survives any kill from then on."""
        if not self.has_changes:
            return
        trials = list(self._changed_trials.values())
        batches = self._batches
        self._changed_trials = {}
        self._batches = []
        try:
            if not self._db.in_transaction:
                self._db.execute("BEGIN IMMEDIATE")
            for statement, rows in batches:
                self._db.executemany(statement, rows)
            self._trial_writer.write(trials)
            self.checkpoints.before_commit(trials)
            self._db.execute("COMMIT")
            self.checkpoints.after_commit()
            if trials and not self._has_trials:
                # The first trials are synced before any can save. Otherwise a power cut could
                # leave checkpoints beside an empty record, which the next driver would refuse.
                self._has_trials = True
                self.checkpoints.syncer.sync_new_record()
        except (sqlite3.Error, OSError):
            self._trial_writer.forget(trial.id for trial in trials)
            # Entering this context manager only after an error keeps it off the hot path.
            with storage_errors(self.layout, "write to"):
                raise

    def flush(self) -> None:
        """Wait until every commit is on the disk, and every released checkpoint is removed."""
        with storage_errors(self.layout, "write to"):
            self.checkpoints.flush()

    def close(self) -> None:
        """Flush, and let go of the record. Changes that were not committed are dropped."""
        with self._resources, suppress(sqlite3.Error):
            with suppress(StorageError):  # The next driver syncs and removes what is left.
                self.flush()
            self._db.rollback()
            # A record out of WAL mode is one file, and opens on a read-only disk too.
            self._db.execute("PRAGMA busy_timeout = 0")
            self._db.execute("PRAGMA journal_mode = DELETE")


class Store(RecordWriter):
    """The record's writer for a driver, which holds the lock of the run folder alone."""

    def __init__(self, layout: Layout) -> None:
        require_run_or_empty(layout)
        with storage_errors(layout, "write to"), ExitStack() as stack:
            layout.root.mkdir(parents=True, exist_ok=True)
            stack.callback(lock.acquire(layout).close)
            super().__init__(layout, uses_log=file_systems.is_local(layout.root))
            stack.enter_context(self._resources)
            self._resources = stack.pop_all()

    def tidy(self, trials: Sequence[TrialRecord]) -> list[str]:
        """Clear up after killed processes. Returns the places of checkpoints set aside."""
        with storage_errors(self.layout, "write to"):
            shutil.rmtree(self.layout.scratch, ignore_errors=True)
            self.take_resize()
            self.layout.stop.unlink(missing_ok=True)
            return self.checkpoints.clear_unknown(trials)

    def is_asked_to_stop(self) -> bool:
        """Tell whether `budwood stop` has been called for this run."""
        return os.path.exists(self.layout.stop)

    def take_resize(self) -> int | None:
        """Return the number of workers that `bw.resize` has asked for since the last call."""
        # The file is renamed before it is read, so that a newer request is not removed with it.
        taken = self.layout.resize.with_name(".resize")
        with suppress(FileNotFoundError, ValueError):
            try:
                return int(self.layout.resize.replace(taken).read_text())
            finally:
                taken.unlink()
        return None

    def discard(self, checkpoint_id: str) -> None:
        """Have a checkpoint removed. Call this only after the commit that released it."""
        self.checkpoints.discard(checkpoint_id)
