"""Functions that several tests and their programs share.

Each host imports the module of a trial's function, so this module imports neither pytest nor torch.
"""

import numpy as np
import psutil

import budwood as bw


def go_on_as_the_driver_alone(backend):
    """Under MPI, keep all ranks but the first from the slow imports that follow this call."""
    if backend == "mpi":
        from budwood.backends.cluster.engines import mpi_world

        mpi_world.join()


def own_agent():
    """Returns the agent of the calling worker, which is the parent of its fork server."""
    return psutil.Process().parent().parent()


def meeting(config):
    bw.barrier()
    return 1


def counter(config, each=lambda step: None):
    state = {"sum": np.zeros(config.get("size", 1))}
    for step in bw.steps(4, state=state):
        each(step)
        state["sum"] += 1
        bw.report(loss=-state["sum"].mean())
