"""The default searcher."""

import math
import random
from statistics import median

import numpy as np
import pytest

import budwood as bw
from budwood.search import auto, gp_training_data, gp_ucb
from budwood.surrogates.gaussian_process import GaussianProcess
from budwood.surrogates.warp import warp
from tests.helpers import query

CUBE = {name: bw.uniform(0, 1) for name in "abcd"}
MIXED = {
    "rate": bw.loguniform(1e-5, 1),
    "width": bw.choice([512, 32, 128, 64, 256]),
    "layers": bw.integer(1, 4),
    "rule": bw.choice([{"name": "plain"}, {"name": "heavy", "mass": bw.uniform(0, 1)}, None]),
}


def bowl(config):
    return sum((value - 0.3) ** 2 for value in config.values())


def mixed(config):
    rule = 1 if config["rule"] is None else abs(config["rule"].get("mass", 0.3) - 0.8)
    size = abs(math.log2(config["width"] / 128)) + abs(config["layers"] - 3)
    return (math.log10(config["rate"]) + 3) ** 2 + rule + size / 4


def reasons(run):
    return [row[0] for row in query(run.path, "SELECT reason FROM decisions WHERE action='create'")]


@pytest.mark.parametrize(("fn", "space"), [(bowl, CUBE), (mixed, MIXED)])
def test_it_gets_much_closer_than_tpe(tune, fn, space):
    def best(searcher):
        options = {"trials": 50, "backend": "inline", "searcher": searcher}
        return median(tune(fn, space, seed=seed, **options).best.score for seed in range(3))

    assert best("auto") < best("tpe") / 3


def test_noise_does_not_lead_it_astray(tune):
    run = tune(lambda c: bowl(c) + random.gauss(0, 0.05), CUBE, trials=80, backend="inline")
    assert median(bowl(trial.config) for trial in run.trials[50:]) < 0.15  # Chance gives 0.45.


@pytest.mark.parametrize("value", [0, 1e-300, 1.7e308, math.nan])
def test_scores_with_no_shape_are_no_trouble(tune, value):
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        run = tune(lambda c: value if c["a"] > 0.2 else -value, CUBE, trials=20, backend="inline")
    assert len({repr(trial.config) for trial in run.trials}) == 20


def test_trials_that_run_at_once_are_kept_apart(tune, monkeypatch):
    def nearest():
        run = tune(bowl, CUBE, trials=32, parallel=4, ordered=True)
        points = np.array([list(trial.config.values()) for trial in run.trials[12:]])
        return np.median(np.linalg.norm(np.diff(points, axis=0), axis=1))

    apart = nearest()
    monkeypatch.setattr(GaussianProcess, "add_pending", lambda self, pending: None)
    assert apart > nearest()


def test_it_finds_the_slow_starters_that_end_best(tune):
    def fn(config):
        for step in bw.steps(32, state={}):
            early, late = (config["a"] - 0.3) ** 2, (config["a"] - 0.7) ** 2
            share = math.log2(step + 1) / 5
            bw.report(loss=(1 - share) * (1 + early) + share * late + (config["b"] - 0.5) ** 2)

    space = {"a": CUBE["a"], "b": CUBE["b"]}
    run = tune(fn, space, total_steps=500, scheduler="auto", backend="inline", ordered=True)
    assert run.best.config["a"] > 0.5


def test_its_work_is_bounded_and_then_tpe_takes_over(tune, monkeypatch):
    sizes = []

    def spy(run, rng):
        data = gp_training_data.collect_training_data(run, rng)
        sizes.append(len(data.losses))
        return data

    monkeypatch.setattr(gp_ucb, "collect_training_data", spy)
    monkeypatch.setattr(gp_training_data, "_MAX_OBSERVATIONS", 20)
    monkeypatch.setattr(auto, "_MAX_GP_TRIALS", 50)
    assert reasons(tune(bowl, CUBE, trials=60))[48:52] == ["Gaussian process"] * 2 + ["TPE"] * 2
    assert max(sizes) == 20


def test_the_process_learns_which_inputs_matter_and_knows_its_doubt():
    rng = np.random.default_rng(0)
    points, others = (np.column_stack([rng.random((n, 4)), np.zeros(n)]) for n in (40, 200))
    mean, deviation = GaussianProcess(points, np.sin(6 * points[:, 0])).predict(others)
    errors = abs(mean - np.sin(6 * others[:, 0]))
    assert errors.mean() < 0.05
    assert (errors < 3 * deviation).mean() > 0.95


def test_warping_keeps_the_order_and_tames_outliers():
    values = warp(np.array([0.1, 0.2, 0.2, 0.5, 1e30, math.inf]))
    assert np.sign(np.diff(values)).tolist() == [1, 0, 1, 1, 1]
    assert np.ptp(values) < 10
