"""A trial as rows of the record.

A trial's row is written anew at each of its steps, so the row must stay small. Most trials fit into
that one row. A trial with many attempts, many processes or long notes is *split*: its attempts and
its notes are in tables of their own, where only the ones that have changed are written.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple

from budwood.protocol.records import Attempt, Note, TrialRecord

_MOST_ATTEMPTS_IN_THE_ROW = 4
_MOST_PROCESSES_IN_THE_ROW = 16
_MOST_CHARACTERS_OF_NOTES_IN_THE_ROW = 1000

_encode = msgspec.json.Encoder().encode
_decode_trial = msgspec.json.Decoder(TrialRecord).decode
_decode_attempt = msgspec.json.Decoder(Attempt).decode
_decode_notes = msgspec.json.Decoder(tuple[Note, ...]).decode

_WRITE_TRIAL = "REPLACE INTO trials VALUES (?, ?, ?)"
_WRITE_ATTEMPT = "REPLACE INTO attempts VALUES (?, ?, ?)"
_WRITE_NOTES = "REPLACE INTO notes VALUES (?, ?)"


class _Written(NamedTuple):
    """What the tables hold of a split trial. The core never changes these objects in place."""

    attempts: tuple[Attempt, ...] = ()
    notes: tuple[Note, ...] | None = None


class TrialWriter:
    """Writes trials inside the caller's transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._written: dict[int, _Written] = {}

    def write(self, trials: Iterable[TrialRecord]) -> None:
        rows = []
        for trial in trials:
            is_split = trial.id in self._written or _is_large(trial)
            in_the_row = self._write_attempts_and_notes(trial) if is_split else trial
            rows.append((trial.id, _encode(in_the_row).decode(), int(is_split)))
        self._db.executemany(_WRITE_TRIAL, rows)

    def _write_attempts_and_notes(self, trial: TrialRecord) -> TrialRecord:
        """Returns the rest of the trial."""
        written = self._written.get(trial.id, _Written())
        if trial.attempts is not written.attempts:
            # Only a trial's last attempt ever changes.
            for attempt in trial.attempts[max(len(written.attempts) - 1, 0) :]:
                row = trial.id, attempt.number, _encode(attempt).decode()
                self._db.execute(_WRITE_ATTEMPT, row)
        if trial.notes is not written.notes:
            self._db.execute(_WRITE_NOTES, (trial.id, _encode(trial.notes).decode()))
        self._written[trial.id] = _Written(trial.attempts, trial.notes)

        rest = TrialRecord(*astuple(trial))
        rest.attempts = ()
        rest.notes = ()
        return rest

    def forget(self, trial_ids: Iterable[int]) -> None:
        """The tables may hold something else of these trials than was last written here."""
        for trial_id in trial_ids:
            self._written.pop(trial_id, None)


def _is_large(trial: TrialRecord) -> bool:
    if len(trial.attempts) > _MOST_ATTEMPTS_IN_THE_ROW:
        return True
    for attempt in trial.attempts:
        if len(attempt.members) > _MOST_PROCESSES_IN_THE_ROW:
            return True
    characters = 0
    for note in trial.notes:
        characters += len(note.name) + len(note.value)
    return characters > _MOST_CHARACTERS_OF_NOTES_IN_THE_ROW


def read_trial(db: sqlite3.Connection, body: str, is_split: bool = False) -> TrialRecord:
    """Returns the trial of a row. Before format 3, a row has no column `is_split`."""
    trial = _decode_trial(body)
    if is_split:
        rows = db.execute("SELECT body FROM attempts WHERE trial = ? ORDER BY number", (trial.id,))
        trial.attempts = tuple(_decode_attempt(attempt) for (attempt,) in rows)
        for (notes,) in db.execute("SELECT body FROM notes WHERE trial = ?", (trial.id,)):
            trial.notes = _decode_notes(notes)
    return trial
