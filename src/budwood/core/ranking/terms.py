"""What a trial must have done for its score to be compared with the others."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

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
        returned = [trial.id for trial in trials if has_returned_after_steps(trial)]
        silent = [trial.id for trial in trials if has_ended_without_returning(trial)]
        measurements = max((trial.measurements for trial in trials if is_at_rest(trial)), default=0)
        return cls(goal.score == "mean", usually_returns(trials, returned, silent), measurements)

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


def usually_returns(
    trials: Sequence[TrialRecord], returned: Collection[int], silent: Collection[int]
) -> bool:
    """Returns True if the function normally gives its score by returning it.

    At least as many trials must have returned a score as have ended without one. But some functions
    return a score only to give up, as in `if diverged: return 1e9`. So the answer is also False if
    a trial ran longer than all that returned a score, finished its loop, and returned none.

    Args:
        returned: The ids of the trials that returned a score after their steps.
        silent: The ids of the trials that came to their own end without one.
    """
    if not returned or len(returned) < len(silent):
        return False
    ends = [trials[each].step for each in silent if not _has_left_its_loop(trials[each])]
    if not ends:
        return True
    furthest_end = max(ends)
    return any(trials[each].step >= furthest_end for each in returned)


def _has_left_its_loop(trial: TrialRecord) -> bool:
    """Returns True if the trial ended before the last step of a loop whose length is known."""
    if trial.max_steps is None:
        return False
    return trial.step < min(trial.max_steps, trial.cap or trial.max_steps)


def is_at_rest(trial: TrialRecord) -> bool:
    """Returns True if the trial has not failed, and is not due to run."""
    return trial.turn is None and trial.status != "failed"
