"""Two public sets of learning curves that stand in for training. The docs give the credits."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

STEPS = 50
DIVERGED = 1000.0
"""Every tool gets this loss in place of NaN, which some of them would never stop."""


@dataclass(frozen=True)
class Axis:
    """One hyperparameter and its range, in a form that every tool's space can be made from."""

    name: str
    low: float
    high: float
    log: bool = False
    integer: bool = False


@functools.cache
def _arrays(path):
    with np.load(path) as file:
        return dict(file)


class Curve(NamedTuple):
    """What training one configuration gives."""

    losses: list[float]
    step_seconds: float


class Task:
    """One task of a set of curves.

    Attributes:
        file: The name of the set's file.
        task_count: The number of tasks in the set.
        axes: The hyperparameters.
    """

    _best_loss: float
    _median_loss: float

    def curve(self, config, claim):
        """Return a configuration's `Curve`.

        A set of measured curves gives each curve to one trial only. `claim(row)` takes a row for
        this trial, and returns False if another trial has it.
        """
        raise NotImplementedError

    def regret(self, losses):
        """Scale the best loss so far: 0 is the task's best, 1 its median, and 2 the most given."""
        best_so_far = np.minimum.accumulate(losses)
        regret = (best_so_far - self._best_loss) / (self._median_loss - self._best_loss)
        return np.minimum(regret, 2)


class LCBench(Task):
    """A network that predicts the accuracy and the seconds of each epoch, for 17 tasks."""

    file = "lcbench_surrogate.npz"
    task_count = 17
    axes = (
        Axis("batch_size", 16, 512, log=True, integer=True),
        Axis("learning_rate", 1e-4, 0.1, log=True),
        Axis("momentum", 0.1, 0.99),
        Axis("weight_decay", 1e-5, 0.1),
        Axis("num_layers", 1, 4, integer=True),
        Axis("max_units", 64, 1024, log=True, integer=True),
        Axis("max_dropout", 0, 1),
    )

    def __init__(self, folder, task):
        self._path = Path(folder, self.file)
        self._task = task
        reference = _arrays(self._path)["ref_val_accuracy"][task]
        self._best_loss = -reference[-1]
        self._median_loss = -reference[1]

    def curve(self, config, claim):
        """Run the network, a stack of gated residual blocks, with one input row for each epoch."""
        net = _arrays(self._path)
        inputs = np.array([[0, *(config[axis.name] for axis in self.axes)]] * STEPS, np.float32)
        inputs[:, 0] = np.arange(2, STEPS + 2)  # Epoch 1 is the untrained model.
        inputs[:, net["in_log"]] = np.log(inputs[:, net["in_log"]])
        inputs = (inputs - net["in_shift"]) / net["in_scale"]

        hidden = inputs @ net["w_in"] + net["task_bias"][self._task]
        for w1, b1, w2, b2 in zip(net["w1"], net["b1"], net["w2"], net["b2"], strict=True):
            value, gate = np.hsplit(hidden @ w1 + b1, 2)
            hidden = hidden + value * np.maximum(gate, 0) @ w2 + b2
        hidden = np.maximum(hidden * net["norm_scale"] + net["norm_shift"], 0)

        logits = hidden @ net["w_out"] + net["b_out"]
        outputs = net["out_scale"] / (1 + np.exp(-logits.astype(float))) + net["out_shift"]
        accuracies = np.exp(outputs[:, 1])
        total_seconds = outputs[-1, 0]
        return Curve((-accuracies).tolist(), step_seconds=total_seconds / (STEPS + 1))


class TaskSet(Task):
    """Measured curves of 1,000 settings of Adam, for six text classifiers."""

    file = "taskset_rnn.npz"
    task_count = 6
    axes = (
        Axis("learning_rate", 1e-8, 10, log=True),
        Axis("one_minus_beta1", 1e-4, 1, log=True),
        Axis("one_minus_beta2", 1e-6, 1, log=True),
        Axis("epsilon", 1e-10, 1e3, log=True),
        Axis("l1", 1e-8, 10, log=True),
        Axis("l2", 1e-8, 10, log=True),
        Axis("linear_decay", 1e-7, 1e-4, log=True),
        Axis("exponential_decay", 1e-6, 1e-3, log=True),
    )

    def __init__(self, folder, task):
        table = _arrays(Path(folder, self.file))
        settings = table["configs"].copy()
        settings[:, 1:3] = 1 - settings[:, 1:3]
        self._points = self._unit(settings)
        self._losses = np.fmin(table["valid_loss"][task, :, 1:], DIVERGED)
        bests = self._losses.min(1)
        self._best_loss = bests.min()
        self._median_loss = np.median(bests)

    def _unit(self, values):
        low, high = np.log([[axis.low, axis.high] for axis in self.axes]).T
        return (np.log(values) - low) / (high - low)

    def curve(self, config, claim):
        """Return the measured curve of the nearest setting that no other trial has had."""
        point = self._unit([config[axis.name] for axis in self.axes])
        nearest = np.argsort(((self._points - point) ** 2).sum(1))
        row = next(row for row in nearest.tolist() if claim(row))
        return Curve(self._losses[row].tolist(), step_seconds=1.0)


SETS = {"LCBench": LCBench, "TaskSet": TaskSet}


def is_held_out(task):
    """Return whether a task played no part in the choice of Budwood's defaults."""
    return task % 2 == 1
