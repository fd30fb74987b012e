"""Two public sets of learning curves that stand in for training. The docs give the credits."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

STEPS = 50
DIVERGED = 1000.0
"""Every tool gets this loss in place of NaN, which some of them would never stop."""


@dataclass(frozen=True)
class Axis:
    name: str
    low: float
    high: float
    log: bool = False
    integer: bool = False


@functools.cache
def _arrays(path):
    with np.load(path) as file:
        return dict(file)


class LCBench:
    """A network that predicts the accuracy and the seconds of each epoch, for 17 tasks."""

    file, tasks = "lcbench_surrogate.npz", 17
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
        self._path, self._task = Path(folder, self.file), task
        reference = _arrays(self._path)["ref_val_accuracy"][task]
        self._best, self._median = -reference[-1], -reference[1]

    def curve(self, config, claim):
        """The loss at each step, and the seconds that one takes."""
        net = _arrays(self._path)
        x = np.array([[0, *(config[axis.name] for axis in self.axes)]] * STEPS, np.float32)
        x[:, 0] = np.arange(2, STEPS + 2)  # Epoch 1 is the untrained model.
        x[:, net["in_log"]] = np.log(x[:, net["in_log"]])
        h = (x - net["in_shift"]) / net["in_scale"] @ net["w_in"] + net["task_bias"][self._task]
        for w1, b1, w2, b2 in zip(net["w1"], net["b1"], net["w2"], net["b2"], strict=True):
            value, gate = np.hsplit(h @ w1 + b1, 2)
            h = h + value * np.maximum(gate, 0) @ w2 + b2
        y = np.maximum(h * net["norm_scale"] + net["norm_shift"], 0) @ net["w_out"] + net["b_out"]
        y = net["out_scale"] / (1 + np.exp(-y.astype(float))) + net["out_shift"]
        return (-np.exp(y[:, 1])).tolist(), y[-1, 0] / (STEPS + 1)

    def regret(self, losses):
        return np.minimum(
            (np.minimum.accumulate(losses) - self._best) / (self._median - self._best), 2
        )


class TaskSet(LCBench):
    """Measured curves of 1,000 settings of Adam, for six text classifiers."""

    file, tasks = "taskset_rnn.npz", 6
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
        self._best, self._median = bests.min(), np.median(bests)

    def _unit(self, values):
        low, high = np.log([[axis.low, axis.high] for axis in self.axes]).T
        return (np.log(values) - low) / (high - low)

    def curve(self, config, claim):
        """That of the nearest row that `claim(row)` finds unused."""
        point = self._unit([config[axis.name] for axis in self.axes])
        nearest = np.argsort(((self._points - point) ** 2).sum(1))
        return self._losses[next(filter(claim, nearest.tolist()))].tolist(), 1.0


SETS = {"LCBench": LCBench, "TaskSet": TaskSet}


def is_held_out(task):
    """The defaults were chosen on the other tasks alone."""
    return task % 2 == 1
