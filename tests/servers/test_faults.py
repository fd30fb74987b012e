"""Whatever befalls workers and servers, each record is applied once in each epoch."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import budwood as bw
from budwood.torch import Embedding, backward
from tests.helpers import WITHOUT_COMPILER, column, first_time, note, notes, wait_for
from tests.parallel.training import Workers, chaos
from tests.servers.recommender import SMALL

PS = bw.ParameterServer
RECORDS = 103


def counting(config, each=lambda batch: None, above=lambda model: None):
    """Each update adds the record's share of it to its own dense, sparse and unbounded weight."""
    model = nn.ModuleList(
        nn.Embedding.from_pretrained(torch.zeros(RECORDS, 1), freeze=False, sparse=sparse)
        for sparse in (False, True)
    )
    model.append(Embedding(1, optimizer="sgd", std=0)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    above(model)
    for _ in bw.steps(config["steps"], model=model, optimizer=optimizer):
        for batch in bw.batches(torch.arange(RECORDS), batch_size=config.get("size", 4)):
            backward(model, lambda ids: -sum(part(ids).mean() for part in model), batch)
            each(batch)
            optimizer.step()
        bw.report(total=model[0].weight.sum())


def counts(job):
    """How often each record was applied. Whole updates give it 1/4, and the last of a pass 1/3."""
    saved = job.latest_checkpoint.load()["model"]
    rows = torch.zeros(RECORDS, 1).double().index_add(0, saved["2.ids"], saved["2.weight"])
    assert saved["0.weight"].allclose(saved["1.weight"]) and rows.allclose(saved["0.weight"])
    return (rows[:, 0] * 4 + 1e-9).floor().int().tolist()


def assert_each_once(job, epochs):
    """A record that was in the last update of three passes would count as one more."""
    found = np.array(counts(job))
    assert job.status == "completed" and (found >= epochs).all() and (found > epochs).sum() <= 1
    assert column(job, "total") == pytest.approx([26 * (n + 1) for n in range(epochs)])
    assert column(job, "version") == [26 * (n + 1) for n in range(epochs)]


@pytest.mark.slow_except("async")
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_random_kills_stops_and_resizes_of_workers_and_servers(train, mode):
    def each(batch):
        note("pids", os.getpid())
        note("indexes", batch.index)
        time.sleep(0.015)

    strategy = PS(mode=mode, servers=2, save_every=3, task_size=9, batch_retries=99)
    options = {"workers": (1, 3), "restarts": 1000, "args": {"each": each}, **SMALL}
    with chaos("job", seed=len(mode), batch_indexes=lambda: notes("indexes")) as harm:
        job = train(
            counting, {"steps": 4}, strategy=strategy, path="job", callbacks=[harm], **options
        )
    assert_each_once(job, 4)
    assert len(set(notes("pids"))) > 3


class Attempts(Workers):
    count = 0

    def on_trial_start(self, trial):
        self.count += 1


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_killed_workers_are_replaced_and_no_update_is_lost(train, mode):
    def each(batch):
        note("computed", len(batch))
        if batch.index % 9 == 5 and first_time(f"killed-{batch.index}"):
            note("kills", len(batch))
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"workers": 2, "args": {"each": each}, "callbacks": [attempts := Attempts()], **SMALL}
    assert_each_once(job := train(counting, {"steps": 2}, strategy=PS(mode=mode), **options), 2)
    computed, lost = (sum(map(int, notes(name))) for name in ("computed", "kills"))
    doubled = computed - lost - 2 * RECORDS  # In sync mode, a newcomer may double for another.
    assert attempts.count == 1 and lost and 0 <= doubled <= 2 * sum(column(job, "refused")) + 2


@pytest.mark.slow_except("0-KILL", "1-TERM")
@pytest.mark.parametrize(("server", "how"), [(0, "KILL"), (1, "KILL"), (0, "TERM"), (1, "TERM")])
def test_a_lost_server_means_a_return_to_the_last_checkpoint(train, capsys, server, how):
    def each(batch):
        note("indexes", batch.index)
        if batch.index == 33 and first_time("killed"):
            wait_for(lambda: 30 in bw.load("job").trials[0].versions)
            members = bw.load("job").trials[0]._record.attempts[0].members
            pid = next(member.pid for member in members if member.number == server)
            os.kill(pid, signal.Signals[f"SIG{how}"])
            time.sleep(0.3)

    strategy = PS(servers=2, save_every=10)
    job = train(counting, {"steps": 2}, strategy=strategy, args={"each": each}, path="job", **SMALL)
    assert_each_once(job, 2)
    redone = len(notes("indexes")) - 52
    assert redone == 4 if how == "KILL" else redone <= 1
    assert how == "TERM" or f"server {server}: its process was killed" in capsys.readouterr().err


SCRIPT = """
sys.path.insert(0, sys.argv[1])
from tests.servers.test_faults import counting, note
def each(batch):
    note("indexes", batch.index)
    time.sleep(0.01 if batch.index < 27 else 0.5)  # The job must not end before the signal comes.
strategy = bw.ParameterServer(mode="async", servers=2)
options = {"args": {"each": each}, "workers": 2, "cpus": 0.2, "path": "job"}
bw.train(counting, {"steps": 2}, strategy=strategy, **options)
"""


