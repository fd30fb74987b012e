"""The record's tables and version, and the checks that a record can be trusted."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.protocol.goal import Goal
from budwood.protocol.records import COPIED_IN, ObjectRecord
from budwood.space.limits import Limits

FORMAT = 3
APPLICATION_ID = int.from_bytes(b"BUDW")

_CHECKPOINTS_TABLE = """
CREATE TABLE checkpoints (id TEXT PRIMARY KEY, is_synced INTEGER NOT NULL) WITHOUT ROWID;
"""
"""Lists each checkpoint from when a trial first names it until its folder has been removed."""

_SPLIT_TRIALS = """
ALTER TABLE trials ADD COLUMN is_split INTEGER NOT NULL DEFAULT 0;
CREATE TABLE attempts (
    trial INTEGER, number INTEGER, body TEXT NOT NULL, PRIMARY KEY (trial, number)
) WITHOUT ROWID;
CREATE TABLE notes (trial INTEGER PRIMARY KEY, body TEXT NOT NULL);
"""
"""Holds what would make a trial's row large. `trial_rows.py` explains these tables."""

_EVALUATIONS_INDEX = "CREATE INDEX evaluations ON reports (trial, step) WHERE rank < 0;"
"""Each new attempt gives up the later results of monitors, and must not read all the reports."""

MIGRATIONS = {1: _CHECKPOINTS_TABLE, 2: _SPLIT_TRIALS + _EVALUATIONS_INDEX}
"""The statements that bring a record to the next format, by the format that it has."""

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
{_CHECKPOINTS_TABLE}
{_SPLIT_TRIALS}
{_EVALUATIONS_INDEX}
"""


class RunRecord(msgspec.Struct):
    """The one row of the table `run`."""

    kind: str
    """The call that made the run: "tune", "train" or "Tuner"."""
    goal: Goal
    seed: int
    space: dict[str, str]
    """The text of each parameter's distribution, by the parameter's name."""
    code: str
    """The function's fingerprint, for as long as nothing else is known of the first revision."""
    created: float
    seconds: float = 0
    """The time for which the run's drivers have run, in all."""
    ending: str | None = None
    reason: str | None = None
    workers: tuple[int, int] = (1, 1)
    """The fewest and the most workers that a trial of the last driver could have."""
    time_spent: dict[str, float] = {}
    """The seconds spent on each activity, summed over the workers."""
    remote: str | None = None
    """The run's own folder under its `checkpoint_url`."""
    revisions: list[dict[str, str]] = []
    """For each revision from the first on, the digests of its code and data by their names."""
    revision: int = 1
    """The number of the revision that the last driver ran."""
    record_files: dict[str, list[str]] = {}
    """The paths that trials have given to `bw.records`, by their name in `revisions`."""
    objects: dict[str, ObjectRecord] | None = None
    """Each object that the space has ever held, by name. Older runs have kept only the names."""
    limits: dict[str, Limits] = {}
    """The ends of the ranges in the last call's space, by the names in a configuration."""
    needs_length: bool = False
    """The last call's scheduler does nothing unless it knows the length of a trial."""
    may_return: bool = False
    """The last call has a `max_steps`, and its function has a statement that returns a value."""
    confirms: bool = False
    """The last call was given `confirm`."""
    steps_are_epochs: bool = True
    """Lightning has one step to an epoch, as in the first release. It is False in newer runs."""
    options: dict[str, str] = {}
    """The text of the last call's main options, by name. Older runs have recorded none."""


@contextmanager
def storage_errors(layout: Layout, action: str) -> Iterator[None]:
    """Turn errors of SQLite and of the system into "cannot `action` the run at ..."."""
    try:
        yield
    except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
        if _shows_damage(error):
            raise unusable_record(layout, f"damaged ({error})") from error
        raise StorageError(f"cannot {action} the run at {layout.root}: {error}") from error


def _shows_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The higher bits only add detail.
    is_corrupt = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    return is_corrupt or isinstance(error, msgspec.DecodeError)


def _has_checkpoints(layout: Layout) -> bool:
    """Tell whether any trial has saved, which a trial does only once the record holds it."""
    if not layout.checkpoints.is_dir():
        return False
    names = os.listdir(layout.checkpoints)
    return any(not name.startswith((COPIED_IN, ".")) for name in names)


def unusable_record(layout: Layout, condition: str) -> StorageError:
    """Make the error for a record that is damaged, empty or missing, with the ways to recover."""
    advice = "choose a new path"
    if layout.checkpoints.is_dir():
        advice += f" and give one of the folders in {layout.checkpoints} as start_from"
    return StorageError(
        f"the record {layout.record} is {condition}. No checkpoint was removed. Put back a copy "
        f"of the record, together with its -wal file if it had one; or else {advice}"
    )


def refuse_empty_record(layout: Layout) -> None:
    """Raise if the run has checkpoints. Call this when the record holds no trial.

    Such a record has lost its content, and a driver that trusted it would start the run anew.
    """
    if _has_checkpoints(layout):
        raise unusable_record(layout, "empty, although the run has checkpoints")


def check_record_file(layout: Layout) -> None:
    """Raise if the record's file is missing or empty although the run has checkpoints.

    Call this before SQLite opens the record. SQLite deletes the write-ahead log beside a file of no
    bytes, and the user needs that log to recover.
    """
    if not layout.record.exists():
        if _has_checkpoints(layout) and layout.lock.exists():
            raise unusable_record(layout, "missing, although the run has checkpoints")
    elif layout.record.stat().st_size == 0:
        refuse_empty_record(layout)


def is_initialised(connection: sqlite3.Connection, layout: Layout) -> bool:
    """Tell whether the record has its tables, and raise if it is foreign or too new to read.

    The tables are lacking if the first driver was killed before it wrote anything.
    """

    def pragma(name: str) -> Any:
        return connection.execute(f"PRAGMA {name}").fetchone()[0]

    if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        return False
    if pragma("application_id") != APPLICATION_ID:
        raise StorageError(f"{layout.root} is not a run: {layout.record.name} is not Budwood's")
    version = pragma("user_version")
    if version > FORMAT:
        raise StorageError(
            f"the run at {layout.root} has format {version}, and this Budwood reads up to "
            f"{FORMAT}: upgrade Budwood"
        )
    return True
