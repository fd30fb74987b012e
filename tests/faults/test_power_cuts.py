"""After a power cut, the record and the checkpoints may each be behind the other."""

import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

import budwood as bw
from benchmarks.launch import ROOT
from budwood import files
from budwood.checkpoints.manifest import read_manifest
from budwood.core.outbox import Outbox
from budwood.core.retention.repair import repair
from budwood.core.trials.trial_state import TrialState
from budwood.layout import Layout
from budwood.protocol.goal import Goal
from budwood.protocol.records import Heritage, Position
from budwood.store import syncer
from budwood.store.writer import Store
from tests.helpers import (
    Scripts,
    checkpoints_on_disk,
    column,
    essence,
    note,
    notes,
    query,
    wait_for,
)

JOB = """
    from budwood.store import syncer
    from tests.faults.test_power_cuts import counting

    os.environ["TEST_DRIVER"] = str(os.getpid())
    syncer._LINGER_SECONDS = 1000
    bw.train(counting, {"die_at": 8}, path="job", checkpoint_every=0, seed=0)
"""


def counting(config):
    state = {"steps": 0}
    for step in bw.steps(10, state=state):
        if step == config["die_at"] and not os.path.exists("died"):
            Path("died").touch()
            os.kill(int(os.environ["TEST_DRIVER"]), signal.SIGKILL)
            signal.pause()
        state["steps"] += 1
        note("steps", step)
        bw.report(state)


@pytest.fixture(scope="module")
def folder_with_killed_job(tmp_path_factory):
    scripts = Scripts(tmp_path_factory.mktemp("killed-job"))
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    try:
        scripts.run(JOB, code=-signal.SIGKILL, env={"PYTHONPATH": path})
        wait_for(lambda: not scripts.alive())
    finally:
        scripts.end_all()
    return scripts.folder


@pytest.fixture
def killed_job(folder_with_killed_job):
    """A job whose driver was killed after 8 steps, before it had removed any checkpoint."""
    shutil.copytree(folder_with_killed_job, ".", dirs_exist_ok=True)
    assert len(checkpoints_on_disk("job")) == 8


def lose_contents(folder, how="cut short"):
    for file in Path(folder).iterdir():
        file.write_bytes(bytes(file.stat().st_size) if how == "zeros" else b"")


@pytest.mark.usefixtures("killed_job")
def test_a_job_goes_back_only_to_the_last_checkpoint_that_reached_the_disk(train, capsys):
    for number in (6, 7, 8):
        lose_contents(f"job/checkpoints/0-1-{number}")
    job = train(counting, {"die_at": 8}, path="job")
    assert column(job, "steps") == list(range(1, 11))
    assert "".join(notes("steps")) == "01234567" + "56789"
    assert "its checkpoint 0-1-8, of step 8, is damaged" in capsys.readouterr().err
    assert checkpoints_on_disk("job") == [job.checkpoint.path.name]


@pytest.mark.usefixtures("killed_job")
def test_an_io_error_that_hides_damage_costs_no_earlier_checkpoint(train):
    query("job", "UPDATE checkpoints SET is_synced = 0")
    manifest = Path("job/checkpoints/0-1-8/checkpoint.json")
    manifest.unlink()
    manifest.symlink_to(manifest.name)  # Reading a link to itself fails with ELOOP.
    with pytest.raises(bw.StorageError, match="Make the call again once it can be read"):
        train(counting, {"die_at": 8}, path="job")
    assert len(checkpoints_on_disk("job")) == 8

    manifest.unlink()
    train(counting, {"die_at": 8}, path="job")
    assert "".join(notes("steps")) == "01234567" + "789"


@pytest.mark.usefixtures("killed_job")
def test_an_io_error_that_hides_the_last_whole_checkpoint_does_not_cost_it(train):
    lose_contents("job/checkpoints/0-1-8")
    lose_contents("job/checkpoints/0-1-7")
    manifest = Path("job/checkpoints/0-1-6/checkpoint.json")
    intact = manifest.rename("intact.json")
    manifest.symlink_to(manifest.name)
    with pytest.raises(bw.StorageError, match="a trial may need this one"):
        train(counting, {"die_at": 8}, path="job")

    intact.replace(manifest)
    train(counting, {"die_at": 8}, path="job")
    assert "".join(notes("steps")) == "01234567" + "6789"


