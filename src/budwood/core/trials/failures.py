"""Telling a broken program from a space that merely has a bad region.

Failures are counted in the order in which trials were started. The order in which they end would
mislead, because trials that fail tend to do so much sooner than good trials finish.
"""

from __future__ import annotations

import math

from budwood.core.ending import Ending, EndKind
from budwood.core.state import RunState
from budwood.protocol.records import FINISHED, TrialRecord

_SUSPICIOUS_SHARE = 0.8
"""If this share of `first_failures` has failed, no more trials start until the others end."""


class FailureWatch:
    """Watches how this driver's trials end, and says when the function seems to be broken."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._settings = state.settings
        self._start_order: dict[int, int] = {}
        """The place of each trial, by id, in the order in which this driver started trials."""
        self._failed: set[int] = set()
        """The places in the start order of the trials that failed."""
        self._other_end: dict[int, int] = {}
        """For the first and the last place of each unbroken row of failures, the other end."""
        worked_before = bool(state.paused) or bool(state.rankings.finished)
        self._has_worked = worked_before and not state.settings.code_changed
        self._has_seen_a_step = False
        self._last_failure: TrialRecord | None = None

    def note_start(self, trial: TrialRecord) -> None:
        self._start_order.setdefault(trial.id, len(self._start_order))

    def note_step(self) -> None:
        self._has_seen_a_step = True

    def note_success(self, trial: TrialRecord) -> None:
        """A trial has ended or paused without failing. That counts only if this driver ran it."""
        if trial.id in self._start_order:
            self._has_worked = True

    def note_failure(self, trial: TrialRecord) -> str | None:
        """Returns why the whole run should end after this failure, if it should."""
        self._last_failure = trial
        self.note_start(trial)  # A trial can fail before it is started.
        place = self._start_order[trial.id]
        if place in self._failed:
            return None
        self._failed.add(place)
        first = self._other_end.pop(place - 1, place)
        last = self._other_end.pop(place + 1, place)
        self._other_end[first] = last
        self._other_end[last] = first
        in_a_row = last - first + 1
        if first == 0 and not self._has_worked and in_a_row >= self._settings.first_failures:
            return f"the first {in_a_row} trials all failed"
        if in_a_row >= self._settings.failures_in_a_row:
            return f"{in_a_row} trials in a row failed"
        return None

    def ending_if_nothing_worked(self) -> Ending | None:
        """Returns how a run that has no more work ends, if it has only failures to show."""
        trials = [trial for trial in self._state.trials if not trial.is_known_result]
        if trials and self._state.counts["failed"] == len(trials):
            if len(trials) == 1:
                return Ending(EndKind.BROKEN, "the only trial failed", trials[0])
            return Ending(EndKind.BROKEN, f"all {len(trials)} trials failed", trials[-1])

        members = self._state.members
        if members and all(member.status == "failed" for member in members.values()):
            return Ending(EndKind.BROKEN, "every member failed", trials[max(members)])

        # A job that failed as soon as a higher max_steps reopened it still counts as completed.
        if self._settings.is_a_job and trials and self._last_failure is trials[-1]:
            return Ending(EndKind.BROKEN, "the job could not resume", trials[-1])

        is_watched = self._settings.code_changed and self._settings.first_failures < math.inf
        if is_watched and not self._has_worked and self._last_failure is not None:
            reason = "every trial of the changed function failed"
            return Ending(EndKind.BROKEN, reason, self._last_failure)
        return None

    def failure_of_stranded_population(self) -> TrialRecord | None:
        """Returns the last failure, if a continued population has failed without taking a step.

        The members would now be replaced by fresh draws, and so lose all their training to what is
        most likely a typo.
        """
        members = self._state.members.values()
        if self._has_seen_a_step or self._last_failure is None:
            return None
        if not all(member.status in FINISHED for member in members):
            return None
        failed = [member for member in members if member.status == "failed"]
        has_trained = any(member.restart_point or member.parent is not None for member in failed)
        return self._last_failure if has_trained else None

    @property
    def is_in_doubt(self) -> bool:
        """True if nearly all of the first trials have failed, and none has worked yet."""
        limit = self._settings.first_failures
        if self._has_worked or len(self._start_order) < limit:
            return False
        return len(self._failed) >= _SUSPICIOUS_SHARE * limit
