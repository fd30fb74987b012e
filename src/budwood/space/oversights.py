"""Finding the values of a space that were probably meant to be searched, but are not."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sized
from typing import Any

from budwood.space.distributions import Range
from budwood.space.reading import child_name
from budwood.space.structures import distributions_in
from budwood.space.tree import Space
from budwood.space.values import label_of

_SWEEP_KEYS = {"values", "probabilities", "distribution", "min", "max", "mu", "sigma", "q"}
_MOST_NAMED = 3
_LONGEST_SHOWN = 60


def oversights_in(space: Space) -> list[str]:
    """Return the warnings for a space that has parameters.

    A list is often a true constant, such as the widths of layers. Only beside scipy's distributions
    is it likely to be a choice, as it is to scikit-learn.
    """
    if not space.parameters:
        return []
    warnings = []
    for name, value in _entries(space.tree, ""):
        is_sweep_entry = isinstance(value, dict) and not value.keys() <= {"min", "max"}
        is_a_list = type(value) is list or hasattr(value, "tolist")
        if is_sweep_entry or isinstance(value, range):
            warnings.append(_constant(name, value))
        elif space.has_scipy and is_a_list and not any(distributions_in(value)):
            warnings.append(f"{_constant(name, value)}. If it is one value, write a tuple")
    for parameter in space.parameters:
        each = parameter.distribution
        if isinstance(each, Range) and each.size == 1 and each.low < each.high:
            warnings.append(
                f"{parameter.name}={each!r} has only the value {each.low!r}, as its step is wider "
                "than its range"
            )
    return warnings


def nothing_to_search(space: Space, expects_more: bool) -> str | None:
    """Return the warning for a space of constants, if the function does not call `bw.suggest`.

    `expects_more` says that the budget has room for more than one configuration.
    """
    if space.parameters or not space:
        return None
    cures = [_constant(name, value) for name, value in _entries(space.tree, "")][:_MOST_NAMED]
    if not cures and not expects_more:
        return None
    cures = cures or ["Give a value a distribution, such as bw.choice([...]) or bw.uniform(0, 1)"]
    return ". ".join(["the space has nothing to search, so one configuration was tried", *cures])


def advice_after_failure(space: Space, error: str, has_suggested: bool) -> str | None:
    """Return advice on the lists and tuples of scalars that may have made a search fail.

    Those are all such constants if nothing is searched, and otherwise those that `error` mentions.
    """
    is_searching = bool(space.parameters) or has_suggested
    cures = [
        f"{_constant(name, value)}, or bw.grid({_shown(value)}) to try every value"
        for name, value in _entries(space.tree, "")
        if _is_a_row_of_scalars(value) and (not is_searching or _mentions(error, value))
    ]
    if not cures:
        return None
    opening = "Each trial gets a list or a tuple of the space whole"
    if not is_searching:
        opening = "The space has nothing to search, so one configuration was tried"
    return ". ".join([opening, *cures[:_MOST_NAMED]])


def _is_a_row_of_scalars(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return all(isinstance(each, int | float | str | None) for each in value)


def _mentions(error: str, value: Any) -> bool:
    """Whether the error shows the value, or names its type other than for a bad index."""
    type_name = rf"\b{type(value).__name__}\b(?! (assignment )?ind(ex|ices))"
    return repr(value) in error or re.search(type_name, error) is not None


def _entries(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the entries that look like several values, or like a parameter of a W&B sweep."""
    for key, value in tree.items():
        name = child_name(prefix, key, dict)
        if isinstance(value, dict) and not _is_sweep_entry(value):
            yield from _entries(value, name)
        elif isinstance(value, dict) or _has_several_values(value):
            yield name, value


def _has_several_values(value: Any) -> bool:
    if isinstance(value, range):
        return bool(value[1:])  # `len` overflows on a huge range.
    is_a_row = isinstance(value, list | tuple | set) or getattr(value, "ndim", None) == 1
    return is_a_row and isinstance(value, Sized) and len(value) > 1


def _is_sweep_entry(entry: dict[Any, Any]) -> bool:
    has_ends = all(isinstance(entry.get(key), int | float) for key in ("min", "max"))
    return entry.keys() <= _SWEEP_KEYS and (has_ends or isinstance(entry.get("values"), list))


def _constant(name: str, value: Any) -> str:
    return f"{name} is the constant {_shown(value)}: to search it, write {_cure(value)}"


def _cure(value: Any) -> str:
    if not isinstance(value, dict):
        return f"bw.choice({_shown(sorted(value, key=repr) if isinstance(value, set) else value)})"
    if "values" in value:
        return _cure(value["values"])
    return "a distribution such as bw.uniform(low, high), or give the sweep file to budwood run"


def _shown(value: Any) -> str:
    text = label_of(value)
    return text if len(text) <= _LONGEST_SHOWN else "[...]"
