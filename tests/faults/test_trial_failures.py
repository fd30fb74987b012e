import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import budwood as bw
from tests.helpers import (
    checkpoints_on_disk,
    column,
    first_time,
    note,
    notes,
    query,
    statuses,
    wait_for,
)

THREE = {"x": bw.grid([0, 1, 2])}


def kill_self(number=signal.SIGKILL):
    os.kill(os.getpid(), number)
    time.sleep(60)


@pytest.mark.parametrize(
    ("mishap", "cause", "line"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero", "1 / 0"),
        (lambda: sys.exit(3), "the function called sys.exit(3)", "sys.exit(3)"),
        (lambda: sys.exit(), "the function called sys.exit(None)", "sys.exit()"),
        (lambda: ctypes.string_at(0), "crashed with SIGSEGV", "ctypes.string_at(0)"),
        (lambda: os.abort(), "crashed with SIGABRT", "os.abort()"),
        (lambda: os._exit(0), "exited with status 0", ""),
        (kill_self, "killed by SIGKILL", ""),
    ],
)
def test_a_trial_fails_alone_with_its_cause_its_line_and_its_log(tune, mishap, cause, line):
    def fn(config):
        if config["x"] == 1:
            print("last words")
            mishap()
        return config["x"]

    run = tune(fn, THREE, parallel=1)
    assert statuses(run) == ["completed", "failed", "completed"]
    failed = bw.load(run.path).trials[1]
    assert cause in failed.reason
    assert line in failed.error
    assert "The end of its log:\n  last words" in failed.error
    assert "src/budwood" not in failed.error
    assert "pytest/" not in failed.error.replace("pytest-", "")


def test_after_crashes_as_many_trials_as_before_keep_running(tune):

    def fn(config):
        if config["x"] < 2:
            kill_self([signal.SIGKILL, signal.SIGABRT][config["x"]])
        note("running", config["x"])
        wait_for(lambda: len(notes("running")) == 2, seconds=20)
        return 0

    run = tune(fn, {"x": bw.grid(range(4))}, parallel=2)
    assert statuses(run) == ["failed", "failed", "completed", "completed"]
    assert "SIGKILL" in run.trials[0].reason
    assert "SIGABRT" in run.trials[1].reason


def leave_a_thread():
    threading.Thread(target=time.sleep, args=(60,)).start()
    raise ValueError


def leave_a_child():
    note("child", subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
    raise ValueError


@pytest.mark.parametrize(
    ("mishap", "workers"),
    [
        (lambda: 1 / 0, 1),
        (sys.exit, 2),
        (lambda: bytes(10**18), 2),
        (leave_a_thread, 2),
        (leave_a_child, 2),
    ],
)
def test_clean_up_runs_and_a_worker_in_doubt_is_replaced(tune, mishap, workers):
    def fn(config):
        try:
            return (
                mishap()
                if config["x"] == 1
                else sum(psutil.pid_exists(int(p)) for p in notes("child"))
            )
        finally:
            note("cleaned", os.getpid())

    run = tune(fn, THREE, parallel=1)
    assert (len(notes("cleaned")), len(set(notes("cleaned")))) == (3, workers)
    assert run.trials[2].score == 0


class KillsWhenSaved:
    """The checkpoint is half written by the time that this is pickled."""

    def __reduce__(self):
        if first_time("killed"):
            assert any(name.endswith(".partial") for name in checkpoints_on_disk("run"))
            kill_self()
        return int, ()


def test_a_worker_killed_while_writing_a_checkpoint_goes_on_from_the_one_before(tune):

    def fn(config):
        done = (bw.last_checkpoint() or {"done": 0})["done"]
        note("started from", done)
        for step in range(done + 1, 6):
            bw.report(loss=step, checkpoint={"done": step, "bomb": step == 3 and KillsWhenSaved()})

    trial = tune(fn, path="run").best
    assert notes("started from") == ["0", "2"]
    assert column(trial, "loss") == [1, 2, 3, 4, 5]
    assert not any(name.endswith(".partial") for name in checkpoints_on_disk("run"))


def counting(config):
    state = {"count": 0}
    for step in bw.steps(6, state=state):
        state["count"] += 1
        note("steps", step)
        bw.report(loss=abs(step - 1), count=state["count"])
        if step == 4 and first_time("struck"):
            config["mishap"]()


def test_a_lost_worker_goes_on_from_the_last_checkpoint(train, capsys):
    job = train(counting, {"mishap": kill_self}, minimize="loss", path="run")
    assert column(job, "count") == [1, 2, 3, 4, 5, 6]
    assert "".join(notes("steps")) == "01234" + "2345"
    assert query("run", "SELECT attempt, step FROM reports WHERE superseded") == [(1, 3), (1, 4)]
    assert "it resumes from step 2" in capsys.readouterr().err


def test_sigterm_to_a_worker_saves_its_step_first(train):
    job = train(counting, {"mishap": lambda: os.kill(os.getpid(), signal.SIGTERM)})
    assert "".join(notes("steps")) == "012345"
    assert len(set(column(job, "pid"))) == 2


def test_a_killed_fork_server_is_replaced(tune):
    def fn(config):
        if config["x"] == 1 and first_time("killed"):
            note("child", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
        return config["x"]

    assert statuses(tune(fn, THREE, parallel=2)) == ["completed"] * 3
    wait_for(lambda: not psutil.pid_exists(int(notes("child")[0])))


def test_restarts_are_limited_unless_the_trial_gets_on(train):
    def stuck(config):
        note("attempts", 1)
        kill_self()

    def advancing(config):
        for step in bw.steps(5, state={}):
            if step and first_time(f"step{step}"):
                kill_self()

    with pytest.raises(bw.RunFailed, match=r"SIGKILL.*\(3 times"):
        train(stuck, restarts=2)
    assert len(notes("attempts")) == 3
    assert train(advancing, restarts=1, checkpoint_every=0).status == "completed"


def test_an_exception_is_retried_only_on_request(train):
    config = {"mishap": lambda: 1 / 0}
    with pytest.raises(bw.RunFailed, match="ZeroDivisionError"):
        train(counting, config)
    os.remove("struck")
    assert column(train(counting, config, retries=1), "count") == [1, 2, 3, 4, 5, 6]


def test_code_after_the_loop_that_needs_its_variables_survives_a_kill(train):
    def fn(config):
        for step in bw.steps(3, state={}):
            last = step
        if first_time("killed"):
            kill_self()
        return last

    job = train(fn, minimize="loss", checkpoint_every=0)
    assert (job.score, column(job, "step")) == (2, [1, 2, 3])


def test_failed_trials_can_be_run_again_after_a_fix(tune):
    def fn(config):
        state = {"count": 0}
        for step in bw.steps(3, state=state):
            assert os.path.exists("fixed") or config["x"] != 1 or step < 2
            state["count"] += 1
            note("steps", config["x"])
            bw.report(loss=-state["count"])

    assert statuses(tune(fn, THREE, path="run"))[1] == "failed"
    Path("fixed").touch()
    assert statuses(tune(fn, THREE, path="run"))[1] == "failed"
    mended = tune(fn, THREE, path="run", retry_failed=True).trials[1]
    assert (mended.status, mended.error, column(mended, "loss")) == (
        "completed",
        None,
        [-1, -2, -3],
    )
    assert len(notes("steps")) == 9
