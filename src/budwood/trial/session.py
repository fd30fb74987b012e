"""One attempt of a trial, as the calls of the user's function see it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from budwood.protocol.records import Scalar, Suggested
from budwood.trial.note_sender import NoteSender
from budwood.trial.parts import AttemptParts
from budwood.trial.state.objects import Objects
from budwood.trial.step_loop import Phase
from budwood.trial.strategy import GivenState, Strategy

if TYPE_CHECKING:
    from budwood.trial.break_watch import BreakWatch


class Session:
    """Passes the function's calls to the strategy or the attempt's parts, one thread at a time."""

    def __init__(self, parts: AttemptParts, strategy: Strategy) -> None:
        self.parts = parts
        self.strategy = strategy
        self.job = parts.job
        self.launch = parts.launch
        self.lock = threading.RLock()
        self.at_return: list[Callable[[], object]] = []
        """Hooks that run once the function has returned. Integrations report last metrics there."""
        self.asked_names: set[str] = set()
        """The names that `bw.suggest` was asked for, and found in the configuration."""
        self.prepared_models: list[Any] = []
        """The models given to `prepare`. If `bw.steps` is given no object, it saves the first."""
        self.break_watch: BreakWatch | None = None
        """This is None unless the function has a loop whose state this process may save."""
        self._notes = NoteSender(parts, strategy)

    @property
    def step(self) -> int:
        return self.parts.loop.step

    def require_call(self, call: str) -> None:
        """Raise if the attempt is over, or if the strategy does not support the call."""
        self.parts.exit_state.require_running()
        self.strategy.require_support(call)

    def report(
        self, metrics: dict[str, Scalar], step: int | None, state: GivenState | None
    ) -> None:
        with self.lock:
            self._notes.send_if_leader()
            self.strategy.report(metrics, step, state)
            if self.parts.checkpointer.objects is not None:
                self.parts.policy.note_report(metrics)

    def note(self, notes: dict[str, str]) -> None:
        """Add notes. This works even while the trial is ending, as in a `finally` block."""
        with self.lock:
            self._notes.add(notes)

    @property
    def is_plain_loop_at_max_steps(self) -> bool:
        loop = self.parts.loop
        return loop.phase is Phase.BEFORE_LOOP and loop.has_done_max_steps

    def spare_step_after_max_steps(self, caller: FrameType) -> None:
        """End the trial as soon as it is certain that the function will report another step.

        The core lets a plain loop keep running after `max_steps`, as the function may be about to
        return. The core ends the trial only at the next report. Sending that report early, before
        the step's work, saves a whole step.
        """
        if self.launch.place is not None:
            return  # The ranks of a group report together, but may take different branches.
        from budwood.trial.frames import watch_for_another_report

        watch_for_another_report(caller, lambda: self.report({}, self.step + 1, None))

    def steps(self, count: int, objects: Objects) -> tuple[Iterator[int], int]:
        """Returns the loop's iterator, and the number of steps that are left."""
        with self.lock:
            self.require_call("bw.steps")
            self.parts.loop.enter()
            steps_left = self.strategy.enter_loop(count, objects)
        if self.parts.checkpointer.objects:
            from budwood.trial.break_watch import BreakWatch

            self.break_watch = BreakWatch(self.parts, self.strategy)
        return self.parts.loop.iterate(self.strategy, self.lock), steps_left

    def last_checkpoint(self) -> dict[str, Any] | None:
        with self.lock:
            self.require_call("bw.last_checkpoint")
            return self.parts.checkpointer.last_checkpoint()

    def inherited_weights(self) -> dict[str, Any] | None:
        with self.lock:
            self.strategy.require_support("bw.inherited_weights")
            return self.parts.checkpointer.inherited_weights()

    def suggested_value(self, name: str, distribution: str) -> str:
        """Returns the value as JSON text. A trial asks the driver only once for each name."""
        suggested = self.parts.suggested
        if name not in suggested:
            self.require_call("bw.suggest")
            value = self.parts.driver.suggest(name, distribution)
            suggested[name] = Suggested(name, distribution, value)
        return suggested[name].value

    def finish(self, returned: dict[str, Scalar], step: int | None) -> None:
        with self.lock:
            self._notes.send_if_leader()
            self.parts.policy.note_returned(returned)
            self.strategy.finish(returned, step)

    def close(self) -> None:
        if self.break_watch is not None:
            self.break_watch.close()

    def expect_steps(self, count: int) -> None:
        self.parts.loop.expect_steps(count)

    def warn(self, text: str) -> None:
        self.parts.driver.warn(text)

    def tracked_modules(self) -> list[Any]:
        """The torch modules among the objects that this process restores and saves."""
        objects = self.parts.checkpointer.objects
        return objects.modules() if objects else []
