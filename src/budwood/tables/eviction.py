"""The order in which a table evicts its entries: the least recently updated first.

Entries of the same update go by the hash of their ids. So the order depends neither on where the
entries are in memory, nor on which shard holds them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from budwood.tables.index import hash64

_QUEUED_FRACTION = 8
"""One search through all entries queues at least one in so many of them."""


class Stamps(NamedTuple):
    """Some ids, each with the number of the last update that touched it."""

    ids: np.ndarray
    last_update: np.ndarray

    @property
    def size(self) -> int:
        return len(self.ids)

    def at(self, index: np.ndarray | slice) -> Stamps:
        return Stamps(self.ids[index], self.last_update[index])

    def are_oldest(self, count: int) -> np.ndarray:
        """Return a mask of the `count` entries that are evicted first. `count` is at least 1."""
        if count >= self.size:
            return np.ones(self.size, bool)
        boundary = np.partition(self.last_update, count - 1)[count - 1]
        mask: np.ndarray = self.last_update < boundary
        tied = np.flatnonzero(self.last_update == boundary)
        lacking = count - np.count_nonzero(mask)
        mask[tied[np.argpartition(hash64(self.ids[tied]), lacking - 1)[:lacking]]] = True
        return mask

    def oldest(self, count: int) -> Stamps:
        """Return a copy of the `count` entries that are evicted first, in that order."""
        chosen = self.at(np.flatnonzero(self.are_oldest(count)))
        return chosen.at(np.lexsort((hash64(chosen.ids), chosen.last_update)))


class EvictionQueue:
    """The entries that are next to be evicted, which spares most updates a search through all.

    The queue is only a cache, and is never saved. An entry that is updated moves behind all the
    queued ones, so those whose stamps are still current are always the oldest of the table.
    """

    def __init__(self) -> None:
        self._queued = Stamps(np.empty(0, np.int64), np.empty(0, np.int64))

    def oldest(self, count: int, entries: Stamps, find: Callable[..., np.ndarray]) -> Stamps:
        """Return the `count` oldest of all `entries`. `find` gives the places of ids among them."""
        count = min(count, entries.size)
        length = count
        while self._drop_outdated(length, entries, find) < count:
            if length >= self._queued.size:
                self._refill(count, entries)
                break
            length *= 2
        return self._queued.at(np.arange(count))

    def expired(self, update: int, entries: Stamps, find: Callable[..., np.ndarray]) -> Stamps:
        """Return those of all `entries` that no update after this one has touched."""
        length = int(self._queued.last_update.searchsorted(update, "right"))
        if length == self._queued.size:  # There may be more of them than the queue has.
            count = int(np.count_nonzero(entries.last_update <= update))
            self._refill(count + 1, entries)
        else:
            count = self._drop_outdated(length, entries, find)
        return self._queued.at(np.arange(count))

    def _refill(self, count: int, entries: Stamps) -> None:
        self._queued = entries.oldest(max(count, entries.size // _QUEUED_FRACTION))

    def _drop_outdated(self, length: int, entries: Stamps, find: Callable[..., np.ndarray]) -> int:
        """Of the first `length` in the queue, keep the current ones. Returns how many those are."""
        head = self._queued.at(slice(length))
        places = find(head.ids)
        stored = np.flatnonzero(places >= 0)
        current = head.at(stored[entries.last_update[places[stored]] == head.last_update[stored]])
        self._queued = self._queued.at(slice(head.size - current.size, None))
        self._queued.ids[: current.size] = current.ids
        self._queued.last_update[: current.size] = current.last_update
        return current.size
