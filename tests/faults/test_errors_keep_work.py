"""Neither an exception in the user's code nor an I/O error ever costs a checkpoint."""

import errno
import os
import resource
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from budwood.checkpoints import manifest, writer
from tests.helpers import checkpoints_on_disk, column, first_time, note, notes, statuses


def fail_if(name):
    if os.path.exists(name):
        raise NameError(name)


def in_epochs(config):
    fail_if("typo-at-the-top")
    weights = np.zeros(1)
    for epoch in bw.steps(6, weights=weights):
        bw.report(begun=epoch)
        fail_if("typo-above-the-batches")
        for batch in bw.batches(np.arange(8), batch_size=2):
            if batch.index == 18:
                fail_if("crash")
            weights += len(batch.data) / 2
            note("batches", batch.index)
        bw.report(loss=-weights[0])


def state_of(path):
    job = bw.load(path).best
    return job.latest_checkpoint, column(job, "loss")[:4], checkpoints_on_disk(path)


@pytest.mark.slow_except("local-typo-at-the-top", "inline-typo-above-the-batches")
@pytest.mark.parametrize("typo", ["typo-at-the-top", "typo-above-the-batches"])
def test_a_typo_in_the_fix_of_a_crash_loses_nothing(train, backend, typo):
    options = {"path": "job", "checkpoint_every": 0, "backend": backend}
    Path("crash").touch()
    with pytest.raises(bw.RunFailed, match="crash"):
        train(in_epochs, **options)
    after_the_crash = state_of("job")
    os.rename("crash", typo)
    for _ in range(2):
        with pytest.raises(bw.RunFailed, match=f"the job failed: NameError: {typo}"):
            train(in_epochs, **options)
        assert state_of("job") == after_the_crash
    os.remove(typo)
    assert column(train(in_epochs, **options), "loss") == [-4, -8, -12, -16, -20, -24]
    assert notes("batches") == [str(index) for index in range(24)]


def test_a_failed_trial_also_keeps_the_end_of_a_step(train):
    Path("crash").touch()
    with pytest.raises(bw.RunFailed):
        train(in_epochs, path="job", checkpoint_every=0)
    folders = Path("job/checkpoints").iterdir()
    weights = [bw.Checkpoint(folder, 4).load()["weights"][0] for folder in folders]
    assert sorted(weights) == [16, 18]


def exports(config):
    weights = np.zeros(1)
    for step in bw.steps(config["steps"], weights=weights):
        if step == 2:
            fail_if("crash")
        weights += 1
        loss = 1 / weights[0]
        note("steps", step)
    fail_if("no-folder")
    return loss


@pytest.mark.parametrize(("find_state", "redone"), [(True, []), (False, ["49"])])
def test_a_failed_export_after_the_loop_costs_at_most_one_step(train, find_state, redone):
    Path("no-folder").touch()
    with pytest.raises(bw.RunFailed, match="no-folder"):
        train(exports, {"steps": 50}, path="job", find_state=find_state)
    os.remove("no-folder")
    job = train(exports, {"steps": 50}, path="job", find_state=find_state)
    assert job.history[-1]["result"] == 1 / 50
    assert notes("steps") == [*map(str, range(50)), *redone]


def test_a_skipped_checkpoint_stays_until_the_trial_has_got_as_far_again(tune):
    options = {"path": "run", "retry_failed": True, "find_state": False}
    Path("no-folder").touch()
    with pytest.raises(bw.RunFailed) as failure:
        tune(exports, {"steps": 5}, **options)
    last = failure.value.run.trials[0].latest_checkpoint
    os.rename("no-folder", "crash")
    with pytest.raises(bw.RunFailed, match="crash"):
        tune(exports, {"steps": 5}, **options)
    assert last.load()["weights"] == [5]
    os.remove("crash")
    assert tune(exports, {"steps": 5}, **options).best.score == 1 / 5
    assert not last.path.exists()


def test_a_typo_costs_no_trial_of_a_search_its_checkpoint(tune):
    def fn(config):
        state = {"steps": 0}
        for step in bw.steps(4, state=state):
            if step == 2:
                fail_if("typo")
            state["steps"] += 1
            note("steps", step)
            bw.report(loss=config["x"])

    options = {"path": "run", "keep_checkpoints": 1, "checkpoint_every": 0, "retry_failed": True}
    space = {"x": bw.grid(range(8))}
    Path("typo").touch()
    with pytest.raises(bw.RunFailed):
        tune(fn, space, **options)
    os.remove("typo")
    assert statuses(tune(fn, space, **options)) == ["completed"] * 8
    assert len(notes("steps")) == 8 * 4


def test_a_trial_that_cannot_go_on_from_its_checkpoint_keeps_it_through_a_typo(train):
    def fn(config):
        fail_if("typo")
        bw.report(loss=1, checkpoint={"model": "hours of work"})
        raise RuntimeError("out of memory")

    for message in ("out of memory", "typo"):
        with pytest.raises(bw.RunFailed, match=message) as failure:
            train(fn, path="job")
        assert failure.value.run.best.checkpoint.load() == {"model": "hours of work"}
        Path("typo").touch()


