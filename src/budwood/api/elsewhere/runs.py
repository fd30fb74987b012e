"""Reading the results of another run of Budwood's."""

from __future__ import annotations

from budwood.api.elsewhere.past_result import PastResult, ranked_scores
from budwood.protocol.goal import Goal
from budwood.results.metrics import metrics_of
from budwood.results.run import Run
from budwood.results.table import flatten
from budwood.results.trial import Trial
from budwood.trial.metrics import OWN_FIELDS


def results_of_run(run: Run, goal: Goal, is_same_problem: bool) -> list[PastResult]:
    if not is_same_problem:
        return [
            _result(trial, run, ranked_scores(goal, rank))
            for rank, trial in enumerate(_best_first(run))
        ]
    if run._goal != goal:
        raise ValueError(
            f"the run at {run.path} has {run._goal}, but this call has {goal}. "
            "For another objective, give it as related_results"
        )
    return [_result(trial, run, {} if trial.partial else trial.scores) for trial in run.trials]


def _best_first(run: Run) -> list[Trial]:
    if not run._goal.has_front:
        return run._ranked
    return list(dict.fromkeys([*run._front, *run._ranked]))


def _result(trial: Trial, run: Run, scores: dict[str, float]) -> PastResult:
    has_ended = trial.status in ("completed", "stopped", "paused") and not trial.outdated
    metrics = {}
    notes = {}
    values, other_steps = metrics_of(trial)
    for name, value in values.items():
        if name in OWN_FIELDS:
            continue
        if name in other_steps or not scores:
            notes[name] = value  # As a metric, the value would seem to belong to the score.
        else:
            metrics[name] = value
    return PastResult(
        label=f"trial {trial.id} of the run {run.path.name}",
        status=("completed" if trial.status == "completed" else "stopped") if has_ended else None,
        parameters=dict(flatten(trial.config)),
        suggested=trial._record.suggested,
        was_asked_for=True,
        scores=scores,
        metrics=metrics,
        notes=notes | trial.notes,
        began_from_a_checkpoint=trial.parent is not None or trial._record.origin is not None,
        max_steps=trial._record.cap,
    )