@pytest.mark.slow
def test_ctrl_c_saves_in_mid_step_and_it_goes_on_with_other_settings(scripts, request, train):
    process = scripts.start(scripts.write(SCRIPT), request.config.rootpath, env=WITHOUT_COMPILER)
    wait_for(lambda: len(notes("indexes")) > 28)
    process.send_signal(signal.SIGINT)
    scripts.finish(process, -signal.SIGINT)
    wait_for(lambda: not scripts.alive(), 5)
    assert 26 < bw.load("job").trials[0].latest_checkpoint.version < 52
    with pytest.raises(bw.RunFailed, match="in mid-step under another strategy"):
        train(counting, {"steps": 2}, path="job", seed=None)
    assert_each_once(
        train(counting, {"steps": 2}, path="job", seed=None, strategy=PS(), **SMALL), 2
    )


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_batch_of_a_stalled_worker_goes_to_another(train, mode):
    def each(batch):
        time.sleep(0.003)
        if batch.index >= 20 and bw.context().world_rank == 0 and first_time("stalled"):
            wait_for(Path("moved on").exists)
        elif batch.epoch != 1 and first_time(f"{batch.epoch}-{os.getpid()}"):
            # One that came late to an update would double for the other, and be refused too.
            if batch.epoch == 2:
                Path("moved on").touch()
            wait_for(lambda: len(list(Path().glob(f"{batch.epoch}-*"))) == 2)

    job = train(
        counting, {"steps": 3}, workers=2, strategy=PS(mode=mode), args={"each": each}, **SMALL
    )
    assert_each_once(job, 3)
    # In async mode, the worker may also have been leased its next batch before it stalled.
    assert 1 <= sum(column(job, "refused")) <= (1 if mode == "sync" else 2)


def test_a_hung_worker_is_shown_and_replaced(train, capsys):
    def each(batch):
        if batch.index == 3 and first_time("hung"):
            time.sleep(1000)

    job = train(counting, {"steps": 1}, strategy=PS(hang_timeout=1), args={"each": each}, **SMALL)
    assert_each_once(job, 1)
    warning = capsys.readouterr().err
    assert "kept the others waiting for 1 s" in warning and "time.sleep(1000)" in warning


def poison(batch):
    if 77 in batch.ids:
        raise KeyError("a bad record")


def crash(batch):
    if 77 in batch.ids:
        os.abort()


@pytest.mark.parametrize(
    ("each", "cause"), [(poison, "a bad record"), (crash, "death of its worker")]
)
def test_records_that_keep_failing_fail_the_job_by_name(train, each, cause):
    with pytest.raises(
        bw.RunFailed, match=rf"records [\d, ]*77.* failed 3 times.*{cause}"
    ) as caught:
        train(counting, {"steps": 1}, workers=2, strategy=PS(), args={"each": each}, **SMALL)
    assert each is crash or 'raise KeyError("a bad record")' in str(caught.value)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_records_that_keep_failing_are_skipped_if_that_is_asked_for(train, capsys, mode):
    options = {"workers": 2, "strategy": PS(mode=mode, skip_failed=True, batch_retries=1), **SMALL}
    job = train(counting, {"steps": 1}, args={"each": poison}, **options)
    found = counts(job)
    assert found[77] == 0 and found.count(0) == job.history[0]["skipped"] <= 4
    assert "They are skipped" in capsys.readouterr().err
    with pytest.raises(bw.RunFailed, match=r"10 batches in a row were skipped.*division by zero"):
        train(counting, {"steps": 1}, args={"each": lambda batch: 1 / 0}, **options)


@pytest.mark.parametrize("servers", [1, 3])
def test_a_gradient_with_nan_is_named_and_changes_no_shard(train, servers):
    models = []

    def each(batch):
        if 77 in batch.ids:
            models[-1][1].weight.grad *= torch.nan

    options = {"args": {"each": each, "above": models.append}, **SMALL}
    with pytest.raises(bw.RunFailed, match=r"the gradient of model\.1\.weight holds NaN"):
        train(counting, {"steps": 1}, strategy=PS(servers=servers), **options)
    strategy = PS(servers=servers, skip_failed=True)
    assert counts(train(counting, {"steps": 1}, strategy=strategy, **options)).count(0) in (3, 4)


def test_a_worker_that_got_no_batch_may_miss_its_variables(train):
    def fn(config):
        model, is_late = nn.Linear(1, 1), not first_time("first")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        is_late and wait_for(Path("over").exists)
        for _ in bw.steps(1, model=model, optimizer=optimizer):
            for batch in bw.batches(torch.ones(4, 1), batch_size=2):
                loss = backward(model, lambda x: model(x).mean(), batch)
                optimizer.step()
            Path("over").touch()
            note("came", is_late)
            is_late or wait_for(lambda: len(notes("came")) > 2)
            bw.report(loss=loss)

    assert train(fn, workers=2, strategy=PS(), **SMALL).history[0]["version"] == 2


def test_workers_that_always_crash_end_the_job(train):
    def fn(config):
        config["where"] == "above" and os.abort()
        for _ in bw.steps(1, model=nn.Linear(1, 1)):
            os.abort()

    for where, cause in (("above", "SIGABRT"), ("inside", "one worker after another was lost")):
        with pytest.raises(bw.RunFailed, match=cause):
            train(fn, {"where": where}, workers=2, strategy=PS(), restarts=0, **SMALL)


def test_a_dismissed_worker_counts_against_no_batch(train):
    def each(batch):
        if batch.index >= 5 and bw.context().world_rank == 1 and first_time("resized"):
            bw.resize("job", 1)
            time.sleep(0.9)
        time.sleep(0.01)

    options = {"workers": (1, 2), "args": {"each": each}, "path": "job", **SMALL}
    assert_each_once(train(counting, {"steps": 2}, strategy=PS(batch_retries=0), **options), 2)
