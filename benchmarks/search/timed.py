"""By the clock: a race to a set accuracy on Fashion-MNIST, and the time that a decision takes."""

import time
from statistics import geometric_mean, median

import numpy as np

from benchmarks.launch import Launch
from benchmarks.overhead import start

ACCURACY, PATIENCE = 0.88, 150
TOOLS = ("Budwood", "Ray Tune", "Optuna, processes")


def _race(tool, seed):
    """The seconds from the start of the process, and from the end of its first step."""
    with Launch() as launch:
        began = time.monotonic()
        start(launch, tool, "race", seed)
        while True:
            time.sleep(0.5)
            launch.wait_for(lambda: launch.lines("accuracies"))
            steps = [list(map(float, line.split())) for line in launch.lines("accuracies")]
            reached = [at for at, accuracy in steps if accuracy >= ACCURACY]
            if reached or time.monotonic() > began + PATIENCE:
                end = min([*reached, began + PATIENCE])
                return end - began, end - steps[0][0]


def race(seeds):
    print(f"\nSeconds to {ACCURACY:.0%} on Fashion-MNIST; {PATIENCE} if it took longer", flush=True)
    rounds = []
    for seed in seeds:
        rounds.append([_race(tool, seed) for tool in TOOLS])
        print(
            "    " + ", ".join(f"{t} {s:.1f}" for t, (s, _) in zip(TOOLS, rounds[-1], strict=True)),
            flush=True,
        )
    for title, seconds in zip(
        ("whole process", "from the first step"), np.transpose(rounds), strict=True
    ):
        for tool, own in zip(TOOLS, seconds, strict=True):
            ratio = f"{geometric_mean(own / seconds[0]):.2f} x {TOOLS[0]}"
            print(f"  {tool + ', ' + title:42}median {median(own):6.1f}  {ratio}")


def decisions():
    print("\nAn event that makes a trial, by default (ms): median, 99th percentile, most")
    for kind in ("5000 plain", "5000 with steps", "5000 with steps and two objectives"):
        with Launch() as launch:
            start(launch, "Budwood", "decisions", kind)
            launch.finish()
            trials, seconds = np.array([line.split() for line in launch.lines("out")], float).T
        makes_one = np.diff(trials, prepend=0) > 0
        for low, high in ((0, 500), (500, 5000)):
            times = 1000 * seconds[makes_one & (low < trials) & (trials <= high)]
            figures = "".join(f"{value:7.1f}" for value in np.quantile(times, [0.5, 0.99, 1]))
            print(f"  {kind[5:]:32}trials {low:4} to {high:4}{figures}", flush=True)
