"""The loop over `bw.steps`, and the attempt's progress through its steps."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any

from budwood.protocol.records import Report, Scalar
from budwood.trial.stopwatch import Activity, Stopwatch
from budwood.trial.strategy import Strategy

_CALLED_TWICE = (
    "bw.steps was called twice, but a trial has one such loop. For phases, branch on the step: "
    "`if epoch == 5: optimizer = ...`. For folds, loop over bw.steps(folds * epochs, model=model), "
    "take `fold, epoch = divmod(step, epochs)`, and build a new model when epoch is 0. The loop "
    "may rebind the model and the optimizer. For an inner loop, use range()"
)


class Phase(Enum):
    """Where the function is, relative to its loop over `bw.steps`."""

    BEFORE_LOOP = auto()
    """A function that never calls `bw.steps` stays in this phase, and each report is a step."""
    IN_LOOP = auto()
    AFTER_LOOP = auto()


class StepLoop:
    """Owns the phase, the current step, and the metrics of that step. Steps count from 1."""

    def __init__(self, steps_done: int, max_steps: int | None, stopwatch: Stopwatch) -> None:
        self.phase = Phase.BEFORE_LOOP
        self.step = steps_done
        """The step that reports belong to."""
        self.is_step_open = False
        """True while the loop's body is running the current step."""
        self.metrics: dict[str, Scalar] = {}
        """The metrics of the current step that have not been sent."""
        self.steps_before_loop = 0
        self.expected_end: int | None = None
        """The step at which the function would end, if there were no `max_steps`."""
        self.is_cut_by_max_steps = False
        self.outlasts_max_steps = False
        """True if a framework has planned more steps than `max_steps`."""
        self.at_step_end: list[Callable[[], object]] = []
        """Hooks that run once, when the step ends. Integrations report pending metrics there."""
        self._steps_before_attempt = steps_done
        self._max_steps = max_steps
        self._loop_end = 0
        self._stopwatch = stopwatch
        self._step_began = stopwatch.last_lap

    @property
    def steps_done(self) -> int:
        if self.is_step_open and self.phase is Phase.IN_LOOP:
            return self.step - 1
        return self.step

    @property
    def has_ended_no_step(self) -> bool:
        """True if this attempt has not yet finished a step."""
        last_ended = self.step - 1 if self.is_step_open else self.step
        return last_ended == self._steps_before_attempt

    @property
    def last_step(self) -> float:
        """The step after which the trial will end. It is infinite while that is not known."""
        return min(self.expected_end or math.inf, self._max_steps or math.inf)

    @property
    def is_at_last_step(self) -> bool:
        return self.step in (self.expected_end, self._max_steps)

    @property
    def has_done_max_steps(self) -> bool:
        return self.steps_done == self._max_steps

    @property
    def steps_left(self) -> int:
        """The number of the loop's steps that have not begun."""
        return max(self._loop_end - self.step, 0)

    @property
    def index(self) -> int:
        """The value of the loop's variable in the current step."""
        return self.step - self.steps_before_loop - 1

    def enter(self) -> None:
        if self.phase is not Phase.BEFORE_LOOP:
            raise RuntimeError(_CALLED_TWICE)
        self.phase = Phase.IN_LOOP

    def set_range(self, steps_before_loop: int, count: int) -> None:
        self.steps_before_loop = steps_before_loop
        self.expected_end = steps_before_loop + count
        self._loop_end = min(self.expected_end, self._max_steps or self.expected_end)
        self.is_cut_by_max_steps = self._loop_end < self.expected_end

    def expect_steps(self, count: int) -> None:
        """Note the length of a loop that a framework runs, for the schedulers to plan with."""
        self.outlasts_max_steps = self._max_steps is not None and count > self._max_steps
        if not self.outlasts_max_steps:
            self.expected_end = count

    def note_cut_by_max_steps(self) -> None:
        self.is_cut_by_max_steps = True

    def iterate(self, strategy: Strategy, lock: AbstractContextManager[Any]) -> Iterator[int]:
        """The generator that the user's `for` statement runs."""
        self._stopwatch.lap(Activity.TRAINING)
        while (index := strategy.begin_step()) is not None:
            try:
                yield index
            except GeneratorExit:
                strategy.leave_loop()
                raise
            with lock:
                while self.at_step_end:
                    self.at_step_end.pop(0)()
                strategy.end_step()

    def move_to(self, step: int) -> None:
        self.step = step
        self._step_began = self._stopwatch.last_lap

    def open_step(self) -> None:
        self.phase = Phase.IN_LOOP
        self.is_step_open = True

    def close_step(self) -> None:
        self.is_step_open = False

    def complete(self) -> None:
        """Note that no further step of the loop will run."""
        self.phase = Phase.AFTER_LOOP

    def break_off(self) -> None:
        """Note that the function has left the loop early, as with `break`."""
        self.phase = Phase.AFTER_LOOP
        self.is_cut_by_max_steps = False

    def add_metrics(self, metrics: dict[str, Scalar], step: int | None = None) -> None:
        if step is not None:
            raise ValueError(
                f"bw.report(step={step}): bw.steps counts this trial's steps; leave step out, "
                "or report it under another name"
            )
        self.metrics.update(metrics)

    def take_metrics(self) -> dict[str, Scalar]:
        metrics = self.metrics
        self.metrics = {}
        return metrics

    def make_report(self, metrics: dict[str, Scalar]) -> Report:
        step_seconds = self._stopwatch.lap(Activity.TRAINING) - self._step_began
        total_seconds = self._stopwatch.trial_seconds()
        return Report(self.step, metrics, step_seconds, total_seconds, time.time())

    def last_report(self, ended_well: bool) -> Report | None:
        """Returns the report that is still unsent when the function ends, if there is one.

        A step that was left by `break` or `return` counts as done, even if it has no metrics.
        """
        if self.metrics or (self.is_step_open and ended_well):
            return self.make_report(self.metrics)
        return None
