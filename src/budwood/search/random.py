"""Random search, on which the other searchers also fall back."""

from __future__ import annotations

from collections import Counter
from random import Random
from typing import Any

from budwood.core.algorithms import Searcher, Suggestion
from budwood.core.view import RunView, TrialView
from budwood.space.distributions import Choice, Numeric
from budwood.space.nodes import Positions

_MAX_DRAWS = 20
"""How many configurations are drawn in search of one that is new."""


class RandomSearch(Searcher):
    """Draws each configuration from the space's distributions. `searcher="random"`."""

    def suggest(self, run: RunView, count: int) -> list[Suggestion]:
        return suggest_at_random(run, "random", next_grid_cell(run))


def next_grid_cell(run: RunView) -> Positions:
    """Return the option that each `bw.grid` of the space takes in the next trial.

    The combinations of the grids go in turn, with the last grid varying fastest.
    """
    cell = {}
    turn = run.configurations
    for parameter in reversed(run.space.parameters):
        distribution = parameter.distribution
        if isinstance(distribution, Choice) and distribution.grid:
            turn, option = divmod(turn, len(distribution.options))
            cell[parameter.name] = option
    return cell


def spread_from(run: RunView, trials: list[TrialView]) -> Positions:
    """Draw positions in the parts of each parameter's range that have the fewest of the trials.

    A range has as many equal parts as the next power of two. So 4, 8 or 16 trials that are drawn
    one after the other form a Latin hypercube: each part of each range has exactly one of them.
    """
    located = [run.space.locate(trial.config) for trial in trials]
    positions: Positions = {}
    for parameter in run.space.parameters:
        distribution = parameter.distribution
        taken = [each[parameter.name] for each in located if parameter.name in each]
        if isinstance(distribution, Numeric):
            parts = 2 ** len(taken).bit_length()
            taken_parts = [
                min(int(distribution.to_unit(each) * parts), parts - 1) for each in taken
            ]
            part = _least_taken(parts, taken_parts, run.rng)
            positions[parameter.name] = distribution.from_unit((part + run.rng.random()) / parts)
        else:
            positions[parameter.name] = _least_taken(int(distribution.size), taken, run.rng)
    return positions


def _least_taken(count: int, taken: list[int], rng: Random) -> int:
    """Draw one of the indexes below `count` that occur least often in `taken`."""
    times_taken = Counter(taken)
    fewest = min(times_taken[index] for index in range(count))
    return rng.choice([index for index in range(count) if times_taken[index] == fewest])


def suggest_at_random(
    run: RunView, reason: str, fixed: Positions | None = None
) -> list[Suggestion]:
    """Suggest one random configuration that is new, or nothing if the space is used up.

    The configuration has the `fixed` positions, unless no new configuration is found with them.
    """
    # The searcher is asked at every step for as long as a slot stays free.
    if run.configurations >= run.space.size and run.untried() is None:
        return []
    config = _draw_new_config(run, fixed)
    if config is None and fixed:
        config = _draw_new_config(run, None)
    if config is not None:
        return [Suggestion(config, reason)]

    config = run.untried()
    if config is not None:
        return [Suggestion(config, "one of the few left untried")]
    return []


def _draw_new_config(run: RunView, fixed: Positions | None) -> dict[str, Any] | None:
    for _ in range(_MAX_DRAWS):
        config = run.space.sample(run.rng, fixed)
        if run.is_new(config):
            return config
    return None
