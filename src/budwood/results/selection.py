"""The trials of a run that pass a filter, with their rows."""

from __future__ import annotations

import math
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Any

from budwood.errors import did_you_mean
from budwood.protocol.goal import Goal
from budwood.protocol.records import DRIVER_KILLED
from budwood.results import where as filters
from budwood.results.table import CONFIG_PREFIX, OWN, Row, column_of, columns_of
from budwood.results.trial import Trial
from budwood.trial.metrics import OWN_FIELDS

if TYPE_CHECKING:
    from budwood.results.run import Run


class Selection:
    def __init__(self, run: Run, where: str | None = None) -> None:
        if not isinstance(where, str | None):
            raise TypeError(f'where must be text, such as "lr < 0.01", not {where!r}')
        self.run, self.trials = run, run.trials
        self.goal: Goal = run._goal
        if where and where.strip() and run.trials:
            test = filters.parse(where, self.column)
            self.trials = [trial for trial in run.trials if test(self.row(trial))]

    def row(self, trial: Trial) -> Row:
        return self.run._rows[trial.id]

    @cached_property
    def columns(self) -> list[str]:
        """Those of the whole run, so that no filter changes them."""
        return columns_of(self.run._rows)

    def column(self, name: str) -> str:
        """A bare name is a trial's own column or an objective; else a parameter; else a metric."""
        first = *OWN, *map(column_of, self.goal.metrics)
        meanings = CONFIG_PREFIX + name, name, name.removeprefix("metric.")
        found = (column for column in meanings if column in self.columns)
        if column := name if name in first else next(found, "trial" if name == "id" else None):
            return column
        short = [column.removeprefix(CONFIG_PREFIX) for column in self.columns]
        raise ValueError(f"the trials have no {name!r}.{did_you_mean(name, short)}")

    def name_of(self, column: str) -> str:
        """The shortest that leads back to it."""
        names = column.removeprefix(CONFIG_PREFIX), column, f"metric.{column}"
        return next(name for name in names if self.column(name) == column)

    @cached_property
    def metrics(self) -> list[str]:
        """The columns of those that the run is judged by; with no objective, of the first few."""
        others = (
            c for c in self.columns if c not in (*OWN, *OWN_FIELDS) and CONFIG_PREFIX not in c
        )
        return list(dict.fromkeys(map(column_of, self.goal.metrics))) or list(others)[:4]

    @cached_property
    def ranked(self) -> list[Trial]:
        """Those that are feasible and have not failed, best first."""
        chosen = {trial.id for trial in self.trials}
        return [trial for trial in self.run._ranked if trial.id in chosen]

    @cached_property
    def parameters(self) -> list[str]:
        """The columns of the configuration that differ between the run's trials."""
        rows = self.run._rows
        own = (column for column in self.columns if column.startswith(CONFIG_PREFIX))
        return [c for c in own if any(row.get(c) != rows[0].get(c) for row in rows)]

    @property
    def main_columns(self) -> list[str]:
        """What a table for people shows."""
        results = [*self.metrics, *["feasible"] * bool(self.goal.constraints)]
        steps = ["step", "steps_done"] if self.goal.objectives else ["steps_done"]
        return ["trial", "status", *results, *steps, *self.parameters, "reason"]

    def sorted(self, name: str | None, descending: bool = False) -> list[Trial]:
        """By a column, with gaps last; or with None, best first."""
        if name is None or not self.trials:
            scored = {trial.id for trial in self.ranked}
            trials = self.ranked[::-1] if descending else self.ranked
            return trials + [trial for trial in self.trials if trial.id not in scored]
        column = self.column(name)
        keys = {trial.id: _sort_key(self.row(trial).get(column)) for trial in self.trials}
        present = [trial for trial in self.trials if keys[trial.id]]
        present.sort(key=lambda trial: keys[trial.id], reverse=descending)
        return present + [trial for trial in self.trials if not keys[trial.id]]

    def summary(self) -> dict[str, Any]:
        """The state of the whole run, as plain data."""
        run, record = self.run, self.run._record
        is_cut_off = not (run.reason or run._is_live or record.kind == "Tuner")
        steps = (trial._record.step - trial._record.first_step for trial in run.trials)
        return {
            "path": str(run.path),
            "running": run._is_live,
            "reason": DRIVER_KILLED if is_cut_off else run.reason,
            "objectives": {o.metric: o.direction for o in self.goal.objectives},
            "constraints": list(map(str, self.goal.constraints)),
            "trials": dict(Counter(trial.status for trial in run.trials)),
            "steps": sum(steps),
            "seconds": record.seconds,
            "best": run.best and describe(run.best),
        }


def describe(trial: Trial) -> dict[str, Any]:
    """A trial as plain data."""
    names = "id", "status", "reason", "score", "scores", "feasible", "step", "config", "parent"
    return {name: getattr(trial, name) for name in names}


def _sort_key(value: Any) -> tuple[Any, ...]:
    if isinstance(value, int | float):
        return () if math.isnan(value) else (0, value)
    return () if value is None else (1, str(value))
