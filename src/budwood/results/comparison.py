"""Several runs that are compared: their names, and whether their scores mean the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from budwood.protocol.goal import Goal
from budwood.results.contents import RunContents

_SCORE_IN_WORDS = {
    "best": "its best step",
    "last": "its last step",
    "mean": "the mean of its steps",
}


def require_different_paths(paths: list[Path]) -> None:
    for path in paths:
        if paths.count(path) > 1:
            raise ValueError(f"the run at {path} is given twice. Compare it with another run")


def name_runs(runs: Sequence[RunContents]) -> dict[str, RunContents]:
    """Name each run by as much of the end of its path as tells the runs apart."""
    paths = [run.path for run in runs]
    require_different_paths(paths)
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(paths):
        length += 1
    return {"/".join(run.path.parts[-length:]): run for run in runs}


def are_all_jobs(runs: dict[str, RunContents]) -> bool:
    return all(run._record.kind == "train" for run in runs.values())


def goal_warnings(runs: dict[str, RunContents]) -> list[str]:
    """Return a message for each way in which the scores of the runs mean different things."""
    goals = {name: run._goal for name, run in runs.items()}
    judged = {name: goal for name, goal in goals.items() if goal.objectives}
    differences = [
        ("the runs have different objectives", goals, _objectives_in_words),
        ("the runs have different constraints", judged, _constraints_in_words),
        ("the runs make their scores differently", judged, _score_in_words),
    ]
    return [
        f"{opening}, so their scores are not alike: {_each_in_words(compared, describe)}"
        for opening, compared, describe in differences
        if len(set(map(describe, compared.values()))) > 1
    ]


def _each_in_words(goals: dict[str, Goal], describe: Callable[[Goal], str]) -> str:
    return "; ".join(f"{name} {describe(goal)}" for name, goal in goals.items())


def _objectives_in_words(goal: Goal) -> str:
    parts = [f"{objective.direction}s {objective.metric}" for objective in goal.objectives]
    return " and ".join(parts) or "has no objective"


def _constraints_in_words(goal: Goal) -> str:
    constraints = " and ".join(sorted(map(str, goal.constraints)))
    return f"requires {constraints}" if constraints else "has no constraint"


def _score_in_words(goal: Goal) -> str:
    return f"scores a trial by {_SCORE_IN_WORDS[goal.score]}"
