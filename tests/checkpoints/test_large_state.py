"""Large state: restoring it in place, saving only what changed, and bounding the wait for saves."""

import os
import random
import signal
import time
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch._dynamo  # The fork server of each run would otherwise spend seconds on this import.

import budwood as bw
from budwood.torch import backward
from budwood.trial.checkpointing import policy, storage
from tests.helpers import PauseEveryStep, column, essence, first_time, note, notes

LARGE = 1_500_000
"""Numbers of 8 bytes: enough for a checkpoint that is saved in the background."""


def resident_megabytes(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


@pytest.mark.linux
def test_a_restore_needs_no_second_copy_of_the_state(train):
    def fn(config):
        model = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000) for _ in range(4)))
        state = {"rows": np.ones((4000, 2000)), "columns": [np.ones((2000, 4000)).T]}
        before = resident_megabytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        for _ in bw.steps(2, model=model, state=state):
            growth = resident_megabytes("VmHWM") - before
            for array in (state["rows"], state["columns"][0], model[3].weight.data):
                array[-1, 0] += 1
            total = state["rows"][-1, 0] + state["columns"][0][-1, 0] + model[3].weight[-1, 0]
            bw.report(growth=growth, total=total)

    train(fn, max_steps=1, path="job")
    first, second = train(fn, path="job").history
    assert second["total"] == pytest.approx(first["total"] + 3)
    assert second["growth"] < 30  # The state has 190 MB.


def test_an_object_that_is_pickled_needs_only_one_more_copy(train):
    class Buffer:
        def __init__(self):
            self.items = np.ones(4 * LARGE)

    def fn(config):
        buffer = Buffer()
        tracemalloc.start()
        for _ in bw.steps(2, buffer=buffer):
            buffer.items += 1
            bw.report(copies=tracemalloc.get_traced_memory()[1] / buffer.items.nbytes)
            bw.report(value=buffer.items[-1])

    train(fn, max_steps=1, path="job")
    last = train(fn, path="job").history[-1]
    assert last["value"] == 3
    assert last["copies"] < 1.2


def test_an_array_that_the_loop_replaced_is_not_restored_into_the_original(tune):
    def fn(config):
        original = np.zeros(LARGE)
        state = {"weights": original}
        for _ in bw.steps(3, state=state):
            state["weights"] = state["weights"] + 1
            bw.report(loss=state["weights"][0], original=original[0])

    best = tune(fn, scheduler=PauseEveryStep()).best
    assert (column(best, "loss"), column(best, "original")) == ([1, 2, 3], [0, 0, 0])


def test_a_module_decides_what_it_takes_from_another_trial_but_keeps_its_own_progress(tune):
    class KeepsItsOwn(torch.nn.Linear):
        def load_state_dict(self, state):
            pass

    def fn(config):
        model = KeepsItsOwn(500, 500)
        torch.nn.init.zeros_(model.weight)
        for _ in bw.steps(2, model=model):
            model.weight.data += 1
            bw.report(loss=model.weight[0, 0])

    donor = tune(fn, max_steps=1, backend="inline").best
    assert column(tune(fn, start_from=donor.checkpoint, backend="inline").best, "loss") == [1]
    assert column(tune(fn, scheduler=PauseEveryStep(), backend="inline").best, "loss") == [1, 2]


def with_a_backbone(config):
    backbone = torch.ones(2 * LARGE)
    head = np.zeros(100_000)
    for step in bw.steps(4, backbone=backbone, head=head):
        head += 1
        if step == config["thaw_at"]:
            backbone.numpy()[-1] = 7  # Torch cannot see this change.
        bw.report(loss=step)


def files_of(checkpoint):
    return {file.stat().st_ino for file in checkpoint.path.iterdir()}


