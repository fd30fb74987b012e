"""By the clock: a race to a set accuracy on Fashion-MNIST, and the time that a decision takes."""

import time
from statistics import geometric_mean, median

import numpy as np

from benchmarks.launch import Launch
from benchmarks.overhead import start

ACCURACIES, PATIENCE = (0.865, 0.87, 0.875), 60
"""The network's limit is near 88%."""
TOOLS = ("Budwood", "Ray Tune", "Optuna, processes")
TRIALS = 20_000


def _race(tool, seed):
    """The seconds from the start of the process to its first step, and to each accuracy."""
    with Launch() as launch:
        began = time.monotonic()
        start(launch, tool, "race", seed)
        launch.wait_for(lambda: launch.lines("accuracies"))
        while True:
            time.sleep(0.5)
            steps = [list(map(float, line.split())) for line in launch.lines("accuracies")]
            seconds = [
                min([PATIENCE, *(at - began for at, own in steps if own >= accuracy)])
                for accuracy in (0, *ACCURACIES)
            ]
            if seconds[-1] < PATIENCE or time.monotonic() > began + PATIENCE:
                return seconds


def _with_interval(ratios):
    """Their geometric mean, and its 95% interval from resampling."""
    drawn = np.random.default_rng(0).choice(np.log(ratios), (10_000, len(ratios)))
    low, high = np.exp(np.quantile(drawn.mean(1), [0.025, 0.975]))
    return f"{geometric_mean(ratios):.2f} ({low:.2f} to {high:.2f})"


def race(seeds):
    print(f"\nSeconds to a first step, and to {ACCURACIES} on Fashion-MNIST; {PATIENCE} at most")
    rounds = []
    for seed in seeds:
        rounds.append([_race(tool, seed) for tool in TOOLS])
        pairs = zip(TOOLS, np.round(rounds[-1], 1), strict=True)
        print("    " + ", ".join(f"{tool} {own}" for tool, own in pairs), flush=True)
    firsts, *others = np.transpose(rounds)
    for accuracy, whole in zip(ACCURACIES, others, strict=True):
        for tool, own, since in zip(TOOLS, whole, whole - firsts, strict=True):
            ratios = own / whole[0], since / (whole - firsts)[0]
            text = "{} x Budwood; from the first step {} x".format(*map(_with_interval, ratios))
            print(f"  {accuracy:.1%} {tool:20}median {median(own):5.1f}  {text}", flush=True)


def decisions():
    print("\nAn event that makes a trial, by default (ms): median, 99th percentile, most")
    for kind in ("plain", "with steps", "with steps and two objectives"):
        with Launch() as launch:
            start(launch, "Budwood", "decisions", f"{TRIALS} {kind}")
            launch.finish()
            trials, seconds = np.array([line.split() for line in launch.lines("out")], float).T
            [collection] = launch.numbers("collection")
        makes_one = np.diff(trials, prepend=0) > 0
        for low, high in ((0, 500), (500, TRIALS)):
            times = 1000 * seconds[makes_one & (low < trials) & (trials <= high)]
            figures = "".join(f"{value:7.1f}" for value in np.quantile(times, [0.5, 0.99, 1]))
            print(f"  {kind:32}trials {low:4} to {high:6}{figures}", flush=True)
        print(f"  {kind:32}the longest garbage collection {1000 * collection:11.1f}", flush=True)
