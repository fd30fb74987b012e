"""The true worth of what each method returns, for the same budget of steps."""

import tempfile
from functools import partial

import numpy as np
from scipy import stats

import budwood as bw
from benchmarks.populations.images import Images
from benchmarks.populations.pendulum import Pendulum

SEEDS = range(20)
_MORE_SEEDS = range(60)
"""On Pendulum, a few searches that learn little decide the mean, so 20 seeds resolve little."""
STEPS = 30
TOTAL_STEPS = 240
_RANDOM = {"searcher": "random", "scheduler": None}
_NO_COPIES = bw.PBT(exploit=False, explore=False)
_BASELINE = "Random search, 8 trials"
METHODS = {
    _BASELINE: (STEPS, _RANDOM),
    "PBT": (STEPS, {"scheduler": bw.PBT()}),
    "PBT's first members, with no copies": (STEPS, {"scheduler": _NO_COPIES}),
}
"""The length of a trial, and the options of `bw.tune`."""


def search(task, method, seed):
    """Return the true worth of the winner's checkpoint, and the steps that all trials took."""
    steps, options = METHODS[method]
    with tempfile.TemporaryDirectory() as path:
        run = bw.tune(
            task.train,
            task.space,
            args={"steps": steps, **task.args},
            maximize="score",
            total_steps=TOTAL_STEPS,
            backend="inline",
            ordered=True,
            seed=seed,
            path=path,
            quiet=True,
            **options,
        )
        return task.true_worth(run.best), sum(len(trial.history) for trial in run.trials)


def _lead(worths, baseline):
    """Describe the mean difference within a seed, with its 95% interval by Student's t."""
    low, high = stats.ttest_rel(worths, baseline).confidence_interval()
    wins = (worths > baseline).sum()
    return f"{np.mean(worths - baseline):+.2f} ({low:+.2f} to {high:+.2f}), ahead in {wins}"


def main(results, fashion_folder):
    cases = ((Images(fashion_folder), SEEDS), (Pendulum(), SEEDS), (Pendulum(), _MORE_SEEDS))
    for task, seeds in cases:
        print(f"\n{task.name}, {len(seeds)} seeds: mean, median, steps, lead over random search")
        worths = {}
        for method in METHODS:
            outcomes = [
                results.get(
                    "Budwood", (task.name, method, seed), partial(search, task, method, seed)
                )
                for seed in seeds
            ]
            worths[method], steps = np.transpose(outcomes)
            summary = f"{worths[method].mean():9.2f}{np.median(worths[method]):9.2f}"
            lead = "" if method == _BASELINE else _lead(worths[method], worths[_BASELINE])
            print(f"  {method:45}{summary}{steps.mean():5.0f}  {lead}", flush=True)
