"""Turning what users have as ids, such as strings or a column of pandas, into 64-bit integers.

Checkpoints hold the integers, and servers in other languages compute them too. So the integer that
a value stands for must never change.
"""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

_PLAIN_DECIMAL = re.compile(rb"0|-?[1-9][0-9]{0,19}")
_INTEGERS_OF_64_BITS = range(-(2**63), 2**64)
"""These are the signed and the unsigned ones. Those from 2**63 up become negative as ids."""

_KINDS_OF_ID = "an Embedding takes whole numbers and strings as ids"
_MISSING = (
    "an id is missing ({value!r}). Leave such records out, or give them an id of their own, as "
    'with column.fillna("unknown") or column.fillna(-1). In a CSV file, bw.records keeps "" and '
    '"NA" as ids if the column has the type str. An empty bag is []'
)


def as_ids(values: Any) -> np.ndarray:
    """Return an int64 array of the same shape, with the id that each value stands for.

    >>> as_ids([123, "123", 123.0, "007"]).tolist()
    [123, 123, 123, 42849539300347266]
    """
    if isinstance(values, list | tuple):
        return _ids_in_list(values)
    array = np.asarray(values)
    if array.dtype.kind in "iu":
        return array.astype(np.int64, copy=False)
    if array.dtype.kind == "f":
        return ids_in_floats(array, array.dtype.name, float(np.finfo(array.dtype).eps))
    if array.dtype.kind in "OSTU":
        return _ids_of(array.reshape(-1).tolist()).reshape(array.shape)
    raise TypeError(f"{_KINDS_OF_ID}, not {array.dtype}")


def ids_in_floats(array: np.ndarray, type_name: str, eps: float) -> np.ndarray:
    """Return the ids in floats that came in the named type, whose machine epsilon is `eps`."""
    if np.isnan(array).any():
        raise ValueError(_MISSING.format(value=np.nan))
    fractions = array[(array != np.trunc(array)) | np.isinf(array)]
    if fractions.size:
        raise ValueError(
            f"{_KINDS_OF_ID}, not {fractions[0]}. Check that this is the column of the ids; to "
            "embed a measurement, put it into buckets first"
        )
    limit = exact_float_limit(eps)
    too_large = array[np.abs(array) >= limit]
    if too_large.size:
        raise ValueError(
            f"the id {too_large[0]:.0f} came as a {type_name}, which rounds whole numbers from "
            f"{limit} up, so it may stand for several ids. Keep ids as integers or strings from "
            'where they are read, as with dtype="Int64" or dtype=str in pandas'
        )
    return array.astype(np.int64)


def exact_float_limit(eps: float) -> int:
    """Return the least whole float to which another whole number may have been rounded."""
    return min(int(2 / eps), 2**63)


def is_collection(value: Any) -> bool:
    """Tell a list, an array or the like from a single id."""
    if isinstance(value, str | bytes):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def flatten_bags(bags: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of all the bags in one array, and the number of ids in each bag."""
    bags = bags if isinstance(bags, list | tuple) else np.asarray(bags)
    for bag in bags:
        if not is_collection(bag):
            raise ValueError(
                f"each bag must be a list of ids, but one is {bag!r}. An empty bag is [], and "
                "flat ids need offsets"
            )
    lengths = np.fromiter(map(len, bags), np.int64, len(bags))
    return as_ids(list(chain.from_iterable(bags))), lengths


def _ids_in_list(values: list[Any] | tuple[Any, ...]) -> np.ndarray:
    """numpy may not choose the type, as it would turn a NaN among strings into the text "nan"."""
    types = set(map(type, values))
    if types == {int} and (array := np.asarray(values)).dtype.kind in "iu":
        return array.astype(np.int64, copy=False)
    if types == {str} or not values or not all(map(is_collection, values)):
        return _ids_of(values)
    if len(set(map(len, values))) > 1:
        raise ValueError('lists of unequal length are bags of ids: give the layer a bag="mean"')
    flat_ids, lengths = flatten_bags(values)
    return flat_ids.reshape(len(lengths), lengths[0], *flat_ids.shape[1:])


def _ids_of(values: list[Any] | tuple[Any, ...]) -> np.ndarray:
    unsigned_ids = (_id_of(value) % 2**64 for value in values)
    return np.fromiter(unsigned_ids, np.uint64, len(values)).view(np.int64)


def _id_of(value: Any) -> int:
    """Return a number whose lowest 64 bits are the id."""
    if isinstance(value, str):
        return _id_of_text(value.encode())
    if isinstance(value, bytes):
        return _id_of_text(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        # A number of more than 64 bits gets the id that its digits would get as a string.
        return int(value) if int(value) in _INTEGERS_OF_64_BITS else _id_of(str(value))
    if value is None or type(value).__name__ == "NAType":  # The latter is that of `pandas.NA`.
        raise ValueError(_MISSING.format(value=value))
    if is_collection(value):
        raise ValueError(
            f"{value!r} is not a single id. For a list of ids in each record, give the layer a "
            'bag="mean" and no offsets'
        )
    if isinstance(value, float) or hasattr(value, "dtype"):
        return int(as_ids(value))
    raise TypeError(f"{_KINDS_OF_ID}, not {type(value).__name__}")


def _id_of_text(text: bytes) -> int:
    if _PLAIN_DECIMAL.fullmatch(text) and int(text) in _INTEGERS_OF_64_BITS:
        return int(text)
    return xxh3_64_intdigest(text)
