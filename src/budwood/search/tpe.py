"""The tree-structured Parzen estimator (Bergstra et al., 2011), over all parameters at once.

The best trials make one density, and the rest another. The next trial is the candidate, drawn
from the first, that is most likely under it relative to the second. Trials that failed count among
the rest, and so do running ones, which keeps parallel trials apart. Both sets are bounded in size,
so a suggestion costs the same however long the run is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from budwood.core.algorithms import Searcher, Suggestion
from budwood.core.view import RunView, TrialView
from budwood.search.random import draw, grid_cell
from budwood.space.distributions import Choice
from budwood.space.tree import Parameter, Positions
from budwood.validate import require_int

if TYPE_CHECKING:
    from budwood.search.config_matrix import Table

_GOOD_SHARE = 0.15
_MOST_GOOD = 25
_MOST_BAD = 160
_MOST_RUNNING = 64
_FEW_OPTIONS = 16


class TPE(Searcher):
    """Learns where the good configurations lie. `searcher="tpe"`.

    The first `min_trials` trials are random; `candidates` are compared for each later one.

    >>> TPE(min_trials=20)
    TPE(min_trials=20, candidates=24)
    """

    def __init__(self, *, min_trials: int = 10, candidates: int = 24) -> None:
        self.min_trials = require_int("min_trials", min_trials, least=1)
        self.candidates = require_int("candidates", candidates, least=1)
        self._table: Table | None = None

    def __repr__(self) -> str:
        return f"TPE(min_trials={self.min_trials}, candidates={self.candidates})"

    def start(self, run: RunView) -> None:
        self._table = None

    def suggest(self, run: RunView, count: int) -> list[Suggestion]:
        cell = grid_cell(run)
        if not run.space.parameters or not self._has_enough(run):
            return draw(run, "random, until there is enough to learn from", cell)
        from budwood.search.config_matrix import (
            Table,  # numpy is slow to import, and a short run needs none.
        )

        if self._table is None:
            self._table = Table(run.space.parameters)
        table = self._table
        for trial in run.trials[len(table) :]:
            table.append(run.space.locate(trial.config))
        untried = self._untried_option(run, table)
        fixed = cell | untried
        model, candidates = self._propose(run, table, fixed)
        reason = f"tries {next(iter(untried))}'s untried option" if untried else model
        for positions in candidates:
            config = run.space.sample(run.rng, positions)
            if run.is_new(config):
                return [Suggestion(config, reason)]
        return draw(run, "random, as the model's candidates were all tried", fixed)

    def _propose(
        self, run: RunView, table: Table, fixed: Positions
    ) -> tuple[str, Iterator[Positions]]:
        """The name of the model, and its candidates with the most promising first."""
        from budwood.search import parzen

        return "TPE", parzen.propose(table, *self._split(run), fixed, self.candidates, run.rng)

    def choose(self, run: RunView, trial: TrialView, parameter: Parameter) -> Any:
        if not self._has_enough(run):
            return super().choose(run, trial, parameter)
        from budwood.search import parzen
        from budwood.search.config_matrix import Table

        good, bad = self._split(run)
        bad = [other for other in bad if other != trial.id]
        # The values chosen so far are held fixed. Those still to come are guessed from the best
        # trial that asked the same, so that this one is chosen together with them.
        asked = [*trial.suggested, parameter]
        names = {known.name for known in asked}
        later = (run.trials[other].suggested for other in good)
        guide = next((all_asked for all_asked in later if parameter in all_asked), [])
        asked += [coming for coming in guide if coming.name not in names]
        table = Table([*run.space.parameters, *asked])

        def positions(other: TrialView) -> dict[str, Any]:
            found = run.space.locate(other.config) if run.space.parameters else {}
            return found | other.positions(asked)

        for other in (*good, *bad):
            table.append(positions(run.trials[other]))
        rows = list(range(len(table)))
        proposals = parzen.propose(
            table, rows[: len(good)], rows[len(good) :], positions(trial), self.candidates, run.rng
        )
        return next(proposals)[parameter.name]

    def _has_enough(self, run: RunView) -> bool:
        return len(run.ranking()) + len(run.scoreless) >= self.min_trials

    def _split(self, run: RunView) -> tuple[list[int], list[int]]:
        """The ids of the good trials, best first, and of a fair sample of the others."""
        ranking, scoreless = run.ranking(), run.scoreless
        count = min(math.ceil(_GOOD_SHARE * (len(ranking) + len(scoreless))), _MOST_GOOD)
        good = [trial for _, trial in ranking[:count]]
        stride = math.ceil((len(ranking) - len(good) + len(scoreless) + 1) / _MOST_BAD)
        offset = run.rng.randrange(stride)
        bad = [trial for _, trial in ranking[count + offset :: stride]]
        bad += scoreless[offset::stride]
        known = set(bad)
        return good, bad + [
            trial.id for trial in run.running[-_MOST_RUNNING:] if trial.id not in known
        ]

    def _untried_option(self, run: RunView, table: Table) -> dict[str, Any]:
        """The positions that lead to an option with no trial yet, as after an edit of the space."""
        by_name = {parameter.name: parameter for parameter in run.space.parameters}
        for parameter in run.space.parameters:
            distribution = parameter.distribution
            if not isinstance(distribution, Choice) or distribution.grid:
                continue
            untried = table.untried_options(parameter)
            # Going through a long list of options one by one would leave nothing to the model.
            if untried and len(untried) <= _FEW_OPTIONS and len(run.trials) % 2:
                positions = {parameter.name: run.rng.choice(untried)}
                while parameter.branch is not None:
                    positions[parameter.branch[0]] = parameter.branch[1]
                    parameter = by_name[parameter.branch[0]]
                located = run.space.locate(run.space.sample(run.rng, positions))
                if located.items() >= positions.items():
                    return positions  # Otherwise the option merely repeats an earlier one.
        return {}
