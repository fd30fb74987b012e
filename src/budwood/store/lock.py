"""The lock that allows only one driver in a run folder.

The lock is an empty SQLite database held in an exclusive transaction. The system drops the lock
when its holder dies, forked children do not inherit it, and it works wherever the record does.
"""

from __future__ import annotations

import sqlite3

from budwood.errors import StorageError
from budwood.layout import Layout

_WAIT_SECONDS = 0.5
"""A driver waits this long for the lock, which `is_held` may be reading for a moment."""


def acquire(layout: Layout) -> sqlite3.Connection:
    """Take the lock, and hold it until the returned connection is closed."""
    connection = sqlite3.connect(
        layout.lock, timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False
    )
    try:
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        connection.close()
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        raise StorageError(
            f"another driver is running the run at {layout.root}: wait for it or stop it, "
            "or choose another path. bw.load can read it meanwhile"
        ) from None
    return connection


def is_held(layout: Layout) -> bool:
    """Tell whether a driver is running in the folder."""
    try:
        connection = sqlite3.connect(f"{layout.lock.as_uri()}?mode=ro", uri=True, timeout=0)
    except sqlite3.OperationalError:
        return False
    try:
        connection.execute("SELECT 1 FROM sqlite_master")
    except sqlite3.OperationalError as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
    finally:
        connection.close()
    return False