@pytest.mark.usefixtures("killed_job")
@pytest.mark.parametrize("parents_step", [8, 3])
def test_a_copy_that_lost_its_checkpoints_gets_back_the_origin_that_a_sibling_holds(parents_step):
    origin = read_manifest(Path("job/checkpoints/0-1-5")).record
    lost = replace(origin, id="2-1-1", position=Position(6))
    parent = replace(bw.load("job").trials[0]._record, step=parents_step, checkpoints=())
    heritage = Heritage("state", seed=1)
    sibling = replace(parent, id=1, parent=0, heritage=heritage, first_step=5, origin=origin)
    copy = replace(sibling, id=2, step=6, origin=None, checkpoints=(lost,))
    outbox = Outbox()
    trials = [TrialState.from_record(record, outbox) for record in (parent, sibling, copy)]

    with closing(Store(Layout(Path("job")))) as store:
        repair(trials, store.checkpoints.inspect(trials, Goal((), "best")), outbox)
    assert (trials[2].checkpoints, trials[2].origin) == ((), origin)


@pytest.mark.usefixtures("killed_job")
def test_what_a_killed_driver_had_let_go_of_is_removed_by_the_next(train, capsys):
    job = train(counting, {"die_at": 8}, path="job")
    assert "".join(notes("steps")) == "0123456789"
    assert checkpoints_on_disk("job") == [job.checkpoint.path.name]
    assert not os.path.exists("job/set-aside")
    assert capsys.readouterr().err == ""


def test_a_whole_checkpoint_that_the_record_does_not_know_is_set_aside(train, capsys):
    config = {"die_at": None}
    train(counting, config, max_steps=3, path="job")
    shutil.copy("job/record.sqlite", "older")
    newer = train(counting, config, total_steps=6, path="job").latest_checkpoint
    shutil.copy("older", "job/record.sqlite")
    Path("job/checkpoints/2026-12-24").mkdir()
    Path("job/checkpoints/2026-12-24/my-notes.txt").touch()
    Path("job/checkpoints/0-9-9.partial").mkdir()
    train(counting, config, path="job")
    aside = Path("job/set-aside", newer.path.name)
    assert str(aside) in capsys.readouterr().err
    assert column(train(counting, config, start_from=aside), "steps") == [7, 8, 9, 10]
    assert "2026-12-24" in checkpoints_on_disk("job")
    assert "0-9-9.partial" not in checkpoints_on_disk("job")


def test_a_checkpoint_is_removed_only_after_its_successor_and_the_record_are_synced(
    train, monkeypatch
):
    events = []
    remove = shutil.rmtree

    def noting_removal(path, **options):
        events.append(("remove", Path(path).name))
        remove(path, **options)

    monkeypatch.setattr(files, "sync_file", lambda path: events.append(("sync", path.name)))
    monkeypatch.setattr(shutil, "rmtree", noting_removal)
    monkeypatch.setattr(syncer, "_INTERVAL", 0)
    monkeypatch.setattr(syncer, "_LINGER_SECONDS", 0)
    train(counting, {"die_at": None}, checkpoint_every=0)
    synced = safe = 0
    removed = []
    for what, name in events:
        number = int(name[4:]) if name.startswith("0-1-") else None
        if what == "sync" and number:
            synced = number
        elif name == "record.sqlite-wal":
            safe = synced
        elif what == "remove" and number:
            assert number < safe
            removed.append(number)
    assert sorted(removed) == list(range(1, 10))


def test_nothing_is_removed_once_a_sync_has_failed(train, monkeypatch):
    def failing(folder):
        raise OSError("the disk has gone")

    monkeypatch.setattr(files, "sync_tree", failing)
    with pytest.raises(bw.StorageError, match="the disk has gone"):
        train(counting, {"die_at": None}, checkpoint_every=0, path="job")
    assert "0-1-1" in checkpoints_on_disk("job")


