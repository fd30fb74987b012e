"""Explaining to the user why a trial has no score."""

from __future__ import annotations

from typing import NamedTuple

from budwood.core.state import RunState
from budwood.errors import did_you_mean
from budwood.protocol.records import Scalar, TrialRecord
from budwood.wording import abridged

_MOST_NAMES_SHOWN = 30
_NEEDS_A_NEW_PATH = " If so, also choose a new path, as a run's objective cannot change."


class MissingObjective(NamedTuple):
    """What a trial has failed to report, and a guess at the name that the user meant."""

    problem: str
    hint: str = ""

    @property
    def text(self) -> str:
        return self.problem + self.hint


def find_missing_objective(
    state: RunState, trial: TrialRecord, last_metrics: dict[str, Scalar]
) -> MissingObjective | None:
    """Returns why the trial would lack a score that it needs, if it ended with `last_metrics`."""
    goal = state.settings.goal
    has_scored = bool(state.curves[trial.id].steps)
    if has_scored or not goal.objectives or not trial.needs_score:
        return None
    newest = state.metrics[trial.id] | last_metrics
    if goal.scores(last_metrics, newest):
        return None

    unreported = [name for name in goal.metrics if newest.get(name) is None]
    missing = unreported[0] if unreported else goal.metrics[0]
    problem = f"trial {trial.id} never reported {missing!r}"
    if not unreported and not goal.is_plain:
        return MissingObjective(f"{problem} with or after all of {goal.metrics}")

    reported = sorted(newest)
    problem += f" (it reported: {abridged(reported, _MOST_NAMES_SHOWN) or 'nothing'})."
    if trial.first_step and trial.step == trial.first_step:
        return MissingObjective(
            f"{problem} It started from step {trial.step}: is any step left to run?"
        )

    if not reported:
        problem += f" Call bw.report with {missing!r} in the loop, or return the score."
    directions = [each.direction for each in goal.objectives if each.metric == missing]
    if directions:
        form = directions[0] + '="{}"'
    else:
        form = "{!r}"
        problem += " A constraint names a reported metric, not a parameter or a formula."
    candidates = [name for name in reported if name not in goal.metrics]
    guess = did_you_mean(missing, candidates, form)
    return MissingObjective(problem, guess + _NEEDS_A_NEW_PATH if guess else "")
