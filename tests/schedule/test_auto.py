"""The default scheduler."""

import time
from collections import Counter

import pytest

import budwood as bw
from budwood.core.trials.pause_cost import PauseCost
from tests.helpers import note, notes, query, statuses

SPACE = {"x": bw.uniform(0, 1)}


def curve(config, has_state=True, length=32):
    for step in bw.steps(length, **{"state": {}} if has_state else {}):
        bw.report(loss=config["x"] + 1 / (step + 1))


@pytest.fixture
def search(tune):
    def call(fn=curve, space=SPACE, **options):
        return tune(
            fn, space, **{"scheduler": "auto", "backend": "inline", "ordered": True} | options
        )

    return call


def count(run, action):
    return query(run.path, f"SELECT COUNT(*) FROM decisions WHERE action = '{action}'")[0][0]


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("has_state", [True, False])
def test_few_pass_a_rung_although_the_searcher_keeps_improving(search, has_state):
    class Better(bw.Searcher):
        """Most of its trials rank well among the earlier ones, but few lead."""

        def suggest(self, run, count):
            return [bw.Suggestion({"x": (0.1 + run.rng.random()) / (1 + len(run.trials) / 20)})]

    options = {"total_steps": 500, "searcher": Better(), "args": {"has_state": has_state}}
    run, asha = search(**options), search(**options, scheduler="asha")
    assert len(run.trials) > 1.5 * len(asha.trials)
    assert Counter(len(trial.history) for trial in run.trials)[1] > len(run.trials) / 2


@pytest.mark.slow_except("2-1", "2-5", "9-2", "9-30")
@pytest.mark.parametrize("trials", [1, 2, 5, 30])
@pytest.mark.parametrize("length", [2, 9, 100])
def test_the_best_trial_is_trained_to_its_end(search, trials, length):
    run = search(trials=trials, args={"length": length})
    assert (run.best.status, run.best.step) == ("completed", length)
    assert run.best.config["x"] == min(trial.config["x"] for trial in run.trials)


def test_the_leaders_are_finished_when_the_space_is_used_up(search):
    run = search(space={"x": bw.integer(0, 5)}, trials=100)
    assert (run.best.config, run.best.step) == ({"x": 0}, 32)


@pytest.mark.parametrize(("steps", "parallel"), [(32, 1), (50, 1), (100, 1), (50, 4), (100, 4)])
def test_the_leader_is_finished_as_the_steps_run_out(search, steps, parallel):
    backend = "inline" if parallel == 1 else "local"
    assert search(total_steps=steps, parallel=parallel, backend=backend).best.step == 32


@pytest.mark.parametrize(("steps", "has_state"), [(10_000, False), (10_000, True), (120, True)])
def test_a_small_space_gets_the_whole_budget(search, steps, has_state):
    def fn(config):
        for step in bw.steps(32, **{"state": {}} if has_state else {}):
            bw.report(loss=config["x"] + 1 / (step + 1) - 9 * (config["x"] == 2 and step > 20))

    run = search(fn, {"x": bw.choice([0, 1, 2, 3])}, total_steps=steps)
    assert run.best.config == {"x": 2}


def test_a_plateau_before_a_late_drop_stops_no_leader(search):
    def fn(config):
        for step in bw.steps(32, state={}):
            bw.report(loss=config["x"] - (step >= 24))

    assert search(fn, trials=20).best.score < 0


def test_a_curve_that_cannot_catch_up_is_not_continued(search):
    def fn(config):
        for step in bw.steps(32, state={}):
            bw.report(loss=0.2 if config["x"] else 1 / (step + 1) ** 2 - 0.9)

    run = search(fn, first=[{"x": 0}], trials=60, searcher="random")
    assert max(len(trial.history) for trial in run.trials[1:]) <= 8
    assert run.trials[0].status == "completed"


