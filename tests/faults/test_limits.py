import ctypes
import os
import signal
import subprocess
import time

import psutil
import pytest

import budwood as bw
from budwood import limits
from tests.helpers import PauseEveryStep, note, notes, statuses

THREE = {"x": bw.grid([0, 1, 2])}


def deaf_loop():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        try:  # noqa: SIM105
            time.sleep(60)  # the endless loop
        except BaseException:
            pass


def native_hang():
    lock = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(lock)  # the endless loop


def test_a_hung_trial_is_killed_with_its_stack_and_its_children(tune):
    """The two kinds of hang share a run, so that their time limits pass at the same time."""
    hangs = {0: deaf_loop, 1: native_hang}

    def fn(config):
        if config["x"] in hangs:
            note("children", subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
            hangs[config["x"]]()
        return 1

    run = tune(fn, {"x": bw.grid(range(4))}, timeout=2, parallel=3)
    assert statuses(run) == ["failed", "failed", "completed", "completed"]
    for trial in run.trials[:2]:
        assert trial.reason == "timed out after 2 s (timeout)"
        assert "# the endless loop" in trial.error
    assert [psutil.pid_exists(int(pid)) for pid in notes("children")] == [False, False]


def test_a_trial_is_asked_first_so_its_clean_up_runs(train):
    def fn(config):
        try:
            for step in bw.steps(9):
                time.sleep(0.2 if step < 7 else 60)
        finally:
            note("cleaned", 1)

    with pytest.raises(bw.RunFailed, match=r"no step ended for 1 s \(step_timeout\)") as failure:
        train(fn, step_timeout=1)
    assert (len(failure.value.run.best.history), notes("cleaned")) == (7, ["1"])


def test_the_timeout_adds_up_over_pauses(train):
    def fn(config):
        for _ in bw.steps(100, state={}):
            time.sleep(0.1)
            bw.report(loss=1)

    with pytest.raises(bw.RunFailed, match="timed out") as failure:
        train(fn, minimize="loss", scheduler=PauseEveryStep(), timeout=1)
    assert len(failure.value.run.best.history) <= 10


HOG = """
    import subprocess

    hog = "import time; data = b'x' * 300_000_000; time.sleep(60)"

    def fn(config):
        if config["x"] == 1 and sys.argv[1] == "child":
            subprocess.run([sys.executable, "-c", hog])
        elif config["x"] == 1:
            exec(hog)
        time.sleep(0.3)
        return 0

    bw.tune(fn, {"x": bw.grid([0, 1, 2])}, minimize="loss", memory="0.2GB", path="run")
"""


@pytest.mark.parametrize(
    ("where", "line"), [("worker", "exec(hog)"), ("child", "subprocess.run([sys.executable")]
)
def test_the_memory_cap_counts_the_whole_tree(scripts, where, line):
    """The driver is a script, because a fork of the tests' large process would need a high cap."""
    scripts.run(HOG, where)
    run = bw.load("run")
    assert statuses(run) == ["completed", "failed", "completed"]
    assert "over memory=200 MB" in run.trials[1].reason
    assert line in run.trials[1].error


@pytest.mark.linux  # A worker that is a new interpreter may take that second to start.
def test_seconds_ends_a_run_whose_trial_hangs(tune):
    run = tune(lambda config: deaf_loop() if config["x"] else 0, THREE, seconds=1, grace=0.1)
    assert (run.reason, statuses(run)[:2]) == ("the run's time is up", ["completed", "pending"])


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (nested(40), "nested 32 levels deep at most"),
        ({"data": list(range(200_000))}, "100,000 values at most"),
        ({"text": "x" * 2_000_000}, "over the limit of 1,000,000"),
        ({"text": bw.choice(["", "x" * 2_000_000])}, "over the limit of 1,000,000"),
    ],
)
def test_an_oversized_space_is_refused(tune, space, message):
    with pytest.raises(ValueError, match=message):
        tune(lambda config: 0, space)


def test_a_space_that_holds_itself_is_refused(tune):
    space = {}
    space["self"] = [space]
    with pytest.raises(ValueError, match="nested"):
        tune(lambda config: 0, space)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({f"m{index}": 0 for index in range(10_001)}, "10,000 metrics at most"),
        ({"m" * 2000: 0}, "1,000 characters at most"),
        ({"text": "x" * 20_000}, "the limit is 10,000"),
        (nested(40), "nested 32 levels"),
    ],
)
def test_an_oversized_report_fails_its_trial(train, metrics, message):
    with pytest.raises(bw.RunFailed, match=message):
        train(lambda config: metrics)


def test_a_report_at_the_limit_arrives_whole(train):
    metrics = {f"m{index}": index for index in range(limits.METRICS_PER_REPORT)}
    assert train(lambda config: metrics).history[0].items() >= metrics.items()


def test_a_log_is_cut_while_it_grows(train):
    def fn(config):
        print("first")
        os.write(1, b"x" * (limits.LOG_BYTES + 1))
        while os.fstat(1).st_size > limits.LOG_BYTES:
            time.sleep(0.01)
        time.sleep(0.1)
        print("last")

    log = train(fn, timeout=60).log
    assert (log[:5], log[-5:]) == ("first", "last\n")
    assert "Budwood cut this log" in log
    assert len(log) < 3_000_000
