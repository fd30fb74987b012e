"""Arrays with one entry for each of some ids. A table consists of one or two such sections."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from budwood.tables.eviction import EvictionQueue, Stamps
from budwood.tables.index import Index, ensure_capacity

ROWS = ""
"""The section of the ids that have a row."""
WAITING = "waiting_"
"""The section of the ids that have been seen, but not often enough for a row.

In a state dict, a section's name is the prefix of its fields.
"""
_WORTH_COLLECTING = 1 << 20
"""To spare a copy of so many bytes, the garbage collector is run."""


class Field(NamedTuple):
    """What one entry of an array is like."""

    shape: tuple[int, ...]
    dtype: str


class SectionSpec(NamedTuple):
    fields: dict[str, Field]
    """The arrays by name, "ids" among them."""
    capacity: int | None
    """The most entries that all the shards together keep after an update."""


class Section:
    """Finds, adds and removes entries by id. An entry's number is its *place* in the arrays."""

    def __init__(self, spec: SectionSpec, shard_count: int = 1) -> None:
        self.spec = spec
        self.share = None
        """This shard's share of the capacity. The arrays get no spare room beyond it."""
        if spec.capacity is not None:
            self.share = spec.capacity // shard_count
        self._index = Index(self.share)
        # The arrays are never empty, so that `take` may read them at the place -1.
        self._arrays = {
            name: np.zeros((1, *field.shape), field.dtype)
            for name, field in spec.fields.items()
            if name != "ids"
        }
        self._queue = EvictionQueue()
        self._lent: list[tuple[str, weakref.ref[np.ndarray]]] = []
        """The views that `lend` has given out since the last change, each with its field."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_queue": EvictionQueue(), "_lent": []}

    @property
    def count(self) -> int:
        return self._index.count

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the place of each id, or -1 for an id that has no entry."""
        return self._index.find(ids)

    def take(self, field: str, places: np.ndarray) -> np.ndarray:
        """Copy some entries of an array. The place -1 gives meaningless values."""
        array = self._arrays[field]
        if array.size == 0:  # Plain gradient descent has no state, but `take` would visit each row.
            return np.empty((len(places), *array.shape[1:]), array.dtype)
        return array.take(places, axis=0)

    def read(self, field: str, places: slice) -> np.ndarray:
        """Copy a range of an array. A view would dangle once the array has grown."""
        return self._view(field)[places].copy()

    def lend(self, field: str) -> np.ndarray:
        """Return a whole array with no copy. The section leaves it as it is while it is in use."""
        view = self._view(field)
        self._lent = [(name, lent) for name, lent in self._lent if lent() is not None]
        self._lent.append((field, weakref.ref(view)))
        return view

    def _view(self, field: str) -> np.ndarray:
        array = self._index.ids if field == "ids" else self._arrays[field]
        return array[: self.count]

    def _leave_lent_arrays(self) -> None:
        """Go on with a copy of each array that a borrower still has. Every change begins so."""
        if not self._lent:
            return
        if sum(self._view(field).nbytes for field in self._borrowed_fields()) >= _WORTH_COLLECTING:
            gc.collect()  # The borrower may be garbage, such as a save's frames in a traceback.
        for field in self._borrowed_fields():
            if field == "ids":
                self._index.ids = self._index.ids.copy()
            else:
                self._arrays[field] = self._arrays[field].copy()
        self._lent = []

    def _borrowed_fields(self) -> set[str]:
        return {field for field, lent in self._lent if lent() is not None}

    def put(self, places: np.ndarray, **values: Any) -> None:
        """Replace some entries. A single number stands for all of them."""
        self._leave_lent_arrays()
        for field, new_values in values.items():
            _put_entries(self._arrays[field], places, new_values)

    def add(self, ids: np.ndarray, **values: Any) -> np.ndarray:
        """Add entries for ids that have none, and return their places. Other fields are zero."""
        self._leave_lent_arrays()
        places = self._index.add(ids)
        for field, array in self._arrays.items():
            self._arrays[field] = ensure_capacity(array, places.stop, self.share)
            self._arrays[field][places] = values.get(field, 0)
        return np.arange(places.start, places.stop)

    def remove(self, places: np.ndarray) -> None:
        """Remove some entries. This changes the places of others."""
        self._leave_lent_arrays()
        sources, targets = self._index.remove(places)
        for array in self._arrays.values():
            _put_entries(array, targets, array.take(sources, axis=0))

    def oldest(self, count: int) -> Stamps:
        """Return the entries that are the next to be evicted."""
        return self._queue.oldest(count, self._stamps(), self.find)

    def expired(self, update: int) -> Stamps:
        """Return the entries that no update after this one has touched."""
        return self._queue.expired(update, self._stamps(), self.find)

    def _stamps(self) -> Stamps:
        return Stamps(self._view("ids"), self._view("last_update"))


def arrays_of(name: str, spec: SectionSpec, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the arrays of one section from those of a whole table, as far as they are there."""
    return {field: saved[name + field] for field in spec.fields if name + field in saved}


def _put_entries(array: np.ndarray, places: np.ndarray, values: Any) -> None:
    """Do `array[places] = values` several times quicker, by treating a row as one opaque item."""
    if array.ndim == 1:
        array[places] = values
    elif values.size:
        whole_row = np.dtype((np.void, array.strides[0]))
        array.view(whole_row).put(places, values.view(whole_row))
