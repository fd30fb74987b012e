"""Noticing that early stopping could not help a run."""

from __future__ import annotations

import math
from bisect import bisect_left
from statistics import median

from budwood.results.contents import RunContents
from budwood.results.findings.leaders import has_population
from budwood.results.trial import Trial
from budwood.surrogates.early_steps import doubt, rank_correlation

_LEAST_TRIALS = 5
_LEAST_STEPS = 4
"""Stopping saves little on shorter trials."""
_LEAST_PAIRS = 8
_MOST_PAIRS = 64
"""The limits on the number of long trials whose early and late orders are compared."""
_LEAST_SPREAD = 0.25
"""The long trials must end this far apart, as a share of their early lead over the others.
Otherwise they are all good, and no step could foretell their order."""
_LEAST_DOUBT = 0.75
"""A step is said to mislead from this doubt on. The bar is high, as several steps are tested."""


def unknown_length(run: RunContents) -> str | None:
    """Say so if the default scheduler had trials with many steps, but could not judge them."""
    records = [trial._record for trial in run.trials]
    if not run._record.needs_length or any(each.max_steps or each.cap for each in records):
        return None
    long = [trial for trial in run.trials if trial._record.step >= _LEAST_STEPS]
    if len(long) < _LEAST_TRIALS or len(long[0]._measurements) < _LEAST_STEPS:
        return None
    longest = max(long, key=lambda trial: trial._record.step)
    length = max((step for step, _ in longest._reported_metrics()), default=longest._record.step)
    return (
        "The default scheduler could stop no trial early, because the trials' length is unknown. "
        f"Give it, as in max_steps={length}, or loop over bw.steps."
    )


def overstated_length(run: RunContents) -> str | None:
    """Say so if the default scheduler has planned with a `max_steps` that no trial comes near."""
    records = [trial._record for trial in run.trials]
    if not run._record.needs_length or any(each.max_steps for each in records):
        return None
    completed = [each for each in records if each.status == "completed"]
    if len(completed) < _LEAST_TRIALS or any(each.status == "stopped" for each in records):
        return None
    longest = max(completed, key=lambda each: each.step)
    cap = completed[-1].cap
    if cap is None or not _LEAST_STEPS <= longest.step <= cap / 2:
        return None
    reports = run.trials[longest.id]._reported_metrics()
    length = max((step for step, _ in reports), default=longest.step)
    return (
        f"The default scheduler stopped no trial early: it planned for max_steps={cap}, but no "
        f"trial had more than {length} steps. Give max_steps={length}, or loop over bw.steps."
    )


def early_steps_mislead(run: RunContents) -> str | None:
    """Say so if trials were cut short at a step whose order does not predict their later order."""
    goal = run._goal
    if goal.score == "mean" or goal.has_front or has_population(run):
        return None
    scored = [trial for trial in run.trials if trial.score is not None and trial.status != "failed"]
    lengths = sorted(trial._record.step for trial in scored)
    cuts = [trial._record.step for trial in scored if trial.status in ("paused", "stopped")]
    if len(scored) < _LEAST_PAIRS or len(cuts) < _LEAST_TRIALS:
        return None

    late_step = lengths[-_LEAST_PAIRS]
    long = [trial for trial in scored if trial._record.step >= late_step]
    curves = [_Losses(trial) for trial in long[:: math.ceil(len(long) / _MOST_PAIRS)]]
    curves = [curve for curve in curves if curve.steps]
    early_steps = [step for step in sorted(set(cuts)) if 2 * step <= late_step]
    if not (curves and early_steps):
        return None
    late = [curve.best_between(late_step // 2, late_step) for curve in curves]
    cut_first = [trial for trial in scored if trial._record.step == early_steps[0]]
    usual_loss = median(goal.loss(trial._record.scores) for trial in cut_first)
    lead = usual_loss - median(curve.at(early_steps[0]) for curve in curves)
    if max(late) - min(late) < _LEAST_SPREAD * lead:
        return None

    # The latest step that misleads is named, as a scheduler must wait until after that step.
    for step in reversed(early_steps):
        early = [curve.at(step) for curve in curves]
        correlation = rank_correlation(early, late)
        share_kept = len(long) / (len(lengths) - bisect_left(lengths, step))
        if doubt(correlation, len(curves), share_kept) >= _LEAST_DOUBT:
            min_steps = _first_useful_step(curves, late, 2 * step, late_step)
            return (
                f"Early steps mislead here: the order of {len(curves)} trials at step {step} says "
                f"little about their order by step {late_step} (rank correlation "
                f"{correlation:.2f}), so good trials may have been cut short. Judge them later, "
                f"as with bw.ASHA(min_steps={min_steps}), or use no scheduler."
            )
    return None


def _first_useful_step(curves: list[_Losses], late: list[float], step: int, late_step: int) -> int:
    """Return the first of `step`, twice `step` and so on whose order does not mislead."""
    while 2 * step <= late_step:
        correlation = rank_correlation([curve.at(step) for curve in curves], late)
        if doubt(correlation, len(curves), share_kept=1) < _LEAST_DOUBT:
            break
        step *= 2
    return step


class _Losses:
    """The losses that a trial has reported for the objective, and their steps."""

    def __init__(self, trial: Trial) -> None:
        objective = trial._goal.objectives[0]
        self.steps: list[int] = []
        self._losses: list[float] = []
        for step, metrics in trial._reported_metrics():
            value = metrics.get(objective.metric)
            if value is not None:
                self.steps.append(step)
                self._losses.append(objective.loss(value) if math.isfinite(value) else math.inf)

    def _index_of(self, step: int) -> int:
        return min(bisect_left(self.steps, step), len(self.steps) - 1)

    def at(self, step: int) -> float:
        return self._losses[self._index_of(step)]

    def best_between(self, after: int, last: int) -> float:
        return min(self._losses[self._index_of(after + 1) : self._index_of(last) + 1])
