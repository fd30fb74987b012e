"""One tool's run of the case `stall`: how long each save of 100 MB holds a loop up."""

import sys
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import nn

from benchmarks.work import FOLDER

STEPS = 9
SECONDS_IN_A_STEP = 0.6


def build():
    return nn.Sequential(*(nn.Linear(1581, 1581, bias=False) for _ in range(10)))


def take_a_step(model):
    """Change every weight, sleep, and return the longest time by which a sleep overran.

    A background writer that holds the interpreter's lock makes a sleep overrun.
    """
    began = time.perf_counter()
    for parameter in model.parameters():
        parameter.data += 1
    longest_overrun = 0
    while (now := time.perf_counter()) < began + SECONDS_IN_A_STEP:
        time.sleep(0.001)
        longest_overrun = max(longest_overrun, time.perf_counter() - now - 0.001)
    return longest_overrun


def train(model, steps, save=None):
    """Note each stall, which is the time between two steps plus the next step's longest overrun."""
    ended = None
    for step in steps:
        began = time.perf_counter()
        overrun = take_a_step(model)
        if step > 1:  # The first save may import modules and set up buffers.
            with open(f"{FOLDER}/stalls", "a") as file:
                print(began - ended + overrun, file=file)
        if step == STEPS - 1:
            written = psutil.Process().io_counters().write_chars
            Path(FOLDER, "bytes-a-step").write_text(str(written / step))
        ended = time.perf_counter()
        if save is not None:
            save(model.state_dict(), f"{FOLDER}/step-{step}")


def with_budwood():
    import budwood as bw

    def fn(config):
        model = build()
        train(model, bw.steps(STEPS, model=model))

    bw.train(fn, checkpoint_every=0, path=f"{FOLDER}/run", quiet=True)


def with_torch_save():
    train(build(), range(STEPS), torch.save)


def with_async_save(keeps_buffers):
    from benchmarks.tools.async_saver import AsyncSaver

    saver = AsyncSaver(keeps_buffers)
    train(build(), range(STEPS), saver.save)
    saver.wait()


TOOLS = {
    "Budwood": with_budwood,
    "async_save": partial(with_async_save, keeps_buffers=False),
    "async_save, tuned": partial(with_async_save, keeps_buffers=True),
    "torch.save": with_torch_save,
}

if __name__ == "__main__":
    TOOLS[sys.argv[1]]()
