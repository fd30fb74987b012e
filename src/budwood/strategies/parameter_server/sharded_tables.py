"""What stands in for an `Embedding`'s table once its rows are on the shards."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from budwood.checkpoints.streamed import StreamedTensor
from budwood.errors import UnsupportedByParameterServer
from budwood.strategies.parameter_server.shard.shard_tables import ShardTables
from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.tables.loading import latest_update, pieces_to_load
from budwood.tables.table import TableSpec


class ShardedTable:
    """A table whose rows are on the shards. The coordinator saves and loads it in pieces."""

    def __init__(self, name: str, spec: TableSpec, shards: ShardClient) -> None:
        self.spec = spec
        self._name = name
        self._shards = shards

    def __reduce__(self) -> NoReturn:
        self._refuse("cannot be copied or pickled")

    def _refuse(self, problem: str) -> NoReturn:
        raise UnsupportedByParameterServer(
            f"the Embedding {self._name} {problem}",
            "its rows are on the servers. The trial's checkpoints have them",
        )

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        return self._lookup(ids, held_version=None)

    def _lookup(self, ids: np.ndarray, held_version: int | None) -> np.ndarray:
        indexes = self._shards.split(ids)
        args = {shard: (self._name, ids[index], held_version) for shard, index in indexes.items()}
        rows_by_shard = self._shards.call(ShardTables.lookup, args)
        if len(rows_by_shard) == 1:
            (rows,) = rows_by_shard.values()
            return rows
        rows = np.empty((len(ids), self.spec.dim), self.spec.dtype)
        for shard, index in indexes.items():
            rows[index] = rows_by_shard[shard]
        return rows

    def update(self, ids: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        self._refuse("is updated by an optimizer that bw.steps was not given")

    def dump(self) -> dict[str, Any]:
        """Returns tensors that fetch their rows only while they are written to a checkpoint."""
        tensors = {}
        for section, section_spec in self.spec.sections().items():
            counts = self._shards.call_all(ShardTables.count_entries, self._name, section)
            for field, (shape, dtype) in section_spec.fields.items():
                pieces = partial(self._fetch_pieces, section, field, counts)
                tensors[section + field] = StreamedTensor((sum(counts), *shape), dtype, pieces)
        return tensors

    def _fetch_pieces(self, section: str, field: str, counts: list[int]) -> Iterator[np.ndarray]:
        for shard, count in enumerate(counts):
            lag = self._lag_of(shard) if field == "last_update" else 0
            for piece in self.spec.pieces(count):
                args = (self._name, section, field, piece)
                values = self._shards.call_one(shard, ShardTables.read_entries, *args)
                yield values + lag if lag else values

    def _lag_of(self, shard: int) -> int:
        """A shard counts only the updates that reach it, but a saved table has one count for all.

        Adding the difference to the numbers of a shard's updates keeps the ages of its entries.
        """
        updates = self._shards.call_all(ShardTables.count_updates, self._name)
        return max(updates) - updates[shard]

    def load(self, spec: TableSpec, *_: Any, **saved: Any) -> None:
        self.spec = spec
        self._shards.call_all(ShardTables.clear_table, self._name, spec, latest_update(saved))
        for section, entries in pieces_to_load(spec, saved):
            args = {
                shard: (self._name, section, {key: each[index] for key, each in entries.items()})
                for shard, index in self._shards.split(entries["ids"]).items()
            }
            self._shards.call(ShardTables.add_entries, args)
