"""Telling a broken program from a space that merely has a bad region.

Failures are counted in the order in which trials were started. The order in which they end would
mislead, because trials that fail tend to do so much sooner than good ones finish.
"""

from __future__ import annotations

import math

from budwood.core.state import RunState
from budwood.protocol.records import FINISHED, TrialRecord


class FailureWatch:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._order: dict[int, int] = {}
        self._failed: set[int] = set()
        self._any_good = (
            bool(state.finished.entries or state.paused) and not state.plan.code_changed
        )
        self._last_failure: TrialRecord | None = None
        self._has_seen_a_step = False

    def started(self, trial: TrialRecord) -> None:
        self._order.setdefault(trial.id, len(self._order))

    def stepped(self) -> None:
        self._has_seen_a_step = True

    def settled(self, trial: TrialRecord, has_failed: bool) -> str | None:
        """Note how a trial ended or paused. Returns why the run should stop, if it should."""
        if not has_failed:
            self._any_good |= trial.id in self._order
            return None
        self._last_failure = trial
        self.started(trial)
        low = high = self._order[trial.id]
        self._failed.add(low)
        while low - 1 in self._failed:
            low -= 1
        while high + 1 in self._failed:
            high += 1
        count, plan = high - low + 1, self._state.plan
        if low == 0 and not self._any_good and count >= plan.first_failures:
            return f"the first {count} trials all failed"
        return f"{count} trials in a row failed" if count >= plan.failures_in_a_row else None

    def only_failed(self) -> TrialRecord | None:
        """The last failure, if the function has changed and nothing has worked since."""
        plan = self._state.plan
        watched = plan.code_changed and plan.first_failures < math.inf
        return self._last_failure if watched and not self._any_good else None

    def stranded_population(self) -> TrialRecord | None:
        """The last failure, if a continued population has failed without taking a single step.

        Its members would now be replaced by fresh draws, and so lose all their training to what is
        most likely a typo.
        """
        members = self._state.members.values()
        if self._has_seen_a_step or not all(member.status in FINISHED for member in members):
            return None
        failed = (member for member in members if member.status == "failed")
        has_trained = any(member.restart_point or member.parent is not None for member in failed)
        return self._last_failure if has_trained else None

    @property
    def in_doubt(self) -> bool:
        """Nearly all of the first trials have failed: start no more until the rest have spoken."""
        limit = self._state.plan.first_failures
        return not self._any_good and len(self._order) >= limit and len(self._failed) >= 0.8 * limit