def dips(config):
    state = {"step": 0}
    for _ in bw.steps(4, state=state):
        state["step"] += 1
        bw.report(loss=config["x"] + abs(state["step"] - 2))


def breaks_and_returns(config):
    state = {"step": 0}
    for _ in bw.steps(9, state=state):
        state["step"] += 1
        if state["step"] == 2:
            break
    return config["x"]


def never_goes_on(config):
    for step in (1, 2, 3):
        bw.report(loss=config["x"] + abs(step - 2), checkpoint={"state": {"step": step}})


@pytest.mark.slow_except("dips-cut short")
@pytest.mark.parametrize("how", ["cut short", "zeros"])
@pytest.mark.parametrize("fn", [dips, breaks_and_returns, never_goes_on])
def test_the_best_trial_is_trained_again_if_its_checkpoint_did_not_survive(tune, capsys, fn, how):
    space = {"x": bw.grid([3, 1, 2])}
    before = tune(fn, space, path="run")
    for folder in Path("run/checkpoints").glob("1-*"):
        lose_contents(folder, how)
    after = tune(fn, space, path="run")
    assert essence(after) == essence(before)
    assert after.best.checkpoint.load() == {"state": {"step": 2}}
    assert "step 2 has no checkpoint, so it is trained again" in capsys.readouterr().err


def test_a_job_with_no_objective_gets_its_last_checkpoint_back(train):
    lose_contents(train(counting, {"die_at": None}, path="job").checkpoint)
    assert train(counting, {"die_at": None}, path="job").checkpoint.load()["state"]["steps"] == 10


def test_a_winner_that_cannot_be_trained_again_keeps_its_result(tune, capsys):
    def fn(config):
        assert os.path.exists("data"), "the data is gone"
        dips(config)

    Path("data").touch()
    before = tune(fn, {"x": 1}, path="run")
    shutil.rmtree("run/checkpoints")
    os.remove("data")
    after = tune(fn, {"x": 1}, path="run")
    assert essence(after) == essence(before)
    assert after.best.checkpoint is None
    assert "could not be trained again: AssertionError: the data" in capsys.readouterr().err
    Path("data").touch()
    assert tune(fn, {"x": 1}, path="run").best.checkpoint.step == 2


@pytest.mark.linux
def test_a_job_survives_real_power_cuts(scripts):
    """The file system is ext4 in a file, and is shut down with no flush."""
    output = scripts.run(
        """
        from contextlib import suppress
        from benchmarks.disk import Disk, NoDisk
        from budwood.system.processes import adopt_orphans
        from tests.helpers import column, trials_at, wait_for

        def fn(config):
            state = {"steps": 0}
            for _ in bw.steps(100_000, state=state):
                time.sleep(0.01)
                state["steps"] += 1
                bw.report(state)

        def train(**options):
            return bw.train(fn, path="disk/job", checkpoint_every=0, quiet=True, **options).best

        try:
            disk = Disk(".")
        except NoDisk as error:
            print("skip:", error)
            sys.exit()
        adopt_orphans()
        for attempt in (1, 2):
            if (driver := os.fork()) == 0:
                train()
            fifth = Path(f"disk/job/checkpoints/0-{attempt}-5")
            wait_for(fifth.exists)
            wait_for(lambda: not fifth.exists())  # So its successors are on the disk.
            os.kill(driver, signal.SIGKILL)
            os.waitpid(driver, 0)
            with suppress(ChildProcessError):  # The fork server has become a child of this process.
                while os.wait():
                    pass
            disk.cut_power()
        job = train(total_steps=trials_at("disk/job")[0].step + 3)
        assert column(job, "steps") == list(range(1, len(job.history) + 1))
        starts = [attempt.from_step for attempt in job._record.attempts]
        assert starts[1] > 5 and starts[2] > starts[1] + 5, starts
        """,
        env={"PYTHONPATH": str(ROOT)},
    )
    if output.startswith("skip:"):
        pytest.skip(output)
    assert "Traceback" not in output