@pytest.mark.parametrize(("thaw_at", "shared", "last"), [(None, 1, 1), (2, 0, 7)])
def test_only_an_unchanged_tensor_is_shared_with_the_checkpoint_before(
    tune, backend, thaw_at, shared, last
):
    options = {"checkpoint_every": 0, "backend": backend, "path": "run"}
    tune(with_a_backbone, {"thaw_at": thaw_at}, max_steps=2, **options)
    best = tune(with_a_backbone, {"thaw_at": thaw_at}, **options).best
    assert len(files_of(best.checkpoint) & files_of(best.latest_checkpoint)) == shared
    first, latest = best.checkpoint.load(), best.latest_checkpoint.load()
    assert (first["backbone"][-1], first["head"][-1]) == (1, 1)
    assert (latest["backbone"][-1], latest["head"][-1]) == (last, 4)


@pytest.fixture
def no_time_to_save():
    """An option for a run in which any large save would take more than its share of the time."""

    def wrap(config):
        policy._FREE_SECONDS = -1e9
        storage._WORTH_SKIPPING = LARGE
        return nullcontext()

    return {"wrap": wrap}


def peaks_at_step_5(config, noise=0):
    weights = np.zeros(LARGE)
    for step in bw.steps(8, weights=weights):
        weights += 1
        note("steps", f"{config['x']} {step}")
        if len(notes("steps")) == config.get("kill_at") and first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        bw.report(loss=config["x"] + abs(weights[0] - 5) + noise * random.SystemRandom().random())


def test_a_best_step_that_went_unsaved_is_trained_again_for_the_best_trials_alone(
    tune, no_time_to_save, capsys
):
    space = {"x": bw.grid([2, 1, 3])}
    run = tune(peaks_at_step_5, space, parallel=1, keep_checkpoints=2, **no_time_to_save)
    assert notes("steps")[24:] == [f"{x} {step}" for x in (2, 1) for step in range(5)]
    assert [trial.checkpoint and trial.checkpoint.step for trial in run.trials] == [5, 5, None]
    assert (run.best.step, run.best.checkpoint.load()["weights"][0]) == (5, 5)
    assert run.best.latest_checkpoint.step == 8
    assert "trial 1: step 5 has no checkpoint, so it is trained again" in capsys.readouterr().err
    assert essence(run) == essence(tune(peaks_at_step_5, space, checkpoint_every=0))


def test_retraining_starts_from_the_last_checkpoint_before_and_survives_a_kill(
    train, no_time_to_save
):
    config = {"x": 0, "kill_at": 9}
    options = {"minimize": "loss", "path": "job", **no_time_to_save}
    train(peaks_at_step_5, config, max_steps=3, **options)
    job = train(peaks_at_step_5, config, **options)
    assert [line[-1] for line in notes("steps")] == list("01234567" + "3" + "34")
    assert job.checkpoint.load()["weights"][0] == 5


def test_a_checkpoint_that_scores_otherwise_when_trained_again_says_so(
    train, no_time_to_save, capsys
):
    options = {"minimize": "loss", "args": {"noise": 0.1}, "path": "job", **no_time_to_save}
    train(peaks_at_step_5, {"x": 0}, **options)
    assert "comes from training that step again, which gave loss=" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="checkpoint_every=0"):
        assert bw.load("job").best.checkpoint.step == 5


@pytest.mark.parametrize("strategy", [None, bw.ParameterServer(mode="sync")])
def test_a_group_is_trained_again_too(train, no_time_to_save, strategy):
    def fn(config):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        model.register_parameter("frozen", torch.nn.Parameter(torch.ones(2 * LARGE), False))
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for _ in bw.steps(4, model=model, optimizer=optimizer):
            for batch in bw.batches(torch.ones(4, 1), batch_size=4):
                backward(model, lambda rows: -model(rows).mean(), batch)
                optimizer.step()
            bw.report(loss=abs(model.weight.item() - 2))
        return {"done": 1}

    options = {"workers": 1 if strategy else 2, "cpus": 0.25, "strategy": strategy}
    job = train(fn, minimize="loss", **options, **no_time_to_save)
    assert job.checkpoint.load()["model"]["weight"] == 2
    assert column(job, "loss") == [1, 0, 1, 2]
    assert job.returned[0] == {"done": 1}