def test_a_score_in_every_fifth_step_is_enough(search):
    def fn(config):
        for step in bw.steps(40, state={}):
            bw.report(**{"loss": config["x"] + 1 / step} if step % 5 == 4 else {})

    run = search(fn, total_steps=600, searcher="random")
    assert len(run.trials) > 40
    assert run.best.step == 40


def test_it_does_not_pause_where_that_costs_more_than_the_steps(search):
    def fn(config, load):
        load()
        curve(config, length=8)

    def load():
        note("loads", "")
        time.sleep(0.06)

    options = {"trials": 24, "ordered": False, "searcher": "random"}
    costly = search(fn, args={"load": load}, **options)
    assert count(costly, "pause") == 0
    assert len(notes("loads")) == 24
    assert "stopped" in statuses(costly)
    assert count(search(fn, args={"load": bw.once(load)}, **options), "resume") > 0
    assert len(notes("loads")) == 25


def test_the_cost_of_a_pause_has_set_up_warm_up_and_saving_but_no_cold_start():
    cost = PauseCost()
    for trial, set_up in enumerate([60, 2, 2]):
        cost.launched(trial, 0)
        cost.stepped(trial, set_up + 3.5, 1, 3.5)
        cost.stepped(trial, set_up + 4, 1, 0.5)
        if trial < 2:
            cost.ended(trial, set_up + 5, was_paused=True)
    assert cost.in_steps(2) == (2 + 3 + 1) / 0.5


def test_a_budget_below_one_trial_is_still_a_search(search):
    run = search(total_steps=600, args={"length": 1000})
    assert len(run.trials) > 5
    assert run.best.step >= 300


def test_a_slow_start_is_not_taken_for_the_end_of_the_time(search):
    def fn(config):
        time.sleep(0.5)
        curve(config, has_state=False, length=200)

    run = search(fn, seconds=60, trials=2, parallel=2, backend="local", ordered=False)
    assert not any("the rest of the budget" in (trial.reason or "") for trial in run.trials)


def warm_up(config):
    """The trials that lead in the first four steps end worst."""
    for step in bw.steps(16, state={}):
        bw.report(loss=5 + config["x"] if step < 4 else 1 / step - config["x"])


def steady(config):
    for step in bw.steps(16, state={}):
        bw.report(loss=config["x"] + 1 / (step + 1))


def test_more_trials_pass_the_first_rung_once_the_run_shows_that_it_misleads(search):
    def share_passing(fn):
        run = search(fn, total_steps=400, searcher="random", find_state=False)
        return sum(len(trial.history) > 1 for trial in run.trials) / len(run.trials)

    assert share_passing(steady) < 0.45 < share_passing(warm_up)


def test_the_cheaper_trial_passes_a_rung_first_if_the_budget_is_in_seconds(search, skip):
    def fn(config):
        for step in bw.steps(8, state={}):
            skip(100 if config["x"] < 0.15 else 10)
            bw.report(loss=config["x"] + 1 / (step + 1))

    def first_to_pass(**budget):
        first = [{"x": 0.1}, {"x": 0.2}, {"x": 0.3}]
        run = search(fn, first=first, trials=4, ordered=False, **budget)
        return query(run.path, "SELECT trial FROM decisions WHERE action = 'resume'")[0][0]

    assert (first_to_pass(), first_to_pass(seconds=10**6)) == (0, 1)


def test_a_slow_leader_is_finished_before_the_seconds_run_out(search, skip):
    def fn(config):
        for step in bw.steps(32, state={}):
            skip(100 if config["x"] == 0 else 10)
            bw.report(loss=config["x"] + 1 / (step + 1))

    class LateLeader(bw.Searcher):
        def suggest(self, run, count):
            is_due = run.share_spent > 0.4 and run.is_new({"x": 0})
            return [bw.Suggestion({"x": 0 if is_due else 1 + run.rng.random()})]

    options = {"seconds": 7000, "ordered": False, "searcher": LateLeader(), "find_state": False}
    best = search(fn, {"x": bw.uniform(0, 2)}, **options).best
    assert (best.config, best.step) == ({"x": 0}, 32)
