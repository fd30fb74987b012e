"""Fitting a saved table, which may have had other limits, to the table that takes it up."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from budwood.tables.eviction import Stamps
from budwood.tables.row_limits import RowLimits
from budwood.tables.section import ROWS, WAITING, SectionSpec, arrays_of


class _Spec(Protocol):
    """What loading needs of a `TableSpec`, whose module imports this module."""

    @property
    def limits(self) -> RowLimits: ...

    def sections(self) -> dict[str, SectionSpec]: ...

    def pieces(self, count: int) -> Iterator[slice]: ...


def latest_update(saved: Mapping[str, Any]) -> int:
    """Return the number of the saved table's last update, whose entries are the last to go."""
    keys = [name + "last_update" for name in (ROWS, WAITING)]
    return max((int(saved[key].max(initial=0)) for key in keys if key in saved), default=0)


def pieces_to_load(
    spec: _Spec, saved: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Yield a section's name and some of its entries, until all within the limits have come."""
    now = latest_update(saved)
    for name, section in spec.sections().items():
        arrays = arrays_of(name, section, saved)
        if "ids" not in arrays:
            continue
        count = len(arrays["ids"])
        surplus = 0 if section.capacity is None else count - section.capacity
        if "last_update" in section.fields and "last_update" not in arrays:
            arrays["last_update"] = np.broadcast_to(np.int64(now), count)
            if surplus > 0:
                _warn_of_arbitrary_eviction(surplus, count)

        is_kept = np.ones(count, bool)
        if surplus > 0:
            is_kept &= ~Stamps(arrays["ids"], arrays["last_update"]).are_oldest(surplus)
        if spec.limits.max_age is not None:
            is_kept &= arrays["last_update"] > now - spec.limits.max_age
        for piece in spec.pieces(count):
            kept = slice(None) if is_kept[piece].all() else is_kept[piece]
            yield name, {field: array[piece][kept] for field, array in arrays.items()}


def _warn_of_arbitrary_eviction(surplus: int, count: int) -> None:
    warnings.warn(
        f"{surplus:,} of the {count:,} rows that an Embedding is loading do not fit its "
        "max_memory. They were saved with no ages, so an arbitrary choice of them is left out. "
        "To keep the recent ones, first train for a while under a max_memory that holds them all",
        stacklevel=2,
    )
