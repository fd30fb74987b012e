"""One call of `bw.tune` on virtual hosts."""

import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

from benchmarks.many_workers.clock import DriverClock
from benchmarks.many_workers.engine import TimeIsUp, VirtualEngine
from benchmarks.many_workers.function import GROUP_SIZE, SPACE, TrainingFunction
from benchmarks.many_workers.virtual_ray import VirtualRayEngine
from benchmarks.many_workers.world import World
from budwood.api.backend_factory import BackendFactory
from budwood.api.options import Options
from budwood.api.request import search_request
from budwood.backends.cluster.engines import ray_nodes
from budwood.backends.cluster.engines.base import HostSpec
from budwood.driver.run import execute
from budwood.protocol.events import Computed
from budwood.protocol.hosts import Host

CORES_OF_A_HOST = 8
ALGORITHMS = {
    "defaults": {},
    "asha": {"scheduler": "asha", "searcher": "tpe"},
    "none": {"scheduler": None, "searcher": "random"},
}
_IN_WORDS = {"defaults": "the defaults", "asha": "ASHA and TPE", "none": "plain random search"}


@dataclass(frozen=True)
class Search:
    """What is simulated."""

    workers: int
    algorithms: str = "defaults"
    """A key of `ALGORITHMS`."""
    least_of_a_group: int | None = None
    """If this is given, each trial is an elastic group of from so many to `GROUP_SIZE` workers."""
    has_url: bool = True
    """The checkpoints go to a `checkpoint_url`, and not through the driver."""
    backend: str = "ray"
    """On "ray", the run reserves the room for each worker. On "mpi", it has all hosts at once."""

    def __str__(self):
        who = f"{self.workers} workers"
        if self.least_of_a_group is not None:
            who = f"{self.workers // GROUP_SIZE} groups of {self.least_of_a_group} to {GROUP_SIZE}"
        hosts = "on Ray" if self.backend == "ray" else "on fixed hosts"
        checkpoints = "at a URL" if self.has_url else "through the driver"
        return f"{who} {hosts}, {_IN_WORDS[self.algorithms]}, checkpoints {checkpoints}"

    def options(self, folder):
        options = {"minimize": "loss", "trials": 10**9, "seed": 0, "quiet": True}
        options |= {"path": f"{folder}/run", "backend": self.backend, "parallel": self.workers}
        if self.least_of_a_group is not None:
            options["workers"] = (self.least_of_a_group, GROUP_SIZE)
            options["parallel"] = self.workers // GROUP_SIZE
        if self.has_url:
            options["checkpoint_url"] = f"file://{folder}/storage"
        return Options(**options | ALGORITHMS[self.algorithms])


class _ComputingInPlace:
    """Stands in for `Background`. The driver is charged in full for the searcher's thread."""

    def __init__(self, wake):
        self._wake = wake
        self._computed = None

    def start(self, function):
        result = function()
        self._computed = Computed(lambda: result)
        self._wake()

    def take_result(self):
        computed = self._computed
        self._computed = None
        return computed

    def close(self):
        pass


def _never_called(config):
    """Takes the place of the function in the job, which virtual hosts do not load."""


def simulate(search, costs, tally, timer=time.perf_counter, profiler=None):
    """Run the search up to the end of `tally`, and fill that in."""
    hosts = [
        HostSpec(Host(f"host-{number}", CORES_OF_A_HOST), "127.0.0.1")
        for number in range(search.workers // CORES_OF_A_HOST)
    ]
    with ExitStack() as stack, suppress(TimeIsUp):
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench"))
        fixed = [] if search.backend == "ray" else hosts
        stack.enter_context(patch.object(BackendFactory, "_find_host_specs", lambda _: fixed))
        request = search_request(_never_called, SPACE, search.options(folder))
        world = World(request, costs, tally)
        clock = DriverClock(timer, profiler)
        if search.backend == "ray":
            engine = VirtualRayEngine(hosts, world, clock, search.least_of_a_group is None)
            stack.enter_context(patch.object(ray_nodes, "ray", engine.cluster))
        else:
            engine = VirtualEngine(hosts, world, clock)
        stand_ins = {
            "time.monotonic": clock,
            "budwood.api.backend_factory.BackendFactory._engine": lambda *_: engine,
            "budwood.driver.run.Background": _ComputingInPlace,
            # The user's own modules would be this whole repository.
            "budwood.backends.cluster.user_modules.collect": lambda _: [],
            "simulator.worker.process.TrainingFunction": partial(TrainingFunction, world),
            # A checkpoint of this size is written at once, and is never skipped.
            "simulator.worker.storage._CHANCE_OF_A_BACKGROUND_WRITE": 0,
            "simulator.worker.storage._CHANCE_THAT_A_SAVE_IS_TOO_COSTLY": 0,
        }
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        execute(request)
        raise RuntimeError("the search has ended before the simulation")
