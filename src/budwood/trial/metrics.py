"""Turning what a function reports into scalars, so that nothing else crosses to the driver."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from budwood import limits
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scalar

RESERVED = frozenset({"step_seconds", "total_seconds", "timestamp", "host", "pid"})
OWN_FIELDS = RESERVED | {"step"}
NO_OBJECTIVE = "result"
"""The name of a bare number when there is no objective to call it by."""
_LARGEST_INT = 2**63 - 1


def clean(text: str) -> str:
    """Text that can be encoded, whatever stray surrogates it held."""
    return str.encode(text, errors="backslashreplace").decode()


def to_scalar(name: str, value: Any) -> Scalar:
    kind = type(value)
    if kind is float or kind is bool or value is None:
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
    if (shape := getattr(value, "shape", None)) is not None:
        if any(length != 1 for length in shape):
            raise TypeError(
                f"the metric {name!r} has the shape {tuple(shape)}, but a metric is one number: "
                "reduce it, or report each element under its own name"
            )
        if hasattr(value, "item") and type(item := value.item()) is not kind:
            return to_scalar(name, item)
    if hasattr(value, "__float__"):
        return float(value)
    raise TypeError(f"the metric {name!r} is a {kind.__name__}, but must be a number or text")


def to_metrics(values: Mapping[Any, Any], goal: Goal | None) -> dict[str, Scalar]:
    """Nested dicts are flattened to names such as "valid/loss"."""
    metrics: dict[str, Scalar] = {}
    _flatten(values, "", metrics, 0)
    if not RESERVED.isdisjoint(metrics):
        name = min(RESERVED.intersection(metrics))
        raise ValueError(f"Budwood adds {name!r} to every report; give your metric another name")
    for name in goal.metrics if goal else ():
        if isinstance(value := metrics.get(name), str):
            raise TypeError(f"trials are judged by {name!r}, so it must be a number, not {value!r}")
    return metrics


def of_another_tool(values: Mapping[str, Any]) -> dict[str, Scalar]:
    """Their logs also hold lists, pictures and names that are taken, which is no reason to fail."""
    renamed = {f"program/{k}" if k in OWN_FIELDS else k: v for k, v in values.items()}
    return to_metrics(_scalars(renamed, 1), None)


def _scalars(values: Mapping[Any, Any], depth: int) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and depth < limits.NESTING:
            kept[str(name)] = _scalars(value, depth + 1)
        elif value is not None:
            with suppress(TypeError, ValueError):
                kept[str(name)] = to_scalar(name, value)
    return kept


def _flatten(values: Mapping[Any, Any], prefix: str, out: dict[str, Scalar], depth: int) -> None:
    if depth > limits.NESTING:
        raise ValueError(f"metrics may be nested {limits.NESTING} levels deep at most")
    for key, value in values.items():
        if not isinstance(key, str) and not (depth and isinstance(key, int)):
            raise TypeError(f"a metric's name must be text, not {key!r}")
        name = clean(f"{prefix}{key}")
        if len(name) > limits.METRIC_NAME_CHARACTERS:
            raise ValueError(
                f"a metric's name may have {limits.METRIC_NAME_CHARACTERS:,} characters at most: "
                f"{name[:40]!r}..."
            )
        if type(value) is not float and isinstance(value, Mapping):
            _flatten(value, f"{name}/", out, depth + 1)
        else:
            out[name] = to_scalar(name, value)
        if len(out) > limits.METRICS_PER_REPORT:
            raise ValueError(f"a report may hold {limits.METRICS_PER_REPORT:,} metrics at most")
