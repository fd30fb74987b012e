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
        spec = self.spec
        row_counts = self._shards.call_all(ShardTables.count_rows, self._name)

        def streamed(field: str, row_shape: tuple[int, ...], dtype: str) -> StreamedTensor:
            pieces = partial(self._fetch_pieces, field, row_counts)
            return StreamedTensor((sum(row_counts), *row_shape), dtype, pieces)

        return {
            "ids": streamed("ids", (), "int64"),
            "weight": streamed("weight", (spec.dim,), spec.dtype),
            "state": streamed("state", (spec.rule.width(spec.dim),), spec.dtype),
        }

    def _fetch_pieces(self, field: str, row_counts: list[int]) -> Iterator[np.ndarray]:
        for shard, row_count in enumerate(row_counts):
            for piece in self.spec.pieces(row_count):
                yield self._shards.call_one(shard, ShardTables.read_rows, self._name, field, piece)

    def load(self, spec: TableSpec, ids: Any, weight: Any, state: Any = None) -> None:
        self.spec = spec
        self._shards.call_all(ShardTables.clear_table, self._name, spec)
        arrays = (ids, weight) if state is None else (ids, weight, state)
        for piece in spec.pieces(len(ids)):
            args = {
                shard: (self._name, *(array[piece][index] for array in arrays))
                for shard, index in self._shards.split(ids[piece]).items()
            }
            self._shards.call(ShardTables.add_rows, args)
