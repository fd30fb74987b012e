"""Whatever befalls the workers, the batches and the mathematics stay the same."""

import os
import signal
import time
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

import budwood as bw
from budwood.torch import backward
from budwood.torch.reducers.mesh_store import MeshStore
from budwood.trial import parts
from budwood.trial.stopwatch import Stopwatch
from tests.helpers import (
    WITHOUT_COMPILER,
    checkpoints_on_disk,
    column,
    first_time,
    note,
    notes,
    wait_for,
)
from tests.parallel.training import (
    Budwood,
    X,
    Y,
    assert_like_a_plain_loop,
    chaos,
    classifier,
    gan,
    network,
    strike,
)

LOOPS = {
    "epochs": (classifier, {"steps": 8}),
    "updates": (classifier, {"steps": 2, "count": 45, "size": 2}),
    "gan": (gan, {"steps": 4}),
}
ELASTIC = {"workers": (1, 3), "cpus": 0.25}


@pytest.fixture
def slowly(monkeypatch):
    monkeypatch.setenv("TEST_BATCH_SECONDS", "0.02")


@pytest.fixture
def patiently(monkeypatch):
    """A group of fewer than three slows down, so that it is not over before a newcomer arrives."""
    monkeypatch.setenv("TEST_FULL_SIZE", "3")


def sizes():
    """The sizes that the group went through."""
    seen = [int(line.split()[1]) for line in notes("sizes")]
    return [size for size, before in zip(seen, [0, *seen], strict=False) if size != before]


def batch_indexes():
    return [line.partition(" ")[0] for line in notes("sizes")]


def pids():
    return {line.split()[2] for line in notes("sizes")}


@pytest.mark.slow_except("epochs-2", "updates-3", "gan-2")
@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("loop", LOOPS)
def test_any_number_of_workers_equals_a_plain_loop(train, loop, workers):
    assert_like_a_plain_loop(*LOOPS[loop], train(*LOOPS[loop], workers=workers))
    assert len(pids()) == workers


@pytest.mark.slow_except("epochs-shared")
@pytest.mark.parametrize("transport", ["shared", "gloo"])
@pytest.mark.parametrize("loop", LOOPS)
def test_random_kills_stops_and_joins_still_equal_a_plain_loop(train, slowly, loop, transport):
    options = {
        "restarts": 1000,
        "checkpoint_every": 0.2,
        "strategy": bw.AllReduce(transport=transport),
    }
    with chaos("job", seed=len(loop), batch_indexes=batch_indexes) as harm:
        job = train(*LOOPS[loop], path="job", callbacks=[harm], **ELASTIC, **options)
    assert_like_a_plain_loop(*LOOPS[loop], job)
    assert column(job, "step") == list(range(1, LOOPS[loop][1]["steps"] + 1)) and len(pids()) > 3


@pytest.mark.slow_except("0-shared", "1-gloo")
@pytest.mark.parametrize("transport", ["shared", "gloo"])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_survivors_go_on_in_their_processes_and_a_newcomer_joins(
    train, patiently, monkeypatch, capsys, rank, transport
):
    config, attempts = {"steps": 5}, []

    class Count(bw.Callback):
        def on_trial_start(self, trial):
            attempts.append(trial.id)

    options = {"callbacks": [Count()], "strategy": bw.AllReduce(transport=transport)}
    job = train(partial(classifier, api=strike([14], rank)), config, **ELASTIC, **options)
    assert_like_a_plain_loop(classifier, config, job)
    assert attempts == [0] and len(pids()) == 4 and sizes()[-1] == 3
    assert f"rank {rank}: its process was killed by SIGKILL" in capsys.readouterr().err
    monkeypatch.delenv("TEST_FULL_SIZE")
    alone = train(classifier, config)
    for name in ("before", "loss", "epochs", "accuracy"):
        assert column(job, name) == pytest.approx(column(alone, name), abs=1e-9)
    assert len(set(column(job, "pid"))) == 1 + (rank == 0)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.linux  # Only a fork inherits the patch.
def test_a_rank_that_dies_while_gloo_connects_holds_nobody_up(train, monkeypatch, rank):
    """The rank has given its address to its peer, which may then wait for it to call."""
    get = MeshStore.get

    def fatal_get(store, key):
        value = get(store, key)
        if bw.context().world_rank == rank and first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return value

    monkeypatch.setattr(MeshStore, "get", fatal_get)
    config = {"steps": 2}
    strategy = bw.AllReduce(transport="gloo")
    job = train(classifier, config, workers=(1, 2), cpus=0.25, strategy=strategy)
    assert not first_time("killed")
    assert_like_a_plain_loop(classifier, config, job)


