"""Reading past experiments from the rows of a table.

The tables that Budwood, Optuna, scikit-learn and MLflow write need no editing. In any other table,
the columns have the names of the parameters and of the objective.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from budwood.api.elsewhere.cells import parsed, plain
from budwood.api.elsewhere.past_result import PastResult
from budwood.errors import did_you_mean
from budwood.protocol.goal import Goal
from budwood.results.table import (
    CONFIG_PREFIX,
    FILES_COLUMN,
    METRIC_PREFIX,
    NOTE_PREFIX,
    SCORE_COLUMNS,
    TRIAL_COLUMNS,
    column_of,
)
from budwood.trial.metrics import OWN_FIELDS
from budwood.wording import abridged

_OPTUNA_PREFIX = "params_"
_PARAMETER_PREFIXES = (CONFIG_PREFIX, _OPTUNA_PREFIX, "param_", "params.")
_METRIC_PREFIXES = (METRIC_PREFIX, "metrics.", "values_")
_NOTE_PREFIXES = (NOTE_PREFIX, "user_attrs_")
_OPTUNA_CONSTRAINTS_PREFIX = "system_attrs_constraints"
_SKLEARN_PARAMETERS = "params"
"""This column has each row's parameters as a dict, in which they have kept their types."""
_STATUS_COLUMNS = ("state", "status")
_STATUSES: dict[str, Literal["completed", "stopped"] | None] = {
    **dict.fromkeys(("complete", "completed", "finished", "terminated"), "completed"),
    **dict.fromkeys(("done", "ok", "success", "succeeded"), "completed"),
    **dict.fromkeys(("pruned", "stopped", "paused"), "stopped"),
    **dict.fromkeys(("fail", "failed", "error", "crashed", "killed", "preempted")),
    **dict.fromkeys(("running", "waiting", "pending", "scheduled")),
}
"""Our status for each word that trackers and tuners use. None stands for no result."""
_MOST_NAMES_SHOWN = 12


def results_of_table(
    rows: Sequence[Mapping[Any, Any]], name: str, goal: Goal, *, keeps_types: bool
) -> list[PastResult]:
    columns = list(dict.fromkeys(str(column) for row in rows for column in row))
    if not columns:
        return []
    is_from_budwood = "trial" in columns and any(c.startswith(CONFIG_PREFIX) for c in columns)
    if is_from_budwood and {"step", "step_seconds"} <= set(columns) and "status" not in columns:
        raise ValueError(
            f"{name} has a row for each step, but a row must be a whole trial. Export the run "
            "without its history, or give its folder"
        )
    score_columns = {metric: _column_for(metric, columns, name, goal) for metric in goal.metrics}
    results = []
    for number, row in enumerate(rows, start=1):
        cells = dict.fromkeys(columns) | {str(column): plain(cell) for column, cell in row.items()}
        results.append(_result(cells, f"row {number} of {name}", score_columns, keeps_types))
    return results


def _column_for(metric: str, columns: list[str], table: str, goal: Goal) -> str:
    candidates = [column_of(metric), metric]
    candidates += (prefix + metric for prefix in (*_METRIC_PREFIXES, *_NOTE_PREFIXES))
    is_optunas = any(column.startswith(_OPTUNA_PREFIX) for column in columns)
    if is_optunas and not goal.has_front and metric == goal.objectives[0].metric:
        candidates += (f"value_{metric}", "value")
    for candidate in candidates:
        if candidate in columns:
            return candidate
    shown = abridged(columns, _MOST_NAMES_SHOWN)
    raise ValueError(
        f"{table} has no column {metric!r}, by which trials are judged; it has: {shown}."
        f"{did_you_mean(metric, columns)} Rename the column, or the objective"
    )


def _result(
    cells: dict[str, Any], label: str, score_columns: dict[str, str], keeps_types: bool
) -> PastResult:
    is_ours = any(column.startswith(CONFIG_PREFIX) for column in cells) and "steps_done" in cells
    status = _status(cells, label)
    if is_ours and parsed(cells.get("outdated")) is True:
        status = None
    # Only our own table tells whether the score of a trial that was cut short may count.
    has_whole_score = status == "completed"
    if is_ours and status is not None:
        has_whole_score = parsed(cells.get("score.partial")) is not True
    scores = _scores(cells, label, score_columns) if has_whole_score else {}

    unwanted = set(score_columns.values())
    if is_ours:
        unwanted.update(TRIAL_COLUMNS, SCORE_COLUMNS, OWN_FIELDS, [FILES_COLUMN])
    parameters = {}
    other_values = {}
    notes = {}
    for column, cell in cells.items():
        if column in unwanted or column.lower() in _STATUS_COLUMNS:
            continue
        if column.startswith(_PARAMETER_PREFIXES):
            parameters[_without_prefix(column, _PARAMETER_PREFIXES)] = cell
        elif not column.startswith(_NOTE_PREFIXES):
            other_values[_without_prefix(column, _METRIC_PREFIXES)] = cell
        elif parsed(cell) is not None:
            notes[_without_prefix(column, _NOTE_PREFIXES)] = cell
    typed_parameters = parsed(cells.get(_SKLEARN_PARAMETERS))
    if parameters and isinstance(typed_parameters, dict):
        parameters |= {name: plain(value) for name, value in typed_parameters.items()}
        del other_values[_SKLEARN_PARAMETERS]
        keeps_types = True
    return PastResult(
        label=label,
        status=status,
        parameters=parameters,
        other_values=other_values,
        keeps_types=keeps_types,
        scores=scores,
        notes=notes,
        breaks_a_constraint=_breaks_a_constraint(cells, is_ours),
        began_from_a_checkpoint=is_ours and parsed(cells.get("parent")) is not None,
    )


def _breaks_a_constraint(cells: dict[str, Any], is_ours: bool) -> bool:
    """Optuna's table has the amounts by which a trial exceeds its limits, singly or in a list."""
    if is_ours:
        return parsed(cells.get("feasible")) is False
    excesses: list[Any] = []
    for column, cell in cells.items():
        if column.startswith(_OPTUNA_CONSTRAINTS_PREFIX):
            value = parsed(cell)
            excesses += value if isinstance(value, list | tuple) else [value]
    return any(isinstance(excess, int | float) and excess > 0 for excess in excesses)


def _status(cells: dict[str, Any], label: str) -> Literal["completed", "stopped"] | None:
    for column, cell in cells.items():
        if column.lower() not in _STATUS_COLUMNS or parsed(cell) is None:
            continue
        word = str(cell).strip().lower()
        if word not in _STATUSES:
            raise ValueError(
                f"{label} has {column}={cell!r}, which does not say whether it ran to its end. "
                'Write "completed", "stopped" or "failed" there, or drop the column'
            )
        return _STATUSES[word]
    return "completed"


def _scores(cells: dict[str, Any], label: str, columns: dict[str, str]) -> dict[str, float]:
    scores = {}
    for metric, column in columns.items():
        value = parsed(cells[column])
        if value is None:
            return {}
        if not isinstance(value, int | float):
            cure = "If the row has no result, leave the cell empty"
            if isinstance(value, tuple):
                cure = "A comma is read only if all the column's cells are plain numbers or empty"
            raise ValueError(
                f"{label} has {column}={cells[column]!r}, where a plain number is needed. {cure}"
            )
        scores[metric] = float(value)
    return scores


def _without_prefix(column: str, prefixes: tuple[str, ...]) -> str:
    for prefix in prefixes:
        if column.startswith(prefix):
            return column.removeprefix(prefix)
    return column
