"""An earlier version of a shard, which is kept readable while a monitor scores it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from budwood.tables.section import Field, Section, SectionSpec
from budwood.tables.table import Table, TableSpec

SavedRows = dict[str, Sequence[np.ndarray]]
"""For each table, the ids of the rows that have changed since, and those rows' old values."""


class SavedVersion(TypedDict):
    """A held version, of one shard or of the whole model. The keys are the format on disk."""

    tensors: dict[str, np.ndarray]
    rows: SavedRows


class HeldRows:
    """The tables of a held version. It stores only the rows that have been changed since."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._old_rows = {name: _section_for_values(table.spec) for name, table in tables.items()}

    @classmethod
    def from_saved(cls, saved: SavedRows, tables: Mapping[str, Table]) -> HeldRows:
        held = cls(tables)
        for name, (ids, values) in saved.items():
            held._old_rows[name].add(ids, weight=values)
        return held

    def to_saved(self) -> SavedRows:
        return {
            name: (old_rows.read("ids", slice(None)), old_rows.read("weight", slice(None)))
            for name, old_rows in self._old_rows.items()
        }

    def keep_rows(self, name: str, table: Table, ids: np.ndarray) -> None:
        """These rows are about to change or to go. Copy those that have not changed before."""
        old_rows = self._old_rows[name]
        new_ids = ids[old_rows.find(ids) < 0]
        old_rows.add(new_ids, weight=table.rows_of(new_ids))

    def roll_back(self, name: str, ids: np.ndarray, values: np.ndarray) -> None:
        """Change the current `values` of a table's rows, in place, into those of this version."""
        old_rows = self._old_rows[name]
        places = old_rows.find(ids)
        changed = np.flatnonzero(places >= 0)
        values[changed] = old_rows.take("weight", places[changed])


def _section_for_values(spec: TableSpec) -> Section:
    """Old rows are never trained and never evicted, so they need no state and have no limit."""
    fields = {"ids": Field((), "int64"), "weight": Field((spec.dim,), spec.dtype)}
    return Section(SectionSpec(fields, capacity=None))
