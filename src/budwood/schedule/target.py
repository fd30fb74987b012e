"""Stopping at a score that is good enough."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.validate import require_bool, require_float


@dataclass(frozen=True)
class Target(Scheduler):
    """Stops a trial whose score reaches a target, and by default ends the whole run too.

    With `score="mean"`, or if the function returns its score, no trial is stopped early, and the
    score at a trial's end is compared with the target. With repeats, the mean of the repeats must
    reach the target for the run to end.

    Args:
        value: The score to reach.
        end_run: If False, only the trial is stopped, and the run goes on.

    >>> import budwood as bw
    >>> bw.Target(0.95)
    Target(value=0.95, end_run=True)
    """

    value: float
    _: KW_ONLY
    end_run: bool = True

    def __post_init__(self) -> None:
        require_float("value", self.value)
        require_bool("end_run", self.end_run)

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        if trial.loss <= run.loss(self.value) and not run.needs_the_end:
            return Decision.stop(f"reached the target of {self.value:g}")
        return None

    def end_reason(self, run: RunView) -> str | None:
        if not self.end_run:
            return None
        target_loss = run.loss(self.value)
        for loss, trial_id in run.ranking():
            if loss > target_loss:
                break
            # A trial that is still running is first left to finish, or to save its checkpoint.
            trial = run.trials[trial_id]
            is_due = any(each.status in ("running", "pending") for each in trial.repeats)
            if not is_due and not trial.partial:
                return f"trial {trial_id} reached the target of {self.value:g}"
        return None
