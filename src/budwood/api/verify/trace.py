"""What one way of running the function has given, and where two ways differ."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

ValuesByStep = Mapping[int, Mapping[str, Any]]
"""The metrics of each step, or the digests of its variables, by name."""


@dataclass(frozen=True)
class Trace:
    """All that is compared of one job, or that explains it."""

    metrics: ValuesByStep
    digests: ValuesByStep
    found: tuple[str, ...]
    has_state: bool
    restarts: int
    """How often the function went on from a checkpoint."""
    inexact: str | None
    """The job's own mark."""
    error: str | None
    """Why an attempt failed, if any did. A later attempt may have got past that failure."""
    failed_after: int | None
    """The steps that were done when the attempt failed."""


@dataclass(frozen=True)
class Difference:
    """The first step at which two jobs differ, with all the names whose values differ there."""

    step: int
    names: tuple[str, ...]


def first_difference(
    one: ValuesByStep, other: ValuesByStep, ignored: Collection[str]
) -> Difference | None:
    for step in sorted(one.keys() | other.keys()):
        names = _differing_at(step, one, other)
        if counted := tuple(name for name in names if name not in ignored):
            return Difference(step, counted)
    return None


def differing_names(one: ValuesByStep, other: ValuesByStep) -> set[str]:
    """Returns the names whose values differ at any step."""
    return {name for step in one.keys() | other.keys() for name in _differing_at(step, one, other)}


def names_in(values: ValuesByStep) -> set[str]:
    return {name for by_name in values.values() for name in by_name}


def _differing_at(step: int, one: ValuesByStep, other: ValuesByStep) -> list[str]:
    """A name that only one job has at this step counts as differing."""
    ours = one.get(step, {})
    theirs = other.get(step, {})
    return [
        name
        for name in {**ours, **theirs}
        if not (name in ours and name in theirs and _is_the_same(ours[name], theirs[name]))
    ]


def _is_the_same(one: Any, other: Any) -> bool:
    are_floats = isinstance(one, float) and isinstance(other, float)
    return bool(one == other) or (are_floats and math.isnan(one) and math.isnan(other))
