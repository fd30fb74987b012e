"""A loop under `prepare` beside a plain one, on one GPU."""

import os
from statistics import median

from benchmarks import training
from benchmarks.compare import Comparison

UPDATES = 600
UPDATES_IN_A_TURN = 10
"""This is as in `tools/training.py`, whose import would bring torch into this process."""


def gpu(launch, network):
    os.environ["BENCHMARK_UPDATES"] = str(UPDATES)
    commands = f"on_gpu plain {network}", f"on_gpu prepared {network}"
    share = training.share_of_a_plain_loop(launch, *commands)
    return share, 1000 * median(launch.numbers("plain")) / UPDATES_IN_A_TURN


CASE = Comparison(
    gpu,
    "Speed of one worker under prepare, as a share of a plain loop's (%)",
    ["transformer", "convolutional", "perceptron"],
    further_titles=("A batch of the plain loop (ms)",),
)
