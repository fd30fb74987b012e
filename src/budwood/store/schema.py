"""The record's tables and version, and opening it."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.protocol.goal import Goal
from budwood.protocol.records import COPIED_IN

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"BUDW")

_CHECKPOINTS = """
CREATE TABLE checkpoints (id TEXT PRIMARY KEY, is_synced INTEGER NOT NULL) WITHOUT ROWID;
"""
"""Each checkpoint that a trial has named, from then until its folder has been removed."""

MIGRATIONS = {1: _CHECKPOINTS}
"""For each older format, the statements that lead to the next format."""

TABLES = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE run (id INTEGER PRIMARY KEY CHECK (id = 0), body TEXT NOT NULL);
CREATE TABLE trials (id INTEGER PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE reports (
    trial INTEGER, attempt INTEGER, sequence INTEGER,
    step INTEGER NOT NULL, metrics TEXT NOT NULL,
    step_seconds REAL NOT NULL, total_seconds REAL NOT NULL, timestamp REAL NOT NULL,
    superseded INTEGER NOT NULL DEFAULT 0, rank INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (trial, attempt, sequence)
) WITHOUT ROWID;
CREATE TABLE decisions (
    id INTEGER PRIMARY KEY, trial INTEGER, step INTEGER, action TEXT NOT NULL, reason TEXT NOT NULL
);
{_CHECKPOINTS}
"""


class RunRecord(msgspec.Struct):
    """The one row of the table `run`."""

    kind: str
    """What made it: "tune", "train" or "Tuner"."""
    goal: Goal
    seed: int
    space: dict[str, str]
    code: str
    """A fingerprint of the function."""
    created: float
    seconds: float = 0
    """How long its drivers have run, in all."""
    ending: str | None = None
    reason: str | None = None
    workers: tuple[int, int] = (1, 1)
    """The sizes that the last driver's trials could have."""
    time_spent: dict[str, float] = {}
    """Seconds by activity, summed over the workers."""
    remote: str | None = None
    """The run's own folder under its `checkpoint_url`."""


@contextmanager
def storage_errors(layout: Layout, doing: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
        if _shows_damage(error):
            raise unusable_record(layout, f"damaged ({error})") from error
        raise StorageError(f"cannot {doing} the run at {layout.root}: {error}") from error


def _shows_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The higher bits only add detail.
    is_corrupt = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    return is_corrupt or isinstance(error, msgspec.DecodeError)


def _has_checkpoints(layout: Layout) -> bool:
    """Whether trials have saved anything, which they do only once the record holds them."""
    names = os.listdir(layout.checkpoints) if layout.checkpoints.is_dir() else []
    return any(not name.startswith((COPIED_IN, ".")) for name in names)


def unusable_record(layout: Layout, condition: str) -> StorageError:
    advice = "choose a new path"
    if layout.checkpoints.is_dir():
        advice += f" and give one of the folders in {layout.checkpoints} as start_from"
    return StorageError(
        f"the record {layout.record} is {condition}. No checkpoint was removed. Put back a copy "
        f"of the record, together with its -wal file if it had one; or else {advice}"
    )


def refuse_empty_record(layout: Layout) -> None:
    """Call this when the record holds no trial. That is harmless only if there is no checkpoint."""
    if _has_checkpoints(layout):
        raise unusable_record(layout, "empty, although the run has checkpoints")


def check_record_file(layout: Layout) -> None:
    """Call this before SQLite opens the record: it deletes the log beside a file of no bytes."""
    if not layout.record.exists():
        if _has_checkpoints(layout) and layout.lock.exists():
            raise unusable_record(layout, "missing, although the run has checkpoints")
    elif layout.record.stat().st_size == 0:
        refuse_empty_record(layout)


def is_initialised(connection: sqlite3.Connection, layout: Layout) -> bool:
    """False for a record whose first driver was killed before it wrote anything."""

    def pragma(name: str) -> Any:
        return connection.execute(f"PRAGMA {name}").fetchone()[0]

    if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        return False
    if pragma("application_id") != APPLICATION_ID:
        raise StorageError(f"{layout.root} is not a run: {layout.record.name} is not Budwood's")
    if (version := pragma("user_version")) > FORMAT:
        raise StorageError(
            f"the run at {layout.root} has format {version}, and this Budwood reads up to "
            f"{FORMAT}: upgrade Budwood"
        )
    return True
