"""Groups of a fixed size, in any framework."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import budwood as bw
from budwood.checkpoints.manifest import read_manifest
from budwood.strategies import rank_states
from tests.helpers import checkpoints_on_disk, column, first_time, note, notes, wait_for
from tests.parallel.training import X, Y, flat, network


def test_ranks_shards_barriers_and_broadcasts(train):
    def fn(config):
        context = bw.context()
        print(f"I am {context.world_rank}")
        time.sleep(context.world_rank / 20)
        note("arrived", context.world_rank)
        bw.barrier()
        x, names = bw.shard((np.arange(8), list("abcdefgh")))
        bw.report(arrived=len(notes("arrived")), total=x.sum(), names="".join(names))
        return {"first": bw.broadcast(context.world_rank + 10), "size": context.world_size}

    job = bw.load(train(fn, workers=3, path="job") and "job").best
    assert [job.history_of(rank)[0]["names"] for rank in range(3)] == ["adg", "beh", "cf"]
    assert job.history[0].items() >= {"arrived": 3, "total": 9}.items()
    assert job.returned == {rank: {"first": 10, "size": 3} for rank in range(3)}
    assert all(f"I am {rank}" in job.log for rank in range(3))
    assert len({job.history_of(rank)[0]["pid"] for rank in range(3)}) == 3


def test_a_rank_that_reports_after_the_leader_has_ended_is_shown_with_its_own_process(train):
    def has_a_process_ended():
        attempt = bw.load("job").trials[0]._record.attempts[0]
        return any(process.left for process in attempt.members)

    def fn(config):
        bw.barrier()
        if bw.context().world_rank == 1:
            wait_for(lambda: bw.load("job").trials[0]._record.attempts and has_a_process_ended())
        bw.report(own_pid=os.getpid())

    job = train(fn, workers=2, path="job")
    entries = [job.history_of(rank)[0] for rank in range(2)]
    assert [entry["pid"] for entry in entries] == [entry["own_pid"] for entry in entries]


@pytest.mark.parametrize("waits", [0, 1])
@pytest.mark.linux  # Only a fork inherits the patch.
def test_a_rank_may_run_on_without_the_other(train, monkeypatch, waits):
    monkeypatch.setattr(rank_states, "_VERDICT_SECONDS", 0.05)
    if waits == 1:
        monkeypatch.setattr(rank_states, "_ABSENT_SECONDS", 0.3)

    def fn(config):
        if bw.context().world_rank == waits:
            wait_for(Path("done").exists)
        for step in bw.steps(3, state={}):
            bw.report(loss=10 * bw.context().world_rank - step)
        Path("done").touch()

    job = train(fn, workers=2, minimize="loss", path="job")
    assert (column(job, "loss"), job.history_of(1)[-1]["loss"]) == ([0, -1, -2], 8)
    assert len(checkpoints_on_disk("job")) == 1
    # The leader keeps the states of a rank that is ahead, and says so if a rank never came.
    unsaved = read_manifest(job.checkpoint.path).record.unsaved
    assert unsaved == (("the state of rank 1",) if waits == 1 else ())


def for_torchrun(config):
    dist.init_process_group("gloo")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    assert (rank, size) == (dist.get_rank(), dist.get_world_size())
    listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1", "::1"}
    model = torch.nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in bw.steps(4, model=model, optimizer=optimizer):
        note("steps", step)
        if step == 2 and rank == 1 and config and first_time("harmed"):
            {"raise": lambda: 1 / 0, "abort": os.abort}.get(config["harm"], _kill)()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(X[rank:102:size]), Y[rank:102:size]).backward()
        optimizer.step()
    dist.destroy_process_group()


def _kill():
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


def test_code_for_torchrun_runs_and_restarts_from_its_checkpoint(train):
    killed = train(for_torchrun, {"harm": "kill"}, workers=2, checkpoint_every=0)
    assert notes("steps").count("0") == 2 and column(killed, "step") == [1, 2, 3, 4]
    ours, theirs = (flat(job.checkpoint.load()["model"]) for job in (killed, train(for_torchrun)))
    assert (ours - theirs).abs().max() < 1e-12


@pytest.mark.parametrize(
    ("harm", "cause"),
    [("raise", "ZeroDivisionError"), ("abort", "its process crashed with SIGABRT")],
)
def test_the_error_of_one_rank_is_shown_as_the_cause(train, harm, cause):
    with pytest.raises(bw.RunFailed, match=f"the job failed: rank 1: {cause}"):
        train(for_torchrun, {"harm": harm}, workers=3)


def test_ranks_that_make_different_calls_are_told_so(train):
    with pytest.raises(bw.RunFailed, match="Every rank must make the same calls"):
        train(lambda config: bw.context().world_rank and bw.barrier(), workers=2)
    with pytest.raises(bw.RunFailed, match=r"bw\.b\w+, but rank \d at bw\.b"):
        train(lambda c: bw.barrier() if bw.context().world_rank else bw.broadcast(1), workers=2)
    with pytest.raises(bw.RunFailed, match="for a fixed number of workers"):
        train(lambda config: bw.shard([1]), workers=(1, 2))


def test_a_timeout_shows_every_ranks_stack(train):
    def fn(config):
        time.sleep(1000 * bw.context().world_rank)
        bw.barrier()

    with pytest.raises(bw.RunFailed, match=r"(?s)timed out.*Rank 0:.*barrier.*Rank 1:.*time.sleep"):
        train(fn, workers=2, timeout=3)


def test_a_search_of_groups_gets_its_resources_all_at_once(tune, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")

    def fn(config):
        note("events", "in")
        x = bw.suggest("x", bw.integer(0, 3))
        assert bw.broadcast(x) == x and os.environ["CUDA_VISIBLE_DEVICES"] == "4,5"
        note("events", "out")
        if x == 3:
            bw.stop("too large")
        return x

    run = tune(fn, workers=2, cpus=0.1, gpus=1)
    assert sorted(trial.status for trial in run.trials) == ["completed"] * 3 + ["stopped"]
    assert notes("events") == ["in", "in", "out", "out"] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "at least 1"),
        ({"workers": (3, 2)}, "most workers must be at least 3"),
        ({"workers": (1, 2, 3)}, "a number or"),
        ({"workers": 2, "backend": "inline"}, "needs worker processes"),
        ({"workers": 2, "gpus": 1}, "cannot fit"),
        ({"strategy": "ddp"}, r"bw.AllReduce"),
        ({"strategy": bw.AllReduce(transport="nccl")}, "needs a whole GPU"),
    ],
)
def test_what_cannot_work_is_refused(train, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(print, **options)
