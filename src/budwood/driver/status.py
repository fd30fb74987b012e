"""How far a run has got, in words and numbers."""

from __future__ import annotations

import sys
from itertools import islice

from budwood.core.budgets import budgets_of
from budwood.core.state import RunState
from budwood.driver.hints import Hints
from budwood.protocol.records import Scalar, TrialRecord
from budwood.results.trial import short_repr
from budwood.wording import plural

STATUS_COLOURS = {"running": "cyan", "completed": "green", "paused": "yellow", "failed": "red"}
_MOST_METRICS_SHOWN = 6


def duration(seconds: float) -> str:
    """Returns the time in the units that suit its size.

    >>> duration(2.54), duration(42), duration(125), duration(7500)
    ('2.5 s', '42 s', '2 min 5 s', '2 h 5 min')
    """
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 60:
        return f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {seconds} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min"


class RunStatus:
    """Reads the core's state, and words it for the progress lines and the live display."""

    def __init__(
        self, state: RunState, called_at: float, now: float, *, is_job: bool, hints: Hints
    ) -> None:
        self.state = state
        self.called_at = called_at
        self.began_at = now
        """When the workers were ready, which may be some seconds after the user's call."""
        self.is_job = is_job
        """The call is `bw.train`, so the user thinks of one job rather than of trials."""
        self.hints = hints
        self._goal = state.settings.goal
        self._budgets_at_start = budgets_of(state)

    # The run as a whole.

    def tally(self) -> str:
        """Returns how many trials there are, and what has become of them.

        Outside a population, a paused trial counts as stopped early. Most paused trials never
        resume, and a finished search that spoke of them would seem to be unfinished.
        """
        counts = dict(self.state.counts)
        due_to_resume = sum(trial.status == "paused" for trial in self.state.queue.values())
        counts["paused"] -= due_to_resume
        if self.state.settings.population:
            cut_short = {"paused": counts["paused"], "replaced or stopped": counts["stopped"]}
        else:
            cut_short = {"stopped early": counts["stopped"] + counts["paused"]}
        numbers = {
            "running": counts["running"],
            "pending": counts["pending"],
            "to be resumed": due_to_resume,
            "completed": counts["completed"],
            **cut_short,
            "failed": counts["failed"],
        }
        parts = [f"{number} {words}" for words, number in numbers.items() if number]
        if not parts:
            return "No trials"
        return f"{plural(len(self.state.trials), 'trial')}: {', '.join(parts)}"

    def position(self) -> str:
        """Returns the tally of a search, or the number of steps that a job has done."""
        if self.is_job and self.state.trials:
            return f"{plural(self.state.trials[-1].step, 'step')} done"
        return self.tally()

    def line(self, now: float) -> str:
        """Returns the time so far, an estimate of the time that is left, and the position."""
        text = f"{duration(now - self.called_at)} so far"
        if (seconds_left := self._seconds_left(now)) is not None:
            text += f", about {duration(seconds_left)} left"
        return f"{text}. {self.position()}."

    def _seconds_left(self, now: float) -> float | None:
        """Returns the time until the first budget runs out, at this driver's pace so far."""
        estimates = []
        for budget, at_start in zip(budgets_of(self.state), self._budgets_at_start, strict=True):
            progress = budget.spent - at_start.spent
            if progress > 0 and budget.size < sys.maxsize:
                left = max(budget.size - budget.spent, 0)
                estimates.append(left * (now - self.began_at) / progress)
        return min(estimates, default=None)

    def best_trials(self, count: int) -> list[TrialRecord]:
        """Returns up to `count` trials that meet the constraints, best first."""
        ranking = self.state.ranking if self.is_job else self.state.scoreboard.whole()
        trials = [self.state.trials[trial_id] for _, trial_id in ranking.entries[:count]]
        return [trial for trial in trials if self._goal.is_met(trial.scores)]

    # One trial.

    def score(self, trial: TrialRecord) -> str:
        if trial.scores is None:
            return "no score" if self._goal.objectives else plural(trial.step, "step")
        scores = dict(zip(self._goal.metrics, trial.scores, strict=True))
        text = ", ".join(f"{name}={value:.6g}" for name, value in scores.items())
        if self._goal.score == "mean" and not trial.returned:
            text += f" over {plural(trial.measurements, 'step')}"
        elif trial.step > 1:
            text += f" at step {trial.score_step}"
        if not self._goal.is_met(trial.scores):
            text += " (infeasible)"
        if trial.inexact is not None:
            text += " (inexact)"
        if trial.revisions != (self.state.revision,):
            text += " (outdated)"
        return text

    def score_with_repeats(self, trial: TrialRecord) -> str:
        """A configuration that has repeats is ranked by their mean, so this returns the mean."""
        repeats = self.state.scoreboard.summary_of(trial)
        if repeats is None or repeats.size < 2:
            return self.score(trial)
        return f"mean {self._goal.metrics[0]}={repeats.means[0]:.6g} over {repeats.size} repeats"

    def config(self, trial: TrialRecord) -> str:
        return short_repr(self.state.config(trial))

    def metrics(self, metrics: dict[str, Scalar]) -> str:
        shown = islice(metrics.items(), _MOST_METRICS_SHOWN)
        text = ", ".join(f"{name}={short_repr(value)}" for name, value in shown)
        if len(metrics) > _MOST_METRICS_SHOWN:
            text += f", and {len(metrics) - _MOST_METRICS_SHOWN} more"
        return text
