"""An earlier version of a shard, which is kept readable while a monitor scores it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

import numpy as np

from budwood.tables.rules import SGD
from budwood.tables.table import Table

SavedRows = dict[str, Sequence[np.ndarray]]
"""For each table, the ids of the rows that have changed since, and those rows' old values."""


class SavedVersion(TypedDict):
    """A held version, of one shard or of the whole model. The keys are the format on disk."""

    tensors: dict[str, np.ndarray]
    rows: SavedRows


class HeldRows:
    """The tables of a held version. It stores only the rows that have been changed since."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        # The old rows are never trained, so they get the update rule that needs no state.
        self._old_rows = {
            name: Table(replace(table.spec, rule=SGD())) for name, table in tables.items()
        }

    @classmethod
    def from_saved(cls, saved: SavedRows, tables: Mapping[str, Table]) -> HeldRows:
        held = cls(tables)
        for name, (ids, values) in saved.items():
            held._old_rows[name].add(ids, values)
        return held

    def to_saved(self) -> SavedRows:
        rows: SavedRows = {}
        for name, old_rows in self._old_rows.items():
            fields = old_rows.dump()
            rows[name] = (fields["ids"], fields["weight"])
        return rows

    def keep_rows(self, name: str, table: Table, ids: np.ndarray) -> None:
        """These rows of the table are about to change. Copy those that have not changed before."""
        old_rows = self._old_rows[name]
        new_ids = ids[old_rows.find(ids) < 0]
        old_rows.add(new_ids, table.lookup(new_ids))

    def roll_back(self, name: str, ids: np.ndarray, values: np.ndarray) -> None:
        """Change the current `values` of a table's rows, in place, into those of this version."""
        old_rows = self._old_rows[name]
        changed = np.flatnonzero(old_rows.find(ids) >= 0)
        values[changed] = old_rows.lookup(ids[changed])