def test_retraining_leaves_the_files_of_the_trial_alone(train, no_time_to_save):
    def fn(config):
        weights = np.zeros(LARGE)
        for step in bw.steps(6, weights=weights):
            weights += 1
            (bw.context().dir / "last.txt").write_text(str(step))
            bw.report(loss=abs(step - 2))

    job = train(fn, minimize="loss", **no_time_to_save)
    assert job._record.attempts[-1].is_retraining
    assert (job.checkpoint.step, (job.dir / "last.txt").read_text()) == (3, "5")


def test_a_job_that_fails_after_its_best_step_gets_that_checkpoint(train, no_time_to_save):
    def fn(config):
        weights = np.zeros(LARGE)
        for step in bw.steps(9, weights=weights):
            weights += 1
            assert step < 5, "it has diverged"
            bw.report(loss=abs(step - 2))

    with pytest.raises(bw.RunFailed, match="diverged") as failure:
        train(fn, minimize="loss", **no_time_to_save)
    assert failure.value.run.best.checkpoint.load()["weights"][0] == 3


def test_a_run_that_is_stopped_says_that_the_next_call_retrains(train, no_time_to_save, capsys):
    def fn(config):
        weights = np.zeros(LARGE)
        for step in bw.steps(10_000, weights=weights):
            weights[0] += 1
            if step == 5 and first_time("stopped"):
                Path("job/stop").touch()
            time.sleep(0.01)
            bw.report(loss=abs(step - 2))

    options = {"minimize": "loss", "path": "job", **no_time_to_save}
    job = train(fn, **options)
    assert "step 3 has no checkpoint; the next call trains for it" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="no checkpoint of its best step, 3"):
        assert job.checkpoint is None
    assert train(fn, total_steps=1, **options).checkpoint.load()["weights"][0] == 3


def test_a_retrained_step_is_compared_whichever_report_brings_its_score(train, no_time_to_save):
    def fn(config):
        state = bw.last_checkpoint() or {"step": 0, "weights": np.zeros(LARGE)}
        bw.report(step=0, size=1)
        while state["step"] < 5:
            state["step"] += 1
            bw.report(step=state["step"], checkpoint=lambda: state)
            noise = random.SystemRandom().random() / 10
            bw.report(step=state["step"], loss=abs(state["step"] - 1) + noise)

    options = {"minimize": "loss", "constraints": "size <= 1", "path": "job", **no_time_to_save}
    train(fn, **options)
    with pytest.warns(UserWarning, match="training that step again, which gave loss="):
        assert bw.load("job").best.checkpoint.step == 1


@pytest.mark.linux
def test_a_worker_joins_with_any_dtype_and_one_copy_of_the_state(train):
    def fn(config):
        model = torch.nn.Linear(1, 1)
        model.register_buffer("codes", torch.zeros(4).to(torch.float8_e5m2))
        model.register_parameter("frozen", torch.nn.Parameter(torch.ones(15_000_000), False))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        before = resident_megabytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")
        joined = False
        for step in bw.steps(100_000, model=model, optimizer=optimizer):
            if step == 0:
                model.codes.fill_(1)
            for batch in bw.batches(torch.ones(4, 1), batch_size=4):
                backward(model, lambda rows: model(rows).mean(), batch)
                optimizer.step()
            if step == 2 and bw.context().world_rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if step > 2 and bw.context().world_size == 2 and not joined:
                note("joined", f"{resident_megabytes('VmHWM') - before} {model.codes[0].item()}")
                joined = True
            if step > 2 and bw.broadcast(len(notes("joined"))) == 2:
                break

    train(fn, workers=(1, 2), cpus=0.25)
    growths, codes = zip(*map(str.split, notes("joined")), strict=True)
    assert codes == ("1.0", "1.0")
    assert sum(map(float, growths)) < 110  # The state has 60 MB, and only the receiver copies it.