@pytest.mark.parametrize(
    ("how", "reason"), [(0, "kept the others waiting for 1 s"), (signal.SIGSTOP, "was stopped by")]
)
def test_a_hung_rank_is_named_shown_and_replaced(train, patiently, capsys, how, reason):
    fn, strategy = (
        partial(classifier, api=strike([14], 1, how)),
        bw.AllReduce(hang_timeout=how or 1),
    )
    assert_like_a_plain_loop(
        classifier, {"steps": 5}, train(fn, {"steps": 5}, strategy=strategy, **ELASTIC)
    )
    warning = capsys.readouterr().err
    assert "rank 1: it" in warning and reason in warning and "else time.sleep(1000)" in warning
    assert len(pids()) == 4


def test_a_worker_that_is_told_to_exit_leaves_between_two_batches(train, patiently):
    job = train(partial(classifier, api=strike([14], 0, signal.SIGTERM)), {"steps": 4}, **ELASTIC)
    assert_like_a_plain_loop(classifier, {"steps": 4}, job)
    assert len(pids()) == 4


@pytest.mark.slow_except("1")
@pytest.mark.parametrize("workers", [1, 2])
def test_below_the_least_size_it_goes_on_from_a_checkpoint_in_mid_step(train, workers):
    fn, config = LOOPS["updates"]
    job = train(partial(fn, api=strike([20, 70], 0)), config, workers=workers, checkpoint_every=0)
    assert_like_a_plain_loop(fn, config, job)
    redone = Counter(int(line.split()[0]) for line in notes("sizes"))
    assert {index for index, count in redone.items() if count > workers} <= {19, 20, 21, 69, 70, 71}
    assert column(job, "before") == column(train(fn, config), "before")


SCRIPT = """
sys.path.insert(0, sys.argv[1])
from tests.parallel.training import classifier
os.environ["TEST_BATCH_SECONDS"] = "0.02"
config = {"steps": 1, "count": 100, "size": 2}
every = float(sys.argv[2])
bw.train(classifier, config, workers=(1, 2), cpus=0.5, path="job", checkpoint_every=every)
"""


@pytest.mark.slow_except("9-0.1")
@pytest.mark.parametrize(("how", "every"), [(signal.SIGKILL, 0.1), (signal.SIGINT, 1000)])
def test_it_survives_the_driver_in_one_huge_step(scripts, request, train, how, every):
    root = request.config.rootpath
    process = scripts.start(scripts.write(SCRIPT), root, every, env=WITHOUT_COMPILER)
    wait_for(lambda: len(notes("sizes")) > 80)
    process.send_signal(how)
    scripts.finish(process, -how)
    wait_for(lambda: not scripts.alive(), 5)
    before = len(notes("sizes"))
    config = {"steps": 1, "count": 100, "size": 2}
    options = {"workers": (1, 2), "cpus": 0.5, "checkpoint_every": every, "seed": None}
    train(classifier, config, path="job", **options)
    assert len(notes("sizes")) - before < 2 * 75
    assert_like_a_plain_loop(classifier, config, bw.load("job").best)


def test_each_sample_counts_once_from_two_workers_to_one_to_two(train):
    def fn(config):
        counts = torch.nn.Embedding.from_pretrained(torch.zeros(103, 1).double(), freeze=False)
        optimizer = torch.optim.SGD(counts.parameters(), lr=1)
        for _ in bw.steps(2, counts=counts):
            for batch in bw.batches(torch.arange(103), batch_size=2):
                backward(counts, lambda ids: -counts(ids).mean(), batch)
                counts.weight.grad *= len(batch)
                optimizer.step()
                size = bw.context().world_size
                if bw.context().world_rank == 0:
                    note("sizes", f"{batch.index} {size} 0")
                    if batch.index >= 5 and sizes() in ([2], [2, 1]):
                        bw.resize("job", 3 - size)
                        time.sleep(0.1)
            bw.report(least=counts.weight.min(), most=counts.weight.max(), changes=len(sizes()))

    job = train(fn, workers=(1, 2), cpus=0.5, path="job")
    assert sizes() == [2, 1, 2] and column(job, "changes") == [3, 3]
    assert column(job, "least") == column(job, "most") == [1, 2]
    with pytest.raises(bw.BudwoodError, match="is not running"):
        bw.resize("job", 1)


def test_a_last_batch_may_be_smaller_than_the_group(train):
    config = {"steps": 2, "size": 17}
    group = train(classifier, config, workers=3)
    assert_like_a_plain_loop(classifier, config, group)
    assert column(group, "accuracy") == column(train(classifier, config), "accuracy")
    assert [row["accuracy"] for row in group.history_of(2)] == column(group, "accuracy")


def unusual(config, api=Budwood):
    model, style = network(), config["style"]
    model[0].requires_grad_(False)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), bw.batches((X, Y), batch_size=10)

    def endless():
        while True:
            yield from loader

    def update(batch):
        loss = api.backward(model, lambda data: model(data[0]).square().mean(), batch)
        optimizer.step()
        return loss

    stream = endless()
    for step in bw.steps(5, model=model):
        if step == 1:
            model[0].requires_grad_(True)
        ways = {"islice": islice(loader, 7), "stream": islice(stream, 7), "two loops": loader}
        for batch in ways[style]:
            loss = update(batch)
        bw.report(loss=loss, index=batch.index)
        for batch in loader if style == "two loops" else ():
            update(batch)


