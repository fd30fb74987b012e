"""An evolutionary search, for long runs of trials that cost less than any model would.

Each trial is bred from some of the best trials so far, its *parents*, in one of three ways:

- A mutation changes a few parameters of one parent. It finds better valleys along single axes.
- A differential step moves one parent by the difference of two others, as in differential evolution
  (Storn and Price, 1997). Such steps take on the size and the direction of the valley.
- A blend is a random point near the mean of several parents, as in an evolution strategy. It evens
  out noise, and suits many parameters.

The pool of parents and the radius of a blend shrink as the budget is spent, so the search is broad
at first and closes in at the end. There are no generations, so no worker waits for another. Nothing
here needs numpy, whose import would take as long as hundreds of these trials.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from random import Random

from budwood.core.algorithms import Suggestion
from budwood.core.view import RunView
from budwood.search.effort import expected_trials
from budwood.search.random import next_grid_cell, suggest_at_random
from budwood.space.distributions import Numeric
from budwood.space.nodes import Positions
from budwood.space.tree import Space

_RANDOM_TRIALS = 30
_MAX_TRIES = 10
"""So many children are bred in search of one that is new and meets the conditions."""

_FIRST_POOL_SHARE = 0.04
"""At first, the pool is larger than at the end by this share of the run's trials."""
_LAST_POOL = 14
_MAX_POOL = 200
_MAX_CACHED = 10 * _MAX_POOL

_MUTATION_SHARE = 0.28
_BLEND_SHARE = 0.4
"""These shares of the children are mutations and blends. The rest are differential steps."""
_PARENTS_OF_A_BLEND = 8
_BLEND_RADII = (0.5, 0.01)
"""A blend's usual distance from the mean at the run's start and at its end, in the unit cube."""
_STEP_FACTORS = (0.5, 1.1)
"""A differential step is the difference of two parents, times a factor in this range."""
_OPTION_CROSSOVER = 0.3
"""The chance that a choice, in a differential step, takes the option of another parent."""
_FURTHER_MUTATION = 0.4
"""The chance that a mutation changes one more parameter."""
_REDRAW = 0.25
"""The chance that a mutated number is drawn anew."""
_MUTATION_SIZES = (1e-9, 0.3)
"""The bounds of a mutation's standard deviation, as shares of the parameter's range."""

Genes = dict[str, float]
"""For each parameter, a number's place in [0, 1] or an option's index. One left out is drawn."""


class Evolution:
    """Breeds the configurations of one run. Its only state is a cache of the parents' genes."""

    def __init__(self, space: Space) -> None:
        self._numerics = {
            parameter.name: parameter.distribution
            for parameter in space.parameters
            if isinstance(parameter.distribution, Numeric)
        }
        self._genes_by_trial: dict[int, Genes] = {}

    def suggest(self, run: RunView) -> list[Suggestion]:
        """Suggest one new configuration. Some trial of the run must have a score."""
        grid_cell = next_grid_cell(run)
        if len(run.trials) < _RANDOM_TRIALS:
            return suggest_at_random(run, "random, until there is enough to breed from", grid_cell)

        rng = run.rng
        expected = expected_trials(run)
        share_spent = min(len(run.trials) / expected, 1)
        surplus = _FIRST_POOL_SHARE * expected * (1 - share_spent) ** 2
        pool = run.estimates()[: int(min(_LAST_POOL + surplus, _MAX_POOL))]

        def draw_parent(greed: float = 1) -> Genes:
            """With a `greed` of 1 all parents are equally likely. More favours the best."""
            _, trial_id = pool[int(len(pool) * rng.random() ** greed)]
            return self._genes_of(run, trial_id)

        breeder = _Breeder(draw_parent, self._numerics, share_spent, rng)
        for _ in range(_MAX_TRIES):
            config = run.space.sample(rng, self._positions_of(breeder.child()) | grid_cell)
            if run.is_new(config):
                return [Suggestion(config, "evolution")]
        reason = "random, as evolution's children were all tried or not allowed"
        return suggest_at_random(run, reason, grid_cell)

    def _genes_of(self, run: RunView, trial_id: int) -> Genes:
        if trial_id not in self._genes_by_trial:
            if len(self._genes_by_trial) >= _MAX_CACHED:
                self._genes_by_trial.clear()
            genes = run.space.locate(run.trials[trial_id].config)
            for name in genes.keys() & self._numerics.keys():
                genes[name] = self._numerics[name].to_unit(genes[name])
            self._genes_by_trial[trial_id] = genes
        return self._genes_by_trial[trial_id]

    def _positions_of(self, genes: Genes) -> Positions:
        numerics = self._numerics
        return {
            name: numerics[name].from_unit(_reflected(gene)) if name in numerics else gene
            for name, gene in genes.items()
        }


class _Breeder:
    """Makes children from a pool of parents. A child's numbers may lie outside [0, 1]."""

    def __init__(
        self,
        draw_parent: Callable[..., Genes],
        numerics: Container[str],
        share_spent: float,
        rng: Random,
    ) -> None:
        self._parent = draw_parent
        self._numerics = numerics
        self._share_spent = share_spent
        self._rng = rng

    def child(self) -> Genes:
        chance = self._rng.random()
        if chance < _MUTATION_SHARE:
            return self._mutation()
        if chance < _MUTATION_SHARE + _BLEND_SHARE:
            return self._blend()
        return self._differential_step()

    def _mutation(self) -> Genes:
        rng = self._rng
        child = dict(self._parent(greed=8))
        other = self._parent()
        count = 1
        while rng.random() < _FURTHER_MUTATION:
            count += 1
        for name in rng.sample(list(child), min(count, len(child))):
            if name in self._numerics and rng.random() > _REDRAW:
                distance = abs(child[name] - other.get(name, 0))
                child[name] += rng.gauss(0, self._mutation_size(distance))
            else:
                del child[name]
        return child

    def _mutation_size(self, distance_of_parents: float) -> float:
        """Draw a size on a log scale, from half the distance of two parents up to the largest."""
        least, largest = _MUTATION_SIZES
        smallest = min(max(distance_of_parents / 2, least), largest)
        return float(smallest * (largest / smallest) ** self._rng.random())

    def _blend(self) -> Genes:
        rng = self._rng
        parents = [self._parent(greed=3) for _ in range(_PARENTS_OF_A_BLEND)]
        child = dict(parents[0])
        numbers = [name for name in child if name in self._numerics]
        first, last = _BLEND_RADII
        radius = first * (last / first) ** self._share_spent * 2 ** rng.uniform(-1, 1)
        for name in numbers:
            genes = [parent[name] for parent in parents if name in parent]
            child[name] = rng.gauss(sum(genes) / len(genes), radius / len(numbers) ** 0.5)
        return child

    def _differential_step(self) -> Genes:
        """The first parent stands in for another that lacks a parameter, as in another branch."""
        rng = self._rng
        child = dict(self._parent(greed=4))
        head = self._parent()
        tail = self._parent()
        factor = rng.uniform(*_STEP_FACTORS)
        for name, gene in child.items():
            if name in self._numerics:
                child[name] += factor * (head.get(name, gene) - tail.get(name, gene))
            elif rng.random() < _OPTION_CROSSOVER:
                child[name] = head.get(name, gene)
        return child


def _reflected(place: float) -> float:
    """Fold a number back into [0, 1] at the end that it has passed."""
    return 1 - abs(1 - abs(place) % 2)
