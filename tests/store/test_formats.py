"""A folder of each format version must open, whole, and continue."""

import fractions
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch._dynamo  # The fork server of each run would otherwise spend seconds on this import.

import budwood as bw
from budwood.checkpoints.manifest import FORMAT as FORMAT_OF_CHECKPOINTS
from budwood.store.schema import FORMAT
from tests.helpers import VARYING, PauseEveryStep, column, essence, note, notes, query, statuses
from tests.parallel.training import classifier, flat
from tests.servers.test_faults import RECORDS, counting, counts
from tests.store import mid_step_jobs

FIXTURES = Path(__file__).parent / "fixtures"


def fn(config):
    weights, state = np.zeros(2), {"seen": (0,)}
    bonus = bw.suggest("bonus", bw.choice([0.0]))
    for step in bw.steps(3, weights=weights, state=state):
        weights += config["x"]
        state["seen"] += (step,)
        bw.report(loss=weights[0] + bonus)


def test_a_folder_of_format_1_opens_and_continues(tune):
    shutil.copytree(FIXTURES / "format-1", "run")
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
    assert query("run", "PRAGMA user_version") == [(FORMAT,)]
    assert not Path("run/set-aside").exists()


def copied(kind):
    """Its driver was interrupted: a job in mid-step, and a population in its second round."""
    return shutil.copytree(FIXTURES / f"format-1-{kind}", kind)


def test_a_group_of_format_1_goes_on_in_mid_step(train):
    job = train(classifier, {"steps": 2}, workers=2, path=copied("group"))
    ours, theirs = (j.checkpoint.load()["model"] for j in (job, train(classifier, {"steps": 2})))
    assert (flat(ours) - flat(theirs)).abs().max() < 1e-9 and notes("batches")[0][:2] != "0 "


def test_a_parameter_server_of_format_1_goes_on_in_mid_step(train):
    options = {"args": {"each": lambda batch: note("batches", 1)}, "strategy": bw.ParameterServer()}
    job = train(counting, {"steps": 2}, path=copied("servers"), **options)
    assert counts(job) == [2] * RECORDS and len(notes("batches")) < 26


def test_a_population_of_format_1_goes_on_in_mid_round(tune):
    pbt = bw.PBT(population=2, interval=1, synchronous=True, share=0.5)
    options = {"scheduler": pbt, "parallel": 1, "ordered": True, "score": "last"}
    options["searcher"] = "random"  # The first release drew the members at random.
    runs = [
        tune(fn, {"x": bw.uniform(1, 2)}, **options, path=path)
        for path in (copied("population"), "unbroken")
    ]
    assert essence(runs[0]) == essence(runs[1])


def repeatable_metrics(job):
    varying = {*VARYING, "samples_per_second"}
    return [{k: v for k, v in entry.items() if k not in varying} for entry in job.history]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", mid_step_jobs.JOBS)
def test_a_mid_step_checkpoint_goes_on_exactly_from_its_batch(version, kind):
    shutil.copytree(FIXTURES / f"format-{version}-mid-step" / kind, "continued")
    continued = mid_step_jobs.run_job(kind, "continued", lambda batch: note("seen", batch.index))
    unbroken = mid_step_jobs.run_job(kind, "unbroken", lambda batch: None)

    assert min(map(int, notes("seen"))) >= mid_step_jobs.INTERRUPTED_BATCH
    assert continued.status == "completed"
    for ours, theirs in zip(*map(repeatable_metrics, (continued, unbroken)), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-12)
    monitored = [{e["version"]: e["loss"] for e in j.evaluations} for j in (continued, unbroken)]
    assert monitored[0] == pytest.approx(monitored[1], abs=1e-12)


def trade_off(config):
    return {"a": config["x"], "b": 1 - config["x"] + config["y"], "c": config["y"]}


FRONT = {"minimize": ["a", "b"], "constraints": "c <= 0.8", "seed": 0}
PLANE = {"x": bw.uniform(0, 1), "y": bw.uniform(0, 1)}


def test_a_tuner_of_format_1_keeps_its_front_and_its_samplers_notes():
    from optuna.samplers import NSGAIISampler

    run = bw.load(copied("tuner"))
    assert statuses(run) == ["completed"] * 7 + ["running"]
    assert run.front and all(t.scores == trade_off(t.config) and t.feasible for t in run.front)
    with bw.Tuner(
        PLANE, searcher=NSGAIISampler(population_size=3), path=run.path, **FRONT
    ) as tuner:
        tuner.tell(7, trade_off(run.trials[7].config))
        assert tuner.ask().id == 8


def test_format_1_gives_back_the_newer_dtypes_of_torch():
    saved = bw.load(copied("newer-dtypes")).best.checkpoint.load()
    assert saved["codes"].dtype == torch.float8_e4m3fn
    assert saved["codes"].view(torch.uint8).tolist() == [0, 1, 2, 3]
    assert (saved["held"].ids.dtype, saved["held"].ids.tolist()) == (torch.uint64, [1, 2**40])
    assert saved["held"].w.tolist() == [1, 1]


def with_every_kind_of_file(config):
    """The fixture was written with 64 bytes counting as large, so that it could stay small."""
    frozen, small = torch.ones(32), np.zeros(2)
    held = types.SimpleNamespace(array=np.zeros(16), tensor=torch.zeros(2, dtype=torch.complex64))
    for step in bw.steps(4, frozen=frozen, small=small, held=held):
        small += 1
        held.array += 2
        held.tensor += 3j
        note("steps", step)
        bw.report(loss=frozen[0] + small[0] + held.array[-1] + held.tensor[0].imag)


def test_a_folder_of_format_2_opens_and_continues(train):
    shutil.copytree(FIXTURES / "format-2", "job")
    assert bw.load("job").best.checkpoint.load()["held"].array.tolist() == [2] * 16
    job = train(with_every_kind_of_file, minimize="loss", path="job")
    assert (column(job, "loss"), notes("steps")) == ([7, 13, 19, 25], ["2", "3"])


def with_a_long_note(config):
    state = {"sum": 0}
    for step in bw.steps(8, state=state):
        state["sum"] += step
        bw.note(text=str(step) * 2000)
        bw.report(loss=-state["sum"])


def pause_at_each_step(path, total_steps):
    """The fixture of format 3 is this call with 6 steps."""
    options = {"scheduler": PauseEveryStep(), "backend": "inline", "quiet": True, "seed": 0}
    options |= {"minimize": "loss", "trials": 1, "total_steps": total_steps}
    return bw.tune(with_a_long_note, {"x": bw.grid([1])}, path=path, **options).trials[0]


def test_a_folder_of_format_3_opens_and_continues():
    shutil.copytree(FIXTURES / "format-3", "run")
    assert query("run", "SELECT is_split FROM trials") == [(1,)]
    trial = bw.load("run").trials[0]
    assert (len(trial._record.attempts), trial.notes) == (6, {"text": "5" * 2000})
    trial = pause_at_each_step("run", total_steps=8)
    assert column(trial, "loss") == [0, -1, -3, -6, -10, -15, -21, -28]
    assert bw.load("run").trials[0].notes == {"text": "7" * 2000}


def test_the_newest_format_has_a_fixture():
    assert (FIXTURES / f"format-{FORMAT}").is_dir()
    assert (FIXTURES / f"format-{FORMAT_OF_CHECKPOINTS}-mid-step").is_dir()
