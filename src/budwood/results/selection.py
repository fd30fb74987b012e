"""The trials of a run that pass a filter, with their rows."""

from __future__ import annotations

import math
from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

from budwood.errors import did_you_mean
from budwood.protocol.records import DRIVER_KILLED
from budwood.results import where as filters
from budwood.results.contents import RunContents
from budwood.results.metrics import metrics_of
from budwood.results.table import (
    CONFIG_PREFIX,
    FILES_COLUMN,
    METRIC_PREFIX,
    NOTE_PREFIX,
    SCORE_COLUMNS,
    STEP_PREFIX,
    TRIAL_COLUMNS,
    Row,
    column_of,
    columns_of,
    metric_of,
)
from budwood.results.trial import Trial
from budwood.results.trial_files import file_names
from budwood.trial.metrics import OWN_FIELDS

_METRICS_WITHOUT_AN_OBJECTIVE = 4
"""A table shows this many metrics of a run that has no objective."""


class Selection:
    """The trials that pass the filter `where`. Tables, exports and figures all start from this.

    The columns are always those of the whole run, so that no filter changes a table's layout.
    """

    def __init__(self, run: RunContents, where: str | None = None) -> None:
        if not isinstance(where, str | None):
            raise TypeError(f'where must be text, such as "lr < 0.01", not {where!r}')
        self.run = run
        self.goal = run._goal
        self.trials = run.trials
        self.is_filtered = bool(where and where.strip())
        if where and self.is_filtered and run.trials:
            passes = filters.parse(where, self.find_column)
            self.trials = [trial for trial in run.trials if passes(self.row(trial))]

    def row(self, trial: Trial) -> Row:
        return self.run._rows[trial.id]

    @cached_property
    def columns(self) -> list[str]:
        return columns_of(self.run._rows)

    def find_column(self, name: str) -> str:
        """Return the column that a user means by a name.

        A name with no prefix means, in this order of preference: a column that every trial has, a
        metric that the run is judged by, a parameter, another metric, or a note.
        """
        if name in TRIAL_COLUMNS or name in map(column_of, self.goal.metrics):
            return name
        as_metric = column_of(name.removeprefix(METRIC_PREFIX))
        for column in (CONFIG_PREFIX + name, name, as_metric, NOTE_PREFIX + name):
            if column in self.columns:
                return column
        if name == "id":
            return "trial"
        if name == "files" and FILES_COLUMN in self.columns:
            return FILES_COLUMN
        short_names = [
            column.removeprefix(CONFIG_PREFIX).removeprefix(NOTE_PREFIX) for column in self.columns
        ]
        raise ValueError(f"the trials have no {name!r}.{did_you_mean(name, short_names)}")

    def shortest_name(self, column: str) -> str:
        """Return the shortest name for which `find_column` gives this column."""
        names = (column.removeprefix(CONFIG_PREFIX), column, METRIC_PREFIX + column)
        return next(name for name in names if self.find_column(name) == column)

    @cached_property
    def metrics(self) -> list[str]:
        """The columns of the metrics that the run is judged by, or else of its first few."""
        if self.goal.metrics:
            return list(dict.fromkeys(map(column_of, self.goal.metrics)))
        return self.reported_metrics[:_METRICS_WITHOUT_AN_OBJECTIVE]

    @cached_property
    def reported_metrics(self) -> list[str]:
        """The columns of all the metrics that the trials have reported."""
        built_in = {*TRIAL_COLUMNS, *SCORE_COLUMNS, *OWN_FIELDS, FILES_COLUMN}
        prefixes = (CONFIG_PREFIX, NOTE_PREFIX, STEP_PREFIX)
        return [
            column
            for column in self.columns
            if column not in built_in and not column.startswith(prefixes)
        ]

    @cached_property
    def numeric_metrics(self) -> list[str]:
        """The names of the metrics that are numbers, however seldom and in however few trials."""
        return [
            metric_of(column)
            for column in self.reported_metrics
            if any(type(row.get(column)) in (int, float) for row in self.run._rows)
        ]

    @property
    def further_columns(self) -> list[str]:
        """The columns of the metrics, notes and files that are not among `main_columns`."""
        metrics = [column for column in self.reported_metrics if column not in self.metrics]
        notes = [column for column in self.columns if column.startswith(NOTE_PREFIX)]
        files = [FILES_COLUMN] if FILES_COLUMN in self.columns else []
        return [*metrics, *notes, *files]

    @cached_property
    def parameters(self) -> list[str]:
        """The columns of the configuration that differ between the run's trials."""
        rows = self.run._rows
        config_columns = [column for column in self.columns if column.startswith(CONFIG_PREFIX)]
        return [
            column
            for column in config_columns
            if any(row.get(column) != rows[0].get(column) for row in rows)
        ]

    @property
    def constants(self) -> list[str]:
        """The columns of the configuration that are the same in all the run's trials."""
        config_columns = [column for column in self.columns if column.startswith(CONFIG_PREFIX)]
        return [column for column in config_columns if column not in self.parameters]

    @property
    def main_columns(self) -> list[str]:
        """The columns that a table for people shows."""
        columns = ["trial", "status", *self.metrics]
        columns += [name for name in SCORE_COLUMNS if name in self.columns]
        if self.goal.constraints:
            columns.append("feasible")
        if self.goal.objectives:
            columns.append("step")
        columns += ["steps_done", *self.parameters]
        if any(trial.inexact for trial in self.run.trials):
            columns.append("inexact")
        if any(trial.outdated for trial in self.run.trials):
            columns += ["revisions", "outdated"]
        return [*columns, "reason"]

    @cached_property
    def ranked(self) -> list[Trial]:
        """The selected trials that can win, best first."""
        selected_ids = {trial.id for trial in self.trials}
        return [trial for trial in self.run._ranked if trial.id in selected_ids]

    def sorted(self, name: str | None, descending: bool = False) -> list[Trial]:
        """Return the trials in the order of a column or, if `name` is None, best first.

        In either direction, the trials that have no value to sort by come last.
        """
        if name is None or not self.trials:
            ordered = self.ranked[::-1] if descending else self.ranked
            partial = [trial for trial in self.trials if trial.partial and trial.status != "failed"]
            partial.sort(key=self._promise)
            ordered = ordered + partial
        else:
            column = self.find_column(name)
            cells = {trial.id: self.row(trial).get(column) for trial in self.trials}
            ordered = [trial for trial in self.trials if not _is_missing(cells[trial.id])]
            ordered.sort(key=lambda trial: _sort_key(cells[trial.id]), reverse=descending)
        ordered_ids = {trial.id for trial in ordered}
        return ordered + [trial for trial in self.trials if trial.id not in ordered_ids]

    def _promise(self, trial: Trial) -> tuple[int, float]:
        """Order partial trials by how far they got, and only then by their scores."""
        return -trial._record.step, self.goal.loss(trial._record.scores)

    def summary(self) -> dict[str, Any]:
        """Return the state of the whole run, as plain data."""
        run = self.run
        driver_was_killed = not (run.reason or run._is_live or run._record.kind == "Tuner")
        return {
            "path": str(run.path),
            "running": run._is_live,
            "reason": DRIVER_KILLED if driver_was_killed else run.reason,
            "objectives": {each.metric: each.direction for each in self.goal.objectives},
            "constraints": [str(constraint) for constraint in self.goal.constraints],
            "trials": dict(Counter(trial.status for trial in run.trials)),
            "steps": sum(trial._record.step - trial._record.first_step for trial in run.trials),
            "seconds": run._record.seconds,
            "best": None if run._best is None else describe(run._best),
            "revision": run._record.revision,
            "warning": run._ranking_note,
            # What a run has learned is said at its end, and not worked out at each refresh.
            "findings": [] if run._is_live else run.findings,
        }


def describe(trial: Trial) -> dict[str, Any]:
    """Return the main facts of a trial, as plain data."""
    names = (
        "id",
        "status",
        "reason",
        "score",
        "scores",
        "partial",
        "mean",
        "standard_error",
        "repeats",
        "feasible",
        "step",
        "config",
        "parent",
        "inexact",
        "revisions",
        "outdated",
    )
    metrics = metrics_of(trial)
    return {name: getattr(trial, name) for name in names} | {
        "metrics": {name: each for name, each in metrics.values.items() if name not in OWN_FIELDS},
        "step_of": metrics.other_steps,
        "notes": trial.notes,
        "files": file_names(trial.dir),
    }


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


class _SortKey(NamedTuple):
    """Orders the cells of a mixed column: numbers first, and then all other values as text."""

    is_text: bool
    value: float | str


def _sort_key(cell: Any) -> _SortKey:
    if isinstance(cell, int | float):
        return _SortKey(is_text=False, value=cell)
    return _SortKey(is_text=True, value=str(cell))
