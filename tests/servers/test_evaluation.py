"""Scoring a fixed version, while training goes on or by itself."""

import os
import signal
import time

import numpy as np
import pytest
import torch

import budwood as bw
from budwood.torch import evaluate, export, monitor, predict
from tests.helpers import column, first_time, note, notes, wait_for
from tests.servers.recommender import DATA, SMALL, Model, recommender

PS = bw.ParameterServer


def loss_of(checkpoint):
    (model := Model()).load_state_dict(checkpoint.load()["model"])
    return model(DATA).item()


def watched(config, scoring=lambda: None, each=lambda batch: None):
    def above(model):
        def score(data):
            scoring()
            return {"loss": model(data), "records": (torch.tensor(len(data[0])), 1)}

        monitor(model, score, DATA, batch_size=21, **config["every"])

    recommender(config, each, above)


@pytest.mark.slow_except("async-1")
@pytest.mark.parametrize(("mode", "evaluators"), [("sync", 0), ("async", 0), ("async", 1)])
def test_each_version_is_scored_as_it_was_while_training_goes_on(train, mode, evaluators):
    def scoring():
        note("scored by", os.getpid())
        note("order", "s")
        time.sleep(0.01)

    def each(batch):
        note("trained by", os.getpid())
        note("order", "t")
        time.sleep(0.01)

    strategy = PS(mode=mode, servers=2, evaluators=evaluators, save_every=5, keep_versions=9)
    options = {"workers": 3, "strategy": strategy, "args": {"scoring": scoring, "each": each}}
    job = train(watched, {"every": {"versions": 5}}, **options, **SMALL)
    assert [row["version"] for row in job.evaluations] == [5, 10, 15, 20, 25, 30]
    for row in job.evaluations:
        assert row["loss"] == pytest.approx(loss_of(job.checkpoint_at(row["version"])), abs=1e-12)
        assert row["records"] * 5 == 103
    assert len(notes("scored by")) == 6 * 5
    if evaluators:
        [evaluator] = set(notes("scored by")) - set(notes("trained by"))
        assert notes("scored by").count(evaluator) >= 25 and "sts" in "".join(notes("order"))


def test_a_held_version_outlives_its_checkpoint_and_the_servers(train):
    def scoring():
        if first_time("first score"):
            wait_for(lambda: min(bw.load("job").trials[0].versions, default=0) > 8)
            members = bw.load("job").trials[0]._record.attempts[0].members
            os.kill(next(member.pid for member in members if member.number == 0), signal.SIGKILL)

    config, strategy = (
        {"every": {"versions": 8}},
        PS(servers=2, evaluators=1, save_every=2, keep_versions=1),
    )
    job = train(
        watched,
        config,
        workers=2,
        strategy=strategy,
        args={"scoring": scoring},
        path="job",
        **SMALL,
    )
    alone = train(watched, config, workers=1)
    assert [row["version"] for row in job.evaluations] == [8, 16, 24, 32] and job.versions == [
        32,
        33,
    ]
    for ours, theirs in zip(job.evaluations, alone.evaluations, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-12)


@pytest.mark.parametrize("strategy", [PS(), bw.AllReduce()])
def test_a_monitor_may_go_by_seconds(train, strategy):
    options = {"workers": 2, "strategy": strategy, "args": {"each": lambda _: time.sleep(0.02)}}
    rows = train(watched, {"every": {"seconds": 0.15}}, **options, **SMALL).evaluations
    assert 2 <= len(rows) < 33 and min(np.diff([row["timestamp"] for row in rows])) > 0.14


def test_jobs_that_only_evaluate_or_predict(train):
    trained = train(recommender, strategy=PS(save_every=20), **SMALL).checkpoint_at(20)
    strangers = torch.cat([DATA[0], torch.arange(50)])

    def fn(config):
        model = Model()

        def outputs(ids):
            if 7 in ids and config["kill"] and first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            return model.users(ids)

        bw.steps(0, model=model)
        predict(model, outputs, strangers, "out/rows.npy", batch_size=16)
        return evaluate(model, model.score, DATA, batch_size=10)

    (model := Model()).load_state_dict(trained.load()["model"])
    for strategy in (PS(servers=2), None):
        config = {"kill": strategy is not None}
        job = train(fn, config, start_from=trained, workers=2, strategy=strategy, **SMALL)
        assert column(job, "loss") == [pytest.approx(loss_of(trained), abs=1e-12)]
        assert np.array_equal(np.load("out/rows.npy"), model.users(strangers).detach())
        assert os.listdir("out") == ["rows.npy"]


@pytest.mark.slow
def test_the_export_loads_without_budwood(train, scripts):
    job = train(recommender, strategy=PS(servers=2), **SMALL)
    export(job.checkpoint, "model.pt")
    (model := Model()).load_state_dict(torch.load("model.pt"))
    assert model(DATA).item() == pytest.approx(job.history[-1]["loss"], abs=1e-12)
    user = DATA[0][0].item()
    plain = f"""
import sys; sys.modules["budwood"] = None
import torch
state = torch.load("model.pt", weights_only=True)
print(state["users.weight"][torch.searchsorted(state["users.ids"], {user})].tolist())
"""
    assert eval(scripts.finish(scripts.start("-c", plain))) == model.users([user])[0].tolist()
    with pytest.raises(ValueError, match=r"no state dict named 'modle'.*name=\"model\""):
        export(job.checkpoint, "model.pt", name="modle")


def test_a_break_loses_no_evaluation(train):
    def fn(config):
        model = Model()
        monitor(model, model.score, DATA, versions=2)
        for _ in bw.steps(2, model=model):
            for _ in range(2):
                for batch in bw.batches(DATA, batch_size=1):
                    if batch.index % 2:
                        break

    assert [row["version"] for row in train(fn).evaluations] == [2, 4, 6, 8]
