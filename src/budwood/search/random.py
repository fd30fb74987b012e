"""Random search."""

from __future__ import annotations

from typing import Any

from budwood.core.algorithms import Searcher, Suggestion
from budwood.core.view import RunView
from budwood.space.distributions import Choice

_DRAWS = 20


def grid_cell(run: RunView) -> dict[str, Any]:
    """The positions of the space's grids for the next trial: their combinations go in turn."""
    cell = {}
    turn = run.configurations
    for parameter in reversed(run.space.parameters):
        distribution = parameter.distribution
        if isinstance(distribution, Choice) and distribution.grid:
            turn, cell[parameter.name] = divmod(turn, len(distribution.options))
    return cell


def draw(run: RunView, reason: str, fixed: dict[str, Any] | None = None) -> list[Suggestion]:
    """A random configuration that is new, with the `fixed` positions if there is one."""
    for positions in (fixed, None) if fixed else (None,):
        for _ in range(_DRAWS):
            config = run.space.sample(run.rng, positions)
            if run.is_new(config):
                return [Suggestion(config, reason)]
    last = run.untried()
    return [] if last is None else [Suggestion(last, "one of the few left untried")]


class RandomSearch(Searcher):
    """Draws each configuration from the space's distributions. `searcher="random"`."""

    def suggest(self, run: RunView, count: int) -> list[Suggestion]:
        return draw(run, "random", grid_cell(run))
