import math

import pytest

import budwood as bw
from tests.helpers import column, note, notes, query, statuses


def stateful(config):
    state = {"seen": 0}
    for step in bw.steps(9, state=state):
        note("steps", (config["x"], step))
        state["seen"] += 1
        bw.report(loss=config["x"] + 1 / state["seen"])


def stateless(config):
    for step in range(9):
        yield config["x"] + 1 / (step + 1)


def lengths(run):
    return [len(trial.history) for trial in run.trials]


def test_asha_pauses_and_continues_a_trial_with_state(tune, backend):
    space = {"x": bw.grid([1, 2, 3, 4, 5, 6, 7, 8, 9, 10])}
    run = tune(stateful, space, scheduler=bw.ASHA(), parallel=1, backend=backend)
    assert lengths(run) == [9, 9, 3, 3, 1, 1, 1, 1, 1, 1]
    assert statuses(run) == ["completed"] * 2 + ["paused"] * 8
    assert column(run.trials[1], "loss") == [2 + 1 / step for step in range(1, 10)]
    assert len(notes("steps")) == len(set(notes("steps"))) == sum(lengths(run))
    assert run.trials[4].reason == "ranked 5 of 5 at step 1"
    decisions = query(run.path, "SELECT action, step FROM decisions WHERE trial = 1")
    assert decisions == [("create", 0), ("pause", 1), ("resume", 1), ("pause", 3), ("resume", 3)]


@pytest.mark.parametrize(("fn", "pause"), [(stateless, True), (stateful, False)])
def test_asha_stops_where_it_cannot_or_may_not_pause(tune, fn, pause):
    run = tune(fn, {"x": bw.grid([2, 3, 1, 4])}, scheduler=bw.ASHA(pause=pause), parallel=1)
    assert statuses(run) == ["completed", "stopped", "completed", "stopped"]
    assert lengths(run) == [9, 1, 9, 1]


def test_asha_judges_at_the_first_score_after_a_rung(tune):
    def fn(config):
        for step in range(1, 13):
            bw.report({"accuracy": config["x"]} if step % 4 == 0 else {"other": 0})

    run = tune(fn, {"x": bw.grid([5, 1])}, maximize="accuracy", scheduler=bw.ASHA(), parallel=1)
    assert lengths(run) == [12, 4]


def test_asha_stops_a_diverged_trial(tune):
    run = tune(stateful, {"x": bw.grid([math.nan, 1])}, scheduler=bw.ASHA(), parallel=1)
    assert (statuses(run), run.best.id) == (["stopped", "completed"], 1)


def test_the_default_stops_early_only_where_it_knows_the_length(tune):
    space = {"x": bw.uniform(0, 1)}
    assert min(lengths(tune(stateful, space, trials=20, scheduler="auto"))) == 1
    assert min(lengths(tune(stateless, space, trials=20, scheduler="auto"))) == 9
    assert min(lengths(tune(stateless, space, trials=20, scheduler="auto", max_steps=9))) == 1
    assert min(lengths(tune(stateful, {"x": bw.grid(range(20))}, scheduler="auto"))) == 9


def test_the_median_rule(tune):
    space = {"x": bw.grid([1, 5, 3, 4, 2.5])}
    run = tune(stateless, space, scheduler=bw.Median(min_steps=2, min_trials=3), parallel=1)
    assert lengths(run) == [9, 9, 9, 2, 9]
    assert run.trials[3].reason == "worse than the median of 3 trials at step 2"


@pytest.mark.parametrize(("min_delta", "steps"), [(0, 7), (0.5, 5)])
def test_the_plateau_rule(train, min_delta, steps):
    def fn(config):
        yield from [9, 8, 7, 7.5, 6.9, 7, 7, 1, 1]

    job = train(fn, minimize="loss", scheduler=bw.Plateau(patience=2, min_delta=min_delta))
    assert (job.status, len(job.history)) == ("stopped", steps)


def test_a_target_ends_the_run_for_good(tune):
    options = {"scheduler": bw.Target(1.25), "parallel": 1, "path": "run"}
    for _ in range(2):
        run = tune(stateless, {"x": bw.grid([3, 1, 0, 0.5])}, **options)
        assert lengths(run) == [9, 4]
        assert run.reason == "trial 1 reached the target of 1.25"


def test_a_target_sees_returned_scores_and_can_spare_the_run(tune):
    space = {"x": bw.grid([3, 1, 0])}
    assert len(tune(lambda c: c["x"], space, scheduler=bw.Target(1), parallel=1).trials) == 2
    both = [bw.Target(1.5, end_run=False), bw.Plateau(20)]
    assert lengths(tune(stateless, space, scheduler=both)) == [9, 2, 1]


def test_a_users_scheduler_sees_any_metric(tune):
    class Cool(bw.Scheduler):
        def after_step(self, run, trial):
            return bw.Decision.stop("too hot") if trial.metrics["heat"] > 2 else None

    def fn(config):
        for step in range(9):
            bw.report(loss=1, heat=step)

    trial = tune(fn, scheduler=Cool()).best
    assert (trial.status, trial.reason, len(trial.history)) == ("stopped", "too hot", 4)


def test_a_scheduler_that_answers_wrongly_is_named(tune, backend):
    class Odd(bw.Scheduler):
        def after_step(self, run, trial):
            return "stop"

    with pytest.raises(TypeError, match=r"Odd\.after_step must return"):
        tune(stateless, {"x": 1}, scheduler=Odd(), backend=backend)
