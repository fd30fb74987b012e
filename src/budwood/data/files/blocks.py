"""What the readers of all formats have in common."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from budwood.errors import did_you_mean

if TYPE_CHECKING:
    import numpy as np

BLOCK_RECORDS = 1 << 16
BLOCK_BYTES = 1 << 24
Columns = dict[str, type | None] | None
"""The columns that are wanted, each with its type if that is given; None for all."""


class Reader(Protocol):
    sizes: list[int]
    """The records in each block."""
    types: dict[str, str]

    def read(self, block: int) -> dict[str, np.ndarray]: ...


def chosen(path: Path, names: Iterable[str], wanted: Columns) -> dict[str, type | None]:
    names = list(names)
    for name in wanted or ():
        if name not in names:
            raise ValueError(
                f"{path} has no column {name!r}; it has: {', '.join(names[:30])}."
                + did_you_mean(name, names)
            )
    for name in wanted or names:
        if names.count(name) > 1:
            raise ValueError(f"{path} has two columns named {name!r}")
    return wanted or dict.fromkeys(names)
