"""Trials as rows, for tables, files and filters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from budwood.results.trial import Trial

Row = dict[str, Any]
CONFIG_PREFIX = "config."
OWN = ("trial", "status", "score", "step", "steps_done", "feasible", "reason", "parent")


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def column_of(metric: str) -> str:
    """A metric may share the name of a trial's own column, as "score" often does."""
    is_taken = (metric in OWN and metric != "step") or metric.startswith(CONFIG_PREFIX)
    return f"metric.{metric}" if is_taken else metric


def _joined(own: Row, trial: Trial, entries: Iterable[Row]) -> Iterator[Row]:
    own.update(flatten(trial.config, CONFIG_PREFIX[:-1]))
    return (own | {column_of(key): value for key, value in entry.items()} for entry in entries)


def row_of(trial: Trial) -> Row:
    """With its metrics at the step of its score."""
    own = trial.id, trial.status, trial.score, trial.step, trial._record.step, trial.feasible
    entry = trial.scores | trial._entry_at(trial.step)
    row = dict(zip(OWN, (*own, trial.reason, trial.parent), strict=True))
    return next(_joined(row, trial, [entry]))


def rows_of(trials: Iterable[Trial], history: bool = False) -> list[Row]:
    """One for each trial; with `history`, for each step."""
    if history:
        return [row for t in trials for row in _joined({"trial": t.id}, t, t.history)]
    return list(map(row_of, trials))


def columns_of(rows: Iterable[Row]) -> list[str]:
    shapes = dict.fromkeys(map(tuple, rows))
    return list(dict.fromkeys(name for shape in shapes for name in shape))
