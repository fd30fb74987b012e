"""100 trials with no steps: Budwood's default searcher, Optuna's default sampler, and chance."""

import random
import tempfile
from functools import partial
from typing import NamedTuple

import numpy as np

import budwood as bw
from benchmarks.search import problems
from budwood.search.optuna_distribution import OptunaDistribution
from budwood.space.tree import Space
from budwood.surrogates.warp import fractional_ranks

TRIALS = 100
TOOLS = ("Budwood", "Optuna default", "Random search")
_MAX_SIZE = 1.5


class _Trial(NamedTuple):
    config: dict
    metrics: dict


def _search(tool, space, fn, seed, objectives=("loss",), constraints=()):
    """Run one search, and return its trials."""
    trials = []

    def evaluate(config):
        metrics = fn(config)
        trials.append(_Trial(config, metrics))
        return metrics

    if tool == "Optuna default":
        _search_with_optuna(evaluate, space, seed, objectives, has_constraint=bool(constraints))
        return trials
    with tempfile.TemporaryDirectory() as path:
        bw.tune(
            evaluate,
            space,
            minimize=objectives,
            constraints=constraints,
            trials=TRIALS,
            searcher="auto" if tool == "Budwood" else "random",
            seed=seed,
            path=path,
            backend="inline",
            quiet=True,
        )
    return trials


def _search_with_optuna(evaluate, space, seed, objectives, has_constraint):
    import optuna

    compiled_space = Space(space)

    def objective(trial):
        def ask(parameter):
            return OptunaDistribution(parameter.distribution).ask(trial, parameter.name)

        metrics = evaluate(compiled_space.build(ask))
        if has_constraint:
            trial.set_constraint("size", metrics["size"] - _MAX_SIZE)
        return [metrics[name] for name in objectives]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(directions=["minimize"] * len(objectives), sampler=sampler)
    study.optimize(objective, TRIALS)


def _loss_of_best(tool, seed, problem):
    """Return the loss, without noise, of the trial that seemed best."""
    rng = random.Random(seed)

    def noisy_loss(config):
        return {"loss": problem.loss(config) + rng.gauss(0, problem.noise)}

    trials = _search(tool, problem.space, noisy_loss, seed)
    best = min(trials, key=lambda trial: trial.metrics["loss"])
    return problem.loss(best.config)


def _uncovered_area(tool, seed, power):
    """Return the area below (1.1, 1.1) that the true front dominates, and the trials do not."""
    fn = partial(problems.zdt, power=power)
    trials = _search(tool, problems.FRONT_SPACE, fn, seed, ("a", "b"))
    points = sorted((trial.metrics["a"], trial.metrics["b"]) for trial in trials)
    first_losses, second_losses = np.array(points).T
    widths = np.diff(first_losses, append=1.1)
    heights = np.maximum(1.1 - np.minimum.accumulate(second_losses), 0)
    true_area = 1.21 - power / (power + 1)
    return true_area - widths @ heights


def _best_feasible_loss(tool, seed):
    constraints = [f"size <= {_MAX_SIZE}"]
    fn = problems.constrained_hartmann
    trials = _search(tool, problems.FRONT_SPACE, fn, seed, ("a",), constraints)
    feasible = [trial for trial in trials if trial.metrics["size"] <= _MAX_SIZE]
    return min((trial.metrics["a"] for trial in feasible), default=0)


def _cases_by_kind():
    """Return the cases by kind and by name. A case maps a tool and a seed to a loss."""

    def cases_for(by_name):
        return {name: partial(_loss_of_best, problem=problem) for name, problem in by_name.items()}

    return {
        "Test functions": cases_for(problems.FUNCTIONS),
        "scikit-learn": cases_for(problems.MODELS),
        "Noisy": cases_for(problems.NOISY),
        "Two objectives": {
            name: partial(_uncovered_area, power=power) for name, power in problems.FRONTS.items()
        },
        "A constraint": {"Hartmann 6, constrained": _best_feasible_loss},
    }


def _losses(results, name, case, seeds):
    """Return a row for each seed, and a column for each tool."""
    return np.array(
        [
            [results.get(tool, (name, seed), partial(case, tool, seed)) for tool in TOOLS]
            for seed in seeds
        ]
    )


def main(results, seeds):
    print(f"\nThe median loss after {TRIALS} trials, and the mean rank, over {len(seeds)} seeds")
    print(f"  {'':26}{''.join(f'{tool:>22}' for tool in TOOLS)}")
    for kind, cases in _cases_by_kind().items():
        all_ranks = []
        for name, case in cases.items():
            losses = _losses(results, name, case, seeds)
            ranks = np.array([fractional_ranks(row) * len(TOOLS) + 0.5 for row in losses])
            by_tool = zip(np.median(losses, 0), ranks.mean(0), strict=True)
            cells = "".join(f"{loss:15.5g} ({rank:.2f})" for loss, rank in by_tool)
            print(f"  {name:26}{cells}", flush=True)
            all_ranks += list(ranks)
        margins = 1.96 * np.std(all_ranks, 0) / len(all_ranks) ** 0.5  # These span 95% intervals.
        by_tool = zip(np.mean(all_ranks, 0), margins, strict=True)
        cells = "".join(f"{rank:15.2f} ± {margin:.2f}" for rank, margin in by_tool)
        print(f"{kind + ', mean rank':28}{cells}")
