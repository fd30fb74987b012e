"""Which rows of a shard have changed lately, for the workers that have fetched rows ahead."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

_VERSIONS_KEPT = 32
_MOST_VERSIONS_COMPARED = 2
"""Going through the changes of more versions takes longer than looking all rows up again."""


class _Change(NamedTuple):
    version: int
    table: str
    ids: np.ndarray


class RowChanges:
    """Remembers the ids whose rows the last few versions have created, updated or evicted."""

    def __init__(self) -> None:
        self._changes: deque[_Change] = deque()
        self._forgotten_version = -1
        """Some changes of this version, and of those before it, are no longer known."""

    def note(self, version: int, table: str, ids: np.ndarray) -> None:
        # A view of the ids would keep the whole message of their gradient alive.
        self._changes.append(_Change(version, table, ids.copy()))
        while self._changes[0].version <= version - _VERSIONS_KEPT:
            self._forgotten_version = self._changes.popleft().version

    def changed_places(self, table: str, sorted_ids: np.ndarray, old: int, new: int) -> np.ndarray:
        """Returns the indexes of the ids whose rows may differ between the two versions."""
        if old < self._forgotten_version or new - old > _MOST_VERSIONS_COMPARED:
            return np.arange(len(sorted_ids))
        has_changed = np.zeros(len(sorted_ids), bool)
        for change in reversed(self._changes):
            if change.version <= old:
                break
            if change.version <= new and change.table == table:
                has_changed[sorted_ids.searchsorted(_ids_in_both(sorted_ids, change.ids))] = True
        return np.flatnonzero(has_changed)


def _ids_in_both(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each array has distinct ids. A stable sort only has to merge two arrays that are sorted."""
    ids = np.concatenate([first, second])
    ids.sort(kind="stable")
    shared: np.ndarray = ids[1:][ids[1:] == ids[:-1]]
    return shared
