"""A record that cannot be trusted is refused, and every file stays as it is."""

import os
import signal
from pathlib import Path

import pytest

import budwood as bw
from benchmarks.launch import ROOT
from budwood.system import file_systems
from tests.helpers import checkpoints_on_disk, query, wait_for

SPACE = {"x": bw.grid(range(25))}


def saves(config):
    for _ in bw.steps(2, state={}):
        bw.report(loss=config["x"])


def blank_a_page():
    [[page]] = query("run", "SELECT rootpage FROM sqlite_master WHERE name = 'reports'")
    with open("run/record.sqlite", "r+b") as file:
        file.seek((page - 1) * 2048)
        file.write(bytes(2048))


@pytest.mark.parametrize(
    ("harm", "condition"),
    [
        (lambda: os.truncate("run/record.sqlite", 0), "empty"),
        (lambda: os.truncate("run/record.sqlite", 5000), "damaged"),
        (lambda: os.remove("run/record.sqlite"), "missing"),
        (lambda: Path("run/record.sqlite").write_bytes(bytes(9999)), "damaged"),
        (blank_a_page, "damaged"),
        (lambda: query("run", "UPDATE trials SET body = '{' WHERE id = 3"), "damaged"),
    ],
)
def test_a_damaged_or_empty_record_is_refused_with_advice(tune, harm, condition):
    tune(saves, SPACE, path="run")
    before = checkpoints_on_disk("run")
    harm()
    for call in (lambda: bw.load("run"), lambda: tune(saves, SPACE, path="run")):
        with pytest.raises(bw.StorageError, match=f"is {condition}.*Put back a copy.*start_from"):
            call()
    assert checkpoints_on_disk("run") == before != []


@pytest.mark.parametrize("lost", ["record.sqlite-wal", "record.sqlite"])
def test_a_killed_run_that_has_lost_a_file_of_its_record_goes_on_once_that_is_back(
    scripts, tune, lost
):
    source = """
        from tests.store.test_damaged_record import SPACE, saves

        class Die(bw.Callback):
            def on_trial_finish(self, trial):
                if trial.id >= 5:
                    os.kill(os.getpid(), signal.SIGKILL)

        bw.tune(saves, SPACE, minimize="loss", scheduler=None, path="run", callbacks=[Die()])
    """
    scripts.run(source, code=-signal.SIGKILL, env={"PYTHONPATH": str(ROOT)})
    wait_for(lambda: not scripts.alive())
    before = checkpoints_on_disk("run")
    backup = Path("run", lost).read_bytes()
    os.truncate(Path("run", lost), 0)
    for call in (lambda: bw.load("run"), lambda: tune(saves, SPACE, path="run")):
        with pytest.raises(bw.StorageError, match="is empty, although the run has checkpoints"):
            call()
    assert checkpoints_on_disk("run") == before
    Path("run", lost).write_bytes(backup)
    assert len(bw.load("run").trials) > 5
    assert len(tune(saves, SPACE, path="run").trials) == 25


@pytest.mark.parametrize(
    ("kind", "has_log"),
    [("ext4", True), ("nfs4", False), ("virtiofs", False), ("never heard of", False)],
)
def test_only_a_file_system_known_to_be_local_gets_a_write_ahead_log(
    tune, monkeypatch, kind, has_log
):
    def fn(config):
        return {"loss": len(bw.load("run").trials), "log": os.path.exists("run/record.sqlite-wal")}

    monkeypatch.setattr(file_systems, "type_of", lambda path: kind)
    tune(fn, path="run")
    assert bw.load("run").best.history[0]["log"] == has_log


@pytest.mark.linux
def test_the_file_system_of_a_path_is_found():
    assert file_systems.type_of(Path("/proc/self/nothing")) == "proc"
