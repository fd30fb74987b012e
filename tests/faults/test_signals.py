import os
import random
import re
import signal
import tempfile
import time
from pathlib import Path

import pytest

import budwood as bw
from tests.helpers import WITHOUT_COMPILER, column, essence, notes, statuses, trials_at, wait_for
from tests.marks import needs_torch

COUNTING = """
    def fn(config):
        state = {"count": 0}
        for step in bw.steps(20, state=state):
            time.sleep(0 if os.path.exists("go") else 0.2)
            state["count"] += 1
            print(config["x"], step, file=open("steps", "a"), flush=True)
            bw.report(loss=step, count=state["count"])

    space = {"x": bw.grid([1, 2, 3])}
    options = {"backend": sys.argv[1], "parallel": 2 if sys.argv[1] == "local" else 1}
    bw.tune(fn, space, minimize="loss", path="run", **options)
"""


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, -2), (signal.SIGTERM, 143)])
def test_a_signal_saves_the_running_trials_at_their_next_step(scripts, backend, number, code):
    name = scripts.write(COUNTING)
    process = scripts.start(name, backend)
    wait_for(lambda: len(notes("steps")) >= 4)
    os.killpg(process.pid, number)  # To the whole group, as a terminal does.
    assert "make the same call again with path=" in scripts.finish(process, code)
    for trial in bw.load("run").trials:
        assert (trial.status, trial.reason) == ("paused", f"interrupted by {number.name}")
        assert trial.latest_checkpoint.step == len(trial.history)
    Path("go").touch()
    scripts.finish(scripts.start(name, backend))
    assert [column(trial, "count") for trial in bw.load("run").trials] == [list(range(1, 21))] * 3
    assert len(notes("steps")) == 60


def test_sigterm_to_every_process_at_once_loses_no_step(scripts):
    name = scripts.write(COUNTING)
    process = scripts.start(name, "local")
    wait_for(lambda: len(notes("steps")) >= 4)
    for member in scripts.alive():
        member.terminate()
    scripts.finish(process, 143)
    Path("go").touch()
    scripts.finish(scripts.start(name, "local"))
    assert len(notes("steps")) == 60


def test_a_second_ctrl_c_ends_it_at_once(scripts, backend):
    name = scripts.write("""
        def fn(config):
            Path("started").touch()
            while True:
                time.sleep(0.01)

        bw.tune(fn, minimize="loss", path="run", grace=1000, backend=sys.argv[1])
    """)
    process = scripts.start(name, backend)
    wait_for(Path("started").exists)
    process.send_signal(signal.SIGINT)
    assert "Saving" in process.stderr.readline() + process.stderr.readline()
    time.sleep(0.15)  # Sooner, it would be an echo of the first.
    process.send_signal(signal.SIGINT)
    assert "make the same call again" in scripts.finish(process, -2)
    assert (statuses(bw.load("run")), scripts.alive()) == (["pending"], [])


@pytest.fixture
def short_folder():
    """The path of a socket file may have only about a hundred characters."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def shared_memory_of(processes):
    """Returns the files in /dev/shm that the processes use. Other programs have files there too."""
    paths = set()
    for process in processes:
        paths |= {Path(file.path) for file in (*process.memory_maps(), *process.open_files())}
    return [path for path in paths if path.is_relative_to("/dev/shm")]


@pytest.mark.slow_except("SIGKILL")
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL", "SIGKILL with the fork server"])
@needs_torch
@pytest.mark.linux
def test_nothing_outlives_the_driver(scripts, short_folder, monkeypatch, how):
    monkeypatch.setenv("TMPDIR", str(short_folder))
    name = scripts.write("""
        import subprocess
        from torch.utils.data import DataLoader

        def fn(config):
            subprocess.Popen(["sleep", "600"], start_new_session=sys.argv[1] == "hide")
            for _ in bw.steps(10**6, state={}):
                # The loaders must be idle, as torch names a batch's shared memory for a moment.
                loader = DataLoader(range(4), num_workers=2, persistent_workers=True)
                batches = list(loader)
                print(os.getppid(), file=open(f"loading{config['x']}", "a"), flush=True)
                time.sleep(600)

        bw.tune(fn, {"x": bw.grid([1, 2])}, minimize="loss", parallel=2, grace=0.2, path="run")
    """)
    process = scripts.start(name, "stay" if "fork server" in how else "hide", env=WITHOUT_COMPILER)
    wait_for(lambda: notes("loading1") and notes("loading2"))
    assert len(scripts.alive()) >= 1 + 1 + 2 * 4
    assert any(path.is_socket() for path in short_folder.rglob("*"))
    shared_memory = shared_memory_of(scripts.alive())
    assert shared_memory
    if "fork server" in how:
        os.kill(int(notes("loading1")[0]), signal.SIGSTOP)
    process.send_signal(signal.Signals[how.split()[0]])
    if "fork server" in how:
        os.kill(int(notes("loading1")[0]), signal.SIGKILL)
    process.wait()
    wait_for(lambda: not scripts.alive())
    if "fork server" not in how:  # With both gone at once, nobody is left to remove a file.
        assert not [path for path in short_folder.rglob("*") if path.is_socket()]
        assert not list(short_folder.glob("budwood*"))
    assert not [path for path in shared_memory if path.exists()]
    assert not {"running", "failed"} & set(statuses(bw.load("run")))


SEARCH = """
    import random

    def fn(config):
        state = {"loss": 3.0}
        depth = bw.suggest("depth", bw.integer(1, 3))
        for step in bw.steps(9, state=state):
            time.sleep(float(sys.argv[2]) * random.SystemRandom().random())
            state["loss"] += random.random() - config["x"] * depth
            assert config["x"] < 0.9 or step < 2
            bw.report(state)

    class Announcer(bw.Callback):
        def on_trial_finish(self, trial):
            print("trial", trial.id, trial.status, flush=True)

        on_trial_fail = on_trial_finish

    options = {"scheduler": bw.ASHA(), "parallel": 2, "seed": 1, "ordered": sys.argv[3] == "True"}
    options["callbacks"] = [Announcer()]
    bw.tune(fn, {"x": bw.uniform(0, 1)}, minimize="loss", trials=40, path=sys.argv[1], **options)
