import math
from itertools import pairwise
from statistics import median
from types import SimpleNamespace

import pytest

import budwood as bw
from budwood.search import effort, parzen
from budwood.search.config_matrix import ConfigMatrix

SPACE = {name: bw.uniform(-5, 5) for name in "abc"}


def bowl(config):
    return sum((config[name] - 1) ** 2 for name in "abc")


def bowl_as_code(config):
    return bowl({name: bw.suggest(name, bw.uniform(-5, 5)) for name in "abc"})


@pytest.mark.slow_except("bowl-space0")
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


def test_the_work_for_a_suggestion_is_bounded(tune, fits, monkeypatch):
    """Work is counted in kernels and in rows encoded. The benchmarks have the seconds."""
    encoded_rows = []
    append = ConfigMatrix.append

    def count_row(self, positions):
        encoded_rows.append(positions)
        append(self, positions)

    monkeypatch.setattr(ConfigMatrix, "append", count_row)
    tune(bowl, SPACE, trials=400, searcher="tpe", backend="inline")
    assert [fit.trials for fit in fits] == list(range(10, 400))
    assert max(len(fit.good) + len(fit.bad) for fit in fits) < 200
    assert len(encoded_rows) == 399


@pytest.fixture
def tpe_takes_over_at_once(monkeypatch):
    monkeypatch.setattr(effort, "_FREE_TRIALS", 0)
    monkeypatch.setattr(effort, "_QUICK_TRIALS", 0)


def test_the_default_searcher_keeps_a_fit_for_several_instant_trials(
    tune, fits, tpe_takes_over_at_once
):
    run = tune(bowl, SPACE, trials=300, backend="inline")
    assert len({repr(trial.config) for trial in run.trials}) == 300
    assert 0 < sum(fit.trials >= 200 for fit in fits) < 50
    assert all(later.trials <= 1.04 * fit.trials + 1 for fit, later in pairwise(fits))


@pytest.mark.parametrize(("seconds", "ordered"), [(0.05, False), (0, True)])
def test_longer_trials_and_those_of_an_ordered_run_each_get_a_new_fit(
    tune, fits, skip, tpe_takes_over_at_once, seconds, ordered
):
    tune(lambda c: skip(seconds) or bowl(c), SPACE, trials=100, backend="inline", ordered=ordered)
    assert [fit.trials for fit in fits] == list(range(7, 100))


def test_a_kept_fit_minds_grids_and_conditions(tune, tpe_takes_over_at_once):
    space = SPACE | {"cell": bw.grid([0, 1, 2])}
    options = {"trials": 150, "backend": "inline", "conditions": ["a < b"]}
    configs = [trial.config for trial in tune(bowl, space, **options).trials]
    assert [config["cell"] for config in configs] == [0, 1, 2] * 50
    assert all(config["a"] < config["b"] for config in configs)
