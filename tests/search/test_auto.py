"""The default searcher."""

import math
import random
import threading
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
import pytest

import budwood as bw
from budwood.search import effort, gp_search, gp_training_data
from budwood.surrogates.gaussian_process import GaussianProcess
from tests.helpers import query, statuses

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


@pytest.mark.slow_except("mixed-space1")
@pytest.mark.parametrize(("fn", "space"), [(bowl, CUBE), (mixed, MIXED)])
def test_it_gets_much_closer_than_tpe(tune, fn, space):
    def best(searcher):
        options = {"trials": 50, "backend": "inline", "searcher": searcher}
        return median(tune(fn, space, seed=seed, **options).best.score for seed in range(3))

    assert best("auto") < best("tpe") / 3


def test_noise_does_not_lead_it_astray(tune):
    run = tune(lambda c: bowl(c) + random.gauss(0, 0.05), CUBE, trials=60, backend="inline")
    assert median(bowl(trial.config) for trial in run.trials[40:]) < 0.15  # Chance gives 0.45.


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


def test_it_closes_in_on_an_optimum_and_stops_refining_once_that_gains_nothing(tune):
    run = tune(lambda c: 1 + bowl(c), CUBE, trials=90, backend="inline")
    assert run.best.score < 1 + 1e-5
    assert "Gaussian process, near the best" in reasons(run)[:30]
    assert set(reasons(run)[-10:]) == {"Gaussian process"}


def test_it_goes_to_an_edge_only_where_the_best_trials_lead(tune):
    def fn(config):
        return bowl(config | {"a": config["a"] - 0.8})

    first = [{"a": 0.8, "b": 0.3, "c": 0.3, "d": 0.3}]
    run = tune(fn, CUBE, trials=30, first=first, backend="inline")
    others = np.array([[trial.config[name] for name in "bcd"] for trial in run.trials[8:]])
    assert run.best.config["a"] == 1
    assert 0.05 <= others.min() < others.max() <= 0.95


def test_it_prefers_the_cheaper_of_equal_configurations_if_the_budget_is_in_seconds(tune, skip):
    def fn(config):
        skip(10 * 100 ** config["b"])
        return (config["a"] - 0.3) ** 2 + random.gauss(0, 0.01)

    def usual_b(**budget):
        run = tune(fn, {"a": CUBE["a"], "b": CUBE["b"]}, trials=14, backend="inline", **budget)
        return median(trial.config["b"] for trial in run.trials[6:])

    assert usual_b(seconds=10**6) < 0.2 < usual_b()


@pytest.mark.parametrize(
    ("seconds", "ordered", "observations"), [(0, False, 12), (3600, False, 19), (3600, True, 15)]
)
def test_its_effort_follows_the_cost_of_the_trials_unless_the_run_is_ordered(
    tune, monkeypatch, skip, seconds, ordered, observations
):
    sizes = []

    def spy(run, rng, limit):
        data = gp_training_data.collect_training_data(run, rng, limit)
        sizes.append(len(data.losses))
        return data

    monkeypatch.setattr(gp_search, "collect_training_data", spy)
    monkeypatch.setattr(effort, "_LEAST_OBSERVATIONS", 12)
    monkeypatch.setattr(effort, "_ORDERED_OBSERVATIONS", 15)
    monkeypatch.setattr(effort, "_FREE_TRIALS", 18)
    monkeypatch.setattr(effort, "_LEAST_DECISION_SECONDS", 0.5)  # The machine may be busy.
    options = {"trials": 20, "backend": "inline", "ordered": ordered}
    run = tune(lambda c: skip(seconds) or bowl(c), CUBE, **options)
    assert max(sizes) == observations
    assert (reasons(run)[-1] == "TPE") == (seconds == 0)


@pytest.mark.parametrize(
    ("running", "free_slots", "observations"), [(62, 2, 100), (61, 3, 0), (1, 3, 100)]
)
def test_tpe_serves_a_queue_among_many_workers(running, free_slots, observations):
    trials = [SimpleNamespace(status="completed", seconds=1, is_known_result=False)] * 50
    run = SimpleNamespace(trials=trials, count_running=lambda: running)
    assert effort.affordable_observations(run, free_slots) == observations


def test_a_sample_of_the_trials_times_a_crowd():
    done = SimpleNamespace(status="completed", seconds=1000, is_known_result=False)
    # To look at each of the running trials would be to meet one that has no status.
    running = [SimpleNamespace(status="running", seconds=1)] * 1000
    running[-2] = None
    run = SimpleNamespace(trials=[done] * 1000 + running, count_running=lambda: 1000)
    assert effort.affordable_observations(run, free_slots=1) == 800


def test_the_driver_answers_workers_while_it_thinks(tune, monkeypatch):
    is_thinking = threading.Event()
    has_heard = threading.Event()
    compute = gp_search.TrialChoice.compute

    def slow_compute(self):
        is_thinking.set()
        Path("thinking").touch()
        assert has_heard.wait(60)
        return compute(self)

    class Listener(bw.Callback):
        def on_report(self, trial, metrics):
            if is_thinking.is_set():
                has_heard.set()

    def fn(config):
        while bw.context().trial_id == 0 and not Path("thinking").exists():
            time.sleep(0.01)
        bw.report(loss=bowl(config))

    monkeypatch.setattr(gp_search.TrialChoice, "compute", slow_compute)
    run = tune(fn, CUBE, trials=12, parallel=2, callbacks=[Listener()])
    assert reasons(run)[9:] == ["Gaussian process"] * 3
    assert not any("searcher" in thread.name for thread in threading.enumerate())


def test_an_error_on_the_searchers_thread_ends_the_run_and_loses_no_trial(tune, monkeypatch):
    monkeypatch.setattr(gp_search.TrialChoice, "compute", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tune(bowl, CUBE, trials=12, parallel=1, path="run")
    assert statuses(bw.load("run")) == ["completed"] * 8


def test_a_continued_run_chooses_the_trials_of_an_unbroken_run(tune):
    def configs(*stops):
        class Interrupt(bw.Callback):
            def on_trial_finish(self, trial):
                if trial.id in stops:
                    raise InterruptedError

        options = {"trials": 20, "backend": "inline", "ordered": True, "path": f"run{stops}"}
        for _ in stops:
            with pytest.raises(InterruptedError):
                tune(mixed, MIXED, callbacks=[Interrupt()], **options)
        return [trial.config for trial in tune(mixed, MIXED, **options).trials]

    assert configs(11, 15) == configs()
