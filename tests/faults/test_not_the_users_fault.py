"""What goes wrong around a trial is not held against the trial, and does not hold the run up."""

import os
import signal
import threading

import pytest

import budwood as bw
from budwood.integrations import _tracker
from tests.helpers import first_time, statuses, wait_for


def test_a_killed_fork_server_fails_no_group(tune):
    """Rank 1 makes its socket only once the fork server is dead, and rank 0 is waiting for it."""

    def fn(config):
        if bw.context().world_rank == 1 and first_time(f"killed-{config['x']}"):
            fork_server = os.getppid()
            os.kill(fork_server, signal.SIGKILL)
            wait_for(lambda: os.getppid() != fork_server)
        for _ in range(config["x"] * 100):
            bw.barrier()
        return 0

    run = tune(fn, {"x": bw.grid([1, 2, 3])}, workers=2, cpus=0.25, parallel=1)
    assert statuses(run) == ["completed"] * 3


MANY_WORKERS = """
    import resource

    soft, hard = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    def fn(config):
        Path("begun", str(config["x"])).touch()
        while len(os.listdir("begun")) < 30:
            time.sleep(0.05)
        return 0

    os.mkdir("begun")
    run = bw.tune(fn, {"x": bw.grid(range(30))}, minimize="loss", parallel=30, quiet=True)
    print({trial.status for trial in run.trials})
"""


def test_the_limit_on_open_files_is_raised_for_many_workers(scripts):
    assert scripts.run(MANY_WORKERS, 64, 512) == "{'completed'}\n"


def test_too_low_a_hard_limit_on_open_files_is_refused_before_any_work(scripts):
    output = scripts.run(MANY_WORKERS, 64, 80, code=1)
    assert "may have only 80. Raise the hard limit (ulimit -Hn)" in output
    assert os.listdir("begun") == []


class Hanging(_tracker.Tracker):
    def __init__(self):
        super().__init__()
        self.is_back = threading.Event()
        self.steps = []

    def _write_status(self, trial, config):
        self.is_back.wait()

    def _write_metrics(self, trial, metrics, step, timestamp):
        self.steps.append(step)


def three_steps(config):
    yield from (3, 2, 1)


def test_a_tracker_that_hangs_holds_up_no_trial(tune, monkeypatch, capsys):
    monkeypatch.setattr(_tracker, "_PATIENCE", 0.1)
    tracker = Hanging()
    try:
        assert statuses(tune(three_steps, callbacks=[tracker])) == ["completed"]
    finally:
        tracker.is_back.set()
        wait_for(lambda: "budwood-tracker" not in [t.name for t in threading.enumerate()])
    assert "Hanging will lack some of this run: it has not answered" in capsys.readouterr().err


def test_a_tracker_that_comes_back_gets_everything_in_order(tune, capsys):
    class Mend(bw.Callback):
        def on_trial_finish(self, trial):
            tracker.is_back.set()

    tracker = Hanging()
    tune(three_steps, callbacks=[tracker, Mend()])
    assert tracker.steps == [1, 2, 3]
    assert capsys.readouterr().err == ""


def test_escape_codes_from_a_trial_do_not_reach_the_terminal(tune, capsys):
    title = "\x1b]0;title\x07\x9b2J"

    def fn(config):
        bw.report({title: 1}, loss=1)
        if config[title]:
            bw.stop(title)
        print(title)
        raise ValueError(title)

    tune(fn, {title: bw.grid([0, 1])}, quiet=False)
    with pytest.raises(bw.RunFailed) as failure:
        bw.train(fn, {title: 0})
    shown = "".join(capsys.readouterr()) + str(failure.value)
    assert shown.count(r"\x1b]0;title\x07\x9b2J") >= 5
    assert not set("\x1b\x07\x9b") & set(shown)


def test_a_fork_server_that_is_still_loading_dies_with_its_driver(scripts):
    name = scripts.write("""
        import threading

        class SlowToLoad:
            def __reduce__(self):
                return exec, ("import time; open('loading', 'w'); time.sleep(600)",)

        threading.Thread(target=time.sleep, args=[600], daemon=True).start()  # So it cannot fork.
        bw.train(lambda config, data: 0, args={"data": SlowToLoad()})
    """)
    driver = scripts.start(name)
    wait_for(lambda: os.path.exists("loading"))
    driver.kill()
    assert wait_for(lambda: not scripts.alive())
