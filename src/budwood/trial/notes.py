"""Checking what is noted on a trial, and turning it into the JSON text that the record holds."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from budwood import jsontext, limits
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scalar
from budwood.trial.metrics import clean, is_missing, of_another_tool, to_metrics

_USE_A_FILE = "Write large data to a file under bw.context().dir"


def to_notes(values: Mapping[Any, Any], earlier: Mapping[str, str] | None = None) -> dict[str, str]:
    """Returns each value as JSON text, or raises TypeError or ValueError with the cause.

    `earlier` holds the texts of the notes that the trial has already. They count towards its limit.

    >>> to_notes({"features": ("age", "city")})
    {'features': '["age","city"]'}
    """
    notes = {}
    for name, value in values.items():
        if not isinstance(name, str):
            raise TypeError(f"a note's name must be text, not {name!r}")
        notes[clean(name)] = jsontext.dumps(_Converter(name).to_plain(value, depth=0))
    require_room({**(earlier or {}), **notes})
    return notes


def require_room(notes: Mapping[str, str]) -> None:
    """Raise ValueError if these notes, given as JSON text, are too much for one trial."""
    if len(notes) > limits.NOTES_PER_TRIAL:
        raise ValueError(
            f"a trial may have {limits.NOTES_PER_TRIAL:,} notes at most. Put several values in "
            "one list or dict, or give a value of each step to bw.report"
        )
    sizes = {name: len(name) + len(text) for name, text in notes.items()}
    if sum(sizes.values()) > limits.NOTE_CHARACTERS:
        raise _too_large(max(sizes, key=sizes.__getitem__))


def split_result(values: Mapping[Any, Any], goal: Goal) -> tuple[dict[str, Scalar], dict[str, str]]:
    """Returns the metrics in a function's result, and as notes whatever cannot be a metric."""
    with suppress(TypeError):
        return to_metrics(values, goal), {}
    metrics = {}
    notes = {}
    for name, value in values.items():
        if name in goal.metrics or _can_be_a_metric(name, value):
            metrics[name] = value
            continue
        notes[name] = value
        # A dict that holds a list is one note, but an objective such as "valid/loss" may be in it.
        for metric, scalar in of_another_tool({str(name): value}).items():
            if metric in goal.metrics:
                metrics[metric] = scalar
    return to_metrics(metrics, goal), to_notes(notes)


def _can_be_a_metric(name: Any, value: Any) -> bool:
    try:
        to_metrics({name: value}, goal=None)
    except TypeError:
        return False
    return True


def _too_large(name: str) -> ValueError:
    return ValueError(
        f"the note {name[:100]!r} is too large: a trial's notes may have "
        f"{limits.NOTE_CHARACTERS:,} characters in all, as JSON. {_USE_A_FILE}"
    )


class _Converter:
    """Turns the value of one note into plain data, and gives up early on a huge value."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._items = 0

    def to_plain(self, value: Any, depth: int) -> Any:
        if depth > limits.NESTING:
            raise ValueError(
                f"the note {self._name!r} is nested more than {limits.NESTING} levels deep, or "
                "holds itself"
            )
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return clean(value)
        if isinstance(value, os.PathLike):
            return clean(os.fsdecode(value))
        if getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M"):
            raise self._refusal(value)  # Numpy would give a time as a bare number.
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Real):
            return float(value)
        if isinstance(value, Mapping):
            return self._to_dict(value, depth)
        if isinstance(value, list | tuple | range):
            self._count(len(value))
            return [self.to_plain(item, depth + 1) for item in value]
        if is_missing(value):
            return math.nan
        if _is_array(value):
            if math.prod(value.shape) > limits.NOTE_CHARACTERS:
                raise _too_large(self._name)
            items = value.tolist()
            if type(items) is not type(value):
                return self.to_plain(items, depth)
        raise self._refusal(value)

    def _to_dict(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        self._count(len(value))
        plain = {}
        for key, item in value.items():
            # The keys may be numbers, such as those of classes. JSON has only text for them.
            if not isinstance(key, str | numbers.Real):
                raise TypeError(
                    f"the note {self._name!r} has the key {key!r}, but keys must be text or numbers"
                )
            text = clean(key if isinstance(key, str) else str(key))
            if text in plain:
                raise ValueError(f"the note {self._name!r} has two keys that read {text!r}")
            plain[text] = self.to_plain(item, depth + 1)
        return plain

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > limits.NOTE_CHARACTERS:
            raise _too_large(self._name)

    def _refusal(self, value: Any) -> TypeError:
        cure = "Convert it, as with str() or list(), or write it to a file under bw.context().dir"
        if hasattr(value, "to_dict"):
            cure = "Convert it with its to_dict()"
        return TypeError(
            f"the note {self._name!r} holds a {type(value).__name__}, but a note may hold only "
            f"numbers, text, None, paths, lists, dicts and small arrays. {cure}"
        )


def _is_array(value: Any) -> bool:
    """A series of pandas does not count, because a list of its values would lack its labels."""
    if isinstance(value, type) or hasattr(value, "to_dict"):
        return False
    return hasattr(value, "shape") and hasattr(value, "tolist")
