"""Finding the distinct ids of a batch, so that each row is fetched and updated once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class DistinctIds(NamedTuple):
    """What `np.unique` would tell of a batch's ids. A *position* is an index into the batch."""

    ids: np.ndarray
    """The distinct ids, in ascending order."""
    inverse: np.ndarray
    """For each position, the index of its id in `ids`."""
    firsts: np.ndarray
    """For each distinct id, the first position that has it."""
    repeats: np.ndarray
    """All the other positions. Those of one id are in ascending order."""


def distinct_ids(batch: np.ndarray) -> DistinctIds:
    order = _stable_order(batch)
    sorted_ids = batch.take(order)
    is_first = np.ones(len(batch), bool)
    is_first[1:] = sorted_ids[1:] != sorted_ids[:-1]
    inverse = np.empty(len(batch), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return DistinctIds(sorted_ids[is_first], inverse, order[is_first], order[~is_first])


def _stable_order(ids: np.ndarray) -> np.ndarray:
    """Return `ids.argsort(kind="stable")`, several times quicker.

    numpy has a radix sort for integers of 16 bits. After sorting by each id's leading 16 bits,
    the ids are so nearly in order that the full sort has little left to do.
    """
    if ids.size == 0:
        return np.empty(0, np.int64)
    above_least = (ids - ids.min()).view(np.uint64)
    shift = max(int(above_least.max()).bit_length() - 16, 0)
    order = (above_least >> np.uint64(shift)).astype(np.uint16).argsort(kind="stable")
    result: np.ndarray = order.take(ids.take(order).argsort(kind="stable"))
    return result
