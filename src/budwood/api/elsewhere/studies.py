"""Reading the results of an Optuna study."""

from __future__ import annotations

from collections.abc import Iterator

from optuna import Study
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from budwood.api.elsewhere.past_result import PastResult, ranked_scores
from budwood.protocol.goal import Goal
from budwood.protocol.records import Suggested
from budwood.space.distributions import Choice, Distribution, Range, is_finite_number
from budwood.space.suggested import describe
from budwood.space.values import ConfigCodec


def results_of_study(study: Study, goal: Goal, is_same_problem: bool) -> list[PastResult]:
    trials = study.get_trials(deepcopy=False)
    if not is_same_problem:
        return [
            _result(trial, study, ranked_scores(goal, rank))
            for rank, trial in enumerate(_best_first(study, trials))
        ]
    names = _objective_names(study, goal)
    return [_result(trial, study, _scores(trial, names, goal)) for trial in trials]


def _best_first(study: Study, trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """Returns the completed trials: those of the Pareto front first, and by the first objective."""
    front = {trial.number for trial in study.best_trials}
    sign = 1 if study.directions[0].name == "MINIMIZE" else -1
    completed = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    return sorted(completed, key=lambda each: (each.number not in front, sign * each.values[0]))


def _objective_names(study: Study, goal: Goal) -> list[str]:
    """Returns our name for each of the study's values.

    A value that has one of our names keeps it. The others pair up in order within each direction.
    """
    directions = [direction.name.lower() for direction in study.directions]
    their_names = study.metric_names or [""] * len(directions)
    ours = {objective.metric: objective.direction for objective in goal.objectives}
    theirs = list(zip(their_names, directions, strict=True))
    a_name_differs = any(ours.get(name, direction) != direction for name, direction in theirs)
    if a_name_differs or sorted(directions) != sorted(ours.values()):
        raise ValueError(
            f"the study's directions are {directions}, but this call has "
            f"{', '.join(map(str, goal.objectives))}. If its values are of another metric, give "
            "it as related_results"
        )
    unpaired = [name for name in ours if name not in their_names]
    names = []
    for their_name, direction in theirs:
        if their_name in ours:
            names.append(their_name)
            continue
        our_name = next(name for name in unpaired if ours[name] == direction)
        unpaired.remove(our_name)
        names.append(our_name)
    return names


def _scores(trial: FrozenTrial, names: list[str], goal: Goal) -> dict[str, float]:
    """A pruned trial has a value too, but that is only its last intermediate value."""
    if trial.state != TrialState.COMPLETE:
        return {}
    scores = dict(zip(names, trial.values, strict=True))
    for constraint in goal.constraints:
        value = scores.get(constraint.metric, trial.user_attrs.get(constraint.metric))
        if not is_finite_number(value):
            raise ValueError(
                f"the constraint {constraint} needs the user attribute {constraint.metric!r}, "
                f"but trial {trial.number} of the study has {value!r} there"
            )
        scores[constraint.metric] = value
    return scores


def _result(trial: FrozenTrial, study: Study, scores: dict[str, float]) -> PastResult:
    has_ended = trial.state in (TrialState.COMPLETE, TrialState.PRUNED)
    return PastResult(
        label=f"trial {trial.number} of the study",
        status=("completed" if scores else "stopped") if has_ended else None,
        parameters=dict(trial.params),
        suggested=tuple(_suggested(trial)),
        scores=scores,
        notes={name: value for name, value in trial.user_attrs.items() if name not in scores},
        breaks_a_constraint=any(excess > 0 for excess in trial.constraints.values()),
    )


def _suggested(trial: FrozenTrial) -> Iterator[Suggested]:
    for name, value in trial.params.items():
        codec = ConfigCodec()
        description = describe(_our_distribution(trial.distributions[name]), codec)
        yield Suggested(name, description, codec.dumps(value, learn=True))


def _our_distribution(theirs: BaseDistribution) -> Distribution:
    if isinstance(theirs, CategoricalDistribution):
        return Choice(tuple(theirs.choices), grid=False, mutable=True)
    assert isinstance(theirs, FloatDistribution | IntDistribution)
    is_integer = isinstance(theirs, IntDistribution)
    return Range(theirs.low, theirs.high, theirs.step, theirs.log, is_integer, mutable=True)
