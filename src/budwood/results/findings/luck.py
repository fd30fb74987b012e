"""Noticing that a run's winner, or the lack of one, may be down to chance."""

from __future__ import annotations

import math
from statistics import stdev

from budwood.core.ranking.repeats import repeats_that_count
from budwood.protocol.causes import Cause
from budwood.protocol.records import FINISHED
from budwood.results.contents import RunContents
from budwood.results.trial import Trial

_STANDARD_ERRORS = 2
"""A lead of fewer standard errors than this is within the noise."""


def partial_scores(run: RunContents) -> str | None:
    """Explain why no trial wins, or why a trial with a better score does not."""
    goal = run._goal
    partial = [trial for trial in run.trials if trial.partial and trial.status != "failed"]
    if not partial or run._is_live:
        return None
    if not run._final.repeats:
        return "No trial has got to its end, so none can win yet."
    if run._best is None or goal.has_front:
        return None
    best = min(partial, key=lambda trial: goal.loss(trial._record.scores))
    if goal.loss(best._record.scores) >= goal.loss(run._best._record.scores):
        return None
    if not run._final.terms.is_mean:
        return _better_report(run._best, best)
    if best.status != "completed":
        return None  # A trial that was ended after a few easy folds often has a good mean.
    return (
        f"Trial {best.id} has a better mean ({best.score:.6g}) than the winner, but of only "
        f"{best._record.measurements} of {run._final.terms.measurements} steps, so it cannot win."
    )


def _better_report(winner: Trial, other: Trial) -> str | None:
    """Say so if a trial that did not return has reported a better value than the winner ever did.

    Only reports are compared, as the winner's returned score may be on another scale.
    """
    objective = winner._goal.objectives[0]
    reports = [value for value in winner._measurements if math.isfinite(value)]
    if not reports or other.score is None:
        return None
    best_report = min(reports, key=objective.loss)
    if objective.loss(other.score) >= objective.loss(best_report):
        return None
    return (
        f"Trial {other.id} reported {objective.metric}={other.score:.6g}, where the winner's best "
        f"report is {best_report:.6g}, but it did not get to return a score, so it cannot win."
    )


def missing_repeats(run: RunContents) -> str | None:
    """Say so if the winner's mean leaves out repeats that failed or were stopped early."""
    if run._best is None or run._goal.has_front:
        return None
    first_id = run._best._record.first_repeat
    repeats = [trial._record for trial in run.trials if trial._record.first_repeat == first_id]
    ended = [trial for trial in repeats if trial.status in FINISHED]
    failed = [trial for trial in ended if trial.status == "failed" or trial.scores is None]
    counted = repeats_that_count(repeats, run._final.terms)
    # A repeat that the end of the budget has stopped is no worse than the others.
    judged = [
        each for each in ended if each.status == "stopped" and each.cause is not Cause.BUDGET_SPENT
    ]
    stopped = [trial for trial in judged if trial not in counted and trial not in failed]
    left_out = failed + stopped
    if not left_out:
        return None
    reasons = ["failed or had no finite score"] if failed else []
    if stopped:
        reasons.append("were stopped early")
    return (
        f"The winner's mean leaves out {len(left_out)} of its {len(ended)} repeats, which "
        f"{' or '.join(reasons)}, such as trial {left_out[0].id}."
    )


def close_race(run: RunContents) -> str | None:
    """Say so if the repeats, or else the steps of a mean, cannot tell the best two apart."""
    final = run._final
    if len(final.leaders) < 2 or run._goal.has_front:
        return None
    first, second = final.leaders[:2]
    lead = second.loss - first.loss
    if final.noise:
        # With enough repeats of their own, these two show their noise better than the run does.
        if min(first.size, second.size) > 2:
            error = math.hypot(first.standard_error or 0, second.standard_error or 0)
        else:
            error = final.noise * math.sqrt(1 / first.size + 1 / second.size)
        source = "repeats"
    elif final.terms.is_mean:
        error = _error_of_paired_gap(run.trials[first.best], run.trials[second.best])
        source = "steps"
    else:
        return None

    if lead < 0:
        return (
            f"Trial {second.best} has a better mean ({second.means[0]:.6g}) than the winner, but "
            f"from fewer repeats ({second.size}), so that may be luck."
        )
    if lead >= _STANDARD_ERRORS * error:
        return None
    return (
        f"The winner leads trial {second.best} by only {lead:.2g} (standard error {error:.2g}). "
        f"That is within the noise of their {source}, so either could be better."
    )


def _error_of_paired_gap(one: Trial, other: Trial) -> float:
    """Return the standard error of the mean gap between two trials on the same steps."""
    pairs = zip(one._measurements, other._measurements, strict=False)
    gaps = [mine - theirs for mine, theirs in pairs]
    if len(gaps) < 2 or not all(map(math.isfinite, gaps)):
        return 0
    return stdev(gaps) / math.sqrt(len(gaps))
