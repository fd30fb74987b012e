"""One tool's run of the case `large`: unbroken, or going on from its last checkpoint."""

import json
import shutil
import sys
import time
from pathlib import Path

import psutil
import torch

from benchmarks.work import FOLDER

TOOL, PHASE, FROZEN = sys.argv[1], sys.argv[2], float(sys.argv[3])
STEPS = 30
LAYERS = 60


def build():
    return torch.nn.ParameterList(torch.full((1 << 22,), 0.5) for _ in range(LAYERS))


def take_a_step(model):
    """It changes every weight that is not frozen, and lasts for a second."""
    began = time.monotonic()
    for parameter in list(model)[round(FROZEN * LAYERS) :]:
        parameter.data += 1
    time.sleep(max(began + 1 - time.monotonic(), 0))


def peak_megabytes():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def write_figures(figures):
    Path(FOLDER, PHASE).write_text(json.dumps(figures))


def train(model, steps, after_step):
    """A wait is any time between two steps, whatever the tool does in it."""
    if PHASE == "restored":
        next(iter(steps))
        assert model[-1][0] == 0.5 + STEPS
        write_figures({"restored": peak_megabytes()})
        return
    trained = 0
    began = time.monotonic()
    for step in steps:
        step_began = time.monotonic()
        take_a_step(model)
        last_step_ended = time.monotonic()
        trained += last_step_ended - step_began
        after_step(step)
    after_step(None)
    figures = {"unbroken": peak_megabytes()}
    figures["waited"] = 100 * (1 - trained / (last_step_ended - began))
    figures["waited with the last"] = 100 * (1 - trained / (time.monotonic() - began))
    write_figures(figures | {"written": psutil.Process().io_counters().write_chars / 1e9})


def with_budwood():
    import budwood as bw

    def report(step):
        if step is not None:
            bw.report(loss=-step)

    def fn(config):
        model = build()
        train(model, bw.steps(STEPS + 1, model=model), report)

    steps = STEPS + (PHASE == "restored")
    bw.train(fn, minimize="loss", max_steps=steps, path=f"{FOLDER}/run", quiet=True)


def with_torch_save():
    model = build()
    path = Path(FOLDER, "best.pt")

    def save(step):
        if step is not None:
            torch.save(model.state_dict(), path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)

    if PHASE == "restored":
        model.load_state_dict(torch.load(path))
    train(model, range(STEPS), save)


def with_async_save():
    from torch.distributed import checkpoint

    from benchmarks.tools.async_saver import AsyncSaver

    model = build()
    saver = AsyncSaver()

    def save(step):
        saver.wait()
        steps_saved = STEPS if step is None else step
        shutil.rmtree(f"{FOLDER}/step-{steps_saved - 2}", ignore_errors=True)
        if step is not None:
            saver.save(model.state_dict(), f"{FOLDER}/step-{step}")

    if PHASE == "restored":
        checkpoint.load(
            model.state_dict(), checkpoint_id=f"{FOLDER}/step-{STEPS - 1}", no_dist=True
        )
    train(model, range(STEPS), save)


{"budwood": with_budwood, "torch.save": with_torch_save, "async_save": with_async_save}[TOOL]()
