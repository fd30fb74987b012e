"""Budwood's side: real calls of `bw.tune`, with nothing but a budget."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import budwood as bw
from benchmarks.search.curves import STEPS

SETTINGS = {
    "Budwood": {},
    "Budwood, no state": {"has_state": False},
}


def space_of(axes):
    def one(axis):
        if axis.integer:
            return bw.integer(axis.low, axis.high, log=axis.log)
        return (bw.loguniform if axis.log else bw.uniform)(axis.low, axis.high)

    return {axis.name: one(axis) for axis in axes}


def _train(config, task, folder, has_state):
    own = str(bw.context().trial_id)

    def claim(row):
        """Through files, as the trials may be in several processes."""
        if not os.path.lexists(path := f"{folder}/{row}"):
            with suppress(FileExistsError):
                os.symlink(own, path)
        return os.readlink(path) == own

    losses, seconds = task.curve(config, claim)
    for step in bw.steps(STEPS, **{"state": {}} if has_state else {}):
        bw.report(loss=losses[step], seconds=seconds)


class _Steps(bw.Callback):
    def __init__(self):
        self.done = []

    def on_report(self, trial, metrics):
        self.done.append((metrics["loss"], metrics["seconds"]))


def search(setting, task, seed, parallel, budget):
    """The loss and the seconds of each step. With `ordered`, the trials take turns."""
    options, steps = dict(SETTINGS[setting]), _Steps()
    with tempfile.TemporaryDirectory() as folder:
        bw.tune(
            _train,
            space_of(task.axes),
            minimize="loss",
            total_steps=budget,
            args={"task": task, "folder": folder, "has_state": options.pop("has_state", True)},
            parallel=parallel,
            backend="inline" if parallel == 1 else "local",
            ordered=True,
            seed=seed,
            path=Path(folder, "run"),
            callbacks=[steps],
            quiet=True,
            **options,
        )
    assert len(steps.done) == budget
    return np.array(steps.done)
