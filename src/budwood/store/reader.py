"""Reading the record."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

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

ReportRow = tuple[int, int, int, str, float, float, float, int]
"""Trial, attempt, step, metrics as JSON, step seconds, total seconds, timestamp, rank."""

_REPORTS = """
SELECT trial, attempt, step, metrics, step_seconds, total_seconds, timestamp, rank FROM reports
WHERE NOT superseded {} ORDER BY trial, attempt, sequence
"""


class Reader:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def run(self) -> RunRecord | None:
        row = self._connection.execute("SELECT body FROM run").fetchone()
        return msgspec.json.decode(row[0], type=RunRecord) if row else None

    def trials(self) -> list[TrialRecord]:
        decode = msgspec.json.Decoder(TrialRecord).decode
        rows = self._connection.execute("SELECT body FROM trials ORDER BY id")
        return [decode(body) for (body,) in rows]

    def reports(self, trial: int | None = None) -> Iterator[ReportRow]:
        """The reports that make up the histories, in order."""
        if trial is None:
            return self._connection.execute(_REPORTS.format(""))
        return self._connection.execute(_REPORTS.format("AND trial = ?"), (trial,))

    def decisions(self, trial: int) -> list[tuple[int, str, str]]:
        """The step, the action and the reason of each."""
        query = "SELECT step, action, reason FROM decisions WHERE trial = ? ORDER BY id"
        return self._connection.execute(query, (trial,)).fetchall()

    def past_reports(self) -> Iterator[PastReport]:
        return ((row[0], row[2], jsontext.loads(row[3])) for row in self.reports() if not row[-1])


@contextmanager
def snapshot(layout: Layout) -> Iterator[Reader]:
    """The record as it is at one moment, whether or not a driver is writing to it."""
    with storage_errors(layout, "read"):
        check_record_file(layout)
    if not layout.record.is_file():
        what = "is not a run folder" if layout.root.exists() else "does not exist"
        raise StorageError(f"there is no run at {layout.root}: it {what}")
    # Only a connection that may write can undo the half-written commit of a killed driver.
    mode = "rw" if os.access(layout.record, os.W_OK) else "ro"
    with storage_errors(layout, "read"):
        uri = f"{layout.record.as_uri()}?mode={mode}"
        with closing(
            sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None)
        ) as connection:
            connection.execute("PRAGMA query_only = ON")
            connection.execute("BEGIN")
            if not is_initialised(connection, layout):
                if not lock.is_held(layout):
                    refuse_empty_record(layout)
                raise StorageError(f"the run at {layout.root} has recorded nothing yet")
            yield Reader(connection)


def read_reports(layout: Layout, trial: int) -> list[ReportRow]:
    with snapshot(layout) as reader:
        return list(reader.reports(trial))
