"""What the servers make of the workers' gradients."""

import os
import time
from functools import partial

import pytest
import torch
from torch import nn

import budwood as bw
from budwood.torch import backward, evaluate
from tests.helpers import (
    PauseEveryStep,
    checkpoints_on_disk,
    column,
    first_time,
    note,
    notes,
    wait_for,
)
from tests.parallel.training import X, Y, flat, network
from tests.servers.recommender import DATA, SMALL, build, distance, recommender, update, weights

PS = bw.ParameterServer


def test_exactly_the_last_five_versions_remain_and_each_loads_as_itself(train):
    def fn(config):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for _ in bw.steps(1, model=model, optimizer=optimizer):
            for batch in bw.batches(torch.ones(128, 1), batch_size=4):
                assert len(batch) == 2
                backward(model, lambda x: -model(x).mean(), batch)
                optimizer.step()

    strategy = PS(task_size=64, gradients_per_update=2, save_every=2, keep_versions=5)
    train(fn, workers=2, strategy=strategy, path="job", **SMALL)
    job = bw.load("job").best
    assert job.versions == [24, 26, 28, 30, 32] and len(checkpoints_on_disk("job")) == 5
    for version in job.versions:
        checkpoint = job.checkpoint_at(version)
        assert checkpoint.version == checkpoint.load()["model"]["weight"].item() == version
    with pytest.raises(
        ValueError, match="no checkpoint of version 100; it has: 24, 26, 28, 30, 32"
    ):
        job.checkpoint_at(100)


@pytest.mark.slow_except("strategy0-None", "strategy2-None")
@pytest.mark.parametrize("count", [None, 16])
@pytest.mark.parametrize(
    "strategy", [PS(), PS(servers=3, task_size=7), PS(mode="async", servers=2)]
)
def test_one_worker_equals_a_plain_loop(train, strategy, count):
    job = train(recommender, {"count": count}, strategy=strategy, **SMALL)
    noting = partial(recommender, each=lambda batch: note("ids", batch.ids.tolist()))
    alone = train(noting, {"count": count})
    state, batches = build(), iter(notes("ids"))
    model = state["model"]
    for _ in range(3):
        for _ in range(count or 11):
            ids = eval(next(batches))
            model.zero_grad()
            model([part[ids] for part in DATA]).backward()
            update(state)
        state["schedules"][1].step(model(DATA).item())
    assert distance(weights(job), model.state_dict()) < 1e-12
    assert column(job, "lr") == column(alone, "lr")
    assert column(job, "version") == [n * (count or 11) for n in (1, 2, 3)]


@pytest.mark.linux  # Only a fork inherits the patch.
def test_the_gradients_of_an_update_are_weighted_by_their_samples(train, monkeypatch):
    monkeypatch.setattr(nn.utils, "clip_grad_norm_", lambda *_: None)
    job = train(recommender, strategy=PS(gradients_per_update=4, servers=2), **SMALL)
    assert distance(weights(job), weights(train(recommender))) < 1e-9


def test_a_checkpoint_goes_on_under_any_number_of_servers_or_none(train):
    whole = train(recommender, {"steps": 4})
    job = train(recommender, {"steps": 1}, strategy=PS(servers=3), **SMALL)
    for steps, strategy in ((2, PS(servers=2)), (3, None), (4, PS())):
        job = train(
            recommender, {"steps": steps}, strategy=strategy, start_from=job.checkpoint, **SMALL
        )
    assert distance(weights(job), weights(whole)) < 1e-12 and column(job, "version") == [44]


def noisy(config):
    model = nn.Sequential(nn.BatchNorm1d(5), network(), nn.Dropout(0.2)).double()
    optimizer, tally = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), {"epochs": 0}
    for _ in bw.steps(3, model=model, optimizer=optimizer, tally=tally):
        optimizer.param_groups[0]["lr"] *= 0.5
        for batch in bw.batches((X, Y), batch_size=10):
            optimizer.param_groups[0]["momentum"] = 1 / (2 + batch.index)
            optimizer.zero_grad()
            x, y = batch.data
            nn.functional.cross_entropy(model(x + torch.rand(())), y).backward()
            if batch.index % 3:
                optimizer.step()
        tally["epochs"] += 1
        bw.report(**tally)


def test_buffers_settings_streams_and_skipped_steps_are_as_in_one_process(train):
    job = train(
        noisy, strategy=PS(servers=2), scheduler=PauseEveryStep(), minimize="epochs", **SMALL
    )
    assert (flat(weights(job)) - flat(weights(train(noisy)))).abs().max() < 1e-12
    assert column(job, "epochs") == [1, 2, 3] and column(job, "version") == [7, 14, 22]


@pytest.mark.slow_except("async")
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_several_workers_learn_and_the_schedule_follows_the_version(train, mode):
    job = train(recommender, {"steps": 12}, workers=3, strategy=PS(mode=mode, servers=2), **SMALL)
    last = job.history[-1]
    assert (
        min(column(job, "loss")) < 0.45
        and last["version"] == 132
        and last["samples_per_second"] > 0
    )
    assert column(job, "lr") == column(train(recommender, {"steps": 12}), "lr")
    assert (max(column(job, "staleness")) > 0) == (mode == "async")


def wait_for_other_batches(count):
    """This makes a worker slower than the others by a ratio that the load does not change."""
    wanted = len(notes("computed")) + count
    deadline = time.monotonic() + 0.4  # Near the end, the others have no batch left to compute.
    while len(notes("computed")) < wanted and time.monotonic() < deadline:
        time.sleep(0.005)


