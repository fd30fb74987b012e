"""Data-parallel training beside a plain loop, DDP under torchrun, torchft and Ray Train."""

import os
import time
from contextlib import suppress
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.compare import Comparison

TOOLS = {
    "Budwood, 2 workers": "training budwood 2",
    "Budwood, 1 worker": "training budwood 1",
    "Budwood, async": "training budwood 2 async",
    "prepare, 2 workers": "training prepared 2",
    "prepare, 1 worker": "training prepared 1",
    "Lightning, 2 workers": "frameworks with_lightning 2",
    "Trainer, 2 workers": "frameworks with_trainer 2",
    "Plain loop": "training plain",
    "DDP on gloo": "training torchrun",
    "DDP on gloo, tuned": "training torchrun tuned",
    "torchft": "with_torchft supervisor",
    "torchft, tuned": "with_torchft supervisor tuned",
    "torchft, whole batch": "with_torchft supervisor tuned whole",
    "Ray Train": "training ray_train",
}
"""For each tool, its module under `benchmarks.tools` and that module's arguments."""
BATCH_SIZE = 256
UPDATES_IN_AN_EPOCH = 195
WARM_UP_UPDATES = 30
SECONDS_BETWEEN_KILLS = 10
KILLS = 3
SECONDS_TO_REJOIN = 90
"""A measurement fails if two ranks are not training again within this time."""


class _Update(NamedTuple):
    """One step of the optimizer, and the time at which it ended."""

    index: int
    time: float
    samples: int


def _start(launch, tool, epochs):
    os.environ["BENCHMARK_UPDATES"] = str(epochs * UPDATES_IN_AN_EPOCH)
    module, *arguments = TOOLS[tool].split()
    launch.start(f"tools.{module}", *arguments)


def _updates(launch):
    """Return the updates that have been logged so far. An update that is redone appears again."""
    lines = (line.split() for line in launch.lines("updates"))
    return [_Update(int(index), float(ended), int(samples)) for index, ended, samples in lines]


def _samples_a_second(updates):
    first, *timed = sorted(updates, key=lambda update: update.time)[WARM_UP_UPDATES:]
    return sum(update.samples for update in timed) / (timed[-1].time - first.time)


def speed(launch, tool):
    _start(launch, tool, epochs=2)
    launch.finish()
    return _samples_a_second(_updates(launch))


def alone(launch, tool):
    os.environ["BENCHMARK_UPDATES"] = str(3 * UPDATES_IN_AN_EPOCH)
    return share_of_a_plain_loop(launch, TOOLS["Plain loop"], TOOLS[tool])


def share_of_a_plain_loop(launch, plain_command, command):
    """Return the speed of a command's loop as a percentage of a plain loop's.

    The machine's speed drifts by more than is to be measured, so the two loops take short turns.
    """
    for name in ("plain", "budwood"):
        os.mkfifo(launch.folder / f"turn-{name}")
    # If nobody held this pipe open, the signal for the first turn could be lost.
    held_pipe = os.open(launch.folder / "turn-budwood", os.O_RDWR)
    for module, *arguments in (plain_command.split(), command.split()):
        launch.start(f"tools.{module}", *arguments)
    launch.finish()
    os.close(held_pipe)
    plain_seconds = sum(launch.numbers("plain")[3:-1])
    budwood_seconds = sum(launch.numbers("budwood")[3:-1])
    return 100 * plain_seconds / budwood_seconds


def _ranks_in_training(launch, since):
    """Return the live processes that have finished an update after the time `since`."""
    ranks = []
    for file in launch.folder.glob("ranks/*"):
        with suppress(psutil.NoSuchProcess):
            if float(file.read_text() or 0) > since:
                process = psutil.Process(int(file.name))
                if process.status() != psutil.STATUS_ZOMBIE:
                    ranks.append(process)
    return ranks


def _wait_for_two_ranks(launch):
    """Return the two ranks, once each of them has finished a further update."""
    since = time.monotonic()
    launch.wait_for(
        lambda: len(_ranks_in_training(launch, since)) == 2,
        SECONDS_TO_REJOIN,
        "two ranks that are training",
    )
    return _ranks_in_training(launch, since)


def _kill_a_rank(launch):
    """Kill the newer of two ranks that are training, and return the time. A miss is an error."""
    ranks = _wait_for_two_ranks(launch)
    if len(ranks) != 2:
        raise RuntimeError("the kill would have missed, as a rank has just ended by itself")
    victim = max(ranks, key=lambda process: (process.create_time(), process.pid))
    killed_at = time.monotonic()
    victim.kill()  # This raises if the process has gone.
    return killed_at


