"""A folder of each format version must open, whole, and continue."""

import fractions
import shutil
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from budwood.store.schema import FORMAT
from tests.helpers import column, essence, note, notes, statuses
from tests.parallel.training import classifier, flat
from tests.servers.test_faults import RECORDS, counting, counts

FIXTURES = Path(__file__).parent / "fixtures"


def fn(config):
    weights, state = np.zeros(2), {"seen": (0,)}
    bonus = bw.suggest("bonus", bw.choice([0.0]))
    for step in bw.steps(3, weights=weights, state=state):
        weights += config["x"]
        state["seen"] += (step,)
        bw.report(loss=weights[0] + bonus)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_folder_of_this_format_opens_and_continues(tune, version):
    shutil.copytree(FIXTURES / f"format-{version}", "run")
    run = bw.load("run")
    assert statuses(run) == ["completed", "paused", "failed", "paused"]
    assert run.best.config == {"x": 1, "kind": "fractions.Fraction", "shape": (1, 2), "bonus": 0}
    assert (column(run.best, "loss"), str(column(run.best, "odd")[0])) == ([1, 2, 3], "nan")
    assert run.best.latest_checkpoint.load()["state"] == {"seen": (0, 0, 1, 2)}
    assert run.best.log == "step 0\nstep 1\nstep 2\n"
    assert "a bad region" in run.trials[2].error

    space = {"x": bw.grid([1, 2, 4, 3, 5]), "kind": fractions.Fraction, "shape": (1, 2)}
    run = tune(fn, space, scheduler=bw.ASHA(), parallel=1, path="run")
    assert [trial.config["x"] for trial in run.trials] == [1, 2, 4, 3, 5]
    assert column(run.trials[1], "loss") == [2, 4, 6]


def copied(kind, version):
    """Its driver was interrupted: a job in mid-step, and a population in its second round."""
    return shutil.copytree(FIXTURES / f"format-{version}-{kind}", kind)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_so_does_a_group(train, version):
    job = train(classifier, {"steps": 2}, workers=2, path=copied("group", version))
    ours, theirs = (j.checkpoint.load()["model"] for j in (job, train(classifier, {"steps": 2})))
    assert (flat(ours) - flat(theirs)).abs().max() < 1e-9 and notes("batches")[0][:2] != "0 "


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_so_does_a_parameter_server(train, version):
    options = {"args": {"each": lambda batch: note("batches", 1)}, "strategy": bw.ParameterServer()}
    job = train(counting, {"steps": 2}, path=copied("servers", version), **options)
    assert counts(job) == [2] * RECORDS and len(notes("batches")) < 26


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_so_does_a_population(tune, version):
    pbt = bw.PBT(population=2, interval=1, synchronous=True, share=0.5)
    options = {"scheduler": pbt, "parallel": 1, "ordered": True, "score": "last"}
    runs = [
        tune(fn, {"x": bw.uniform(1, 2)}, **options, path=path)
        for path in (copied("population", version), "unbroken")
    ]
    assert essence(runs[0]) == essence(runs[1])


def trade_off(config):
    return {"a": config["x"], "b": 1 - config["x"] + config["y"], "c": config["y"]}


FRONT = {"minimize": ["a", "b"], "constraints": "c <= 0.8", "seed": 0}
PLANE = {"x": bw.uniform(0, 1), "y": bw.uniform(0, 1)}


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_so_does_a_tuner_with_a_front_and_a_samplers_notes(version):
    from optuna.samplers import NSGAIISampler

    run = bw.load(copied("tuner", version))
    assert statuses(run) == ["completed"] * 7 + ["running"]
    assert run.front and all(t.scores == trade_off(t.config) and t.feasible for t in run.front)
    with bw.Tuner(
        PLANE, searcher=NSGAIISampler(population_size=3), path=run.path, **FRONT
    ) as tuner:
        tuner.tell(7, trade_off(run.trials[7].config))
        assert tuner.ask().id == 8
