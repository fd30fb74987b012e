"""The parts that make up an array, a tensor, a data frame or a long list."""

from __future__ import annotations

import sys
from collections.abc import Collection
from itertools import chain, islice
from typing import Any

from budwood.identity.checksums import array_checksum, tensor_checksum

PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str})
_ROW_TYPES = frozenset({tuple, list, dict})
_MOST_PLAIN_ITEMS = 200_000
_MOST_OTHER_ITEMS = 2_000
"""A longer collection is sampled, down to so many items."""


def is_instance_of(value: Any, module_name: str, *class_names: str) -> bool:
    """Like `isinstance`, for classes of a library that may not have been imported."""
    module = sys.modules.get(module_name)
    return any(issubclass(type(value), getattr(module, name, ())) for name in class_names)


def is_array(value: Any) -> bool:
    return (
        is_instance_of(value, "numpy", "ndarray", "generic")
        or is_instance_of(value, "torch", "Tensor")
        or is_instance_of(value, "pandas", "DataFrame", "Series", "Index")
    )


def parts_of_array(value: Any) -> list[Any]:
    """Returns values that stand for the contents of anything for which `is_array` holds."""
    if is_instance_of(value, "torch", "Tensor"):
        return _parts_of_tensor(value)
    if is_instance_of(value, "pandas", "DataFrame"):
        return [value.columns, value.index, *(_values_of(column) for _, column in value.items())]
    if is_instance_of(value, "pandas", "Series"):
        return [value.index, _values_of(value)]
    if is_instance_of(value, "pandas", "Index"):
        return [_values_of(value)]
    if is_instance_of(value, "numpy.ma", "MaskedArray"):
        return [value.data, value.mask]

    array = sys.modules["numpy"].asarray(value)
    form = f"{array.dtype} {array.shape}"
    if array.dtype.names:  # The bytes between the fields of a record may hold anything.
        return [form, *(array[name] for name in array.dtype.names)]
    if array.dtype.kind in "OT":
        return [form, array.flat[:: _stride(array.size, _MOST_PLAIN_ITEMS)].tolist()]
    is_by_column = array.flags.f_contiguous and not array.flags.c_contiguous
    return [form, is_by_column, array_checksum(array)]


def _parts_of_tensor(tensor: Any) -> list[Any]:
    form = f"{tensor.dtype} {tuple(tensor.shape)}"
    if tensor.layout is sys.modules["torch"].strided:
        return [form, tensor_checksum(tensor)]
    sparse = tensor.to_sparse().coalesce()
    return [form, sparse.indices(), sparse.values()]


def _values_of(column: Any) -> Any:
    """Returns a pandas column as a numpy array. A long column of text is sampled first."""
    if column.dtype.kind != "O":
        return column.to_numpy()
    rows = getattr(column, "iloc", column)
    return len(column), rows[:: _stride(len(column), _MOST_PLAIN_ITEMS)].to_numpy()


def plain_sample(items: Collection[Any]) -> list[Any] | None:
    """Returns the items that count if they are plain values, or rows of plain values."""
    sample = _sample(items, _MOST_PLAIN_ITEMS)
    types = set(map(type, sample))
    if types <= PLAIN_TYPES:
        return sample
    if not types <= _ROW_TYPES:
        return None
    cell_count = sum(map(len, sample))
    sample = sample[:: _stride(cell_count, 10 * _MOST_PLAIN_ITEMS)]
    dict_values = (row.values() for row in sample if type(row) is dict)
    cells = chain.from_iterable(chain(sample, dict_values))
    return sample if PLAIN_TYPES.issuperset(map(type, cells)) else None


def other_sample(items: Collection[Any]) -> list[Any]:
    """Returns the items that count, if each has to be looked into."""
    return _sample(items, _MOST_OTHER_ITEMS)


def _sample(items: Collection[Any], most: int) -> list[Any]:
    return list(islice(items, 0, None, _stride(len(items), most)))


def _stride(length: int, most: int) -> int:
    return max(length - 1, 0) // most + 1
