"""What `searcher="auto"` does, unless the space is a grid."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from budwood.core.view import RunView
from budwood.search.tpe import TPE
from budwood.space.distributions import Choice
from budwood.space.tree import Positions

if TYPE_CHECKING:
    from budwood.search.config_matrix import Table

_STARTUP = 10
_MORE_WITH_PAUSES = 6
"""Trials that can be set aside are cheap to try."""
_MOST_TRIALS = 500
_MOST_COLUMNS = 200


class AutoSearcher(TPE):
    """A Gaussian process while each trial counts; then TPE, which is ten times quicker to ask.

    TPE also serves spaces that are written as code, or that have hundreds of options.
    """

    def _has_enough(self, run: RunView) -> bool:
        startup = min(len(run.space.parameters) + 4, _STARTUP) if run.space.parameters else _STARTUP
        startup += _MORE_WITH_PAUSES * bool(run.paused)
        return len(run.ranking()) + len(run.scoreless) >= startup

    def _propose(
        self, run: RunView, table: Table, fixed: Positions
    ) -> tuple[str, Iterator[Positions]]:
        from budwood.search import gp_ucb

        distributions = (parameter.distribution for parameter in table.parameters)
        columns = sum(d.size if isinstance(d, Choice) else 1 for d in distributions)
        is_large = len(run.trials) >= _MOST_TRIALS or columns > _MOST_COLUMNS
        if is_large or not run.ranking() or run.trials[run.ranking()[0][1]].suggested:
            return super()._propose(run, table, fixed)
        return "Gaussian process", gp_ucb.propose(run, table, fixed)
