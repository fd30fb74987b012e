"""The record as several Tuners write it in turn: what has changed, and who owns each trial.

Each commit adds a row to the table `changes` for every trial that it touches. So a Tuner catches up
by reading only the rows after the last that it has seen. Nothing else reads the table, and a record
is whole without it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

from budwood.layout import Layout
from budwood.protocol.commands import Write, WriteTrial
from budwood.store.writer import RecordWriter

_CREATE_CHANGES = """
CREATE TABLE IF NOT EXISTS changes (id INTEGER PRIMARY KEY, trial INTEGER NOT NULL, owner TEXT)
"""
_ADD_CHANGE = "INSERT INTO changes VALUES (?, ?, ?)"
_READ_CHANGES = "SELECT id, trial, owner FROM changes WHERE id > ? ORDER BY id"


class Owners:
    """The *owner* of a running trial is the Tuner at whose death the trial is handed out again.

    A trial that a Tuner has left behind on closing has no owner.
    """

    def __init__(self) -> None:
        self._by_trial: dict[int, str] = {}
        self._trials_by_owner: dict[str, set[int]] = {}
        """The owner that has gone longest without being found alive comes first."""

    def of(self, trial_id: int) -> str | None:
        return self._by_trial.get(trial_id)

    def trials_of(self, owner: str) -> list[int]:
        return sorted(self._trials_by_owner.get(owner, ()))

    def set(self, trial_id: int, owner: str | None) -> None:
        earlier = self._by_trial.pop(trial_id, None)
        if earlier is not None:
            self._trials_by_owner[earlier].remove(trial_id)
            if not self._trials_by_owner[earlier]:
                del self._trials_by_owner[earlier]
        if owner is not None:
            self._by_trial[trial_id] = owner
            self._trials_by_owner.setdefault(owner, set()).add(trial_id)

    def orphans(self, is_alive: Callable[[str], bool], most_owners: int | None) -> Iterator[int]:
        """Yields the trials whose owner is dead, after a look at no more than `most_owners`."""
        for owner in list(islice(self._trials_by_owner, most_owners)):
            if is_alive(owner):
                self._trials_by_owner[owner] = self._trials_by_owner.pop(owner)
            else:
                yield from self.trials_of(owner)


class ChangesSeen:
    """How far one Tuner has read the table `changes`, and the owners that the rows have given."""

    def __init__(self) -> None:
        self.last_id = 0
        self.owners = Owners()


class SharedRecord(RecordWriter):
    """One Tuner's connection to the record. It is made and used during that Tuner's turns."""

    def __init__(self, layout: Layout, seen: ChangesSeen, *, uses_log: bool) -> None:
        super().__init__(layout, uses_log=uses_log, checks_all_pages=seen.last_id == 0)
        self._seen = seen
        self._touched: set[int] = set()

    def _prepare_record(self, uses_log: bool, checks_all_pages: bool) -> None:
        super()._prepare_record(uses_log, checks_all_pages)
        self._db.execute(_CREATE_CHANGES)

    def begin(self) -> list[int]:
        """Begin a transaction. Returns the ids of the trials that others have changed, in order."""
        self._db.execute("BEGIN IMMEDIATE")
        changed = set()
        for change_id, trial_id, owner in self._db.execute(_READ_CHANGES, (self._seen.last_id,)):
            self._seen.last_id = change_id
            self._seen.owners.set(trial_id, owner)
            changed.add(trial_id)
        self._trial_writer.forget(changed)
        return sorted(changed)

    def set_owner(self, trial_id: int, owner: str | None) -> None:
        self._seen.owners.set(trial_id, owner)
        self._touched.add(trial_id)

    def write(self, write: Write) -> None:
        super().write(write)
        if isinstance(write, WriteTrial):
            self._touched.add(write.trial.id)
            if write.trial.status != "running":
                self._seen.owners.set(write.trial.id, None)

    def commit(self) -> None:
        """End the transaction that `begin` has begun."""
        for trial_id in self._touched:
            self._seen.last_id += 1
            self._add(_ADD_CHANGE, (self._seen.last_id, trial_id, self._seen.owners.of(trial_id)))
        self._touched.clear()
        if self.has_changes:
            super().commit()
        else:
            self._db.rollback()

    def disconnect(self) -> None:
        """Close the connection, and leave the journal as it is. This needs no turn."""
        with self._resources:
            self.checkpoints.syncer.flush()
