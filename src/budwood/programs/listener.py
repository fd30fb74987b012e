"""Making a trial's steps of what its program prints and sends."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from budwood.errors import RemoteError
from budwood.trial import calls
from budwood.trial.metrics import NO_OBJECTIVE, of_another_tool
from budwood.trial.session import Session

_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_NOT_FINITE = re.compile(r"(:\s*)([-+]?(?:nan|inf|infinity))(?=\s*[,}])", re.IGNORECASE)
_SUMMED_UP = re.compile(r"\.(min|max|best|last)$")
_NO_MATCH = "the pattern found no result in the program's standard output (stderr is not read)"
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


def compile_patterns(texts: Sequence[str]) -> list[re.Pattern[str]]:
    try:
        patterns = list(map(re.compile, texts))
    except re.error as error:
        raise ValueError(f"{error.pattern!r} is no regular expression: {error}") from None
    unnamed = [pattern.groups for pattern in patterns if not pattern.groupindex]
    if unnamed not in ([], [1]):
        raise ValueError(
            r"a pattern needs one group around the objective's value, as in 'loss: (\S+)'. "
            r"Any other metric needs a named group, as in 'size: (?P<size>\S+)'"
        )
    return patterns


def _number(value: Any) -> Any:
    with suppress(ValueError):
        return float(value.strip(" ,;%").removesuffix(".")) if type(value) is str else value
    return value


def _read_object(line: str) -> dict[str, Any]:
    """JSON, also with C's nan and inf; or a dict as Python prints it."""
    quoted = _NOT_FINITE.sub(r'\1"\2"', line)
    for parse, text in (json.loads, line), (json.loads, quoted), (ast.literal_eval, quoted):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(found := parse(text), dict):
                return found
    return {}


class Listener:
    """In `bw.steps` and `bw.report` steps are as in a function. Elsewhere a step is one value of
    the objective, and any other metric joins the last step if that lacks it, or else the next.
    """

    def __init__(self, session: Session, patterns: Sequence[re.Pattern[str]]) -> None:
        self._session, self._patterns, self._goal = session, patterns, session.job.goal
        self._objective = next(iter(self._goal.metrics), None)
        self._sources: dict[str, str] = {}
        self._in_last_step: set[str] = set()
        self._own_step: Any = None
        """What the program called its last step, if anything."""
        self._held: dict[str, Any] = {}
        self._loop: Iterator[int] | None = None
        if session.job.max_steps:  # So that it may finish by itself after its last step.
            session.expect_steps(session.job.max_steps)

    def printed(self, line: str) -> None:
        """Of a progress bar, only the last state counts."""
        line = _COLOUR.sub("", line).strip().rpartition("\r")[2].strip()
        if self._patterns:
            self._logged("output", self._matched(line))
        elif line.startswith("{"):
            self._logged("output", _read_object(line))

    def _matched(self, line: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for match in (match for pattern in self._patterns for match in pattern.finditer(line)):
            found = match.groupdict() or {self._objective or NO_OBJECTIVE: match[1]}
            for name, text in found.items():
                if text is not None and values.setdefault(name, text) != text:
                    problem = f"the pattern finds {name} twice in {line[:200]!r}"
                    raise RemoteError(rf"{problem}; a \b at its start may help", None)
        return {name: _number(text) for name, text in values.items()}

    def hear(self, call: str, *arguments: Any) -> bool:
        """A message from the program's outlet. Returns the answer."""
        match call, arguments:
            case "log", [values, step]:
                self._logged("wandb", values, step)
            case "summary", [values]:
                logged = {name for name, source in self._sources.items() if source != "summary"}
                self._logged("summary", {"summary/" * (k in logged) + k: values[k] for k in values})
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
            advice = _NO_RESULT.format(line=json.dumps({self._objective: 0.25}))
            raise RemoteError(_NO_MATCH if self._patterns else advice, None)

    def _mind_state(self, has_state: bool) -> None:
        if has_state and not self._sources:
            self._session.warn(_NO_STATE)

    def _owned(self, source: str, metrics: dict[str, Any]) -> dict[str, Any]:
        """A program that both prints and logs a metric must not count each step twice."""
        return {k: v for k, v in metrics.items() if self._sources.setdefault(k, source) == source}

    def _judged(self, values: dict[str, Any]) -> dict[str, Any]:
        """With a number under each name of the goal, or nothing. W&B has other names for some."""
        metrics = of_another_tool(values)
        for name in self._goal.metrics:
            aliases = name, name.replace(".", "/"), _SUMMED_UP.sub("", name)
            value = _number(next((metrics[alias] for alias in aliases if alias in metrics), None))
            metrics.pop(name, None)
            if isinstance(value, int | float):
                metrics[name] = value
            elif values.get(name, 0) is None:  # As JSON has no NaN.
                metrics[name] = math.nan
        return metrics

    def _logged(self, source: str, values: dict[str, Any], own_step: Any = None) -> None:
        if not (metrics := self._owned(source, self._judged(values))):
            return
        if own_step is not None:
            is_of_last = own_step == self._own_step
        else:
            is_new = self._in_last_step.isdisjoint(metrics) and self._objective not in metrics
            is_of_last = bool(self._objective and self._in_last_step) and is_new and not self._held
        if is_of_last and not self._loop:
            self._report(metrics, self._session.step)
        elif self._loop or self._objective in (None, *metrics):
            self._own_step = own_step
            self._report(metrics, None)
        else:
            self._held |= metrics

    def _report(self, metrics: dict[str, Any], step: int | None) -> None:
        session = self._session
        if self._loop is None and step != session.step:
            if session.step == session.job.max_steps:
                session.parts.loop.note_cut_by_max_steps()
                raise Enough
            self._in_last_step = set()
        metrics, self._held = self._held | metrics, {}
        self._in_last_step.update(metrics)
        calls.report(metrics, step=step)
