"""The weights that one unbroken process would have, after the updates that a ledger lists.

This shares no code with the tables, apart from the hash that assigns shards and breaks ties.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from budwood.tables.index import hash64, shard_of
from simulator.servers.model import MOMENTUM, RATE_DECAY, id_of, target_of

_ROW_BYTES = 16
"""A row has one weight and one velocity, in float64."""


@dataclass
class _Entry:
    """A row, or an id that waits for one."""

    last_update: int = 0
    count: int = 0
    weight: float = 0
    velocity: float = 0


class _Shard:
    """One server's rows. Ages count only the updates that reach this server."""

    def __init__(self, limits, shard_count):
        self.rows = {}
        self._waiting = defaultdict(_Entry)
        self._limits = limits
        self._shard_count = shard_count
        self._updates = 0

    def update(self, gradients, lr):
        self._updates += 1
        for key, gradient in gradients.items():
            if key in self.rows or self._count_and_admit(key):
                row = self.rows.setdefault(key, _Entry())
                row.last_update = self._updates
                row.velocity = MOMENTUM * row.velocity + gradient
                row.weight -= lr * row.velocity
        self._evict(self.rows, self._limits.max_rows(_ROW_BYTES))
        self._evict(self._waiting, self._limits.max_waiting_ids)

    def _count_and_admit(self, key):
        entry = self._waiting[key]
        entry.count += 1
        entry.last_update = self._updates
        if entry.count < self._limits.min_count:
            return False
        del self._waiting[key]
        return True

    def _evict(self, entries, capacity):
        max_age = self._limits.max_age
        for key, entry in list(entries.items()):
            if max_age is not None and self._updates - entry.last_update >= max_age:
                del entries[key]
        if capacity is None or len(entries) <= capacity // self._shard_count:
            return
        hashes = dict(zip(entries, hash64(np.array(list(entries))).tolist(), strict=True))
        oldest_first = sorted(entries, key=lambda key: (entries[key].last_update, hashes[key]))
        for key in oldest_first[: len(entries) - capacity // self._shard_count]:
            del entries[key]


def residuals_of(function, predictions, records):
    """In async mode the gradient ignores the weights, as it may see any mix of their versions."""
    if function.strategy.mode == "async":
        return -target_of(records)
    return predictions - target_of(records)


class Reference:
    """Makes the ledger's updates one after another, each as one batch."""

    def __init__(self, function, lr, ledger):
        self.bias = 0
        self._velocity = 0
        self._function = function
        servers = function.strategy.servers
        self._shards = [_Shard(function.limits, servers) for _ in range(servers)]
        ids = id_of(np.arange(function.records))
        self._shard_of = dict(zip(ids.tolist(), shard_of(ids, servers).tolist(), strict=True))
        for version in range(1, ledger.latest_version + 1):
            epochs, records = np.nonzero(ledger.version == version)
            assert len(set(epochs)) == 1, f"the update {version} has records of the epochs {epochs}"
            self._update(records, lr * RATE_DECAY ** epochs[0])

    @property
    def rows(self):
        return {key: row.weight for shard in self._shards for key, row in shard.rows.items()}

    def predict(self, ids):
        rows = self.rows
        return np.array([rows.get(key, 0) for key in ids.tolist()]) + self.bias

    def _update(self, records, lr):
        ids = id_of(records)
        terms = residuals_of(self._function, self.predict(ids), records) / len(records)
        gradients_by_shard = defaultdict(lambda: defaultdict(float))
        for key, term in zip(ids.tolist(), terms.tolist(), strict=True):
            gradients_by_shard[self._shard_of[key]][key] += term
        for shard, gradients in gradients_by_shard.items():
            self._shards[shard].update(gradients, lr)
        self._velocity = MOMENTUM * self._velocity + terms.sum()
        self.bias -= lr * self._velocity
