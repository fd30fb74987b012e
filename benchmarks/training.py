"""Data-parallel training beside a plain loop, DDP under torchrun, and Ray Train."""

import os
import signal
import time
from contextlib import suppress
from itertools import pairwise
from statistics import median

TOOLS = {
    "Budwood, 2 workers": ("budwood", 2),
    "Budwood, 1 worker": ("budwood", 1),
    "Budwood, async": ("budwood", 2, "async"),
    "Plain loop": ("plain",),
    "DDP on gloo": ("torchrun",),
    "DDP on gloo, tuned": ("torchrun", "tuned"),
    "Ray Train": ("ray_train",),
    "Budwood": ("stall", "budwood"),
    "torch.save": ("stall", "torch"),
}
EPOCH, WARM_UP, BATCH = 195, 30, 256
KILL_EVERY, KILLS = 10, 3


def _start(launch, tool, epochs):
    os.environ["BENCHMARK_UPDATES"] = str(epochs * EPOCH)
    launch.start("tools.training", "training", *TOOLS[tool])


def _updates(launch):
    lines = (line.split() for line in launch.lines("updates"))
    return [(int(update), float(when)) for update, when in lines]


def _pace(updates):
    (first, began), (last, ended) = updates[WARM_UP], updates[-1]
    return (last - first) / (ended - began)


def speed(launch, tool):
    _start(launch, tool, epochs=2)
    launch.finish()
    times = sorted(when for _, when in _updates(launch))
    return BATCH * _pace(list(enumerate(times)))


def alone(launch, tool):
    """The machine's speed drifts by more than is to be measured, so the turns are short."""
    for name in ("plain", "budwood"):
        os.mkfifo(launch.folder / f"turn-{name}")
    held = os.open(launch.folder / "turn-budwood", os.O_RDWR)  # Or the first turn may be lost.
    _start(launch, "Plain loop", epochs=3)
    _start(launch, tool, epochs=3)
    launch.finish()
    os.close(held)
    plain, ours = (sum(launch.numbers(name)[3:-1]) for name in ("plain", "budwood"))
    return 100 * plain / ours


def _kill_a_rank(launch):
    """The newest process, if it is still there. Returns the time."""
    with suppress(ProcessLookupError):
        if (pid := int(launch.lines("pids")[-1])) in {p.pid for p in launch.processes()}:
            os.kill(pid, signal.SIGKILL)
    return time.monotonic()


def recovery(launch, tool):
    _start(launch, tool, epochs=1000)
    launch.wait_for(lambda: len(launch.lines("updates")) > 1.5 * EPOCH)
    killed = _kill_a_rank(launch)
    launch.wait_for(lambda: sum(when > killed for _, when in _updates(launch)) > 5)
    # One update may still be finished by the survivor, with the gradient that it already had.
    before = [update for update, when in _updates(launch) if when <= killed][-1]
    after = [(update, when) for update, when in _updates(launch) if when > killed]
    _, when = after[1] if after[0][0] == before + 1 else after[0]
    lost = sum(max(a - b + 1, 0) for a, b in pairwise([before, *(u for u, _ in after)]))
    print(f"    {tool}: {lost} finished updates lost", flush=True)
    return 1000 * (when - killed)


def kills(launch, tool):
    """A stretch with no faults gives the speed, and the kills follow in the same run."""
    _start(launch, tool, epochs=1000)
    launch.wait_for(lambda: launch.lines("updates"))
    time.sleep(KILL_EVERY)
    calm = _updates(launch)
    for _ in range(KILLS):
        _kill_a_rank(launch)
        time.sleep(KILL_EVERY)
    gained = max(update for update, _ in _updates(launch)) - calm[-1][0]
    return 100 * gained / (time.monotonic() - calm[-1][1]) / _pace(calm)


def stall(launch, tool):
    _start(launch, tool, epochs=0)
    launch.finish()
    return 1000 * median(launch.numbers("stalls"))


CASES = {
    speed: (
        "Samples a second",
        ["Budwood, 2 workers", "DDP on gloo", "DDP on gloo, tuned", "Plain loop"],
    ),
    alone: ("Speed of one worker, as a share of a plain loop's (%)", ["Budwood, 1 worker"]),
    recovery: (
        "From kill -9 of a rank to the next update (ms)",
        ["Budwood, 2 workers", "DDP on gloo"],
    ),
    kills: (
        "Share of the fault-free speed, with a kill every 10 s (%)",
        ["Budwood, 2 workers", "DDP on gloo", "Ray Train"],
    ),
    stall: ("Stall to checkpoint 100 MB (ms)", ["Budwood", "torch.save"]),
}
