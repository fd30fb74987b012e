"""The locks that show who is at work in a run folder: one driver, or any number of Tuners.

A lock is an empty SQLite database held in a transaction. The system drops the lock when its holder
dies, forked children do not inherit it, and it works wherever the record does.

A driver holds the folder's lock alone. Tuners hold it together, and each has its own lock too.
"""

from __future__ import annotations

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.system.disk import sqlite_uri

_WAIT_SECONDS = 0.5
"""A driver waits this long for the lock, which `is_held` may be reading for a moment."""
_READ = "SELECT 1 FROM sqlite_master"
_WAYS_TO_SHARE = (
    "To let independent processes share one search, as in a Slurm array, use bw.Tuner in all of "
    "them (docs/guides/ask-and-tell.md). To spread one call over many machines, use "
    'backend="mpi" or "ray" (docs/reference/clusters.md)'
)


def _try_to_take(path: Path, *statements: str, timeout: float) -> sqlite3.Connection | None:
    """Returns the connection that holds the lock, or None if another connection is in the way."""
    connection = sqlite3.connect(
        path, timeout=timeout, isolation_level=None, check_same_thread=False
    )
    try:
        connection.execute("PRAGMA journal_mode = OFF")
        for statement in statements:
            connection.execute(statement)
    except sqlite3.OperationalError as error:
        connection.close()
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return None
    return connection


def acquire(layout: Layout) -> sqlite3.Connection:
    """Take the folder's lock for a driver, and hold it until the returned connection is closed."""
    connection = _try_to_take(layout.lock, "BEGIN EXCLUSIVE", timeout=_WAIT_SECONDS)
    if connection is None:
        holder = "a bw.Tuner has open" if _has_tuner(layout) else "another driver is running"
        raise StorageError(
            f"{holder} the run at {layout.root}: wait for it or stop it, or choose another path. "
            f"bw.load can read it meanwhile. {_WAYS_TO_SHARE}"
        )
    return connection


def acquire_shared(layout: Layout) -> sqlite3.Connection:
    """Take the folder's lock together with the other Tuners, until the connection is closed."""
    # A driver that is about to be refused is in the way for as long as it waits.
    connection = _try_to_take(layout.lock, "BEGIN", _READ, timeout=3 * _WAIT_SECONDS)
    if connection is None:
        raise StorageError(
            f"a driver is running the run at {layout.root}: wait for it or stop it, or choose "
            f"another path. bw.load can read it meanwhile. {_WAYS_TO_SHARE}"
        )
    return connection


def acquire_own(layout: Layout, name: str) -> sqlite3.Connection:
    """Make a Tuner's own lock, and hold it until the returned connection is closed."""
    connection = _try_to_take(layout.tuners / name, "BEGIN EXCLUSIVE", timeout=30)
    if connection is None:
        raise StorageError(f"cannot lock the new file {layout.tuners / name}")
    return connection


def is_locked(path: Path) -> bool:
    """Tell whether a process holds this lock alone. Raises if that cannot be found out."""
    try:
        connection = sqlite3.connect(sqlite_uri(path, "ro"), uri=True, timeout=0)
        with closing(connection):
            connection.execute(_READ)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            return True
        if path.exists():
            raise
    return False


def tuner_names(layout: Layout) -> list[str]:
    """Returns the names of the Tuners' own locks. A killed Tuner leaves its file behind."""
    try:
        return [name for name in os.listdir(layout.tuners) if name.endswith(".tuner")]
    except FileNotFoundError:
        return []


def is_held(layout: Layout) -> bool:
    """Tell whether a driver is running in the folder, or a Tuner has it open."""
    try:
        return is_locked(layout.lock) or _has_tuner(layout)
    except (sqlite3.OperationalError, OSError):
        return False


def _has_tuner(layout: Layout) -> bool:
    return any(is_locked(layout.tuners / name) for name in tuner_names(layout))