def uneven(config):
    """Each gradient is -1, so the weight is the sum of the rates."""
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    optimizer, is_slow = torch.optim.SGD(model.parameters(), lr=1), first_time("slow")
    note("here", os.getpid())
    while len(notes("here")) < config["workers"]:
        time.sleep(0.005)
    for _ in bw.steps(1, model=model, optimizer=optimizer):
        for batch in bw.batches(torch.ones(120, 1).double(), batch_size=2):
            note("computed", is_slow)
            if is_slow:
                wait_for_other_batches(8)
            else:
                wait_for(lambda: "True" in notes("computed"))
                time.sleep(0.004)
            backward(model, lambda x: -model(x).mean(), batch)
            optimizer.step()
        bw.report(weight=model.weight)


@pytest.mark.parametrize(
    ("strategy", "workers", "refuses"),
    [
        (PS(mode="async"), 2, False),
        (PS(mode="async", max_staleness=1), 2, True),
        (PS(gradients_per_update=2), 3, True),
    ],
)
def test_fast_workers_do_more_and_what_is_too_stale_is_recomputed(
    train, strategy, workers, refuses
):
    [row] = train(uneven, {"workers": workers}, workers=workers, strategy=strategy, **SMALL).history
    computed = notes("computed")
    assert row["weight"] == row["version"] == 60 and bool(row["refused"]) == refuses
    assert 0 < computed.count("True") < len(computed) / 4
    assert len(computed) - row["refused"] - 60 * strategy.gradients in (0, 1, 2)


def test_a_stale_gradient_gets_a_lower_rate(train):
    strategy = PS(mode="async", staleness_lr=True)
    [row] = train(uneven, {"workers": 2}, workers=2, strategy=strategy, **SMALL).history
    assert 60 - notes("computed").count("True") < row["weight"] < 59 and row["staleness"] > 0


def test_breaks_end_the_loops_for_all_and_the_code_below_sees_the_model(train):
    def fn(config):
        model = network()
        optimizer, total = torch.optim.SGD(model.parameters(), lr=0.1), {"loss": 0.0}
        for step in bw.steps(9, model=model, optimizer=optimizer, total=total):
            for batch in bw.batches(X, batch_size=2):
                total["loss"] += backward(model, lambda x: model(x).mean(), batch).item()
                optimizer.step()
                if batch.index >= 5 * step + 4:
                    break
            if step == 1:
                break
        return evaluate(model, lambda x: {"mean": model(x).mean()}, X, batch_size=7)

    job = train(fn, workers=2, strategy=PS(), **SMALL)
    (model := network()).load_state_dict(weights(job))
    assert job.history[-1]["mean"] == pytest.approx(model(X).mean().item(), abs=1e-12)
    assert column(job, "step") == [1, 2] and 10 <= job.history[-1]["version"] <= 11


def test_state_that_the_body_changes_is_warned_of(train, capsys):
    def fn(config):
        model, average, epochs = network(), network(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in bw.steps(2, model=model, optimizer=optimizer, average=average, epochs=epochs):
            for batch in bw.batches(X, batch_size=20):
                backward(model, lambda x: model(x).mean(), batch)
                optimizer.step()
                average.load_state_dict(model.state_dict())
            epochs.append(0)
            if len(epochs) == 2:
                bw.stop("enough")

    job = train(fn, workers=2, strategy=PS(), **SMALL)
    warnings = capsys.readouterr().err
    assert warnings.count("changes 'average'") == 1 and "'epochs'" not in warnings
    assert (job.status, job.reason) == ("stopped", "enough")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"scheduler": bw.ASHA(reduction=2), "trials": 4},
        {"scheduler": bw.PBT(population=4, interval=1, synchronous=True)},
        {"warm_start": bw.WarmStart(cold=0), "trials": 3},
    ],
    ids=["ASHA", "PBT", "warm"],
)
def test_trials_with_servers_are_tuned_like_any_other(tune, options):
    space, options = (
        {"lr": bw.loguniform(0.001, 0.1)},
        options | SMALL | {"ordered": True, "parallel": 2},
    )
    served, alone = (tune(recommender, space, strategy=s, **options) for s in (PS(servers=2), None))
    for ours, theirs in zip(served.trials, alone.trials, strict=True):
        assert (ours.status, ours.parent, ours.config) == (
            theirs.status,
            theirs.parent,
            theirs.config,
        )
        assert column(ours, "loss") == pytest.approx(column(theirs, "loss"), abs=1e-9)
        assert ("model.users" in ours.weights_taken) == ("warm_start" in options and ours.id > 1)


@pytest.mark.parametrize("way", ["return", "break", "typo"])
def test_one_worker_ends_the_loops_however_long_it_then_takes(train, way):
    def fn(config):
        model, done = network(), False
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in bw.steps(5, model=model, optimizer=optimizer):
            for batch in bw.batches(X, batch_size=2):
                backward(model, lambda x: model(x).mean(), batch)
                optimizer.step()
                if done := batch.index == 20:
                    if way == "return":
                        return {"final": 1}
                    break
            if done:
                break
            evaluate(model, lambda x: {}, X)
        if done:
            time.sleep(1.3 if way == "break" else config["typo"])
        return {"final": 1} if done else None

    options = {"workers": 2, "strategy": PS(mode="async", hang_timeout=1), **SMALL}
    if way == "typo":
        with pytest.raises(bw.RunFailed, match=r"failed: process \d: KeyError"):
            train(fn, **options)
    else:
        [row] = train(fn, **options).history
        assert row["final"] == 1 and row["version"] < 52


def test_the_history_comes_from_a_worker_that_had_a_batch(train):
    def fn(config):
        model = network()
        for _ in bw.steps(20, model=model):
            time.sleep(0.01 * (bw.context().world_rank == 0))
            bw.report(samples=sum(len(batch) for batch in bw.batches(X, batch_size=200)))

    assert column(train(fn, workers=3, strategy=PS(mode="async"), **SMALL), "samples") == [103] * 20
