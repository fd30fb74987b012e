"""Making a trial's steps of what its program prints and sends."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from budwood import limits
from budwood.core.model import REACHED_MAX_STEPS
from budwood.errors import Relayed
from budwood.trial import calls
from budwood.trial.metrics import RESERVED, to_metrics
from budwood.trial.session import Session

_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_NO_RESULT = (
    "the program gave no result. It may print a line like {line}, or call bw.report or "
    "wandb.log; or --pattern may find the number in its standard output"
)
_NO_STATE = (
    "a program's state is not saved, so its trials are never paused or continued midway. For that, "
    "call bw.tune in the program itself"
)


class Enough(Exception):
    """The program has gone on beyond `max_steps`."""


def compile_pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise ValueError(f"the pattern {text!r} is no regular expression: {error}") from None
    if not pattern.groupindex and pattern.groups != 1:
        raise ValueError(
            f"the pattern {text!r} needs one group around the objective's value, as in "
            r"'loss: (\S+)'; or a named group for each metric, as in '(?P<loss>\S+)'"
        )
    return pattern


def _scalars(values: dict[str, Any], depth: int = 1) -> dict[str, Any]:
    """Other tools' logs also hold lists and pictures, which are no reason to fail."""
    kept: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and depth < limits.NESTING:
            kept[name] = _scalars(value, depth + 1)
        elif isinstance(value, str | int | float):
            kept[name] = value[: limits.METRIC_TEXT_CHARACTERS] if type(value) is str else value
    return kept


class Listener:
    """In `bw.steps` and `bw.report` steps are as in a function. Elsewhere a step is one value of
    the objective, and any other metric joins the last step if that lacks it, or else the next.
    """

    def __init__(self, session: Session, patterns: Sequence[re.Pattern[str]]) -> None:
        self._session, self._patterns, self._goal = session, patterns, session.job.goal
        self._objective = next(iter(self._goal.metrics), None)
        self._sources: dict[str, str] = {}
        self._in_last_step: set[str] = set()
        self._held: dict[str, Any] = {}
        self._loop: Iterator[int] | None = None
        if session.job.max_steps:  # So that it may finish by itself after its last step.
            session.expect_steps(session.job.max_steps)

    def printed(self, line: str) -> None:
        line, values = _COLOUR.sub("", line).strip(), dict[str, Any]()
        for match in (match for pattern in self._patterns for match in pattern.finditer(line)):
            found = match.groupdict() or {self._objective or "result": match[1]}
            values |= {name: self._number(text) for name, text in found.items()}
        if not self._patterns and line.startswith("{"):
            with suppress(ValueError, RecursionError):
                values = json.loads(line)
        self._logged("output", values)

    def hear(self, call: str, *arguments: Any) -> bool:
        """A message from the program's outlet. Returns the answer."""
        match call, arguments:
            case "log", [values]:
                self._logged("wandb", values)
            case "report", [metrics, step, has_state]:
                self._mind_state(has_state)
                if own := self._owned("report", metrics):
                    self._report(own, step)
            case "steps", [count, has_state]:
                self._mind_state(has_state)
                self._loop = iter(calls.steps(count))
            case "next_step", [] if self._loop:
                return next(self._loop, None) is not None
            case "stop", [reason]:
                calls.stop(reason)
        return True

    def finish(self) -> None:
        if self._held:
            calls.report(self._held, step=None if self._loop else max(self._session.step, 1))
        if self._objective and not self._sources:
            raise Relayed(_NO_RESULT.format(line=json.dumps({self._objective: 0.25})), None)

    def _mind_state(self, has_state: bool) -> None:
        if has_state and not self._sources:
            self._session.warn(_NO_STATE)

    def _number(self, value: Any) -> Any:
        with suppress(ValueError):
            return float(value.strip(" ,;%").removesuffix(".")) if type(value) is str else value
        return value

    def _owned(self, source: str, metrics: dict[str, Any]) -> dict[str, Any]:
        """A program that both prints and logs a metric must not count each step twice."""
        return {k: v for k, v in metrics.items() if self._sources.setdefault(k, source) == source}

    def _logged(self, source: str, values: dict[str, Any]) -> None:
        taken = RESERVED | {"step"}
        values = {f"program/{k}" if k in taken else k: v for k, v in _scalars(values).items()}
        metrics = self._owned(source, to_metrics(values, None))
        metrics |= {k: self._number(metrics[k]) for k in self._goal.metrics if k in metrics}
        if not metrics:
            return
        if self._loop or self._objective in (None, *metrics):
            self._report(metrics, None)
        elif self._in_last_step and not self._held and self._in_last_step.isdisjoint(metrics):
            self._report(metrics, self._session.step)
        else:
            self._held |= metrics

    def _report(self, metrics: dict[str, Any], step: int | None) -> None:
        session = self._session
        if self._loop is None and step != session.step:
            if session.step == session.job.max_steps:
                session.reason = REACHED_MAX_STEPS
                raise Enough
            self._in_last_step = set()
        metrics, self._held = self._held | metrics, {}
        self._in_last_step.update(metrics)
        calls.report(metrics, step=step)
