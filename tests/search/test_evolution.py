"""What the default searcher does in a long run of cheap trials."""

import math
import subprocess
import sys
from collections import Counter

import pytest

import budwood as bw
from budwood.search import effort
from tests.search.test_auto import CUBE, MIXED, bowl, mixed, reasons


@pytest.fixture
def tune_inline(tune):
    return lambda fn, space, **options: tune(fn, space, backend="inline", **options)


@pytest.fixture
def any_run_is_long(monkeypatch):
    monkeypatch.setattr(effort, "_SHORT_RUN", 0)


@pytest.mark.parametrize(("fn", "space"), [(bowl, CUBE), (mixed, MIXED)])
def test_it_closes_in_on_the_optimum(tune_inline, fn, space):
    run = tune_inline(fn, space, trials=500)
    assert Counter(reasons(run))["evolution"] > 400
    assert run.best.score < 1e-3


def test_it_does_not_import_numpy(tmp_path):
    script = (
        "import sys, budwood as bw\n"
        "bw.tune(lambda c: c['x'] ** 2, {'x': bw.uniform(-1, 1)}, minimize='y', trials=301,"
        " backend='inline', quiet=True)\n"
        "assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


class Enough(bw.Scheduler):
    """Ends a run with a large budget after a few trials."""

    def __init__(self, trials):
        self.trials = trials

    def end_reason(self, run):
        return "enough" if len(run.trials) >= self.trials else None


@pytest.mark.parametrize(
    ("seconds", "options", "uses_a_model"),
    [
        ([0], {"trials": 301}, False),
        ([0], {"total_steps": 1000}, False),
        ([5, *[0] * 11], {"trials": 500}, False),
        ([0, 0.1, *[0] * 10], {"trials": 500}, False),
        ([0], {"trials": 300}, True),
        ([0], {"trials": 500, "ordered": True}, True),
        ([0.01], {"trials": 500}, True),
        ([0, 0, 0, 60], {"trials": 500}, True),
        ([*[0] * 9, *[60] * 3], {"trials": 500}, True),
    ],
)
def test_short_runs_and_costly_trials_get_the_gaussian_process(
    tune_inline, skip, seconds, options, uses_a_model
):
    def fn(config):
        skip(seconds[bw.context().trial_id % len(seconds)])
        return bowl(config)

    run = tune_inline(fn, CUBE, scheduler=Enough(12), **options)
    assert (reasons(run)[-1] == "Gaussian process") == uses_a_model


def test_it_minds_grids_conditions_and_constraints(tune_inline, any_run_is_long):
    def fn(config):
        return {"loss": -config["a"] - config["b"], "size": config["b"]}

    space = {"a": CUBE["a"], "b": CUBE["b"], "cell": bw.grid(["x", "y"])}
    run = tune_inline(fn, space, trials=200, conditions=["a < b"], constraints=["size <= 0.5"])
    assert [trial.config["cell"] for trial in run.trials] == ["x", "y"] * 100
    assert all(trial.config["a"] < trial.config["b"] for trial in run.trials)
    assert -1 <= run.best.score < -0.95


def test_it_uses_up_a_finite_space_with_no_repeat(tune_inline, any_run_is_long):
    space = {"a": bw.integer(1, 20), "b": bw.choice([None, "x", {"c": bw.integer(1, 3)}])}
    run = tune_inline(lambda config: config["a"], space, trials=500)
    assert len({repr(trial.config) for trial in run.trials}) == len(run.trials) == 100
    assert "evolution" in reasons(run)


def test_it_goes_on_in_an_edited_space_among_failures(tune_inline, any_run_is_long):
    def fn(config):
        return math.sqrt(config["a"]) + (config.get("kind") != "new")

    tune_inline(fn, {"a": bw.uniform(-1, 9), "kind": bw.choice(["old"])}, trials=50, path="run")
    space = {"a": bw.uniform(-1, 1), "kind": bw.choice(["old", "new"]), "b": bw.normal(0, 1)}
    run = tune_inline(fn, space, trials=150, path="run")
    assert all(-1 <= trial.config["a"] <= 1 for trial in run.trials[50:])
    assert run.best.score < 0.3
