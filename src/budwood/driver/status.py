"""How far a run has got, in words and numbers."""

from __future__ import annotations

import sys

from budwood.core.state import RunState
from budwood.driver.hints import Hints
from budwood.protocol.records import Scalar, TrialRecord
from budwood.results.trial import short_repr

STATUS_COLOURS = {"running": "cyan", "completed": "green", "paused": "yellow", "failed": "red"}


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


class Status:
    def __init__(self, state: RunState, now: float, single: bool, hints: Hints) -> None:
        self.state, self.began, self.single, self.hints = state, now, single, hints
        self._at_start = state.budgets()

    def seconds_left(self, now: float) -> float | None:
        """Until the first budget runs out, at the pace so far."""
        estimates = [
            max(size - spent, 0) * (now - self.began) / (spent - before)
            for (spent, size), (before, _) in zip(self.state.budgets(), self._at_start, strict=True)
            if spent > before and size < sys.maxsize
        ]
        return min(estimates, default=None)

    def tally(self) -> str:
        return ", ".join(f"{n} {status}" for status, n in self.state.counts.items() if n)

    def line(self, now: float) -> str:
        left = self.seconds_left(now)
        estimate = "" if left is None else f", about {duration(left)} left"
        return f"{self.tally()}; {duration(now - self.began)} so far{estimate}"

    def leaders(self, count: int) -> list[TrialRecord]:
        trials = (self.state.trials[trial] for _, trial in self.state.ranking.entries[:count])
        return [trial for trial in trials if self.state.plan.goal.is_met(trial.scores)]

    def front(self) -> list[TrialRecord]:
        """Empty unless there are several objectives."""
        entries = self.state.pareto.entries if self.state.pareto else ()
        trials = (self.state.trials[trial] for beaten_by, trial in entries if not beaten_by)
        return [trial for trial in trials if self.state.plan.goal.is_met(trial.scores)]

    def score(self, trial: TrialRecord) -> str:
        if trial.scores is None:
            return f"{trial.step} steps" if not self.state.plan.goal.objectives else "no score"
        goal = self.state.plan.goal
        scores = dict(zip(goal.metrics, trial.scores, strict=True))
        step = f" at step {trial.score_step}" if trial.step > 1 else ""
        step += "" if goal.is_met(trial.scores) else " (infeasible)"
        return ", ".join(f"{name}={value:.6g}" for name, value in scores.items()) + step

    def config(self, trial: TrialRecord) -> str:
        return short_repr(self.state.config(trial))

    def metrics(self, metrics: dict[str, Scalar]) -> str:
        return ", ".join(f"{name}={short_repr(value)}" for name, value in list(metrics.items())[:6])
