"""The runs that the faults are thrown at.

Each counts its steps in its state and in its weights, so a step that is lost or doubled shows.
"""

import os
import random
import time

import numpy as np

import budwood as bw
from benchmarks.chaos.injected import allow_io_errors, mistake
from budwood.trial.checkpointing import storage

BATCHES = 6


def _pause(seconds):
    time.sleep(seconds * random.SystemRandom().random())


def searching(config, pace):
    allow_io_errors()
    mistake("at-the-top")
    weights = np.random.rand(20_000)
    state = {"steps": 0}
    for _ in bw.steps(9, weights=weights, state=state):
        mistake("above-the-batches")
        _pause(pace)
        weights -= config["rate"] * (weights + np.random.randn())
        state["steps"] += 1
        mistake("in-a-batch")
        if state["steps"] == 2 and os.fork() == 0:  # A helper that nobody waits for.
            time.sleep(600)
            os._exit(0)
        bw.report(loss=np.abs(weights).mean(), counted=state["steps"])
    mistake("after-the-loop")


def in_epochs(config, steps, size, pace):
    """The score falls and then rises again. `frozen` never changes."""
    allow_io_errors()
    mistake("at-the-top")
    storage._WORTH_SKIPPING = 8 << 20  # The state that counts as huge is kept small, for speed.
    frozen = np.ones(size)
    weights = np.zeros(size // 4)
    state = {"steps": 0}
    for _ in bw.steps(steps, frozen=frozen, weights=weights, state=state):
        mistake("above-the-batches")
        for batch in bw.batches(np.arange(BATCHES), batch_size=1):
            mistake("in-a-batch")
            _pause(pace)
            weights += len(batch.data) / BATCHES
        state["steps"] += 1
        counted = weights[-1] * frozen[-1]
        bw.report(loss=abs(state["steps"] - 0.6 * steps) + config["rate"], counted=counted)
    mistake("after-the-loop")
    print("It ends with", counted)  # Only a step of this very attempt can have bound this.


SPACE = {"rate": bw.loguniform(0.01, 1)}
SEARCH = {"minimize": "loss", "parallel": 2}
MENDED = {"retry_failed": True}


def search(options, pace=0.2, ordered=False):
    more = {"scheduler": bw.ASHA(reduction=2), "max_paused": 8, "ordered": ordered}
    bw.tune(searching, SPACE, trials=40, args={"pace": pace}, **SEARCH | MENDED | more | options)


def ordered_search(options, pace=0.15):
    search(options, pace, ordered=True)


def population(options):
    pbt = bw.PBT(population=4, interval=2, synchronous=options["seed"] % 2 == 0)
    args = {"steps": 30, "size": 1000, "pace": 0.07}
    bw.tune(in_epochs, SPACE, scheduler=pbt, args=args, **SEARCH | options)


def mid_epoch(options):
    args = {"steps": 30, "size": 1000, "pace": 0.14}
    bw.train(in_epochs, {"rate": 0}, minimize="loss", args=args, **options)


def background(options):
    """With 20 MB of state, saves are made in the background, and some best steps go unsaved."""
    args = {"steps": 100, "size": 2_000_000, "pace": 0.01}
    options = options | MENDED | {"checkpoint_every": 0.4}
    bw.tune(in_epochs, SPACE, trials=4, scheduler=None, args=args, **SEARCH | options)


def elastic(options):
    from benchmarks.chaos.groups import training

    bw.train(training, minimize="loss", workers=(1, 3), cpus=0.25, **options)


def parameter_server(options):
    from benchmarks.chaos.groups import training

    mode = "sync" if options["seed"] % 2 else "async"
    strategy = bw.ParameterServer(mode=mode, servers=2, batch_retries=30)
    bw.train(training, minimize="loss", workers=(1, 2), cpus=0.25, strategy=strategy, **options)


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        search,
        ordered_search,
        population,
        mid_epoch,
        background,
        elastic,
        parameter_server,
    )
}