def counting(config, above=lambda: None):
    held = above()
    state = {"steps": 0}
    try:
        for step in bw.steps(6, state=state):
            state["steps"] += 1
            note("steps", step)
            bw.report(state)
    finally:
        for descriptor in held or ():
            os.close(descriptor)


def use_up_the_open_files_once():
    held = []
    if first_time("leaked"):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        with pytest.raises(OSError, match="Too many open files"):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
    return held


def test_a_checkpoint_is_read_again_after_too_many_open_files(train, capsys):
    train(counting, max_steps=4, path="job")
    job = train(counting, args={"above": use_up_the_open_files_once}, path="job")
    assert column(job, "steps") == [1, 2, 3, 4, 5, 6]
    assert notes("steps") == list("012345")
    assert "Too many open files" in capsys.readouterr().err


def make_stale(monkeypatch, names):
    measure = manifest.measure

    def stale(folder, name):
        if folder.name in names:
            raise OSError(errno.ESTALE, "Stale file handle")
        return measure(folder, name)

    monkeypatch.setattr(manifest, "measure", stale)


def test_a_checkpoint_that_stays_unreadable_gives_way_to_the_one_before(train, monkeypatch):
    options = {"path": "job", "checkpoint_every": 0, "backend": "inline"}
    job = train(counting, total_steps=4, **options)
    make_stale(monkeypatch, [job.latest_checkpoint.path.name])
    assert column(train(counting, **options), "steps") == [1, 2, 3, 4, 5, 6]
    assert notes("steps") == list("0123345")


def test_a_run_whose_checkpoints_cannot_be_read_ends_and_keeps_them(train, monkeypatch):
    options = {"path": "job", "checkpoint_every": 0, "backend": "inline"}
    train(counting, total_steps=4, **options)
    before = checkpoints_on_disk("job")
    with monkeypatch.context() as patch:
        make_stale(patch, before)
        with pytest.raises(bw.StorageError, match=r"Stale file handle.*checkpoint is kept"):
            train(counting, **options)
    assert checkpoints_on_disk("job") == before
    assert statuses(bw.load("job")) == ["paused"]
    train(counting, **options)
    assert notes("steps") == list("012345")


@pytest.mark.parametrize("error", [OSError(errno.ESTALE, "Stale file handle"), MemoryError("full")])
def test_a_failed_background_save_is_reported_and_fails_no_trial(train, error):
    def fn(config):
        def fail(*arguments):
            raise error

        if first_time("broken"):
            writer.CheckpointWriter.commit = fail
        weights = np.zeros(2_000_000)
        for _ in bw.steps(3, weights=weights):
            weights += 1
            bw.report(loss=-weights[0])

    options = {"path": "job", "checkpoint_every": 0}
    with pytest.raises(bw.StorageError, match=f"in the background: {type(error).__name__}"):
        train(fn, **options)
    assert statuses(bw.load("job")) == ["paused"]
    assert column(train(fn, **options), "loss") == [-1, -2, -3]


def test_a_population_goes_on_from_where_it_stood_after_a_typo_is_mended(tune):
    def mended(config):
        state = {"steps": 0}
        for _ in bw.steps(8, state=state):
            state["steps"] += 1
            note("steps", state["steps"])
            bw.report(loss=config["x"] / state["steps"])

    def with_a_typo(config):
        for _ in bw.steps(8, state={"steps": 0}):
            raise NameError("typo")

    pbt = bw.PBT(population=4, interval=2, synchronous=True)
    options = {"scheduler": pbt, "parallel": 1, "path": "run"}
    space = {"x": bw.uniform(1, 2)}
    tune(mended, space, total_steps=16, **options)
    with pytest.raises(bw.RunFailed, match="typo"):
        tune(with_a_typo, space, **options)
    run = tune(mended, space, **options)
    assert statuses(run).count("completed") == 4
    assert sorted(notes("steps")[16:]) == sorted("5678" * 4)


def test_a_typo_costs_a_loop_with_state_by_hand_nothing(train):
    def fn(config):
        state = bw.last_checkpoint() or {"step": 0}
        if state["step"] == 0:
            bw.report(step=0, parameters=10)
        while state["step"] < 6:
            if os.path.exists("typo"):
                raise UnboundLocalError("typo")
            state = {"step": state["step"] + 1}
            note("steps", state["step"])
            bw.report(loss=1 / state["step"], checkpoint=state)

    train(fn, total_steps=4, path="job")
    Path("typo").touch()
    with pytest.raises(bw.RunFailed, match="typo"):
        train(fn, path="job")
    os.remove("typo")
    assert column(train(fn, path="job"), "step") == list(range(7))
    assert notes("steps") == list("123456")


def test_checkpoints_on_storage_that_is_not_mounted_are_not_taken_for_lost(train):
    train(counting, max_steps=4, path="job")
    os.rename("job/checkpoints", "unmounted")
    os.symlink("../mounted", "job/checkpoints")
    with pytest.raises(bw.StorageError, match="mount that storage"):
        train(counting, path="job")
    os.rename("unmounted", "mounted")
    train(counting, path="job")
    assert notes("steps") == list("012345")
