"""Programs that keep one worker busy on each of three hosts, until the file "hurry" appears.

The arguments are the program's name, the backend, and the value for `limits.HOST_SILENCE`.
"""

import os
import socket
import sys
import time

import budwood as bw
from budwood import limits
from tests.cluster.trials import go_on_as_the_driver_alone
from tests.helpers import note

SEARCH_STEPS = 200
JOB_CONFIG = {"steps": 12}
EXIT_STATUS = 7
"""An odd status for success, which shows that the program's own status gets through an abort."""


def take_time():
    """Notes that this host has come a step further, and how many workers its trial has."""
    note("progress", f"{socket.gethostname()} {bw.context().world_size} {time.time()}")
    if not os.path.exists("hurry"):
        time.sleep(0.6)


def search(**options):
    def fn(config):
        state = {"sum": 0}
        for _ in bw.steps(SEARCH_STEPS, state=state):
            take_time()
            state["sum"] += config["x"]
            bw.report(loss=state["sum"])

    space = {"x": bw.grid([1, 2, 3])}
    bw.tune(fn, space, minimize="loss", scheduler=None, checkpoint_every=1, **options)


def elastic_job(**options):
    go_on_as_the_driver_alone(options["backend"])
    from tests.parallel.training import Budwood, classifier

    class Slowly(Budwood):
        @staticmethod
        def backward(model, loss, batch):
            take_time()
            return Budwood.backward(model, loss, batch)

    bw.train(classifier, JOB_CONFIG, args={"api": Slowly}, workers=(1, 3), **options)


if __name__ == "__main__":
    program, backend, silence = sys.argv[1:]
    limits.HOST_SILENCE = float(silence)
    globals()[program](backend=backend, path="run", cpus=2, seed=0, quiet=True, restarts=0)
    sys.exit(EXIT_STATUS)
