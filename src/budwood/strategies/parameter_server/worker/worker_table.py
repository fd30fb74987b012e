"""What stands in for an `Embedding`'s table on a worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.strategies.parameter_server.sharded_tables import ShardedTable
from budwood.strategies.parameter_server.worker.row_prefetcher import RowPrefetcher
from budwood.tables.table import TableSpec


class WorkerTable(ShardedTable):
    """A sharded table on a worker, which may look rows up but never has the whole table."""

    def __init__(
        self,
        name: str,
        spec: TableSpec,
        shards: ShardClient,
        prefetcher: RowPrefetcher,
        held_version: Callable[[], int | None],
    ) -> None:
        """`held_version` returns the version that the worker scores for a monitor, if any."""
        super().__init__(name, spec, shards)
        self._prefetcher = prefetcher
        self._held_version = held_version

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        rows = self._prefetcher.lookup(self._name, ids)
        return self._lookup(ids, self._held_version()) if rows is None else rows

    def dump(self) -> NoReturn:
        self._refuse("has no state_dict on a worker")

    def load(self, spec: TableSpec, ids: Any, weight: Any, state: Any = None) -> NoReturn:
        self._refuse("cannot be loaded below bw.steps")
