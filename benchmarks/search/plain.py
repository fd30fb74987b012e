"""100 trials with no steps: Budwood's default searcher, Optuna's default sampler, and chance."""

import random
import tempfile
from functools import partial

import numpy as np

import budwood as bw
from benchmarks.search import problems
from budwood.search.optuna_distribution import OptunaDistribution
from budwood.space.tree import Space
from budwood.surrogates.warp import fractional_ranks

TRIALS = 100
TOOLS = ("Budwood", "Optuna default", "Random search")
_MOST_SIZE = 1.5


def _search(tool, space, fn, seed, objectives=("loss",), constraints=()):
    """Each trial's configuration and metrics."""
    done = []

    def noted(config):
        done.append((config, metrics := fn(config)))
        return metrics

    if tool != "Optuna default":
        with tempfile.TemporaryDirectory() as path:
            options = {"minimize": objectives, "constraints": constraints, "trials": TRIALS}
            options |= {"searcher": "auto" if tool == "Budwood" else "random", "seed": seed}
            bw.tune(noted, space, path=path, backend="inline", quiet=True, **options)
        return done

    import optuna

    def objective(trial, tree=Space(space)):  # noqa: B008
        metrics = noted(tree.build(lambda p: OptunaDistribution(p.distribution).ask(trial, p.name)))
        if constraints:
            trial.set_constraint("size", metrics["size"] - _MOST_SIZE)
        return [metrics[name] for name in objectives]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(directions=["minimize"] * len(objectives), sampler=sampler)
    study.optimize(objective, TRIALS)
    return done


def _best(tool, seed, space, fn, noise=0):
    rng = random.Random(seed)
    done = _search(tool, space, lambda config: {"loss": fn(config) + rng.gauss(0, noise)}, seed)
    return fn(min(done, key=lambda pair: pair[1]["loss"])[0])


def _uncovered(tool, seed, power):
    """The area below (1.1, 1.1) that the true front dominates, and the trials do not."""
    fn = partial(problems.zdt, power=power)
    done = _search(tool, problems.FRONT_SPACE, fn, seed, ("a", "b"))
    a, b = np.array(sorted((metrics["a"], metrics["b"]) for _, metrics in done)).T
    covered = np.diff(a, append=1.1) @ np.maximum(1.1 - np.minimum.accumulate(b), 0)
    return 1.21 - power / (power + 1) - covered


def _constrained(tool, seed):
    limit = [f"size <= {_MOST_SIZE}"]
    done = _search(tool, problems.FRONT_SPACE, problems.cut_hartmann, seed, ("a",), limit)
    return min((metrics["a"] for _, metrics in done if metrics["size"] <= _MOST_SIZE), default=0)


def _kinds():
    def plain(table):
        return {name: lambda *how, row=row: _best(*how, *row) for name, row in table.items()}

    return {
        "Test functions": plain(problems.FUNCTIONS),
        "scikit-learn": plain(problems.MODELS),
        "Noisy": plain(problems.NOISY),
        "Two objectives": {n: partial(_uncovered, power=p) for n, p in problems.FRONTS.items()},
        "A constraint": {"Hartmann 6, constrained": _constrained},
    }


def main(results, seeds):
    print(f"\nThe median loss after {TRIALS} trials, and the mean rank, over {len(seeds)} seeds")
    print(f"  {'':26}{''.join(f'{tool:>22}' for tool in TOOLS)}")
    for kind, cases in _kinds().items():
        all_ranks = []
        for name, case in cases.items():
            losses = np.array(
                [[results.get(t, (name, s), partial(case, t, s)) for t in TOOLS] for s in seeds]
            )
            ranks = np.array([fractional_ranks(row) * len(TOOLS) + 0.5 for row in losses])
            cells = zip(np.median(losses, 0), ranks.mean(0), strict=True)
            print(f"  {name:26}{''.join(f'{a:15.5g} ({b:.2f})' for a, b in cells)}", flush=True)
            all_ranks += list(ranks)
        doubts = 1.96 * np.std(all_ranks, 0) / len(all_ranks) ** 0.5
        cells = zip(np.mean(all_ranks, 0), doubts, strict=True)
        print(f"{kind + ', mean rank':28}{''.join(f'{a:15.2f} ± {b:.2f}' for a, b in cells)}")
