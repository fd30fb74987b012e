"""Turning what a program prints and sends into the steps of its trial."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from budwood.errors import RemoteError
from budwood.programs import advice, output
from budwood.programs.command import CommandTemplate
from budwood.programs.reader import LineReader
from budwood.programs.sources import CHOICES, Fallbacks, Source
from budwood.trial import calls
from budwood.trial.metrics import of_another_tool
from budwood.trial.session import Session

_SUMMARY_SUFFIX = re.compile(r"\.(min|max|best|last)$")
"""Matches what W&B appends to a metric's name to speak of its summary, as in "loss.min"."""


class MaxStepsExceeded(Exception):
    """The program has begun a step beyond `max_steps`, and is to be ended."""


class Listener:
    """Decides which step each of a program's metrics belongs to, and reports the metric.

    With `bw.steps` and `bw.report`, steps are as in a function. Otherwise a step is one value of
    the objective. Any other metric then joins the last step if that step lacks the metric, or else
    the next step.

    A program may log the objective to a W&B run for each fold, and afterwards to the sweep's own
    run. That last value is its result, like the score that a function returns.
    """

    def __init__(
        self,
        session: Session,
        command: CommandTemplate,
        patterns: Sequence[re.Pattern[str]],
        results_from: str | None,
    ) -> None:
        self._session = session
        self._command = command
        self._has_patterns = bool(patterns)
        self._chosen = CHOICES[results_from] if results_from else None
        """The only source of the objective, if the user has named one."""
        self._reader = LineReader(session, patterns, self._chosen)
        self._goal = session.job.goal
        self._objective = next(iter(self._goal.metrics), None)
        self._fallbacks = Fallbacks(self._objective)
        self._held_steps: Counter[Source] = Counter()
        """How many values of the objective each source has given that wait for the exit."""
        self.is_hydra_app = False
        self._problem_of_return: str | None = None
        self._source_of_metric: dict[str, Source] = {}
        """The way by which each metric came first."""
        self._names_in_last_step: set[str] = set()
        self._last_wandb_step: Any = None
        """The `step` that the program gave to `wandb.log` for the last step, if it gave one."""
        self._metrics_for_next_step: dict[str, Any] = {}
        self._has_other_runs = False
        """A W&B run other than the sweep's own has logged the objective."""
        self._result: dict[str, Any] = {}
        self._loop: Iterator[int] | None = None
        """The trial's `bw.steps`, which follows the program's own loop if the program has one."""
        if session.job.max_steps:  # The program may then finish by itself after its last step.
            session.expect_steps(session.job.max_steps)

    def on_line(self, line: str, is_stderr: bool) -> None:
        """Take in one line of the program's output."""
        for source, values in self._reader.read(line, is_stderr):
            self._log_or_hold(source, values)

    def on_message(self, call: str, *arguments: Any) -> bool:
        """Take in a message from `program_client.ask`. Only "next_step" is ever answered False."""
        match call, arguments:
            case "log", [values, wandb_step, is_of_another_run]:
                if not self._take_as_result(values, is_of_another_run):
                    self._log(Source.WANDB_LOG, values, wandb_step)
            case "summary", [values, is_of_another_run]:
                if not self._take_as_result(values, is_of_another_run):
                    self._log_summary(values)
            case "tensorboard", [values]:
                self._log_or_hold(Source.TENSORBOARD, values)
            case "hydra_started", []:
                self.is_hydra_app = True
            case "hydra_returned", [value]:
                self._hold_returned(value)
            case "report", [metrics, step, has_state]:
                self._warn_of_unsaved_state(has_state)
                metrics = self._claim(Source.BW_REPORT, metrics)
                if metrics:
                    self._report(metrics, step)
            case "note", [notes]:
                self._session.note(notes)
            case "steps", [count, has_state]:
                self._warn_of_unsaved_state(has_state)
                self._loop = iter(calls.steps(count))
            case "next_step", [] if self._loop is not None:
                return next(self._loop, None) is not None
            case "stop", [reason]:
                calls.stop(reason)
        return True

    def _take_as_result(self, values: dict[str, Any], is_of_another_run: bool) -> bool:
        """Keep the objective that the sweep's own run logs after other runs. True if this is it."""
        if self._chosen or not (is_of_another_run or self._has_other_runs):
            return False
        metrics = self._to_metrics(values)
        if self._objective not in metrics:
            return False
        self._has_other_runs = True
        if is_of_another_run:
            return False
        self._result |= metrics
        return True

    def finish(self) -> dict[str, Any]:
        """Report what is left once the program has exited, and return its result, if it has one.

        Raises if the program gave no metric at all.
        """
        self._take_fallback()
        if self._metrics_for_next_step:
            # No next step has come, so these metrics join the last step.
            step = max(self._session.step, 1) if self._loop is None else None
            calls.report(self._metrics_for_next_step, step=step)
        if self._objective is None:
            return self._result

        counted = self._source_of_metric.get(self._objective)
        if counted is not None:
            self._reader.warn_of_mixed_lines(counted)
            for other in self._fallbacks.with_other_results():
                self._session.warn(advice.other_results(self._objective, counted, other))
        elif self._problem_of_return:
            raise RemoteError(self._problem_of_return, None)
        elif not self._has_any_metric:
            problem = advice.no_result(
                self._objective, self._has_patterns, self._chosen, self._command
            )
            if self._reader.first_problem:
                problem = f"the program gave no result: {self._reader.first_problem}"
            raise RemoteError(problem, None)
        if self._has_other_runs and not self._result and self._goal.score != "mean":
            self._session.warn(advice.SEVERAL_RUNS.format(objective=self._objective))
        return self._result

    def _log_or_hold(self, source: Source, values: dict[str, Any]) -> None:
        """Log the values if their source counts at once, and otherwise hold them until the exit."""
        if source in (Source.STDOUT, self._chosen):
            self._log(source, values)
        elif self._chosen is None or source is Source.PROGRESS_BAR:
            metrics = self._to_metrics(values)
            self._fallbacks.hold(source, metrics)
            if self._objective in metrics and self._objective not in self._source_of_metric:
                has_had_max_steps = self._held_steps[source] == self._session.job.max_steps
                self._held_steps[source] += 1
                if has_had_max_steps and source in CHOICES.values():
                    self._session.warn(advice.still_held(self._objective, source))

    def _hold_returned(self, value: float | dict[str, Any] | str) -> None:
        """Hold what a Hydra app has returned. Text is the name of a type that is no result."""
        if self._objective is None:
            return
        if isinstance(value, float) and not self._goal.has_front:
            value = {self._objective: value}
        if isinstance(value, dict) and self._objective in self._to_metrics(value):
            self._log_or_hold(Source.HYDRA_RETURN, value)
        else:
            self._problem_of_return = advice.unusable_return(value, self._goal)

    def _take_fallback(self) -> None:
        """Report the held values of one source, if the objective has come in no other way."""
        fallback = self._fallbacks.preferred()
        if fallback is None or self._objective is None:
            return
        source, held = fallback
        if source is Source.HYDRA_RETURN:
            self._result = self._claim(source, held[-1])
            return
        if self._loop is not None:
            raise RemoteError(advice.too_late_for_the_loop(self._objective, source), None)
        self._session.warn(advice.read_at_exit(self._objective, source))
        # `max_steps` may end the trial at one of these steps, so the warnings come first.
        self._reader.warn_of_mixed_lines(source)
        for metrics in held:
            if self._objective in metrics:
                self._spare_next_step_a_decision(self._held_steps[source])
            self._log(source, metrics)

    def _spare_next_step_a_decision(self, steps_in_all: int) -> None:
        """Keep schedulers and budgets from stopping a trial whose program has exited already.

        A stop would save no time, and lose the later steps. No trial is stopped at the end of its
        loop, so each step is announced as that end. The last step keeps the length that
        `max_steps` promises, so that a program with fewer steps is still known to fall short.
        """
        session = self._session
        next_step = session.step + 1
        if session.job.max_steps and next_step >= steps_in_all:
            session.expect_steps(session.job.max_steps)
        else:
            session.expect_steps(next_step)

    @property
    def _has_any_metric(self) -> bool:
        return bool(self._source_of_metric)

    def _warn_of_unsaved_state(self, has_state: bool) -> None:
        if has_state and not self._has_any_metric:
            self._session.warn(advice.NO_STATE)

    def _log_summary(self, values: dict[str, Any]) -> None:
        """Log the values of `wandb.summary`. A name that is in use gets the prefix "summary/"."""
        renamed = {}
        for name, value in values.items():
            if self._source_of_metric.get(name) in (None, Source.WANDB_SUMMARY):
                renamed[name] = value
            else:
                renamed[f"summary/{name}"] = value
        self._log(Source.WANDB_SUMMARY, renamed)

    def _log(self, source: Source, values: dict[str, Any], wandb_step: Any = None) -> None:
        """Report values that the program has printed or logged, or keep them for the next step."""
        metrics = self._claim(source, self._to_metrics(values))
        if not metrics:
            return
        if self._loop is None and self._joins_last_step(metrics, wandb_step):
            self._report(metrics, self._session.step)
        elif self._loop is not None or self._objective is None or self._objective in metrics:
            self._last_wandb_step = wandb_step
            self._report(metrics, step=None)
        else:
            self._metrics_for_next_step |= metrics

    def _joins_last_step(self, metrics: dict[str, Any], wandb_step: Any) -> bool:
        if wandb_step is not None:
            return bool(wandb_step == self._last_wandb_step)
        if self._objective is None or self._objective in metrics:
            return False
        if not self._names_in_last_step or self._metrics_for_next_step:
            return False
        return self._names_in_last_step.isdisjoint(metrics)

    def _claim(self, source: Source, metrics: dict[str, Any]) -> dict[str, Any]:
        """Returns the metrics that have not come by another way before, and notes their source.

        A program that both prints and logs a metric must not have each step counted twice.
        """
        claimed = {}
        may_give_objective = self._chosen is None or source in (self._chosen, Source.PROGRESS_BAR)
        for name, value in metrics.items():
            if name == self._objective and not may_give_objective:
                continue
            first_source = self._source_of_metric.setdefault(name, source)
            if first_source is source:
                claimed[name] = value
                if name == self._objective:
                    self._fallbacks.note_counted(value)
        return claimed

    def _to_metrics(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns the values as metrics, in which each name of the goal is a number or absent."""
        metrics = of_another_tool(values)
        for name in self._goal.metrics:
            value = output.to_number(_find_by_wandb_name(metrics, name))
            metrics.pop(name, None)
            if isinstance(value, int | float):
                metrics[name] = value
            elif name in values and values[name] is None:  # JSON has no NaN, so null stands for it.
                metrics[name] = math.nan
        return metrics

    def _report(self, metrics: dict[str, Any], step: int | None) -> None:
        """Report the metrics with those that were kept. Outside a loop, None is the next step."""
        session = self._session
        begins_step = self._loop is None and step != session.step
        if begins_step:
            if session.step == session.job.max_steps:
                session.parts.loop.note_cut_by_max_steps()
                raise MaxStepsExceeded
            self._names_in_last_step = set()
        metrics = self._metrics_for_next_step | metrics
        self._metrics_for_next_step = {}
        self._names_in_last_step.update(metrics)
        calls.report(metrics, step=step)


def _find_by_wandb_name(metrics: dict[str, Any], name: str) -> Any:
    """Returns a metric's value, or None. W&B says "val.loss" for "val/loss", and "loss.min"."""
    for alias in (name, name.replace(".", "/"), _SUMMARY_SUFFIX.sub("", name)):
        if alias in metrics:
            return metrics[alias]
    return None
