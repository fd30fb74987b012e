"""A folder of each format version must open, whole, and continue."""

import fractions
import shutil
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from budwood.store.schema import FORMAT
from tests.helpers import column, statuses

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
