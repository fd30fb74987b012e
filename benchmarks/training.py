"""Data-parallel training beside a plain loop, DDP under torchrun, and Ray Train."""

import os
import signal
import time
from contextlib import suppress
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from benchmarks.compare import Comparison

TOOLS = {
    "Budwood, 2 workers": ("budwood", 2),
    "Budwood, 1 worker": ("budwood", 1),
    "Budwood, async": ("budwood", 2, "async"),
    "prepare, 2 workers": ("prepared", 2),
    "prepare, 1 worker": ("prepared", 1),
    "Plain loop": ("plain",),
    "DDP on gloo": ("torchrun",),
    "DDP on gloo, tuned": ("torchrun", "tuned"),
    "Ray Train": ("ray_train",),
    "Budwood": ("stall", "budwood"),
    "torch.save": ("stall", "torch"),
}
"""For each tool, the arguments of `benchmarks.tools.training`."""
BATCH_SIZE = 256
UPDATES_IN_AN_EPOCH = 195
WARM_UP_UPDATES = 30
SECONDS_BETWEEN_KILLS = 10
KILLS = 3


class _Update(NamedTuple):
    """One step of the optimizer, and the time at which it ended."""

    index: int
    time: float


def _start(launch, tool, epochs):
    os.environ["BENCHMARK_UPDATES"] = str(epochs * UPDATES_IN_AN_EPOCH)
    launch.start("tools.training", "training", *TOOLS[tool])


def _updates(launch):
    """Return the updates that have been logged so far. An update that is redone appears again."""
    lines = (line.split() for line in launch.lines("updates"))
    return [_Update(int(index), float(ended)) for index, ended in lines]


def _updates_a_second(updates):
    first = updates[WARM_UP_UPDATES]
    last = updates[-1]
    return (last.index - first.index) / (last.time - first.time)


def speed(launch, tool):
    _start(launch, tool, epochs=2)
    launch.finish()
    # The updates are numbered anew, since asynchronous workers end them out of order.
    times = sorted(update.time for update in _updates(launch))
    updates = [_Update(index, ended) for index, ended in enumerate(times)]
    return BATCH_SIZE * _updates_a_second(updates)


def alone(launch, tool):
    """Return the tool's speed as a percentage of a plain loop's.

    The machine's speed drifts by more than is to be measured, so the two loops take short turns.
    """
    for name in ("plain", "budwood"):
        os.mkfifo(launch.folder / f"turn-{name}")
    # If nobody held this pipe open, the signal for the first turn could be lost.
    held_pipe = os.open(launch.folder / "turn-budwood", os.O_RDWR)
    _start(launch, "Plain loop", epochs=3)
    _start(launch, tool, epochs=3)
    launch.finish()
    os.close(held_pipe)
    plain_seconds = sum(launch.numbers("plain")[3:-1])
    budwood_seconds = sum(launch.numbers("budwood")[3:-1])
    return 100 * plain_seconds / budwood_seconds


def _kill_a_rank(launch):
    """Kill the newest training process if it is still there, and return the time."""
    pid = int(launch.lines("pids")[-1])
    if pid in {process.pid for process in launch.processes()}:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return time.monotonic()


def recovery(launch, tool):
    _start(launch, tool, epochs=1000)
    launch.wait_for(lambda: len(launch.lines("updates")) > 1.5 * UPDATES_IN_AN_EPOCH)
    killed_at = _kill_a_rank(launch)

    def updates_after_the_kill():
        return [update for update in _updates(launch) if update.time > killed_at]

    launch.wait_for(lambda: len(updates_after_the_kill()) > 5)
    last_before = [update for update in _updates(launch) if update.time <= killed_at][-1]
    after = updates_after_the_kill()
    # One update may still be finished by the survivor, with the gradient that it already had.
    recovered = after[1] if after[0].index == last_before.index + 1 else after[0]
    lost = sum(
        max(earlier.index - later.index + 1, 0)
        for earlier, later in pairwise([last_before, *after])
    )
    print(f"    {tool}: {lost} finished updates lost", flush=True)
    return 1000 * (recovered.time - killed_at)


def kills(launch, tool):
    """Return the speed under kills, as a percentage of the speed before them in the same run."""
    _start(launch, tool, epochs=1000)
    launch.wait_for(lambda: launch.lines("updates"))
    time.sleep(SECONDS_BETWEEN_KILLS)
    before_kills = _updates(launch)
    for _ in range(KILLS):
        _kill_a_rank(launch)
        time.sleep(SECONDS_BETWEEN_KILLS)
    updates_gained = max(update.index for update in _updates(launch)) - before_kills[-1].index
    seconds = time.monotonic() - before_kills[-1].time
    return 100 * updates_gained / seconds / _updates_a_second(before_kills)


def stall(launch, tool):
    _start(launch, tool, epochs=0)
    launch.finish()
    return 1000 * median(launch.numbers("stalls"))


CASES = [
    Comparison(
        speed,
        "Samples a second",
        [
            "Budwood, 2 workers",
            "prepare, 2 workers",
            "DDP on gloo",
            "DDP on gloo, tuned",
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
        ["Budwood, 2 workers", "prepare, 2 workers", "DDP on gloo"],
    ),
    Comparison(
        kills,
        "Share of the fault-free speed, with a kill every 10 s (%)",
        ["Budwood, 2 workers", "prepare, 2 workers", "DDP on gloo", "Ray Train"],
    ),
    Comparison(stall, "Stall to checkpoint 100 MB (ms)", ["Budwood", "torch.save"]),
]
