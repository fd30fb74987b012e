import math
from itertools import pairwise
from statistics import median
from types import SimpleNamespace

import pytest

import budwood as bw
from budwood.search import parzen

SPACE = {name: bw.uniform(-5, 5) for name in "abc"}


def bowl(config):
    return sum((config[name] - 1) ** 2 for name in "abc")


def bowl_as_code(config):
    return bowl({name: bw.suggest(name, bw.uniform(-5, 5)) for name in "abc"})


@pytest.mark.parametrize(("fn", "space"), [(bowl, SPACE), (bowl_as_code, None)])
def test_tpe_beats_random_search(tune, fn, space):
    def typical(searcher):
        options = {"trials": 80, "searcher": searcher, "backend": "inline"}
        return median(tune(fn, space, seed=seed, **options).best.score for seed in range(5))

    assert typical("tpe") < typical("random") / 4


def test_tpe_finds_the_right_branch_and_tunes_inside_it(tune):
    branches = [{"kind": kind, "rate": bw.loguniform(1e-6, 1)} for kind in "abc"]

    def fn(config):
        return abs(math.log10(config["o"]["rate"]) + 2) + 3 * (config["o"]["kind"] != "b")

    run = tune(fn, {"o": bw.choice(branches)}, trials=80, backend="inline")
    assert run.best.score < 0.05
    assert sum(trial.config["o"]["kind"] == "b" for trial in run.trials[40:]) > 22


def test_tpe_learns_to_avoid_failures(tune):
    def fn(config):
        assert config["a"] < 0
        return abs(config["b"])

    run = tune(fn, SPACE, trials=120, backend="inline")
    assert sum(trial.status == "failed" for trial in run.trials[40:]) < 16


@pytest.fixture
def fits(monkeypatch):
    """The number of trials, and the good and the bad rows, of each fit that TPE makes."""
    made = []
    fit = parzen.Densities.__init__

    def spy(self, matrix, good, bad):
        made.append(SimpleNamespace(trials=len(matrix), good=good, bad=bad))
        fit(self, matrix, good, bad)

    monkeypatch.setattr(parzen.Densities, "__init__", spy)
    return made


def test_running_trials_count_against_their_neighbourhood(tune, fits):
    tune(bowl, SPACE, trials=30, parallel=2, ordered=True, searcher="tpe")
    assert len(fits) > 10
    assert all(fit.trials - 1 in fit.bad for fit in fits)


def test_the_work_for_a_suggestion_shrinks_as_the_run_grows(tune, fits):
    """Work is counted in fits and their kernels. The benchmarks have the seconds."""
    run = tune(bowl, SPACE, trials=700, searcher="tpe", backend="inline")
    assert len({repr(trial.config) for trial in run.trials}) == 700
    assert max(len(fit.good) + len(fit.bad) for fit in fits) < 200
    assert sum(fit.trials >= 500 for fit in fits) < 15
    assert all(later.trials <= 1.04 * fit.trials + 1 for fit, later in pairwise(fits))


def test_a_seed_repeats_a_search_whose_fits_serve_several_trials(tune, skip):
    def configs(seconds):
        options = {"trials": 120, "searcher": "tpe", "backend": "inline"}
        return [t.config for t in tune(lambda c: skip(seconds) or bowl(c), SPACE, **options).trials]

    assert configs(0) == configs(100)


def test_an_ordered_run_keeps_no_fit_that_a_kill_would_lose(tune, fits):
    tune(bowl, SPACE, trials=100, searcher="tpe", backend="inline", ordered=True)
    assert [fit.trials for fit in fits] == list(range(10, 100))


def test_a_kept_fit_minds_grids_and_conditions(tune):
    space = SPACE | {"cell": bw.grid([0, 1, 2])}
    options = {"trials": 150, "searcher": "tpe", "backend": "inline", "conditions": ["a < b"]}
    configs = [trial.config for trial in tune(bowl, space, **options).trials]
    assert [config["cell"] for config in configs] == [0, 1, 2] * 50
    assert all(config["a"] < config["b"] for config in configs)