"""


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("ordered", [False, True])
def test_a_driver_killed_at_random_moments_loses_no_finished_trial(scripts, ordered):
    """With `ordered`, the outcome is that of an unbroken run."""
    name, rng, announced = scripts.write(SEARCH), random.Random(0), {}
    ending = re.compile(r"^trial (\d+) (completed|stopped|failed)", re.M)
    for number in range(10):
        process = scripts.start(name, "run", 0.03, ordered)
        output = process.stdout.readline()
        while number == 0 and not ending.search(output):  # A busy machine needs long for this.
            line = process.stdout.readline()
            assert line, output
            output += line
        time.sleep(rng.uniform(0, 0.3))
        process.kill()
        announced |= ending.findall(output + process.stdout.read())
        process.wait()
        trials = trials_at("run")
        assert "running" not in [trial.status for trial in trials]
        assert {number: trials[int(number)].status for number in announced} == announced
    assert announced
    scripts.finish(scripts.start(name, "run", 0, ordered))
    run = bw.load("run")
    assert {number: run.trials[int(number)].status for number in announced} == announced
    assert len(run.trials) == 40
    for trial in run.trials:
        assert column(trial, "step") == list(range(1, len(trial.history) + 1))
    assert run.best.checkpoint.load()["state"]["loss"] == run.best.score
    if ordered:
        scripts.finish(scripts.start(name, "unbroken", 0, ordered))
        assert essence(run) == essence(bw.load("unbroken"))


HELD_IN_A_STEP = """
import signal
from budwood.driver import signals
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
signals._DUPLICATE_WITHIN = 60  # A busy machine may hold an echo back for any time.

def train(config):
    for step in bw.steps(10**6, state={"a": 1}):
        if step == 2:
            Path("held").touch()
            while not os.path.exists("go"):
                time.sleep(0.01)

bw.train(train, path="run")
"""


@pytest.mark.parametrize(
    ("signals", "code"), [([signal.SIGINT] * 2, -signal.SIGINT), ([signal.SIGHUP], 129)]
)
def test_an_echoed_ctrl_c_and_a_hangup_save_too(scripts, signals, code):
    process = scripts.start(scripts.write(HELD_IN_A_STEP))
    wait_for(Path("held").exists)
    first, *echoes = signals
    process.send_signal(first)
    assert "Saving" in process.stderr.readline() + process.stderr.readline()
    for echo in echoes:
        process.send_signal(echo)
    Path("go").touch()
    assert "interrupted. To continue" in scripts.finish(process, code)
    job = bw.load("run").best
    assert job.latest_checkpoint.step == len(job.history) >= 2


STEADY = """
def train(config):
    for step in bw.steps(8, state={"a": 1}):
        time.sleep(0.05)
        Path(f"step-{step + 1}").touch()
        while step == 1 and not os.path.exists("go"):
            time.sleep(0.01)

bw.train(train, path="run", timeout=3)
"""


def test_time_in_which_the_driver_is_suspended_is_not_the_trials(scripts):
    process = scripts.start(scripts.write(STEADY))
    wait_for(Path("step-1").exists)
    process.send_signal(signal.SIGSTOP)
    Path("go").touch()
    time.sleep(3.5)
    process.send_signal(signal.SIGCONT)
    assert "The job finished" in scripts.finish(process)
