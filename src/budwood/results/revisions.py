"""Saying so if the scores of a ranking do not all come from the current code and data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from budwood.core.ranking.final import FinalRanking
from budwood.protocol.records import TrialRecord
from budwood.store.schema import RunRecord


def ranking_note(trials: Sequence[TrialRecord], run: RunRecord, final: FinalRanking) -> str | None:
    """Return a sentence about the outdated trials in the run's ranking, if there are any."""
    if len(run.revisions) < 2 or run.kind == "train":
        return None
    ranked = [trials[trial_id] for trial_id in final.ids]
    outdated = [trial for trial in ranked if trial.revisions != (run.revision,)]
    if not outdated:
        return None
    used = sorted({revision for trial in ranked for revision in trial.revisions})
    if len(used) == 1:
        return (
            f"the ranking is outdated: all its scores come from revision {used[0]} of the code and "
            f"data, and the run is now at revision {run.revision}"
        )
    best = ranked[0]
    return (
        f"the ranking mixes {in_words(used)} of the code and data: {len(outdated)} of its "
        f"{len(ranked)} scores are outdated, and the best trial ran {in_words(best.revisions)}"
    )


def outdated_job_note(trials: Sequence[TrialRecord], run: RunRecord) -> str | None:
    """Return a sentence about a finished job that has no step from the current code and data."""
    if run.kind != "train" or not trials or trials[-1].status not in ("completed", "stopped"):
        return None
    if run.revision in trials[-1].revisions:
        return None
    return (
        f"the job is outdated: it ran {in_words(trials[-1].revisions)} of the code and data, and "
        f"has done no step of revision {run.revision}. To train on new data, use a new path"
    )


def in_words(revisions: Iterable[int]) -> str:
    *others, last = map(str, revisions)
    return f"revisions {', '.join(others)} and {last}" if others else f"revision {last}"
