import functools
import math
import os
import socket
import threading
import time

import numpy as np
import pytest

import budwood as bw
from tests.helpers import PauseEveryStep, column, note, notes, statuses
from tests.marks import needs_torch


def returns(config, offset=0):
    return config["x"] + offset


def yields(config):
    yield {"loss": 5}
    yield config["x"]


def reports(config):
    bw.report({"loss": 5}, other=1)
    bw.report(loss=config["x"])


class Callable:
    def __call__(self, config):
        return {"loss": config["x"]}


@pytest.mark.parametrize(
    "fn",
    [returns, yields, reports, lambda c: c["x"], functools.partial(returns, offset=0), Callable()],
)
def test_every_kind_of_function_is_a_trial_and_zero_is_a_score(tune, backend, fn):
    run = tune(fn, {"x": bw.grid([1, 0])}, backend=backend)
    assert [(trial.status, trial.score) for trial in run.trials] == [
        ("completed", 1),
        ("completed", 0),
    ]
    assert run.best.id == 1


def test_args_reach_the_function(tune, backend):
    assert tune(returns, {"x": 1}, args={"offset": 2}, backend=backend).best.score == 3


@pytest.mark.parametrize("value", ["text", [1, 2], object()])
def test_any_other_value_fails_the_trial_naming_its_type(tune, value):
    def generator(config):
        yield value if config["x"] else 1

    for fn, verb in ((lambda c: value if c["x"] else 1, "returned"), (generator, "yielded")):
        run = tune(fn, {"x": bw.grid([0, 1])})
        assert statuses(run) == ["completed", "failed"]
        assert f"{verb} a {type(value).__name__}" in run.trials[1].reason


def test_reports_gain_counters_that_carry_on_after_a_pause(tune):
    def fn(config):
        for _ in bw.steps(3, state={}):
            time.sleep(0.02)
            bw.report(loss=1, own_pid=os.getpid())

    before = time.time()
    trial = tune(fn, scheduler=PauseEveryStep(), reuse_workers=False).best
    assert column(trial, "step") == [1, 2, 3]
    assert column(trial, "pid") == column(trial, "own_pid")
    assert len(set(column(trial, "pid"))) == 3
    assert set(column(trial, "host")) == {socket.gethostname()}
    assert all(before < stamp < time.time() for stamp in column(trial, "timestamp"))
    steps, totals = column(trial, "step_seconds"), column(trial, "total_seconds")
    assert min(steps) >= 0.02
    assert all(totals[index] >= sum(steps[: index + 1]) for index in range(3))


def test_reports_of_one_step_merge(tune):
    def fn(config):
        for step in (0, 10, 20):
            bw.report(step=step, loss=1, train={"loss": step})
            bw.report({"step": step, "loss": 5 + abs(step - 10)})

    trial = tune(fn).best
    assert column(trial, "step") == column(trial, "train/loss") == [0, 10, 20]
    assert (trial.score, trial.step) == (5, 10)


@pytest.mark.parametrize(
    ("score", "returned", "expected"),
    [("best", None, (1, 2)), ("last", None, (2, 3)), ("best", 7, (7, 4)), ("last", 7, (7, 4))],
)
def test_the_score_is_the_best_the_last_or_the_returned(tune, score, returned, expected):
    def fn(config):
        yield from (3, 1, 2)
        return returned

    trial = tune(fn, score=score).best
    assert (trial.score, trial.step) == expected


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_nan_and_infinity_are_stored_but_never_win(tune, direction):
    values = [math.nan, math.inf, -math.inf, 3.0]
    run = tune(lambda c: c["x"], {"x": bw.grid(values)}, **{direction: "loss"})
    for results in (run, bw.load(run.path)):
        assert [trial.score for trial in results.trials] == [None, None, None, 3]
        assert str([trial.history[0]["loss"] for trial in results.trials]) == str(values)
        assert results.best.id == 3
    assert tune(lambda c: math.nan).best is None


@needs_torch
def test_only_scalars_cross_to_the_driver(scripts):
    scripts.run("""
        def fn(config):
            import numpy, torch
            loss = torch.tensor([2.0], requires_grad=True).sum() * 2
            bw.report(loss=loss, small=numpy.float32(0.5), count=numpy.int64(3))
            if config["array"]:
                bw.report(loss=1, per_class=numpy.zeros(3))

        bw.tune(fn, {"array": bw.grid([False, True])}, minimize="loss", path="run")
        good, bad = bw.load("run").trials
        values = [good.history[0][name] for name in ("loss", "small", "count")]
        assert repr(values) == "[4.0, 0.5, 3]"
        assert bad.status == "failed" and "'per_class' has the shape (3,)" in bad.reason
        assert "torch" not in sys.modules
    """)
    assert statuses(bw.load("run")) == ["completed", "failed"]


