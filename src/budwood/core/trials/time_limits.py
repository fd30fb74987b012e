"""The limits on an attempt's time: `timeout`, `step_timeout`, stalls, and the run's `grace`."""

from __future__ import annotations

import math

from budwood.core.changes import Order
from budwood.core.sorted_index import SortedIndex
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.launcher import Launcher
from budwood.core.trials.stall_detector import StallDetector
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.events import AttemptEnded


class TimeLimits:
    """Aborts the attempts that take too long, and tells the driver when the next may be due."""

    def __init__(self, state: RunState, launcher: Launcher, stall_detector: StallDetector) -> None:
        self._settings = settings = state.settings
        self._launcher = launcher
        self._live = launcher.live
        self._stall_detector = stall_detector
        has_timeout = min(settings.timeout, settings.step_timeout) < math.inf
        self.is_active = has_timeout or settings.watches_pace
        """False for as long as no attempt can take too long."""
        self.has_begun_grace = False
        self._end_of_grace = math.inf
        self._by_deadline = Order(state.new_feed(), self._finite_deadline_of)
        self._stall_lessons_heeded = 0

    def begin_grace(self, now: float) -> None:
        """The run is ending. Attempts that have not ended after `grace` seconds are aborted."""
        if not self.has_begun_grace:
            self.has_begun_grace = True
            self.is_active = True
            self._end_of_grace = now + self._settings.grace

    def cancel_grace(self) -> None:
        """Let the attempts that begin after the end of the run proper take their time."""
        self.has_begun_grace = True
        self.is_active = True
        self._end_of_grace = math.inf

    @property
    def deadline(self) -> float:
        """When `enforce` must be called next."""
        if not self.is_active:
            return math.inf
        return min(self._end_of_grace, self._deadlines().lowest_key(default=math.inf))

    def enforce(self, now: float) -> None:
        if now < self.deadline:
            return
        for trial_id in self._deadlines().ids_up_to(now):
            live = self._live[trial_id]
            broken_limit = None if live.is_aborted else self._describe_broken_limit(live, now)
            self._launcher.abort(live, now, broken_limit)
        if now >= self._end_of_grace:
            self._end_of_grace = math.inf
            for live in self._live.values():
                has_ended_already = isinstance(live.held_event, AttemptEnded)
                if not (live.is_aborted or has_ended_already):
                    self._launcher.abort(live, now)

    def _deadlines(self) -> SortedIndex:
        """Returns the trials whose attempts have a deadline, earliest first."""
        if self._stall_lessons_heeded != self._stall_detector.lessons:
            self._stall_lessons_heeded = self._stall_detector.lessons
            for live in self._live.values():
                live.trial.touch()
        return self._by_deadline.read()

    def _finite_deadline_of(self, trial: TrialState) -> float | None:
        live = self._live.get(trial.id)
        deadline = math.inf if live is None else self._deadline_of(live)
        return deadline if deadline < math.inf else None

    def _deadline_of(self, live: LiveAttempt) -> float:
        """Returns when the attempt is to be aborted, or if it is aborted already, to be killed."""
        if live.held_event is not None:
            return math.inf
        if live.is_aborted:
            return live.kill_at
        settings = self._settings
        for_the_trial = live.began_at + settings.timeout - live.earlier_seconds
        for_the_step = live.last_heard_at + min(settings.step_timeout, self._stall_limit(live))
        return min(for_the_trial, for_the_step)

    def _stall_limit(self, live: LiveAttempt) -> float:
        trial = live.trial
        is_after_the_loop = trial.step in (trial.max_steps, trial.cap)
        return math.inf if is_after_the_loop else self._stall_detector.limit(trial.step)

    def _describe_broken_limit(self, live: LiveAttempt, now: float) -> str:
        settings = self._settings
        if now >= live.last_heard_at + settings.step_timeout:
            return f"no step ended for {settings.step_timeout:g} s (step_timeout)"
        stall_limit = self._stall_limit(live)
        if now >= live.last_heard_at + stall_limit:
            return (
                f"no step ended for {stall_limit:.0f} s, far longer than any other member has "
                "needed; if that is expected, set a higher step_timeout"
            )
        return f"timed out after {settings.timeout:g} s (timeout)"
