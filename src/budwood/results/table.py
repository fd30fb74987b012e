"""Trials as rows, for tables, files and filters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from budwood.results.metrics import metrics_of
from budwood.results.trial import Trial
from budwood.results.trial_files import file_names

Row = dict[str, Any]
"""The values of one trial or one step, by the names of their columns."""

CONFIG_PREFIX = "config."
METRIC_PREFIX = "metric."
NOTE_PREFIX = "note."
STEP_PREFIX = "step_of."
"""Such a column has the step of a metric's value, where that is not the step of the score."""
FILES_COLUMN = "trial.files"
TRIAL_COLUMNS = (
    "trial",
    "status",
    "score",
    "step",
    "steps_done",
    "feasible",
    "reason",
    "parent",
    "inexact",
    "revisions",
    "outdated",
)
"""The columns that every trial has, whatever its configuration and its metrics."""
SCORE_COLUMNS = ("score.mean", "score.standard_error", "score.repeats", "score.partial")
"""The columns that qualify a score. A run has those of them that apply to it."""
_TAKEN_NAMES = frozenset({*TRIAL_COLUMNS, *SCORE_COLUMNS, FILES_COLUMN}) - {"step"}


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts, with names such as "optimizer.lr"."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def parameters_of(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each parameter. Each item of a list is a parameter."""
    for name, value in flatten(config):
        if isinstance(value, list | tuple) and value:
            items = {f"{name}[{index}]": item for index, item in enumerate(value)}
            yield from parameters_of(items)
        else:
            yield name, value


def column_of(metric: str) -> str:
    """Return a metric's column. It has a prefix if the name is taken, as "score" often is."""
    return METRIC_PREFIX + metric if _is_taken(metric) else metric


def metric_of(column: str) -> str:
    """Return the metric that a column holds. This undoes `column_of`."""
    name = column.removeprefix(METRIC_PREFIX)
    return name if _is_taken(name) else column


def _is_taken(name: str) -> bool:
    if name.startswith(METRIC_PREFIX):
        return _is_taken(name.removeprefix(METRIC_PREFIX))
    return name in _TAKEN_NAMES or name.startswith((CONFIG_PREFIX, NOTE_PREFIX, STEP_PREFIX))


def rows_of(trials: Iterable[Trial], history: bool = False) -> list[Row]:
    """Return a row for each trial or, with `history`, for each step of each trial."""
    if history:
        return [row for trial in trials for row in _step_rows(trial)]
    return [_trial_row(trial) for trial in trials]


def columns_of(rows: Iterable[Row]) -> list[str]:
    """Return the names of all the columns of these rows, in order of first appearance."""
    distinct_key_lists = dict.fromkeys(map(tuple, rows))  # Most rows have the same keys.
    return list(dict.fromkeys(name for keys in distinct_key_lists for name in keys))


def _trial_row(trial: Trial) -> Row:
    return {
        "trial": trial.id,
        "status": trial.status,
        "score": trial.score,
        "step": trial.step,
        "steps_done": trial._record.step,
        "feasible": trial.feasible,
        "reason": trial.reason,
        "parent": trial.parent,
        "inexact": trial.inexact,
        "revisions": "+".join(map(str, trial.revisions)),
        "outdated": trial.outdated,
        **_score_cells(trial),
        **_config_cells(trial),
        **_summary_cells(trial),
        **_note_and_file_cells(trial),
    }


def _summary_cells(trial: Trial) -> Row:
    """Return a trial's metrics. One from another step than the score's is followed by its step."""
    metrics = metrics_of(trial)
    cells = {}
    for name, value in metrics.values.items():
        cells[column_of(name)] = value
        if name in metrics.other_steps:
            cells[STEP_PREFIX + name] = metrics.other_steps[name]
    return cells


def _note_and_file_cells(trial: Trial) -> Row:
    cells = {NOTE_PREFIX + name: value for name, value in trial.notes.items()}
    if names := file_names(trial.dir):
        cells[FILES_COLUMN] = names
    return cells


def _score_cells(trial: Trial) -> Row:
    final = trial._final
    has_repeats = final.noise is not None
    cells: Row = {}
    if has_repeats:
        cells["score.mean"] = trial.mean
    if has_repeats or final.terms.is_mean:
        cells["score.standard_error"] = trial.standard_error
    if has_repeats:
        cells["score.repeats"] = trial.repeats
    if final.has_partial_scores:
        cells["score.partial"] = trial.partial
    return cells


def _step_rows(trial: Trial) -> list[Row]:
    shared = {"trial": trial.id, **_config_cells(trial)}
    return [shared | _metric_cells(entry) for entry in trial.history]


def _config_cells(trial: Trial) -> Row:
    return dict(flatten(trial.config, CONFIG_PREFIX.removesuffix(".")))


def _metric_cells(metrics: dict[str, Any]) -> Row:
    return {column_of(name): value for name, value in metrics.items()}
