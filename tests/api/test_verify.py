"""`bw.verify` and `budwood verify`."""

import json
import os
import random
import tempfile
import time
from contextlib import contextmanager

import numpy as np
import pytest

import budwood as bw
from tests.helpers import note, notes


@pytest.fixture(autouse=True)
def _no_folder_is_left(tmp_path, monkeypatch):
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert [name for name in os.listdir(folder) if "verify" in name] == []
    assert not os.path.exists("budwood-runs")


def with_momentum(config, steps=10):
    weights = [1.0]
    velocity = 0.0
    for _ in bw.steps(steps, weights=weights):
        note("pids", os.getpid())
        velocity = config["momentum"] * velocity + weights[0] * random.random()
        weights[0] -= 0.1 * velocity
        bw.report(rate=0.1, loss=weights[0])


def test_each_step_of_the_restarted_run_has_a_fresh_process(capsys):
    result = bw.verify(with_momentum, {"momentum": 0}, steps=4, find_state=False)
    assert result and result.verdict == "exact"
    assert capsys.readouterr().out.startswith("Exact: 4 steps with 3 restarts")
    assert (len(notes("pids")), len(set(notes("pids")))) == (3 * 4, 1 + 4 + 1)


def test_state_that_does_not_come_back_is_told_by_its_first_step_and_metric(capsys):
    result = bw.verify(with_momentum, {"momentum": 0.9}, find_state=False, quiet=True)
    assert not result
    assert (result.verdict, result.step, result.metric) == ("incomplete", 2, "loss")
    assert result.variables == ("weights",)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("restores_all", "verdict"), [(True, "exact"), (False, "incomplete")])
def test_a_function_that_restores_by_hand_is_verified(restores_all, verdict):
    def by_hand(config):
        saved = bw.last_checkpoint() or {"step": 0, "total": 0}
        total = saved["total"] if restores_all else 0
        for step in range(saved["step"] + 1, 10):
            total += step
            bw.report(total=total, checkpoint={"step": step, "total": total})

    assert bw.verify(by_hand).verdict == verdict


def test_chance_is_not_taken_for_lost_state_and_a_metric_can_be_ignored():
    def timed(config):
        for step in bw.steps(5, state={}):
            bw.report(loss=float("nan"), at=time.time_ns() if step else 0)

    result = bw.verify(timed)
    assert (result.verdict, result.step, result.metric) == ("not deterministic", 2, "at")
    assert bw.verify(timed, ignore="at")
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        bw.verify(timed, ignore=["los"])


def test_a_function_with_no_state_is_run_once_and_called_stateless():
    result = bw.verify(lambda config: note("calls", 1))
    assert (bool(result), result.verdict, notes("calls")) == (False, "stateless", ["1"])


def test_a_function_that_was_never_restarted_is_not_called_exact():
    result = bw.verify(with_momentum, {"momentum": 0.9}, args={"steps": 1})
    assert (bool(result), result.verdict) == (False, "untested")


def test_a_failure_after_a_restart_is_a_verdict_and_any_other_is_an_error():
    def fails(config):
        if config["always"] or bw.context().step == 2:
            raise KeyError("the cause")
        for step in bw.steps(5, state={}):
            bw.report(loss=step)

    result = bw.verify(fails, {"always": False})
    assert (result.verdict, result.step) == ("incomplete", 3)
    assert "the cause" in result.reason
    with pytest.raises(bw.RunFailed, match=r"even with no restart.*the cause"):
        bw.verify(fails, {"always": True})


def test_the_users_wrap_is_entered_in_every_attempt():
    @contextmanager
    def wrap(config):
        note("wraps", config["momentum"])
        yield

    assert bw.verify(with_momentum, {"momentum": 0}, steps=2, wrap=wrap)
    assert notes("wraps") == ["0"] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 1}, "steps must be at least 2"),
        ({"ignore": 3}, "ignore must be a name"),
        ({"wrap": lambda: None}, "wrap must take the configuration"),
        ({"config": {"momentum": bw.uniform(0, 1)}}, "distribution"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bw.verify(with_momentum, **options)
    assert notes("pids") == []


@pytest.mark.parametrize(("by", "code", "verdict"), [(0, 0, "exact"), (1, 1, "incomplete")])
def test_the_command_exits_with_0_only_if_the_function_is_exact(scripts, by, code, verdict):
    source = """
        def train(config):
            total = 0
            for step in bw.steps(5, state={}):
                total += config["by"]
                bw.report(total=total)
    """
    scripts.write(source, "job.py")
    line = f"-m budwood verify job:train -p by={by} --steps 2 --no-find-state --json"
    output = scripts.finish(scripts.start(*line.split()), code)
    assert json.loads(output)["verdict"] == verdict


def test_found_state_is_listed_and_a_start_time_is_noise(capsys):
    def train(config):
        weights = [1.0]
        velocity = 0.0
        began = time.time()
        for _ in bw.steps(5, weights=weights):
            velocity = 0.9 * velocity + weights[0]
            weights[0] -= 0.1 * velocity
            print(time.time() - began)
            bw.report(loss=weights[0])

    result = bw.verify(train)
    assert (result.verdict, result.found, result.noise) == ("exact", ("velocity",), ("began",))
    assert "velocity" in capsys.readouterr().out


def test_a_variable_that_differs_is_named_before_any_metric_shows_it():
    def train(config):
        seen = []
        stream = (number for number in range(10))
        for _ in bw.steps(5, seen=seen):
            seen.append(next(stream))
            bw.report(count=len(seen))

    result = bw.verify(train)
    assert (result.verdict, result.step, result.metric) == ("incomplete", 2, None)
    assert "seen" in result.variables
    assert "'stream' could not be saved" in result.reason
    assert len(result.warnings) == 1


def test_variables_that_differ_are_no_noise_if_there_is_no_metric():
    def train(config):
        weights = [0.0]
        for _ in bw.steps(5, weights=weights):
            weights[0] += random.SystemRandom().random()

    result = bw.verify(train)
    assert (result.verdict, result.variables) == ("not deterministic", ("weights",))


def test_a_generator_of_random_numbers_that_the_loop_makes_is_exact():
    def train(config):
        for step in bw.steps(5, state={}):
            if step == 0:
                rng = np.random.default_rng(1)
            bw.report(loss=rng.random())

    assert bw.verify(train)
