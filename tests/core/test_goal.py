"""Several objectives, and constraints."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import budwood as bw
from budwood.core.ranking.pareto import ParetoRanking, front
from budwood.protocol.goal import Goal, Objective
from tests.helpers import checkpoints_on_disk, essence, first_time, statuses

SPACE = {"size": bw.uniform(0, 1), "waste": bw.uniform(0, 1)}
BOTH = {"maximize": "accuracy", "minimize": "size"}


def model(config):
    """Bigger is more accurate, and the middle step is the best."""
    state = {}
    for step in bw.steps(16, state=state):
        state["step"] = step + 1
        accuracy = config["size"] - config["waste"] - abs(step - 7) / 100
        bw.report(accuracy=accuracy, size=config["size"])


def beats(a, b):
    return a != b and all(x <= y for x, y in zip(a, b, strict=True))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 70), st.none() | st.tuples(*[st.integers(0, 3)] * 3))))
def test_a_trial_ranks_by_how_many_dominate_it(changes):
    ranking, now = ParetoRanking(Goal((Objective("a", "minimize"),) * 3, "best")), {}
    for trial, scores in changes:
        ranking.set(trial, scores)
        now[trial] = scores
    now = {trial: scores for trial, scores in now.items() if scores}
    counts = {trial: sum(beats(other, now[trial]) for other in now.values()) for trial in now}
    assert sorted(ranking.entries) == sorted((count, trial) for trial, count in counts.items())
    assert all(ranking.place(t) == sum(c < counts[t] for c in counts.values()) for t in now)
    assert sorted(front(now)) == sorted(trial for trial in now if not counts[trial])


@pytest.mark.slow_except("auto")
@pytest.mark.parametrize("scheduler", ["auto", "asha"])
def test_the_front_is_found_and_kept_with_early_stopping(tune, scheduler):
    run = tune(model, SPACE, trials=60, scheduler=scheduler, ordered=True, parallel=2, **BOTH)
    points = {t.id: (-t.scores["accuracy"], t.scores["size"]) for t in run.trials}
    unbeaten = [t for t in points if not any(beats(p, points[t]) for p in points.values())]
    assert [trial.id for trial in run.front] == sorted(unbeaten, key=points.get)
    assert run.best is run.front[0]
    assert sum(len(trial.history) for trial in run.trials) < 0.8 * 60 * 16
    sizes = [trial.scores["size"] for trial in run.front if trial.status == "completed"]
    assert min(sizes) < 0.2 and max(sizes) > 0.8  # Small models are not stopped for being small.
    for trial in bw.load(run.path).front:
        assert trial.checkpoint.load()["state"]["step"] == trial.step


def test_dominated_trials_give_up_their_checkpoints(tune):
    run = tune(model, SPACE, trials=30, searcher="random", keep_checkpoints=1, **BOTH)
    assert len(checkpoints_on_disk(run.path)) == len(run.front) + 1 < 15


def test_a_run_with_a_front_is_continued_as_if_unbroken(tune):
    options = {"ordered": True, "backend": "inline", **BOTH}
    tune(model, SPACE, trials=12, path="run", **options)
    whole = tune(model, SPACE, trials=20, **options)
    assert essence(tune(model, SPACE, trials=20, path="run", **options)) == essence(whole)


@pytest.mark.slow_except("auto")
@pytest.mark.parametrize("searcher", ["auto", "tpe"])
def test_the_search_closes_in_on_a_constraint(tune, searcher):
    options = {"maximize": "accuracy", "constraints": ["size <= 0.4"], "searcher": searcher}
    run = tune(model, SPACE, trials=50, backend="inline", **options)
    assert 0.3 < run.best.score <= run.best.scores["size"] <= 0.4
    assert all(trial.feasible == (trial.config["size"] <= 0.4) for trial in run.trials)
    assert run.best.checkpoint.load()["state"]["step"] == 8
    assert run.front == [run.best]


def test_a_trial_counts_by_its_best_feasible_step(train, backend):
    def fn(config):
        state = {}
        for step in bw.steps(5, state=state):
            state["step"] = step + 1
            bw.report(loss=-step, gap=step / 10)

    job = train(fn, minimize="loss", constraints="gap < 0.3", backend=backend)
    assert (job.scores, job.step) == ({"loss": -2, "gap": 0.2}, 3)
    assert job.checkpoint.load()["state"] == {"step": 3}


def test_a_constraint_that_is_met_only_late_is_still_reached(tune):
    def fn(config):
        for step in bw.steps(16, state={}):
            bw.report(loss=config["size"], recall=config["waste"] * (step + 1) / 16)

    options = {"constraints": "recall >= 0.8", "scheduler": "auto", "ordered": True}
    assert tune(fn, SPACE, trials=30, **options).best.scores["recall"] >= 0.8


def test_a_value_stands_until_it_is_reported_again(tune):
    def fn(config):
        state = {}
        bw.report(size=config["size"])
        for step in bw.steps(4, state=state):
            state["step"] = bw.context().step
            bw.report(accuracy=-abs(step - 2) - config["waste"])

    for trial in tune(fn, SPACE, trials=8, scheduler="auto", ordered=True, **BOTH).front:
        assert trial.scores["size"] == trial.config["size"]
        assert trial.checkpoint.step == trial.step


def test_with_no_feasible_trial_there_is_no_best(tune, capsys):
    run = tune(model, SPACE, trials=12, maximize="accuracy", constraints="size < 0", quiet=False)
    assert (run.best, run.front) == (None, [])
    assert "no trial met the constraints" in capsys.readouterr().err


def test_what_is_wrong_with_a_result_is_named(tune):
    results = [1.0, {"accuracy": 1, "sise": 2}, {"accuracy": 1, "size": math.nan}]
    results += [{"accuracy": 0, "size": 9}]
    run = tune(lambda c: results[c["n"]], {"n": bw.grid(range(4))}, **BOTH)
    assert statuses(run) == ["failed", "failed", "completed", "completed"]
    assert "{'accuracy': ..., 'size': ...}" in run.trials[0].reason
    assert 'Did you mean minimize="sise"' in run.trials[1].reason
    assert run.front == run.trials[3:]


def test_the_constraints_of_a_run_cannot_change(tune):
    tune(model, SPACE, trials=1, path="run", constraints="size <= 1", **BOTH)
    with pytest.raises(ValueError, match=r"\['size <= 1'\], but this call"):
        tune(model, SPACE, trials=1, path="run", constraints="size <= 2", **BOTH)


def test_a_step_with_only_a_constraint_has_no_score(train):
    def fn(config):
        for step in bw.steps(20, state={}):
            bw.report(memory=1, **{"loss": 1 / step} if step % 5 == 4 else {})

    job = train(fn, minimize="loss", constraints="memory <= 2", scheduler=bw.Plateau(3))
    assert (job.status, job.step) == ("completed", 20)


def test_a_metric_may_be_returned_after_the_reports(tune):
    def fn(config):
        bw.report(accuracy=0.5)
        return {"size": 3}

    assert tune(fn, trials=1, **BOTH).best.scores == {"accuracy": 0.5, "size": 3}


def test_steps_that_are_redone_do_not_see_values_from_later_ones(train):
    def fn(config):
        for step in range(1, 6):
            bw.report(loss=step, **{"size": 1} if step >= 4 else {})
        assert not first_time("ended")

    assert train(fn, minimize="loss", constraints="size <= 2", retries=1).step == 4
