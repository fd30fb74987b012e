"""One server's rows of every `Embedding`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from budwood.strategies.parameter_server.shard.held_version import HeldRows, SavedRows
from budwood.tables.table import SparseGradient, Table, TableSpec


class _TableUpdate(NamedTuple):
    """A committed update of a table's rows that has not been applied yet."""

    name: str
    gradient: SparseGradient
    lr: float


class ShardTables:
    """Holds a shard's part of each table. Every read sees all the updates that were committed.

    Other processes call the public methods through a `ShardClient`.

    Attributes:
        number: The number of the shard.
        shard_count: The number of shards over which the rows of a table are spread.
        watchers: Each is called with a table's name and some ids, just before an update creates,
            changes or evicts the rows of those ids.
    """

    def __init__(self, specs: Mapping[str, TableSpec], number: int, shard_count: int) -> None:
        self.number = number
        self.shard_count = shard_count
        self.watchers: list[Callable[[str, np.ndarray], None]] = []
        self._tables = {name: Table(spec, shard_count) for name, spec in specs.items()}
        self._deferred_updates: list[_TableUpdate] = []
        self._held: dict[int, HeldRows] = {}

    @property
    def dims(self) -> dict[str, int]:
        """The number of values in a row of each table."""
        return {name: table.spec.dim for name, table in self._tables.items()}

    def lookup(self, name: str, ids: np.ndarray, held_version: int | None) -> np.ndarray:
        """Returns rows of a table, in the held or else the current version."""
        self.apply_deferred_updates()
        values = self._tables[name].lookup(ids)
        if held_version in self._held:
            self._held[held_version].roll_back(name, ids, values)
        return values

    # Updating.

    def defer_update(self, name: str, gradient: SparseGradient, lr: float) -> None:
        """Take a committed update. It is put off until the workers are answered, or a read."""
        self._deferred_updates.append(_TableUpdate(name, gradient, lr))

    def apply_deferred_updates(self) -> None:
        updates = self._deferred_updates
        self._deferred_updates = []
        for name, (ids, gradient), lr in updates:
            self._tables[name].update(ids, gradient, lr, partial(self._before_change, name))

    def _before_change(self, name: str, ids: np.ndarray) -> None:
        for held in self._held.values():
            held.keep_rows(name, self._tables[name], ids)
        for watcher in self.watchers:
            watcher(name, ids)

    # Holding versions for monitors.

    def hold(self, version: int) -> None:
        """Keep the current rows readable, as this version, until they are released."""
        self.apply_deferred_updates()
        self._held[version] = HeldRows(self._tables)

    def release(self, version: int) -> None:
        del self._held[version]

    def save_held(self, version: int) -> SavedRows:
        self.apply_deferred_updates()
        return self._held[version].to_saved()

    def restore_held(self, version: int, saved: SavedRows) -> None:
        self.apply_deferred_updates()
        self._held[version] = HeldRows.from_saved(saved, self._tables)

    # Saving and loading the rows.

    def count_updates(self, name: str) -> int:
        self.apply_deferred_updates()
        return self._tables[name].updates

    def count_entries(self, name: str, section: str) -> int:
        self.apply_deferred_updates()
        return self._tables[name].sections[section].count

    def read_entries(self, name: str, section: str, field: str, places: slice) -> np.ndarray:
        self.apply_deferred_updates()
        return self._tables[name].sections[section].read(field, places)

    def clear_table(self, name: str, spec: TableSpec, updates: int) -> None:
        self._tables[name] = Table(spec, self.shard_count, updates)

    def add_entries(self, name: str, section: str, entries: dict[str, np.ndarray]) -> None:
        self._tables[name].sections[section].add(**entries)