@pytest.mark.slow_except("islice-2")
@pytest.mark.parametrize("workers", [2, (1, 2)])
@pytest.mark.parametrize("style", ["islice", "stream", "two loops"])
def test_a_step_that_cannot_be_entered_midway_is_entered_at_its_start(
    train, monkeypatch, style, workers
):
    expected = train(unusual, {"style": style})
    monkeypatch.setenv("TEST_BATCH_SECONDS", "0.01")
    fn = partial(unusual, api=strike([57 if style == "two loops" else 16], 1))
    job = train(fn, {"style": style}, workers=workers, cpus=0.5, checkpoint_every=0.02)
    assert column(job, "index") == column(expected, "index") and len(pids()) <= 6
    assert column(job, "loss") == pytest.approx(column(expected, "loss"), abs=1e-9)
    assert sum(line.startswith("0 ") for line in notes("sizes")) == 3


def test_replicas_that_differ_are_a_loud_error(train):
    def fn(config):
        model = network()
        for _ in bw.steps(3, model=model):
            for batch in bw.batches(X, batch_size=10):
                backward(model, lambda x: model(x).mean(), batch)
                model[2].bias.data += bw.context().world_rank

    with pytest.raises(bw.RunFailed, match=r"the replicas differ: 2.bias is not the same"):
        train(fn, workers=2)


def test_a_newcomer_is_told_what_was_broadcast_above_the_loop(train, patiently):
    def fn(config):
        note("names", bw.broadcast(os.getpid()))
        bw.barrier()
        classifier(config, strike([3], 0))

    train(fn, {"steps": 3}, **ELASTIC)
    assert len(notes("names")) == 4 and len(set(notes("names"))) == 1


def test_a_large_checkpoint_is_written_while_training_goes_on(train):
    def fn(config):
        weights = np.zeros(2_000_000)
        for step in bw.steps(6, weights=weights):
            weights += 1
            if step == 3 and first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            bw.report(loss=abs(step - 2), total=weights.mean())

    job = train(fn, minimize="loss", path="job")
    assert column(job, "total") == [1, 2, 3, 4, 5, 6]
    assert job.step == 3 and set(job.checkpoint.load()["weights"]) == {3}
    assert len(checkpoints_on_disk("job")) == 2


def tuned(config, work=lambda rows: None, steps=4):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)

    def loss(data):
        work(len(data[0]))
        return torch.nn.functional.cross_entropy(model(data[0]), data[1])

    for _ in bw.steps(steps, model=model, optimizer=optimizer):
        for batch in bw.batches((X, Y), batch_size=24):
            value = backward(model, loss, batch)
            optimizer.step()
        bw.report(loss=value, size=bw.context().world_size)


@pytest.mark.slow_except("scheduler0")
@pytest.mark.parametrize(
    "scheduler", [bw.ASHA(reduction=2), bw.PBT(population=4, synchronous=True)]
)
def test_schedulers_work_over_groups(tune, scheduler):
    options = {"scheduler": scheduler, "ordered": True, "parallel": 2, "trials": 8, "cpus": 0.25}
    alone, groups = (
        tune(tuned, {"lr": bw.loguniform(0.01, 1)}, workers=n, **options) for n in (1, 2)
    )
    for ours, theirs in zip(groups.trials, alone.trials, strict=True):
        assert (ours.status, ours.parent, ours.config) == (
            theirs.status,
            theirs.parent,
            theirs.config,
        )
        assert column(ours, "loss") == pytest.approx(column(theirs, "loss"), abs=1e-9)
    assert set(column(groups.best, "size")) == {2} and groups.best.checkpoint


@pytest.mark.slow_except("quicker")
@pytest.mark.parametrize(
    ("seconds", "ordered", "size"),
    [
        (lambda rows: rows / 600, False, 2),
        (lambda rows: 0.02, False, 1),
        (lambda rows: rows / 1200, True, 1),
    ],
    ids=["quicker", "no quicker", "ordered"],
)
@pytest.mark.linux  # Only a fork inherits the patch.
def test_freed_workers_join_a_trial_if_they_speed_it_up(tune, monkeypatch, seconds, ordered, size):
    """The workers' clocks count only `seconds`, so the machine's load decides nothing."""
    now = 0.0

    def work(rows):
        nonlocal now
        now += seconds(rows)
        if bw.context().world_size == 2:
            first_time("joined")
        is_newcomer_due = not ordered and now > 1 and not os.path.exists("joined")
        time.sleep(0.3 if is_newcomer_due else 0.005)

    monkeypatch.setattr(parts, "Stopwatch", lambda clock: Stopwatch(lambda: now))
    options = {"workers": (1, 2), "cpus": 0.5, "ordered": ordered}
    [trial] = tune(tuned, {"lr": 0.1}, args={"work": work, "steps": 35}, **options).trials
    seen = column(trial, "size")
    assert (seen[0], max(seen), seen[-1]) == (1, 1 if ordered else 2, size)
