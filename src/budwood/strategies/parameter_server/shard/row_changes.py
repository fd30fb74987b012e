"""Which rows of a shard have changed lately, for the workers that have fetched rows ahead."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

_VERSIONS_KEPT = 2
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
        self._changes.append(_Change(version, table, ids))
        while self._changes[0].version <= version - _VERSIONS_KEPT:
            self._forgotten_version = self._changes.popleft().version

    def places_changed_since(self, version: int, table: str, sorted_ids: np.ndarray) -> np.ndarray:
        """Returns the indexes of the ids whose rows may differ from those of that version."""
        if version < self._forgotten_version:
            return np.arange(len(sorted_ids))
        has_changed = np.zeros(len(sorted_ids), bool)
        for change in self._changes:
            if change.version > version and change.table == table:
                places = np.searchsorted(sorted_ids, change.ids)
                has_changed[places[sorted_ids.take(places, mode="clip") == change.ids]] = True
        return np.flatnonzero(has_changed)
