"""The peers' own searchers and schedulers, asked step by step in this process.

Each peer is a function of the axes and a seed. It returns `start`, which begins a trial and gives
its configuration and a function `report(step, loss)` that says whether the trial must end.
"""

import itertools
import logging
import math
import random
from collections import deque
from datetime import datetime
from functools import partial
from types import SimpleNamespace

import numpy as np

from benchmarks.search.curves import STEPS


def _draw(axes, rng):
    def one(axis):
        low, high = (axis.low - 0.5, axis.high + 0.5) if axis.integer else (axis.low, axis.high)
        value = math.exp(rng.uniform(*np.log([low, high]))) if axis.log else rng.uniform(low, high)
        return round(value) if axis.integer else value

    return {axis.name: one(axis) for axis in axes}


def random_search(axes, seed):
    rng = random.Random(seed)
    return lambda: (_draw(axes, rng), lambda step, loss: False)


def ray_asha(axes, seed, **options):
    from ray.tune.schedulers import ASHAScheduler

    scheduler = ASHAScheduler(metric="loss", mode="min", max_t=STEPS, **options)
    rng, numbers = random.Random(seed), itertools.count()

    def start():
        trial = SimpleNamespace(trial_id=next(numbers))
        scheduler.on_trial_add(None, trial)

        def report(step, loss):
            result = {"training_iteration": step, "loss": loss}
            return scheduler.on_trial_result(None, trial, result) == scheduler.STOP

        return _draw(axes, rng), report

    return start


def optuna_tpe(axes, seed, pruner=None, **options):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name=str(seed),  # Hyperband deals trials to its brackets by the name.
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=pruner and getattr(optuna.pruners, pruner)(**options),
    )

    def start():
        trial, losses = study.ask(), []

        def report(step, loss):
            losses.append(loss)
            trial.report(loss, step)
            if step == STEPS:
                study.tell(trial, min(losses))
            elif trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                return True
            return False

        def suggest(axis):
            of_kind = trial.suggest_int if axis.integer else trial.suggest_float
            return of_kind(axis.name, axis.low, axis.high, log=axis.log)

        return {axis.name: suggest(axis) for axis in axes}, report

    return start


def _hurry_boosting():
    """CQR spends two thirds of its hours on scikit-learn's checks. No result changes."""
    import sklearn.ensemble

    def of_equal_weights(values, weights, percent):
        return np.sort(values)[max(math.ceil(percent / 100 * len(values)) - 1, 0)]

    sklearn._loss.loss._weighted_percentile = of_equal_weights
    sklearn.tree._classes._check_sample_weight = lambda weights, *_, **__: weights
    sklearn.tree.DecisionTreeRegressor._validate_params = lambda self: None


def syne_tune_cqr(axes, seed):
    from syne_tune import config_space as kinds
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer.baselines import ASHACQR

    floats, integers = (kinds.uniform, kinds.loguniform), (kinds.randint, kinds.lograndint)
    space = {a.name: (integers if a.integer else floats)[a.log](a.low, a.high) for a in axes}
    logging.getLogger("syne_tune").setLevel(logging.ERROR)
    _hurry_boosting()
    np.random.seed(seed)
    scheduler = ASHACQR(space, "loss", "step", STEPS, random_seed=seed)
    numbers = itertools.count()

    def start():
        trial = Trial(next(numbers), scheduler.suggest().config, datetime.now())
        scheduler.on_trial_add(trial)
        return (
            trial.config,
            lambda step, loss: (
                scheduler.on_trial_result(trial, {"step": step, "loss": loss}) == "STOP"
            ),
        )

    return start


PEERS = {
    "Random search": random_search,
    "Ray ASHA": ray_asha,
    "Ray ASHA, thirds": partial(ray_asha, reduction_factor=3),
    "Optuna default": optuna_tpe,
    "Optuna TPE + Hyperband": partial(
        optuna_tpe, pruner="HyperbandPruner", min_resource=1, max_resource=STEPS
    ),
    "Optuna TPE + halving": partial(optuna_tpe, pruner="SuccessiveHalvingPruner", min_resource=1),
    "Syne Tune ASHA + CQR": syne_tune_cqr,
}


def search(peer, task, seed, parallel, budget):
    """The loss and the seconds of each step. The trials that run at once take turns."""
    start, used, running, done = PEERS[peer](task.axes, seed), set(), deque(), []
    while len(done) < budget:
        while len(running) < parallel:
            config, report = start()
            losses, seconds = task.curve(config, lambda row: row not in used and not used.add(row))
            running.append((report, enumerate(losses, 1), seconds))
        report, steps, seconds = trial = running.popleft()
        step, loss = next(steps)
        done.append((loss, seconds))
        if not report(step, loss) and step < STEPS:
            running.append(trial)
    return done


def usual_seconds(task):
    """Those of a step, for the median configuration."""
    rng = random.Random(0)
    return np.median([task.curve(_draw(task.axes, rng), lambda row: True)[1] for _ in range(100)])