def _without_undone_runs(updates):
    """Under `prepare`, the batch that a kill hits runs three times, and only the last counts."""
    return [list(runs)[-1] for _, runs in groupby(updates, lambda update: update.index)]


def recovery(launch, tool):
    """Return the milliseconds to the next update and to a new one, and the work that was lost."""
    _start(launch, tool, epochs=1000)
    _wait_for_two_ranks(launch)
    launch.wait_for(lambda: len(launch.lines("updates")) > 1.5 * UPDATES_IN_AN_EPOCH)
    killed_at = _kill_a_rank(launch)
    time.sleep(1)  # Reading the log at this time would slow the recovery down.
    _wait_for_two_ranks(launch)
    last_before = [update for update in _updates(launch) if update.time <= killed_at][-1]
    launch.wait_for(lambda: _updates(launch)[-1].index > last_before.index + 5)

    after = _without_undone_runs(update for update in _updates(launch) if update.time > killed_at)
    # One update may still be finished by the survivor, with the gradient that it already had.
    recovered = after[1] if after[0].index == last_before.index + 1 else after[0]
    caught_up = {update.index: update for update in after}[last_before.index + 2]
    done_again = sum(
        max(earlier.index - later.index + 1, 0)
        for earlier, later in pairwise([last_before, *after])
    )
    dropped = sum(1 - update.samples / BATCH_SIZE for update in after)
    milliseconds = [1000 * (update.time - killed_at) for update in (recovered, caught_up)]
    return *milliseconds, done_again, dropped


def kills(launch, tool):
    """Return the speed under kills, as a percentage of the speed before them in the same run.

    A kill waits until the rank killed before it has been replaced. So the longest time between two
    kills is returned as well, and then the speed before the kills.
    """
    _start(launch, tool, epochs=1000)
    _wait_for_two_ranks(launch)
    updates_at_the_start = len(launch.lines("updates"))
    time.sleep(SECONDS_BETWEEN_KILLS)
    before_kills = _updates(launch)[updates_at_the_start:]
    kill_times = []
    for _ in range(KILLS):
        kill_times.append(_kill_a_rank(launch))
        time.sleep(SECONDS_BETWEEN_KILLS)
    ended = time.monotonic()
    launch.check()

    # An update that was done again counts once.
    last_before = before_kills[-1]
    samples_by_index = {
        update.index: update.samples
        for update in _updates(launch)
        if update.index > last_before.index and update.time <= ended
    }
    speed_under_kills = sum(samples_by_index.values()) / (ended - last_before.time)
    fault_free_speed = _samples_a_second(before_kills)
    longest_gap = max(later - earlier for earlier, later in pairwise(kill_times))
    return 100 * speed_under_kills / fault_free_speed, longest_gap, fault_free_speed


def stall(launch, tool):
    launch.start("tools.stall", tool)
    launch.finish()
    return 1000 * median(launch.numbers("stalls")), launch.numbers("bytes-a-step")[0] / 1e6


_ELASTIC = [
    "Budwood, 2 workers",
    "prepare, 2 workers",
    "Lightning, 2 workers",
    "Trainer, 2 workers",
]
CASES = [
    Comparison(
        speed,
        "Samples a second",
        [
            "Budwood, 2 workers",
            "prepare, 2 workers",
            "DDP on gloo",
            "DDP on gloo, tuned",
            "torchft",
            "torchft, tuned",
            "Plain loop",
        ],
    ),
    Comparison(
        alone,
        "Speed of one worker, as a share of a plain loop's (%)",
        ["Budwood, 1 worker", "prepare, 1 worker"],
    ),
    Comparison(
        recovery,
        "From kill -9 of a rank to the next update (ms)",
        [*_ELASTIC, "DDP on gloo", "torchft", "torchft, whole batch"],
        further_titles=(
            "From the kill to the first update that is not a repeat (ms)",
            "Finished updates that were lost and done again",
            "Batches that were dropped",
        ),
    ),
    Comparison(
        kills,
        "Share of the fault-free speed, with a kill every 10 s (%)",
        [*_ELASTIC, "DDP on gloo", "torchft, whole batch", "Ray Train"],
        further_titles=("The longest time between two kills (s)", "Fault-free samples a second"),
    ),
    Comparison(
        stall,
        "Stall to checkpoint 100 MB (ms)",
        ["Budwood", "async_save", "async_save, tuned", "torch.save"],
        further_titles=("Written at each step (MB)",),
    ),
]
