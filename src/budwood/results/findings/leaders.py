"""What several findings need to know about a run's best trials."""

from __future__ import annotations

from budwood.results.contents import RunContents
from budwood.results.trial import Trial

_RIVALS = 4


def leading_trials(run: RunContents) -> list[Trial]:
    """Return the winner, and then the best trial of each of the next few configurations."""
    return [run.trials[each.best] for each in run._final.leaders[: _RIVALS + 1]]


def has_population(run: RunContents) -> bool:
    return any(trial._record.replaces is not None for trial in run.trials)
