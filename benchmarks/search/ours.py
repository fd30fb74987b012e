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
    def distribution_of(axis):
        if axis.integer:
            return bw.integer(axis.low, axis.high, log=axis.log)
        if axis.log:
            return bw.loguniform(axis.low, axis.high)
        return bw.uniform(axis.low, axis.high)

    return {axis.name: distribution_of(axis) for axis in axes}


def _train(config, task, folder, has_state):
    trial_id = str(bw.context().trial_id)

    def claim(row):
        """Claim a row by making a file, as the trials may be in several processes."""
        path = f"{folder}/{row}"
        if not os.path.lexists(path):
            with suppress(FileExistsError):
                os.symlink(trial_id, path)
        return os.readlink(path) == trial_id

    losses, seconds = task.curve(config, claim)
    objects = {"state": {}} if has_state else {}
    for step in bw.steps(STEPS, **objects):
        bw.report(loss=losses[step], seconds=seconds)


class _StepLog(bw.Callback):
    """Notes the loss and the seconds of each step, in the order of their reports."""

    def __init__(self):
        self.done = []

    def on_report(self, trial, metrics):
        self.done.append((metrics["loss"], metrics["seconds"]))


def search(setting, task, seed, parallel, budget, path=None, **options):
    """Return the loss and the seconds of each step. With `ordered`, the trials take turns."""
    options |= SETTINGS[setting]
    has_state = options.pop("has_state", True)
    steps = _StepLog()
    with tempfile.TemporaryDirectory() as folder:
        bw.tune(
            _train,
            space_of(task.axes),
            minimize="loss",
            total_steps=budget,
            args={"task": task, "folder": folder, "has_state": has_state},
            parallel=parallel,
            backend="inline" if parallel == 1 else "local",
            ordered=True,
            seed=seed,
            path=path or Path(folder, "run"),
            callbacks=[steps],
            quiet=True,
            find_state=False,  # These loops have no state, and looking for it takes time.
            **options,
        )
    assert len(steps.done) == budget
    return np.array(steps.done)
