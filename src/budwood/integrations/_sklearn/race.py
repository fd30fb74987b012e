"""Running the candidates' folds, and dropping the candidates that fall behind.

The work goes in rounds. All fits of a round run at once, and their results are then reported in a
fixed order, so no choice depends on which fit was quicker.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from budwood.api.tuner import Tuner
from budwood.integrations._sklearn.space import SearchSpace
from budwood.results.trial import Trial

OBJECTIVE = "score"
"""The name under which a fold reports the test score that the search follows."""
_LEAST_GENERATIONS = 5
"""At most one in so many of all candidates runs at once, so the searcher has time to learn."""

Report = dict[str, Any]
"""The metrics of one fold, as the record holds them."""


@dataclass(eq=False)
class Candidate:
    """One trial, with the folds that it has run. They are the first folds, in their order."""

    id: int
    params: dict[str, Any]
    folds: list[Report] = field(default_factory=list)


class Fit(NamedTuple):
    """One fold of one candidate."""

    candidate: Candidate
    fold: int


class Race:
    """Takes candidates from a `Tuner`, and tells it of their folds.

    Args:
        run_fits: Runs the fits of one round, and returns the report of each.
        width: The number of fits in a round.
    """

    def __init__(
        self,
        tuner: Tuner,
        space: SearchSpace,
        run_fits: Callable[[list[Fit]], list[Report]],
        *,
        n_iter: int,
        n_splits: int,
        width: int,
    ) -> None:
        self._tuner = tuner
        self._space = space
        self._run_fits = run_fits
        self._n_iter = n_iter
        self._n_splits = n_splits
        self._width = width
        self._candidates: dict[int, Candidate] = {}
        self._running: list[Candidate] = []
        self._has_whole_candidate = False

    def run(self) -> list[Candidate]:
        """Race to the end, and return all candidates, with those of earlier calls."""
        self._take_up_earlier_trials()
        # These candidates go first, or else the Tuner would hand them out again from the start.
        while self._running:
            self._run_round()
        while True:
            self._start_candidates()
            if not self._running:
                return [self._candidates[trial_id] for trial_id in sorted(self._candidates)]
            self._run_round()

    def _take_up_earlier_trials(self) -> None:
        for trial in self._tuner.run.trials:
            candidate = self._add(trial)
            self._has_whole_candidate |= len(candidate.folds) == self._n_splits
            if trial.status == "running":
                self._running.append(candidate)
                if trial._record.decision is not None:  # The kill came after its last fold.
                    self._end(candidate)

    def _add(self, trial: Trial) -> Candidate:
        folds = list(trial.history) if trial.step else []
        candidate = Candidate(trial.id, self._space.params_of(trial.config), folds)
        self._candidates[trial.id] = candidate
        return candidate

    def _start_candidates(self) -> None:
        # Any fewer candidates would leave workers idle, even if they ran all their folds at once.
        wanted = math.ceil(self._width / self._n_splits)
        if self._has_whole_candidate:
            wanted = max(wanted, min(self._width, self._n_iter // _LEAST_GENERATIONS))
        while len(self._running) < wanted and (trial := self._tuner.ask()) is not None:
            self._running.append(self._add(trial))

    def _run_round(self) -> None:
        fits = self._next_fits()
        goes_on = {}
        for fit, report in zip(fits, self._run_fits(fits), strict=True):
            fit.candidate.folds.append(report)
            # Of several folds in one round, the last has the last word.
            goes_on[fit.candidate] = self._tuner.report(fit.candidate.id, report)
        for candidate, should_go_on in goes_on.items():
            if not should_go_on:
                self._end(candidate)

    def _next_fits(self) -> list[Fit]:
        """Give each candidate its next fold. Spare places go to the folds after those."""
        fits: list[Fit] = []
        for ahead in range(min(self._width, self._n_splits)):
            for candidate in self._running:
                fold = len(candidate.folds) + ahead
                if fold < self._n_splits:
                    fits.append(Fit(candidate, fold))
        return fits[: self._width]

    def _end(self, candidate: Candidate) -> None:
        self._tuner.tell(candidate.id)
        self._running.remove(candidate)
        self._has_whole_candidate |= len(candidate.folds) == self._n_splits
