"""What a trial must have done for its score to be compared with the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from budwood.core.sorted_index import SortedIndex
from budwood.protocol.causes import Cause
from budwood.protocol.goal import Goal
from budwood.protocol.records import TrialRecord


class Terms(NamedTuple):
    """The terms on which a run's trials compete. A score that falls short of them is *partial*.

    The terms follow from the trials' records alone, so they hold for a run folder of any age.
    """

    is_mean: bool
    """A score is the mean of a trial's steps."""
    returns_scores: bool = False
    """The function returns its score."""
    measurements: int = 0
    """With `is_mean`: how many steps make a whole mean."""

    @classmethod
    def of(cls, goal: Goal, trials: Sequence[TrialRecord]) -> Terms:
        returned = [trial.step for trial in trials if has_returned_after_steps(trial)]
        silent = [trial for trial in trials if has_ended_without_returning(trial)]
        ends = [trial.step for trial in silent if not _has_left_its_loop(trial)]
        returns_scores = _usually_returns(
            len(returned), len(silent), max(returned, default=0), max(ends, default=0)
        )
        measurements = max((trial.measurements for trial in trials if is_at_rest(trial)), default=0)
        return cls(goal.score == "mean", returns_scores, measurements)

    @property
    def needs_the_end(self) -> bool:
        """True if only a trial that has got to its end can win."""
        return self.is_mean or self.returns_scores

    def is_partial(self, trial: TrialRecord) -> bool:
        if trial.scores is None or not self.needs_the_end:
            return False
        if trial.status != "completed":
            return True
        if trial.is_known_result:
            return False
        # The first release cleared `returned` when it reopened a trial, even if the trial then
        # failed to go on, and so kept the score that it had returned.
        may_hold_a_returned_score = trial.max_steps is not None and trial.reopened_at == trial.step
        if self.returns_scores and not (trial.returned or may_hold_a_returned_score):
            return True
        return trial.measurements < self.measurements


class TermsTally:
    """Gives what `Terms.of` would, while the trials of a live run change one at a time."""

    def __init__(self, goal: Goal) -> None:
        self._is_mean = goal.score == "mean"
        self._silent_ids: set[int] = set()
        """The trials that came to their own end, and returned no score."""
        self._ends = SortedIndex()
        """Those of the silent trials that finished their loops, by their steps."""
        self._returns = SortedIndex()
        """The trials that returned a score after their steps, by their steps."""
        self._measurements = SortedIndex()
        """The trials at rest, by the number of their measurements."""

    def note(self, trial: TrialRecord) -> None:
        is_silent = has_ended_without_returning(trial)
        if is_silent:
            self._silent_ids.add(trial.id)
        else:
            self._silent_ids.discard(trial.id)
        has_finished_loop = is_silent and not _has_left_its_loop(trial)
        self._ends.set(trial.id, trial.step if has_finished_loop else None)
        self._returns.set(trial.id, trial.step if has_returned_after_steps(trial) else None)
        if self._is_mean:
            self._measurements.set(trial.id, trial.measurements if is_at_rest(trial) else None)

    def forget(self, trial_id: int) -> None:
        """Does what `note` would for a trial that has reported no score of any step."""
        if trial_id in self._silent_ids:
            self._silent_ids.remove(trial_id)
            self._ends.set(trial_id, None)

    def terms(self) -> Terms:
        returns_scores = bool(self._returns.keys) and _usually_returns(
            len(self._returns),
            len(self._silent_ids),
            self._returns.highest_key(default=0),
            self._ends.highest_key(default=0),
        )
        return Terms(self._is_mean, returns_scores, int(self._measurements.highest_key(default=0)))


def has_returned_after_steps(trial: TrialRecord) -> bool:
    """Returns True if the trial has completed several steps, and then returned a score.

    A function may return at once for a configuration that makes no sense. Such a return does not
    show whether the trials that report steps will return a score too.
    """
    if not (trial.returned and trial.status == "completed"):
        return False
    return trial.scores is not None and trial.step > 1


def has_ended_without_returning(trial: TrialRecord) -> bool:
    """Returns True if the function came to its own end, and left the score to its reports."""
    if trial.returned or trial.status != "completed" or trial.scores is None:
        return False
    was_ended_from_outside = trial.cause is Cause.REACHED_MAX_STEPS and trial.max_steps is None
    return not was_ended_from_outside


def _usually_returns(
    returned: int, silent: int, furthest_return: float, furthest_end: float
) -> bool:
    """Returns True if the function normally gives its score by returning it.

    At least as many trials must have returned a score as have ended without one. But some functions
    return a score only to give up, as in `if diverged: return 1e9`. So the answer is also False if
    a trial ran longer than all that returned a score, finished its loop, and returned none.

    Args:
        returned: How many trials returned a score after their steps.
        silent: How many trials came to their own end without one.
        furthest_return: The most steps of any trial that returned a score.
        furthest_end: The most steps of any silent trial that finished its loop.
    """
    return returned >= max(silent, 1) and furthest_return >= furthest_end


def _has_left_its_loop(trial: TrialRecord) -> bool:
    """Returns True if the trial ended before the last step of a loop whose length is known."""
    if trial.max_steps is None:
        return False
    return trial.step < min(trial.max_steps, trial.cap or trial.max_steps)


def is_at_rest(trial: TrialRecord) -> bool:
    """Returns True if the trial has not failed, and is not due to run."""
    return trial.turn is None and trial.status != "failed"