def test_a_misspelt_objective_fails_and_a_sparse_one_does_not(tune):

    def fn(config):
        for step in range(1, 10):
            bw.report({"loss": 1} | ({config["name"]: step} if step % 3 == 0 else {}))

    space = {"name": bw.grid(["acc", "accuracy"]), "x": bw.grid([1])}
    wrong, right = tune(fn, space, maximize="accuracy", scheduler="auto").trials
    assert wrong.reason == (
        "trial 0 never reported 'accuracy' (it reported: acc, loss). Did you mean maximize=\"acc\"?"
        " If so, also choose a new path, as a run's objective cannot change."
    )
    assert (wrong.status, right.status, right.score) == ("failed", "completed", 9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bw.report(0.5), "takes a dict or keywords"),
        (lambda: bw.report(loss="low"), "must be a number"),
        (lambda: bw.report(loss=[1]), "'loss' is a list"),
        (lambda: bw.report(timestamp=1), "Budwood adds 'timestamp'"),
        (lambda: bw.report({1: 2}), "name must be text"),
        (lambda: [bw.report(step=n, loss=1) for n in (2, 1)], "steps only go up"),
        (lambda: [bw.report(step=n) for n in bw.steps(2)], "leave step out"),
        (lambda: bw.report(loss=1, checkpoint="model.pt"), "must be a dict"),
        (lambda: [list(bw.steps(1)) for _ in "12"], "called twice"),
    ],
)
def test_a_wrong_call_is_explained(tune, call, message):
    with pytest.raises(bw.RunFailed, match=message):
        tune(lambda config: call(), backend="inline")


@pytest.mark.parametrize("style", ["report", "yield", "steps"])
def test_ending_early_runs_finally_but_not_what_follows(tune, backend, style):
    def body(report):
        try:
            for _ in bw.steps(9) if style == "steps" else range(9):
                try:
                    yield report(loss=1)
                except Exception:
                    note("ran", "except")
            note("ran", "after")
        finally:
            note("ran", "finally")

    fn = (lambda c: body(dict)) if style == "yield" else lambda c: list(body(bw.report)) and None
    trial = tune(fn, scheduler=bw.Plateau(1), backend=backend).best
    assert (trial.status, len(trial.history), notes("ran")) == ("stopped", 2, ["finally"])


def test_a_function_that_swallows_the_end_is_still_ended(tune):
    def fn(config):
        for _ in range(9):
            try:  # noqa: SIM105
                bw.report(loss=1)
            except BaseException:
                pass
        return 0

    trial = tune(fn, scheduler=bw.Plateau(1)).best
    assert (trial.status, trial.score, len(trial.history)) == ("stopped", 1, 2)


def test_stop_is_not_a_failure(tune, backend):
    def fn(config):
        if config["x"] == 0:
            bw.stop("infeasible")
        for step in bw.steps(5, state={}):
            bw.report(loss=-step)
            if step == 1:
                bw.stop("hopeless")

    never, later = tune(fn, {"x": bw.grid([0, 1])}, backend=backend).trials
    assert (never.status, never.reason, never.score) == ("stopped", "infeasible", None)
    assert (later.status, later.score, later.checkpoint.step) == ("stopped", -1, 2)


def test_the_context_describes_the_trial(tune, backend):
    def fn(config):
        for step in bw.steps(2):
            context = bw.context()
            assert context.step == step
        assert (context.world_rank, context.local_rank, context.world_size) == (0, 0, 1)
        assert (context.resources, context.inherited) == ({"cpus": 1, "gpus": 0}, False)
        (context.dir / "name").write_text(context.name)
        return {"loss": context.trial_id, "seed": context.seed}

    run = tune(fn, {"x": bw.grid([1, 2])}, backend=backend)
    assert [trial.score for trial in run.trials] == [0, 1]
    assert [(trial.dir / "name").read_text() for trial in run.trials] == ["trial-0", "trial-1"]
    assert len({trial.history[-1]["seed"] for trial in run.trials}) == 2


def test_threads_of_a_trial_can_report(tune):
    def fn(config):
        threads = [threading.Thread(target=bw.report, args=({"loss": n},)) for n in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    assert sorted(column(tune(fn).best, "loss")) == list(range(8))


def test_the_function_runs_as_plain_python_and_leaves_nothing(tmp_path):
    state = {"sum": 0}
    assert bw.last_checkpoint() is None
    assert bw.suggest("kind", bw.choice([int, float])) in (int, float)
    for step in bw.steps(4, state=state):
        state["sum"] += bw.context().step
        bw.report(loss=step, checkpoint={"a": 1})
    assert (state, os.listdir(tmp_path)) == ({"sum": 6}, [])
    with pytest.raises(SystemExit, match="no good"):
        bw.stop("no good")


@pytest.mark.parametrize("missing", [np.ma.masked, np.ma.array([0.0], mask=[True])])
@pytest.mark.parametrize("returns", [False, True])
def test_a_masked_value_is_no_score(tune, missing, returns):
    def fn(config):
        loss = missing if config["diverges"] else np.ma.array([0.5])
        return loss if returns else bw.report(loss=loss)

    run = tune(fn, {"diverges": bw.grid([True, False])}, backend="inline")
    assert [trial.score for trial in run.trials] == [None, 0.5]
