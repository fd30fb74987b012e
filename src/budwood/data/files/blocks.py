"""What the readers of all file formats have in common."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from budwood.errors import did_you_mean

if TYPE_CHECKING:
    import numpy as np

BLOCK_RECORDS = 1 << 16
BLOCK_BYTES = 1 << 24


class Bag(NamedTuple):
    """The type of a column in which each record has a list. Checkpoints may pickle this class."""

    item: type
    """`str` or `int`."""
    separator: str | None
    """What stands between the items in a cell of text, unless they are written as a list."""

    def __str__(self) -> str:
        """This text is a part of the data's identity."""
        kind = f"list[{self.item.__name__}]"
        return kind if self.separator is None else f"{kind} separated by {self.separator!r}"


ColumnType = type | Bag | None
ColumnTypes = dict[str, ColumnType]
"""The names of columns, each with the type that the user asked for, or None for any type."""

_MAX_NAMES_SHOWN = 30


class BlockReader(Protocol):
    """Reads one file, a block of records at a time."""

    sizes: list[int]
    """The number of records in each block."""
    types: dict[str, str]
    """The name of each column's type, so that the files of one data set can be compared."""

    def read(self, block: int) -> dict[str, np.ndarray]:
        """Return the values of each column in the block with this number."""


def select_columns(path: Path, names: Iterable[str], requested: ColumnTypes | None) -> ColumnTypes:
    """Return the columns to read from a file that has these names: by default, all of them."""
    names = list(names)
    selected = requested or dict.fromkeys(names)
    for name in selected:
        if name not in names:
            shown = ", ".join(names[:_MAX_NAMES_SHOWN])
            raise ValueError(
                f"{path} has no column {name!r}; it has: {shown}.{did_you_mean(name, names)}"
            )
    for name in selected:
        if names.count(name) > 1:
            raise ValueError(f"{path} has two columns named {name!r}")
    return selected
