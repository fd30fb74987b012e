"""Cheap trials, with Budwood and Optuna at their defaults: the whole process, and its result."""

import time
from itertools import product
from statistics import fmean, geometric_mean, median

from benchmarks.cheap_problems import HELD_OUT, PROBLEMS, TRIALS
from benchmarks.launch import Launch

TOOLS = ("Budwood", "Optuna")


def _search(tool, problem, seed):
    """Return the seconds from the interpreter's start to its exit, and the best loss."""
    with Launch() as launch:
        began = time.monotonic()
        launch.start("tools.cheap", tool, problem, seed)
        launch.finish()
        return time.monotonic() - began, float(launch.lines("out")[-1])


def _print_row(problem, seeds):
    """Return the ratio of the times, and the share of all pairs of searches that Budwood wins."""
    ours, theirs = zip(*([_search(tool, problem, s) for tool in TOOLS] for s in seeds), strict=True)
    our_seconds, our_losses = zip(*ours, strict=True)
    their_seconds, their_losses = zip(*theirs, strict=True)
    ratio = median(their / our for our, their in zip(our_seconds, their_seconds, strict=True))
    wins = fmean(our < their for our, their in product(our_losses, their_losses))
    label = problem if problem in HELD_OUT else f"{problem} (tuned on)"
    times = f"{median(our_seconds):9.2f}{median(their_seconds):9.2f}{ratio:8.1f}x"
    losses = f"{median(our_losses):11.3g}{median(their_losses):11.3g}{wins:9.0%}"
    print(f"  {label:26}{times}{losses}", flush=True)
    return ratio, wins


def main(seeds):
    print(
        f"\n{TRIALS} cheap trials, {len(seeds)} seeds: the median seconds, and the median best loss"
    )
    times = f"{'Budwood':>9}{'Optuna':>9}{'Faster':>9}"
    losses = f"{'Budwood':>11}{'Optuna':>11}{'Better':>9}"
    print(f"  {'':26}{times}{losses}")
    ratios, wins = zip(*(_print_row(problem, seeds) for problem in PROBLEMS), strict=True)
    print(f"  {'Mean (geometric for times)':44}{geometric_mean(ratios):8.1f}x{fmean(wins):31.0%}")
