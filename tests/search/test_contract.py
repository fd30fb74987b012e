"""What every searcher must do."""

import random
import time

import pytest

import budwood as bw
from tests.helpers import essence, statuses

every_searcher = pytest.mark.parametrize("searcher", ["auto", "random", "grid", "tpe"])
FINITE = {
    "a": bw.integer(1, 3),
    "b": bw.choice([None, {"c": bw.uniform(0, 1, step=0.5), "d": bw.grid([1, 2])}]),
}


def dawdle(config):
    time.sleep(random.SystemRandom().random() * 0.004)
    return config["a"]


@every_searcher
def test_a_finite_space_is_used_up_with_no_repeat(tune, searcher):
    run = tune(lambda c: c["a"], FINITE, trials=100, searcher=searcher)
    assert len({repr(trial.config) for trial in run.trials}) == len(run.trials) == 21
    assert run.reason == "the space is used up"


@every_searcher
def test_repeats_run_each_configuration_with_different_seeds(tune, searcher):
    run = tune(lambda c: random.random(), {"a": bw.integer(1, 4)}, repeats=3, searcher=searcher)
    assert sorted(trial.config["a"] for trial in run.trials) == sorted([1, 2, 3, 4] * 3)
    assert len({trial.score for trial in run.trials}) == 12


def test_repeats_share_their_suggested_values(tune):
    run = tune(lambda c: bw.suggest("x", bw.uniform(0, 1)), repeats=2, trials=6)
    scores = [trial.score for trial in run.trials]
    assert scores[::2] == scores[1::2]
    assert len(set(scores)) == 3


@pytest.mark.parametrize("searcher", ["random", "grid"])
def test_parallel_does_not_change_the_trials(tune, searcher):
    one, two = (tune(dawdle, FINITE, trials=15, searcher=searcher, parallel=n) for n in (1, 2))
    assert essence(one) == essence(two)


@pytest.mark.slow_except(
    "None-random", "auto-auto", "scheduler2-tpe", "scheduler3-grid", "scheduler4-auto"
)
@every_searcher
@pytest.mark.parametrize("scheduler", [None, "auto", bw.ASHA(), bw.Median(), bw.Plateau(1)])
def test_an_ordered_run_repeats_exactly(tune, searcher, scheduler):

    def fn(config):
        state = {"loss": 5.0}
        for _ in bw.steps(5, state=state):
            state["loss"] += random.random() - dawdle(config) / 4
            bw.report(state)

    options = {"trials": 18, "searcher": searcher, "scheduler": scheduler, "parallel": 2}
    one, two = (tune(fn, FINITE, ordered=True, **options) for _ in range(2))
    assert essence(one) == essence(two)


def test_the_seed_decides_the_trials(tune):
    space = {"x": bw.uniform(0, 1)}
    runs = [tune(lambda c: c["x"], space, trials=3, seed=seed) for seed in (1, 1, 2, None)]
    one, same, other, unseeded = ([trial.score for trial in run.trials] for run in runs)
    assert one == same
    assert other != one != unseeded


@pytest.mark.parametrize("searcher", ["auto", "random"])
def test_grids_among_other_distributions_are_covered_evenly(tune, searcher):
    space = {"a": bw.grid([1, 2]), "x": bw.uniform(0, 1), "b": bw.grid(["XYZ", 0])}
    run = tune(lambda c: c["x"] + c["a"], space, trials=24, searcher=searcher)
    cells = [(trial.config["a"], trial.config["b"]) for trial in run.trials]
    assert cells == [(1, "XYZ"), (1, 0), (2, "XYZ"), (2, 0)] * 6


def test_grid_search_refuses_a_continuum(tune):
    with pytest.raises(ValueError, match="cannot list every value of x"):
        tune(lambda c: 0, {"x": bw.uniform(0, 1)}, trials=3, searcher="grid")


def test_a_users_searcher_may_suggest_in_batches(tune):
    class Halves(bw.Searcher):
        def suggest(self, run, count):
            if run.running or len(run.trials) >= 9:
                return []
            best = run.trials[run.ranking()[0][1]].config["x"] if run.trials else 8.0
            return [bw.Suggestion({"x": best / n}, "smaller") for n in (2, 3, 4)]

    run = tune(lambda c: c["x"], {"x": bw.uniform(0, 8)}, trials=50, searcher=Halves())
    assert statuses(run) == ["completed"] * 9
    assert (run.best.score, run.reason) == (8 / 4**3, "the searcher has nothing new")


def test_a_searcher_that_raises_loses_no_result(tune):
    class Brittle(bw.Searcher):
        def suggest(self, run, count):
            return [bw.Suggestion({"x": 1 / (2 - len(run.trials))})]

    with pytest.raises(ZeroDivisionError):
        tune(lambda c: c["x"], trials=9, searcher=Brittle(), parallel=1, path="run")
    assert statuses(bw.load("run")) == ["completed"] * 2
