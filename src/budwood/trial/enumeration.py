"""Setting the count of an `enumerate`, so that its loop can go back, or begin at a later batch.

Python has no call for that, so the count is written where CPython keeps it. Each write is checked.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from budwood.trial.frames import is_on_the_way_to_the_for

_GENERATIONS = 3


def read_count() -> int | None:
    """Returns the next count of the `enumerate` that is asking the calling generator for an item.

    None means that there is no such `enumerate`, or that its count could not be set.
    """
    counter = _find_the_enumerate()
    return None if counter is None else _count_of(counter)


def set_count(count: int) -> bool:
    """Have that `enumerate` pair the item with this count. Returns False if that has failed."""
    counter = _find_the_enumerate()
    if counter is None:
        return False
    _place_of_the_count(counter).value = count
    return _count_of(counter) == count


def _find_the_enumerate() -> Any:
    """No reference to it is kept, as `break` could then no longer close the generator."""
    if sys.implementation.name != "cpython":
        return None
    for counter in _all_enumerates():
        iterator = counter.__reduce__()[1][0]
        if isinstance(iterator, GeneratorType) and is_on_the_way_to_the_for(iterator.gi_frame):
            return counter if _place_of_the_count(counter).value == _count_of(counter) else None
    return None


def _all_enumerates() -> Iterator[Any]:
    """The youngest come first, so that a loop which has just begun is found at once."""
    for generation in range(_GENERATIONS):
        yield from [each for each in gc.get_objects(generation) if type(each) is enumerate]


def _count_of(counter: Any) -> int:
    return int(counter.__reduce__()[1][1])


def _place_of_the_count(counter: Any) -> ctypes.c_ssize_t:
    """The count is the first field after the header that all objects have."""
    return ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
