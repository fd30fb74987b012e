"""Turning what a function reports into scalars, so that only scalars are sent to the driver."""

from __future__ import annotations

import math
import numbers
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from budwood import limits
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scalar

_RESERVED_NAMES = frozenset({"step_seconds", "total_seconds", "timestamp", "host", "pid"})
OWN_FIELDS = _RESERVED_NAMES | {"step"}
"""The fields that Budwood adds to every report."""
NO_OBJECTIVE = "result"
"""The name that a bare number gets if the run has no objective to name it after."""
_LARGEST_INT = 2**63 - 1


def clean(text: str) -> str:
    """Returns a plain `str` that can be encoded, with any lone surrogates written as escapes."""
    return str.encode(text, errors="backslashreplace").decode()


def to_metrics(values: Mapping[Any, Any], goal: Goal | None) -> dict[str, Scalar]:
    """Check and convert the values of a report. Nested dicts give names such as "valid/loss"."""
    metrics: dict[str, Scalar] = {}
    _flatten_into(metrics, values, prefix="", depth=0)
    if not _RESERVED_NAMES.isdisjoint(metrics):
        name = min(_RESERVED_NAMES.intersection(metrics))
        raise ValueError(f"Budwood adds {name!r} to every report; give your metric another name")
    if goal is not None:
        for part in goal.objectives + goal.constraints:
            value = metrics.get(part.metric)
            if isinstance(value, str):
                raise TypeError(
                    f"trials are judged by {part.metric!r}, so it must be a number, not {value!r}"
                )
    return metrics


def of_another_tool(values: Mapping[str, Any]) -> dict[str, Scalar]:
    """Returns the metrics in what a program or a framework has logged.

    Such a log may hold lists, pictures and reserved names, and none of these is a reason to fail.
    """
    renamed = {
        f"program/{name}" if name in OWN_FIELDS else name: value for name, value in values.items()
    }
    return to_metrics(_only_scalars(renamed, depth=1), goal=None)


def _only_scalars(values: Mapping[Any, Any], depth: int) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and depth < limits.NESTING:
            kept[str(name)] = _only_scalars(value, depth + 1)
        elif value is not None:
            with suppress(TypeError, ValueError):
                kept[str(name)] = _to_scalar(name, value)
    return kept


def _flatten_into(
    metrics: dict[str, Scalar], values: Mapping[Any, Any], prefix: str, depth: int
) -> None:
    if depth > limits.NESTING:
        raise ValueError(f"metrics may be nested {limits.NESTING} levels deep at most")
    for key, value in values.items():
        # A nested dict may have integer keys, such as the numbers of classes.
        if not (isinstance(key, str) or (depth > 0 and isinstance(key, int))):
            raise TypeError(f"a metric's name must be text, not {key!r}")
        name = f"{prefix}{key}"
        if not name.isascii():
            name = clean(name)
        if len(name) > limits.METRIC_NAME_CHARACTERS:
            raise ValueError(
                f"a metric's name may have {limits.METRIC_NAME_CHARACTERS:,} characters at most: "
                f"{name[:40]!r}..."
            )
        # Most values are floats, and the test for a float is far quicker than that for a Mapping.
        if type(value) is float:
            metrics[name] = value
        elif isinstance(value, Mapping):
            _flatten_into(metrics, value, f"{name}/", depth + 1)
        else:
            metrics[name] = _to_scalar(name, value)
        if len(metrics) > limits.METRICS_PER_REPORT:
            raise ValueError(f"a report may hold {limits.METRICS_PER_REPORT:,} metrics at most")


def is_missing(value: Any) -> bool:
    """Returns True for a library's mark of a missing value, which may convert to any number."""
    masked_arrays = sys.modules.get("numpy.ma")
    if masked_arrays is not None and isinstance(value, masked_arrays.MaskedArray):
        return bool(value.size == 1 and masked_arrays.is_masked(value))
    name = type(value).__name__
    if name == "MaskedTensor":
        return bool(value.numel() == 1 and not value.get_mask().any())
    return name in ("NAType", "NaTType")


def _to_scalar(name: str, value: Any) -> Scalar:
    cls = type(value)
    if cls is float or cls is bool or value is None:
        return value  # type: ignore[no-any-return]
    if isinstance(value, str):
        if len(value) > limits.METRIC_TEXT_CHARACTERS:
            raise ValueError(
                f"the metric {name!r} is {len(value):,} characters long, and the limit is "
                f"{limits.METRIC_TEXT_CHARACTERS:,}; write long text under bw.context().dir"
            )
        return clean(value)
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) <= _LARGEST_INT else float(value)
    if is_missing(value):
        return math.nan
    if (shape := getattr(value, "shape", None)) is not None:
        if any(length != 1 for length in shape):
            raise TypeError(
                f"the metric {name!r} has the shape {tuple(shape)}, but a metric is one number: "
                "reduce it, report each element under its own name, or keep it with bw.note"
            )
        # The `item` of some types, such as numpy's longdouble, is of that type again.
        item = value.item() if hasattr(value, "item") else value
        if type(item) is not cls:
            return _to_scalar(name, item)
    if hasattr(value, "__float__"):
        return float(value)
    problem = f"the metric {name!r} is a {cls.__name__}, but must be a number or text"
    if isinstance(value, list | tuple | range | os.PathLike):
        problem += f". To keep it with the trial, use bw.note({{{name!r}: ...}})"
    raise TypeError(problem)
