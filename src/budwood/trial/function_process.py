"""Calling the user's function for one attempt."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from contextlib import nullcontext, suppress
from types import GeneratorType
from typing import Any

from budwood.errors import TrialEnded, did_you_mean
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scalar
from budwood.space.values import unknown_objects_in
from budwood.trial import calls
from budwood.trial.ending import run_to_end
from budwood.trial.later_pythons import UNREADABLE_BYTECODE, can_read_bytecode
from budwood.trial.metrics import NO_OBJECTIVE, is_missing
from budwood.trial.notes import split_result
from budwood.trial.parts import AttemptParts
from budwood.trial.process import AttemptResult
from budwood.trial.session import Session
from budwood.trial.strategy import Strategy
from budwood.validate import require_int
from budwood.wording import quoted


class FunctionProcess:
    """The `AttemptProcess` of a worker: it calls the function, under a strategy."""

    def __init__(self, parts: AttemptParts, strategy: Strategy) -> None:
        self._parts = parts
        self._session = Session(parts, strategy)
        self.exit_state = parts.exit_state

    @property
    def outlives_sigterm(self) -> bool:
        return self._parts.checkpointer.is_resumable

    def run(self, passes: tuple[type[BaseException], ...] = ()) -> AttemptResult:
        """Whatever the function raises ends the attempt, except for the types in `passes`."""
        with calls.entered(self._session):
            return run_to_end(self._parts, self._work, self._session.strategy, passes)

    def _work(self) -> dict[str, Scalar]:
        try:
            returned = self._call_function()
        except TrialEnded:
            self._warn_of_unused_values()
            raise
        finally:
            self._parts.finder.look_after_the_call()
        self._warn_of_unused_values()
        return returned

    def _warn_of_unused_values(self) -> None:
        """With no space to check `first=` against, only the function can show a misspelt name."""
        drawn = list(self._parts.suggested)
        if not drawn:
            return
        for name in self._parts.launch.unchecked_names:
            if name not in self._session.asked_names:
                self._session.warn(
                    f"first gives {name!r}, but bw.suggest was not asked for that name, and has "
                    f"drawn {quoted(drawn)}.{did_you_mean(name, drawn)}"
                )

    def _call_function(self) -> dict[str, Scalar]:
        job = self._parts.job
        session = self._session
        if '"$"' in self._parts.launch.config:  # Only a tagged value can be an unknown object.
            _require_known(self._parts.config)
        if not can_read_bytecode():
            session.warn(UNREADABLE_BYTECODE)
        config = self._parts.config_for_function()
        returned: dict[str, Scalar] = {}
        self._parts.finder.look_before_the_call()
        with job.wrap(config) if job.wrap else nullcontext():
            value = job.fn(config, **job.args)
            if isinstance(value, GeneratorType):
                value = _report_each_yield(job.goal, value)
            while session.at_return:
                session.at_return.pop(0)()
            report = as_report(job.goal, value, "the function returned")
            step = report.pop("step", None)
            returned, notes = split_result(report, job.goal)
            if step is not None:
                step = require_int("step", step, least=0)
            session.note(notes)
            session.finish(returned, step)
        return returned


def as_report(goal: Goal, value: Any, action: str) -> dict[str, Any]:
    """The metrics that a result stands for. `action` begins the message of an error."""
    if value is None:
        return {}
    if isinstance(value, Mapping):
        return dict(value)
    objectives = goal.objectives
    problem = f"{action} a {type(value).__name__}"
    if len(objectives) > 1:
        example = ", ".join(f"{objective.metric!r}: ..." for objective in objectives)
        raise TypeError(f"{problem}, but several objectives need a dict: {{{example}}}")
    rule = "a result is a number, a dict of metrics, or None"
    if isinstance(value, str):
        raise TypeError(f"{problem}; {rule}")
    if not (hasattr(value, "__float__") or hasattr(value, "shape") or is_missing(value)):
        advice = "Keep a model by giving it to bw.steps or bw.report(checkpoint=...)"
        raise TypeError(f"{problem}; {rule}. {advice}")
    metric = objectives[0].metric if objectives else NO_OBJECTIVE
    return {metric: value}


def _report_each_yield(goal: Goal, generator: Generator[Any, None, Any]) -> Any:
    """Returns what the generator returns."""
    try:
        while True:
            try:
                value = next(generator)
            except StopIteration as stop:
                return stop.value
            if report := as_report(goal, value, "the function yielded"):
                calls.report(report)
    except BaseException as error:
        # Raised at the `yield`, the error runs the function's clean-up and shows the user's line.
        if generator.gi_frame is not None:  # type: ignore[attr-defined]
            with suppress(StopIteration):
                generator.throw(error)
            generator.close()
        raise


def _require_known(config: dict[str, Any]) -> None:
    for name in unknown_objects_in(config):
        raise ValueError(f"the trial's configuration has {name}, which the space no longer holds")
