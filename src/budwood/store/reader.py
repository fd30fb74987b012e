"""Reading the record."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import starmap
from typing import NamedTuple

import msgspec

from budwood import jsontext
from budwood.core.state import PastReport
from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.protocol.records import TrialRecord
from budwood.store import lock
from budwood.store.schema import (
    RunRecord,
    check_record_file,
    is_initialised,
    refuse_empty_record,
    storage_errors,
)
from budwood.store.trial_rows import read_trial
from budwood.system.disk import sqlite_uri
from budwood.wording import abridged

_MOST_RUNS_SHOWN = 20

_REPORTS = """
SELECT trial, attempt, step, metrics, step_seconds, total_seconds, timestamp, rank FROM reports
WHERE NOT superseded {} ORDER BY trial, attempt, sequence
"""


class ReportRow(msgspec.Struct, gc=False):
    """One row of the table `reports`. The fields are in the order of the query above."""

    trial: int
    attempt: int
    step: int
    metrics_json: str
    step_seconds: float
    total_seconds: float
    timestamp: float
    rank: int
    """The rank that reported, or `EVALUATIONS`; in that case, `step` is the model's version."""


class DecisionRow(NamedTuple):
    """One decision about a trial, from the table `decisions`."""

    step: int
    action: str
    reason: str


class Reader:
    """Runs the queries of the record on an open connection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def run(self) -> RunRecord | None:
        """Return the run's own row, or None if no driver has committed it yet."""
        row = self._connection.execute("SELECT body FROM run").fetchone()
        return msgspec.json.decode(row[0], type=RunRecord) if row else None

    def has_trials(self) -> bool:
        return self._connection.execute("SELECT 1 FROM trials").fetchone() is not None

    def trials(self) -> list[TrialRecord]:
        """Return every trial, so that a trial's id is its index in the list."""
        rows = self._connection.execute("SELECT * FROM trials ORDER BY id")
        return [read_trial(self._connection, *row[1:]) for row in rows]

    def trial(self, trial_id: int) -> TrialRecord:
        row = self._connection.execute("SELECT * FROM trials WHERE id = ?", (trial_id,)).fetchone()
        return read_trial(self._connection, *row[1:])

    def reports(self, trial: int | None = None) -> Iterator[ReportRow]:
        """Return the reports that make up the history of one trial or of all trials, in order."""
        if trial is None:
            rows = self._connection.execute(_REPORTS.format(""))
        else:
            rows = self._connection.execute(_REPORTS.format("AND trial = ?"), (trial,))
        return starmap(ReportRow, rows)

    def decisions(self, trial: int) -> list[DecisionRow]:
        """Return the decisions about a trial, oldest first."""
        query = "SELECT step, action, reason FROM decisions WHERE trial = ? ORDER BY id"
        return [DecisionRow(*row) for row in self._connection.execute(query, (trial,))]

    def past_reports(self) -> Iterator[PastReport]:
        """Yield the reports of each trial's leader, from which the core rebuilds its state."""
        for row in self.reports():
            if row.rank == 0:
                yield row.trial, row.step, jsontext.loads(row.metrics_json)

    def past_reports_after(self, trial: int, attempt: int, sequence: int) -> list[PastReport]:
        """Return those of one trial's `past_reports` that come after the given report."""
        query = _REPORTS.format("AND trial = ? AND (attempt, sequence) > (?, ?) AND rank = 0")
        rows = starmap(ReportRow, self._connection.execute(query, (trial, attempt, sequence)))
        return [(trial, row.step, jsontext.loads(row.metrics_json)) for row in rows]


def _runs_in(layout: Layout) -> str:
    """Returns a sentence that lists the runs directly inside the folder, or "" if it has none."""
    records = sorted(layout.root.glob(f"*/{layout.record.name}"))
    if not records:
        return ""
    listed = abridged((record.parent.name for record in records), _MOST_RUNS_SHOWN)
    return f". Choose one of the runs inside it: {listed}"


@contextmanager
def snapshot(layout: Layout) -> Iterator[Reader]:
    """Read the record as it is at one moment, whether or not a driver is writing to it."""
    with storage_errors(layout, "read"):
        check_record_file(layout)
    if not layout.record.is_file():
        problem = "is not a run folder" if layout.root.exists() else "does not exist"
        raise StorageError(f"there is no run at {layout.root}: it {problem}{_runs_in(layout)}")
    # Only a connection that may write can undo the half-written commit of a killed driver.
    mode = "rw" if os.access(layout.record, os.W_OK) else "ro"
    uri = sqlite_uri(layout.record, mode)
    with storage_errors(layout, "read"):
        connection = sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None)
        with closing(connection):
            connection.execute("PRAGMA query_only = ON")
            connection.execute("BEGIN")
            if not is_initialised(connection, layout):
                if not lock.is_held(layout):
                    refuse_empty_record(layout)
                raise StorageError(f"the run at {layout.root} has recorded nothing yet")
            yield Reader(connection)


def read_reports(layout: Layout, trial: int) -> list[ReportRow]:
    """Read one trial's reports from a fresh snapshot of the record."""
    with snapshot(layout) as reader:
        return list(reader.reports(trial))
