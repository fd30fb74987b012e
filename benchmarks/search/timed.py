"""By the clock: a race to a set accuracy on Fashion-MNIST, and the time that decisions take."""

import time
from functools import partial
from statistics import geometric_mean, median

import numpy as np

from benchmarks.launch import Launch
from benchmarks.overhead import start

ACCURACIES = (0.865, 0.87, 0.875)
"""The goals of the race. The network's limit is near 88%."""
MAX_SECONDS = 60
TOOLS = ("Budwood", "Ray Tune", "Optuna, processes")
TRIALS = 20_000
_WAITING_RUNS = ((1, 1, 1, 120), (16, 1, 1, 60), (64, 1, 1, 30), (16, 5, 1, 150), (16, 1, 16, 60))
"""The workers, the seconds of a step, the steps of a trial, and the seconds of the run."""


def _race(tool, seed):
    """Return the seconds from the start of the process to its first step, and to each accuracy."""
    with Launch() as launch:
        began = time.monotonic()
        start(launch, tool, "race", seed)
        launch.wait_for(lambda: launch.lines("accuracies"))
        while True:
            time.sleep(0.5)
            steps = [list(map(float, line.split())) for line in launch.lines("accuracies")]
            seconds = [_seconds_to_reach(goal, steps, began) for goal in (0, *ACCURACIES)]
            if seconds[-1] < MAX_SECONDS or time.monotonic() > began + MAX_SECONDS:
                return seconds


def _seconds_to_reach(goal, steps, began):
    seconds = [ended - began for ended, accuracy in steps if accuracy >= goal]
    return min([MAX_SECONDS, *seconds])


def _mean_with_interval(ratios):
    """Format the ratios' geometric mean, and its 95% interval from resampling."""
    drawn = np.random.default_rng(0).choice(np.log(ratios), (10_000, len(ratios)))
    low, high = np.exp(np.quantile(drawn.mean(1), [0.025, 0.975]))
    return f"{geometric_mean(ratios):.2f} ({low:.2f} to {high:.2f})"


def _round(seed):
    return [_race(tool, seed) for tool in TOOLS]


def race(results, seeds):
    """A round is kept whole, so that the tools of one seed were always measured side by side."""
    print(f"\nSeconds to a first step, and to {ACCURACIES} on Fashion-MNIST; {MAX_SECONDS} at most")
    rounds = []
    for seed in seeds:
        rounds.append(results.get("Budwood and peers", ("race", seed), partial(_round, seed)))
        by_tool = zip(TOOLS, np.round(rounds[-1], 1), strict=True)
        print("    " + ", ".join(f"{tool} {seconds}" for tool, seconds in by_tool), flush=True)

    # Each of these arrays has a row for each tool, Budwood first, and a column for each seed.
    to_first_step, *to_accuracies = np.transpose(rounds)
    for accuracy, from_start in zip(ACCURACIES, to_accuracies, strict=True):
        from_first_step = from_start - to_first_step
        for row, tool in enumerate(TOOLS):
            whole_ratio = _mean_with_interval(from_start[row] / from_start[0])
            training_ratio = _mean_with_interval(from_first_step[row] / from_first_step[0])
            print(
                f"  {accuracy:.1%} {tool:20}median {median(from_start[row]):5.1f}  "
                f"{whole_ratio} x Budwood; from the first step {training_ratio} x",
                flush=True,
            )


def decisions():
    print("\nAn event that makes a trial, by default (ms): median, 99th percentile, most")
    for kind in ("plain", "with steps", "with steps and two objectives"):
        with Launch() as launch:
            start(launch, "Budwood", "decisions", f"{TRIALS} {kind}")
            launch.finish()
            trials, seconds = np.array([line.split() for line in launch.lines("out")], float).T
            [gc_seconds] = launch.numbers("collection")
        makes_a_trial = np.diff(trials, prepend=0) > 0
        for low, high in ((0, 100), (100, TRIALS)):
            times = 1000 * seconds[makes_a_trial & (low < trials) & (trials <= high)]
            figures = "".join(f"{value:7.1f}" for value in np.quantile(times, [0.5, 0.99, 1]))
            print(f"  {kind:32}trials {low:4} to {high:6}{figures}", flush=True)
        print(f"  {kind:32}the longest garbage collection {1000 * gc_seconds:11.1f}", flush=True)


def waiting():
    print("\nThe share of the workers' time that lies between steps, by default")
    for settings in _WAITING_RUNS:
        workers, step_seconds, steps, _ = settings
        with Launch() as launch:
            start(launch, "Budwood", "waiting", *map(str, settings))
            launch.finish()
            began, ended = np.array([line.split() for line in launch.lines("steps")], float).T
        # This leaves out the start of the workers, and the end of the run.
        span = np.sort(began)[workers - 1], began.max()
        busy = (ended.clip(*span) - began.clip(*span)).sum() / (span[1] - span[0]) / workers
        label = f"{workers} workers, {steps} steps of {step_seconds} s"
        print(f"  {label:32}{1 - busy:6.2%} in {len(began)} steps", flush=True)
