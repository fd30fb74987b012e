"""Columns in which each record has a bag: any number of ids, as text or as whole numbers.

A block holds each bag as a tuple, so that no user of a batch can change the cached block.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from budwood.data.files.blocks import Bag
from budwood.data.files.cells import MISSING_WORDS

_USUAL_SEPARATORS = "|;,"
_CELLS_FOR_ONE_SEPARATOR = 10
"""A character that occurs more rarely than once in this many cells is just a part of some items."""

_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]+")
"""`int` alone would also take an id such as "1_000"."""
_LISTED_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++|nan|None|null""")
_WRITTEN_LIST = re.compile(rf"\[\s*+(?:(?:{_LISTED_ITEM.pattern})\s*+,?\s*+)*+\]")
"""Matches a list as Python, numpy and JSON write it."""
_START_OF_A_LIST = re.compile(r"""[\[({]\s*(['"]|np\.)""")
_WORDS_IN_BRACKETS = re.compile(r"[\[{][^\[\]{}]*[\]}]")


class _BadCell(ValueError):
    """The message says what is wrong with a cell, and can follow the cell's text."""


class BagColumn:
    """Turns the text cells of one column into bags. It takes the place of a CSV's `Column`.

    A checkpoint may hold a pickled column, so its attributes keep their names.
    """

    def __init__(self, path: Path, name: str, bag: Bag, unit: str = "line") -> None:
        """`unit` is the word for what the numbers of the cells count."""
        self._path = path
        self._name = name
        self._bag = bag
        self._unit = unit
        self._cell_count = 0
        self._mark_counts = dict.fromkeys((bag.separator or "", *_USUAL_SEPARATORS), 0)
        """How often each possible separator occurs, outside of the cells that are written lists."""
        self.type = str(bag)

    def observe(self, cells: Sequence[str], lines: Iterable[int]) -> np.ndarray:
        """Returns the bags of a block of cells, or raises an error that names a cell's line."""
        bags = []
        for cell, line in zip(cells, lines, strict=True):
            try:
                bags.append(self._parse(cell))
            except _BadCell as problem:
                raise ValueError(
                    f"{self._path}, {self._unit} {line}: {self._name!r} is {cell[:60]!r}, {problem}"
                ) from None
        self._cell_count += len(cells)
        text = "\n".join(cell for cell in cells if "[" not in cell)
        for mark in self._mark_counts:
            self._mark_counts[mark] += text.count(mark)
        return _as_column(bags)

    def choose_type(self) -> None:
        """Refuse a column that seems to have another separator than the declared one."""
        separator = self._bag.separator
        if separator is None or self._mark_counts[separator]:
            return
        mark = max(_USUAL_SEPARATORS, key=self._mark_counts.__getitem__)
        if self._mark_counts[mark] * _CELLS_FOR_ONE_SEPARATOR >= self._cell_count:
            raise ValueError(
                f"{self._path}: no cell of {self._name!r} has the separator {separator!r}, but "
                f"some have {mark!r}; {self._declare(mark)}, or read the column as str"
            )

    def convert(self, cells: Sequence[str]) -> np.ndarray:
        return _as_column(map(self._parse, cells))

    def _parse(self, cell: str) -> tuple[Any, ...]:
        items = tuple(self._split(cell.strip()))
        if self._bag.item is str:
            return items
        if not all(map(_WHOLE_NUMBER.fullmatch, items)):
            raise _BadCell(f"which is not a {self._bag}; mend it, or read its items as list[str]")
        numbers = tuple(map(int, items))
        if numbers and not -(2**63) <= min(numbers) <= max(numbers) < 2**64:
            raise _BadCell("which has a number of over 64 bits; read its items as list[str]")
        return numbers

    def _split(self, cell: str) -> Iterable[str]:
        separator = self._bag.separator
        if cell.startswith(("[", "(", "{")):
            if _WRITTEN_LIST.fullmatch(cell):
                return _listed_items(cell)
            is_split_inside = _WORDS_IN_BRACKETS.fullmatch(cell) and (separator or "") in cell
            if is_split_inside or _START_OF_A_LIST.match(cell):
                raise _BadCell("a list that cannot be read; save it like ['a', 'b'] or [1, 2]")
        may_be_an_item = separator is not None and self._bag.item is str
        if not may_be_an_item and cell.lower() in MISSING_WORDS:
            return ()
        if separator is None:
            mark = next((mark for mark in f"{_USUAL_SEPARATORS} " if mark in cell), "|")
            raise _BadCell(
                f"which is not a list like ['a', 'b']; to split it, {self._declare(mark)}"
            )
        items = cell.split() if separator == " " else cell.split(separator)
        return filter(None, map(str.strip, items))

    def _declare(self, separator: str) -> str:
        item = self._bag.item.__name__
        return f"give columns={{{self._name!r}: (list[{item}], {separator!r}), ...}}"


def _listed_items(cell: str) -> Iterator[str]:
    """An item in quotes stays as it is, with its spaces, and even if it is empty."""
    for item in _LISTED_ITEM.findall(cell):
        if item[0] in "'\"":
            yield _unescaped(item) if "\\" in item else item[1:-1]
        elif not item.isalpha():  # A word without quotes stands for a missing value.
            yield item


def _unescaped(quoted: str) -> str:
    with suppress(ValueError):
        return str(json.loads(quoted))
    try:
        return str(ast.literal_eval(quoted))
    except SyntaxError:
        raise _BadCell("which has a backslash that escapes nothing; mend it") from None


def _as_column(bags: Iterable[tuple[Any, ...]]) -> np.ndarray:
    return np.fromiter(bags, object)


def is_column_of_bags(values: np.ndarray) -> bool:
    return values.dtype == object and values.size > 0 and isinstance(values[0], tuple)


def bags_of_arrow(path: Path, name: str, bag: Bag, values: Any, first_record: int) -> np.ndarray:
    """Returns the bags in a Parquet column of lists or of text. A null is no item."""
    from pyarrow import types

    kind = values.type
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _bags_of_lists(bag, values)
    cells = values.cast("large_string").fill_null("").to_numpy(zero_copy_only=False).tolist()
    column = BagColumn(path, name, bag, unit="record")
    bags = column.observe(cells, range(first_record, first_record + len(cells)))
    if first_record == 0:
        column.choose_type()
    return bags


def _bags_of_lists(bag: Bag, lists: Any) -> np.ndarray:
    from pyarrow import ArrowTypeError, compute, types

    items = lists.flatten()
    if types.is_floating(items.type):
        raise ArrowTypeError("its items are floats, which may have lost digits of the ids")
    is_kept = items.is_valid()
    kept = items.filter(is_kept)
    if bag.item is str:
        kept = kept.cast("large_string")
    elif not types.is_integer(kept.type):
        kept = kept.cast("int64")
    flat = tuple(kept.to_numpy(zero_copy_only=False).tolist())

    ends = compute.list_value_length(lists).fill_null(0).to_numpy().cumsum()
    kept_before = np.append(0, is_kept.to_numpy(zero_copy_only=False).cumsum())
    edges = [0, *kept_before[ends].tolist()]
    return _as_column(flat[start:stop] for start, stop in pairwise(edges))
