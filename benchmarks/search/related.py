"""The training that `related_results` saves on LCBench, and what it costs if it misleads."""

import tempfile
from functools import cache, partial
from pathlib import Path
from random import Random

import numpy as np
from scipy.stats import spearmanr

import budwood as bw
from benchmarks.search import curves, ours
from benchmarks.search.intervals import with_interval
from budwood.space.tree import Space

BUDGET = 400
_LONGER_BUDGET = 600
"""A guided search may need more steps than the search from scratch had, so it gets these."""
_GOALS = (100, 200, BUDGET)
_PROBES = 200
_RESAMPLES = 1000
_UNRELATED_TRIALS = 40
SOURCES = ("The most similar task", "The next task", "An unrelated problem")


@cache
def _most_similar(folder):
    """Return, for each task, the other task that ranks random configurations most alike."""
    tasks = [curves.LCBench(folder, number) for number in range(curves.LCBench.task_count)]
    space = Space(ours.space_of(curves.LCBench.axes))
    rng = Random(0)
    configs = [space.sample(rng) for _ in range(_PROBES)]
    losses = [[min(task.curve(config, None).losses) for task in tasks] for config in configs]
    correlations = spearmanr(losses).statistic
    np.fill_diagonal(correlations, -1)
    return correlations.argmax(1).tolist()


def _search_unrelated(seed, path):
    """Search the same space for a random point, which has nothing to do with any task."""
    space = ours.space_of(curves.LCBench.axes)
    rng = Random(seed)
    centre = {name: rng.random() for name in space}

    def distance(config):
        return sum((space[name].to_unit(config[name]) - centre[name]) ** 2 for name in space)

    options = {"backend": "inline", "ordered": True, "quiet": True, "seed": seed, "path": path}
    bw.tune(distance, space, minimize="loss", trials=_UNRELATED_TRIALS, **options)


def _regrets(folder, number, seed, source):
    """Return the regret after each step of a search that starts from a run of `source`."""
    task = curves.LCBench(folder, number)
    seed += 1000 * number
    if source is None:
        return task.regret(ours.search("Budwood", task, seed, 1, BUDGET)[:, 0])
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, "source")
        # The earlier run has another seed, so that it shares no random trial with the later one.
        earlier_seed = seed + 500
        if source == "An unrelated problem":
            _search_unrelated(earlier_seed, path)
        else:
            is_next = source == "The next task"
            other = (number + 1) % task.task_count if is_next else _most_similar(folder)[number]
            ours.search("Budwood", curves.LCBench(folder, other), earlier_seed, 1, BUDGET, path)
        budget = _LONGER_BUDGET if source == "An unrelated problem" else BUDGET
        steps = ours.search("Budwood", task, seed, 1, budget, related_results=path)
    return task.regret(steps[:, 0])


def _share_of_steps(guided, from_scratch, goal_steps):
    """Return the steps by which the mean regret is that of `from_scratch` after `goal_steps`."""
    has_reached = guided.mean((0, 1)) <= from_scratch.mean((0, 1))[goal_steps - 1]
    return (has_reached.argmax() + 1) / goal_steps if has_reached.any() else np.inf


def _resampled_shares(guided, from_scratch, goal_steps):
    rng = np.random.default_rng(0)
    tasks, seeds, _ = guided.shape
    shares = []
    for _ in range(_RESAMPLES):
        drawn = rng.integers(tasks, size=(tasks, 1)), rng.integers(seeds, size=(tasks, seeds))
        shares.append(_share_of_steps(guided[drawn], from_scratch[drawn], goal_steps))
    # A search that never gets there counts with all the steps that it had.
    return np.minimum(shares, guided.shape[-1] / goal_steps)


def main(results, folder, seeds):
    numbers = list(filter(curves.is_held_out, range(curves.LCBench.task_count)))

    def regrets(source):
        def of_search(number, seed):
            compute = partial(_regrets, folder, number, seed, source)
            return results.get("Budwood", ("related", source, number, seed), compute)

        return np.array([[of_search(number, seed) for seed in seeds] for number in numbers])

    from_scratch = regrets(None)
    print(f"\nLCBench, {len(numbers)} held-out tasks, {len(seeds)} seeds: the share of the steps")
    print(f"  that reaches the regret of a search from scratch at {_GOALS} steps; the last regret")
    print(f"  {'From scratch':24}{from_scratch.mean((0, 1))[np.array(_GOALS) - 1].round(3)}")
    for source in SOURCES:
        guided = regrets(source)
        cells = [
            with_interval(
                _share_of_steps(guided, from_scratch, steps),
                _resampled_shares(guided, from_scratch, steps),
            )
            for steps in _GOALS
        ]
        print(f"  {source:24}{'  '.join(cells)}  {guided[..., BUDGET - 1].mean():.3f}", flush=True)
