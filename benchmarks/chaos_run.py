"""The run that the chaos benchmark keeps killing. Its trials and results go into a diary."""

import os
import random
import sys
import time

import numpy as np

import budwood as bw
from benchmarks.work import FOLDER

NAME, SEED, PACE = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])


def write(*words):
    with open(f"{FOLDER}/{NAME}.diary", "a") as diary:
        diary.write(" ".join(map(str, words)) + "\n")


def fn(config):
    write("start", bw.context().trial_id, bw.context().step)
    weights, state = np.random.rand(200_000), {"steps": 0}
    for _ in bw.steps(9, weights=weights, state=state):
        time.sleep(PACE * random.SystemRandom().random())
        weights -= config["rate"] * (weights + np.random.randn())
        state["steps"] += 1
        if state["steps"] == 2 and os.fork() == 0:  # A helper that nobody waits for.
            time.sleep(600)
            os._exit(0)
        bw.report(loss=np.abs(weights).mean(), counted=state["steps"])


class Announce(bw.Callback):
    def on_trial_finish(self, trial):
        write("finished", trial.id, trial.score)


bw.tune(
    fn,
    {"rate": bw.loguniform(0.01, 1)},
    minimize="loss",
    trials=60,
    scheduler=bw.ASHA(reduction=2),
    parallel=2,
    max_paused=8,
    checkpoint_every=0.05,
    restarts=1000,
    callbacks=[Announce()],
    seed=SEED,
    ordered=SEED % 2 == 0,
    path=f"{FOLDER}/{NAME}",
    quiet=True,
)
