"""Fetching the rows of a batch before the function asks for them.

A wrong guess costs only time: each real lookup is checked against the ids that were fetched.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from budwood.data.order import Order
from budwood.data.sources import Source
from budwood.strategies.parameter_server.messages import BatchJob
from budwood.strategies.parameter_server.shard.model_shard import Shard
from budwood.strategies.parameter_server.shard_client import PendingCall, ShardClient
from budwood.strategies.parameter_server.worker.id_fields import IdFields, places_of
from budwood.trial.batch_loop import Batch


class _FetchedRows:
    """Rows of several tables, which may still be on their way from the shards."""

    def __init__(self, shards: ShardClient, ids_by_table: dict[str, np.ndarray]) -> None:
        """The ids of each table are sorted and distinct."""
        self._shards = shards
        self._ids = ids_by_table
        self._indexes = {name: shards.split(ids) for name, ids in ids_by_table.items()}
        self._ids_by_shard: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
        for name, indexes in self._indexes.items():
            for shard, index in indexes.items():
                self._ids_by_shard[shard][name] = ids_by_table[name][index]
        args = {shard: (ids,) for shard, ids in self._ids_by_shard.items()}
        self._fetch = shards.start(Shard.fetch_rows, args)
        self._renewal: PendingCall[Any] | None = None

    def renew(self, version: int) -> None:
        """Ask for the rows that have changed, of each shard that was read before this version."""
        args = {
            shard: (self._ids_by_shard[shard], fetched.version, version)
            for shard, fetched in self._fetch.results().items()
            if fetched.version < version
        }
        if args:
            self._renewal = self._shards.start(Shard.fetch_changed_rows, args)

    def take(self, name: str, ids: np.ndarray) -> np.ndarray | None:
        """Returns the rows, or None if any of them was not fetched."""
        if name not in self._ids:
            return None
        if np.array_equal(ids, self._ids[name]):
            return self._rows_of(name)
        places = places_of(ids, self._ids[name])
        return None if places is None else self._rows_of(name).take(places, axis=0)

    def _rows_of(self, name: str) -> np.ndarray:
        fetched = self._fetch.results()
        if self._renewal is not None:
            for shard, changes in self._renewal.results().items():
                for table, (places, values) in changes.items():
                    fetched[shard].rows[table][places] = values
            self._renewal = None
        indexes = self._indexes[name]
        any_rows: np.ndarray = fetched[next(iter(indexes))].rows[name]
        if len(indexes) == 1:
            return any_rows
        rows = np.empty((len(self._ids[name]), any_rows.shape[1]), any_rows.dtype)
        for shard, index in indexes.items():
            rows[index] = fetched[shard].rows[name]
        return rows


class RowPrefetcher:
    """Answers the lookups of a batch with rows that were fetched during the batch before it.

    Those rows are never older than the version of the batch's lease.
    """

    def __init__(self, shards: ShardClient) -> None:
        self._shards = shards
        self._fields_by_data: dict[object, IdFields] = defaultdict(IdFields)
        self._fields = IdFields()
        self._batch: Batch | None = None
        self._current: _FetchedRows | None = None
        self._next: _FetchedRows | None = None
        self._next_positions: range | None = None
        self._asked: dict[str, list[np.ndarray]] = defaultdict(list)
        """The ids of each lookup in the open batch, by table."""
        self._has_missed = False

    def begin_loop(self, data_name: object) -> None:
        self._fields = self._fields_by_data[data_name]
        self._next = None

    def begin_batch(self, batch: Batch, job: BatchJob, version: int) -> None:
        self._batch = batch
        self._current = self._next if job.positions == [self._next_positions] else None
        self._next = None
        if self._current is not None:
            self._current.renew(version)

    def prefetch(self, job: BatchJob, source: Source, order: Order) -> None:
        """Begin to fetch the rows of the batch that is likely to come after the job's.

        A map-style data set is not read ahead, as that would run the user's code twice.
        """
        if job.upcoming is None or not self._fields or source.is_slow:
            return
        # A record that cannot be read is to fail its own batch, and not this one.
        with suppress(Exception):
            # The batch loads its data anew, since the loop's body may change the user's arrays.
            data = source.load(order.ids(job.epoch, job.upcoming))
            self._next = _FetchedRows(self._shards, self._fields.guess(data))
            self._next_positions = job.upcoming

    def lookup(self, name: str, ids: np.ndarray) -> np.ndarray | None:
        """Returns None if the caller must ask the shards."""
        if self._batch is None:
            return None
        self._asked[name].append(ids)
        loaded = self._batch._loaded
        if self._current is None and len(self._fields) > 1 and loaded:
            # Nothing was fetched ahead, but one round trip can still serve all the tables.
            data = next(reversed(loaded.values()))
            self._current = _FetchedRows(self._shards, self._fields.guess(data))
        rows = None if self._current is None else self._current.take(name, ids)
        self._has_missed |= rows is None
        return rows

    def end_batch(self) -> None:
        assert self._batch is not None
        if self._has_missed:
            self._fields.learn(list(self._batch._loaded.values()), self._asked)
        self._batch = None
        self._current = None
        self._asked.clear()
        self._has_missed = False
