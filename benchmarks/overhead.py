"""What each tool costs beyond the trials themselves."""

import os
import shutil
import time
from contextlib import suppress
from glob import glob
from statistics import median

import psutil

from benchmarks import work
from benchmarks.compare import Comparison

TOOLS = {
    "Budwood": [("with_budwood",)],
    "Budwood, median rule": [("with_budwood", "median")],
    "Budwood, default searcher": [("with_budwood", "local", "auto")],
    "Budwood on Ray": [("with_budwood", "ray")],
    "Ray Tune": [("with_ray",)],
    "Ray Tune, median rule": [("with_ray", "median")],
    "Optuna": [("with_optuna", "optuna")],
    "Optuna, /dev/shm": [("with_optuna", "optuna", "shm")],
    "Optuna, threads": [("with_optuna", "optuna", "threads")],
    "Optuna, processes": [("with_optuna", "optuna", number) for number in (0, 1)],
    "Rustuna": [("with_optuna", "rustuna")],
    "Rustuna, processes": [("with_optuna", "rustuna", number) for number in (0, 1)],
    "Disk alone": [("disk_floor", number, "cached") for number in (0, 1)],
    "Disk alone, fsync": [("disk_floor", number, "fsync") for number in (0, 1)],
}
"""For each tool, the processes to start: a module of `benchmarks.tools`, and its arguments."""
ALONE = ["Budwood", "Ray Tune", "Optuna", "Rustuna"]
TWO_AT_ONCE = ["Budwood", "Ray Tune", "Optuna, threads", "Optuna, processes", "Rustuna, processes"]


def start(launch, tool, case, *case_arguments):
    """Start the processes in which a tool runs a case."""
    for module, *arguments in TOOLS[tool]:
        launch.start(f"tools.{module}", case, *arguments, *case_arguments)


def _seconds_to_exit(launch, tool, case):
    began = time.monotonic()
    start(launch, tool, case)
    launch.finish()
    return time.monotonic() - began


def _rate(launch, tool, case, count):
    """Return the calls of `work.stamp` in a second, from the first of them to the last."""
    _seconds_to_exit(launch, tool, case)
    stamps = launch.numbers("stamps")
    assert len(stamps) == count, f"{tool} did {len(stamps)} of {count}"
    return _per_second(stamps)


def _per_second(stamps):
    return (len(stamps) - 1) / (max(stamps) - min(stamps))


def empty(launch, tool):
    return _rate(launch, tool, "empty", work.EMPTY_TRIALS)


def reports(launch, tool):
    return _rate(launch, tool, "reports", work.REPORTING_TRIALS * work.REPORTS)


def noisy_reports(launch, tool):
    """Return the reports a second, and their number, since each rule stops other trials."""
    _seconds_to_exit(launch, tool, "noisy_reports")
    stamps = launch.numbers("stamps")
    return _per_second(stamps), len(stamps)


def one(launch, tool):
    return _seconds_to_exit(launch, tool, "one")


def memory(launch, tool):
    """Return the proportional set size of all the processes, in MB, while two trials run."""
    start(launch, tool, "memory")
    launch.wait_for(lambda: len(launch.lines("stamps")) == 2)
    time.sleep(1)
    total = 0
    for process in launch.processes():
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    (launch.folder / "measured").touch()
    launch.finish()
    return total / 1e6


def suggestion(launch, tool):
    """Return the milliseconds of a suggestion. "TOOL at N" sets the number of earlier trials."""
    tool, _, history = tool.partition(" at ")
    start(launch, tool, "suggestion", *history.split())
    launch.finish()
    return 1000 * median(launch.numbers("out"))


def fashion(launch, tool):
    seconds = _seconds_to_exit(launch, tool, "fashion")
    accuracies = [float(line.split()[1]) for line in launch.lines("accuracies")]
    assert len(accuracies) == len(work.FASHION) and max(accuracies) > 0.8
    return seconds


def restart(launch, tool):
    """Return the seconds from starting the program again, after a kill -9, to its first trial."""
    start(launch, tool, "restart")
    launch.wait_for(lambda: len(launch.lines("stamps")) >= 14)
    if tool == "Ray Tune":  # Ray Tune cannot continue before its first snapshot.
        launch.wait_for(lambda: list(launch.folder.glob("run/experiment_state*")))
    launch.kill_all()
    time.sleep(1)
    os.remove(launch.folder / "stamps")
    shutil.rmtree(launch.folder / "workers")
    began = time.monotonic()
    start(launch, tool, "restart")
    launch.wait_for(lambda: launch.lines("stamps"))
    return min(launch.numbers("stamps")) - began


def population(launch, tool):
    began = time.monotonic()
    peak_checkpoints = 0
    start(launch, tool, "population")
    pattern = "run/checkpoints/*" if tool == "Budwood" else "run/*/checkpoint_*"
    while any(process.poll() is None for process in launch.started):
        peak_checkpoints = max(peak_checkpoints, len(glob(pattern, root_dir=launch.folder)))
        time.sleep(0.01)
    seconds = time.monotonic() - began
    launch.finish()
    if peak_checkpoints:
        print(f"    {tool}: at most {peak_checkpoints} checkpoints on disk", flush=True)
    return seconds


def scale(launch, setting):
    """Return the microseconds for each trial. `setting` is a searcher and a number of trials."""
    start(launch, "Budwood", "scale", *setting.split())
    launch.finish()
    seconds, kilobytes = launch.numbers("out")
    print(f"    {setting}: the driver's peak was {kilobytes * 1024 / 1e6:.0f} MB", flush=True)
    return seconds * 1e6


CASES = [
    Comparison(
        empty,
        "Empty trials a second, 2 at once unless Optuna has one process and thread",
        [*TWO_AT_ONCE, "Optuna", "Optuna, /dev/shm", "Budwood, default searcher"],
    ),
    Comparison(
        reports,
        "Reports a second, scheduler deciding",
        [
            "Budwood",
            "Ray Tune",
            "Optuna, threads",
            "Optuna, processes",
            "Budwood, median rule",
            "Ray Tune, median rule",
        ],
    ),
    Comparison(
        noisy_reports,
        "Reports a second, with noisy learning curves of which the scheduler stops most",
        ["Budwood, median rule", "Ray Tune, median rule", "Ray Tune", "Budwood"],
        further_titles=("Reports made",),
    ),
    Comparison(one, "Whole process, one empty trial (s)", ALONE),
    Comparison(memory, "Memory of the process tree, 2 trials at once (MB)", TWO_AT_ONCE),
    Comparison(
        suggestion,
        "One TPE suggestion at 5,000 trials (ms)",
        ["Budwood", "Budwood at 1000", "Optuna", "Rustuna"],
    ),
    Comparison(
        fashion,
        "32 Fashion-MNIST trials, whole process (s)",
        ["Budwood", "Ray Tune", "Optuna, processes"],
    ),
    Comparison(restart, "From restart to work (s)", ["Budwood", "Ray Tune"]),
    Comparison(
        population,
        "PBT, 8 members, 10 rounds, 20 MB, whole process (s)",
        ["Budwood", "Ray Tune", "Disk alone", "Disk alone, fsync"],
    ),
    Comparison(
        scale,
        "Time per trial, in one round (us)",
        ["random 10000", "random 100000", "auto 10000", "auto 100000"],
        most_rounds=1,
    ),
]
