"""Noticing that the winner's score lacks something that the user meant it to have."""

from __future__ import annotations

from budwood.protocol.causes import Cause
from budwood.results.contents import RunContents
from budwood.results.findings.leaders import leading_trials
from budwood.results.trial import Trial


def skipped_steps(run: RunContents) -> str | None:
    """Say so if the winner has reported None where a rival has a score, and may gain by that.

    None means that a step has no score, as in a loop that evaluates only now and then. So None
    points to a fault only at a step for which another trial does have a score.
    """
    goal = run._goal
    leaders = leading_trials(run)
    if goal.score == "best" or len(leaders) < 2 or leaders[0]._record.returned:
        return None
    winner, *rivals = leaders
    own = _is_none_by_step(winner)
    skipped = [step for step, is_none in own.items() if is_none]
    if goal.score == "last":
        skipped = [step for step in skipped if step > winner.step]
    if not skipped:
        return None

    for rival in rivals:
        theirs = _is_none_by_step(rival)
        # The folds of trials of different lengths need not end at the same steps.
        if goal.score == "mean" and theirs.keys() != own.keys():
            continue
        for step in skipped:
            if theirs.get(step) is False:
                return _describe_skipped_step(winner, rival, step)
    return None


def _is_none_by_step(trial: Trial) -> dict[int, bool]:
    """Return, for each step that has named the objective, whether its value was None."""
    metric = trial._goal.objectives[0].metric
    reports = trial._reported_metrics()
    return {step: metrics[metric] is None for step, metrics in reports if metric in metrics}


def _describe_skipped_step(winner: Trial, rival: Trial, step: int) -> str:
    goal = winner._goal
    result = f"its score is that of step {winner.step}"
    if goal.score == "mean":
        result = "their means are of different steps"
    return (
        f"The winner may be wrong: trial {winner.id} reported {goal.objectives[0].metric}=None at "
        f"step {step}, where trial {rival.id} has a value, so {result}. None skips a step; for a "
        "measurement that has failed, report NaN."
    )


def never_returned(run: RunContents) -> str | None:
    """Say so if `max_steps` has kept every trial from the function's `return`."""
    if not run._record.may_return or run._best is None:
        return None
    completed = [trial._record for trial in run.trials if trial.status == "completed"]
    for trial in completed:
        if trial.cause is not Cause.REACHED_MAX_STEPS or trial.max_steps or trial.returned:
            return None
    if not completed:
        return None
    return (
        f"No trial got to the function's return, as max_steps={completed[-1].cap} ended each one "
        "inside its loop. So the winner was chosen by its reports. Raise max_steps, or loop over "
        "bw.steps, after which the rest of the function runs."
    )


def known_winner(run: RunContents) -> str | None:
    """Say so if the winner comes from `known_results`, as it then has no checkpoint."""
    if run._best is None or not run._best._record.is_known_result:
        return None
    return (
        f"The winner is {run._best.reason}: no new trial has beaten it. This run has not trained "
        "it, and so has no checkpoint of it."
    )


def unconfirmed(run: RunContents) -> str | None:
    """Say so if `confirm` was given, and the run has ended without a repeat of its winner."""
    if not run._record.confirms or run._is_live or len(run._final.leaders) < 2:
        return None
    # Once repeats have shown that there is no noise, one trial is proof enough.
    if run._final.leaders[0].size > 1 or run._final.noise == 0:
        return None
    return (
        "The winner was not run again, so it is not confirmed: the run ended before confirm had "
        "room for that repeat. Give it a larger share, or continue with a larger budget."
    )
