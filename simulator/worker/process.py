"""The real worker's side of one attempt, run in a greenlet so that the simulator can pause it."""

import os
from dataclasses import dataclass
from pathlib import Path
from random import Random

from greenlet import GreenletExit, greenlet

from budwood.core.plan import Plan
from budwood.layout import Layout
from budwood.strategies.allreduce import AllReduceStrategy
from budwood.strategies.settings import AllReduce
from budwood.strategies.single_process import SingleProcess
from budwood.trial.function_process import FunctionProcess
from budwood.trial.job import Job
from budwood.trial.parts import AttemptParts
from budwood.trial.stopwatch import Clock
from simulator.scenario import Function
from simulator.worker.function import Mishap, TrainingFunction
from simulator.worker.network import VirtualConnector
from simulator.worker.requests import Send, Suspender
from simulator.worker.storage import Disk, VirtualStorage

_NOWHERE = Layout(Path(os.devnull))


@dataclass(frozen=True)
class Environment:
    """What all the virtual processes of one run share."""

    function: Function
    plan: Plan
    disk: Disk
    clock: Clock
    rng: Random
    checkpoint_every: float = 60


class _VirtualLink:
    """The `Link` to the driver, which the simulator carries."""

    def __init__(self, suspender):
        self._suspender = suspender
        self.is_recalled = False

    def send(self, event):
        self._suspender.request(Send(event, awaits_reply=False))

    def ask(self, event):
        return self._suspender.request(Send(event, awaits_reply=True))

    def take_recall(self):
        is_recalled = self.is_recalled
        self.is_recalled = False
        return is_recalled


class VirtualProcess:
    """Runs one `Launch`. Its last request is to send the `AttemptEnded` event.

    `network` connects the ranks of a group. With `refusal`, the attempt ends with that outcome
    when it reads its checkpoint, although the checkpoint is whole.
    """

    def __init__(self, launch, environment, network=None, refusal=None):
        self.launch = launch
        self._environment = environment
        self._network = network
        self._refusal = refusal
        self._suspender = Suspender()
        self._link = _VirtualLink(self._suspender)
        self._greenlet = greenlet(self._run)

    def resume(self, value=None):
        """Run the process up to its next request, and return that request."""
        return self._greenlet.switch(value)

    def recall(self):
        """Give the process a `Recall`. It needs no resuming, and sees that when it next looks."""
        self._link.is_recalled = True

    def kill(self):
        self._suspender.is_killed = True
        self._greenlet.throw()

    def _run(self, _first_value):
        result = self._open().run(passes=(GreenletExit, AssertionError))
        if result.error is not None and not isinstance(result.error, Mishap):
            raise result.error
        return Send(result.event, awaits_reply=False)

    def _open(self):
        parts = self._parts()
        if self.launch.place is None:
            return FunctionProcess(parts, SingleProcess(parts))
        connector = VirtualConnector(self.launch, self._network, self._suspender)
        return FunctionProcess(parts, AllReduceStrategy(parts, connector))

    def _parts(self):
        return AttemptParts(
            self._job(),
            self.launch,
            self._link,
            "host",
            clock=self._environment.clock,
            open_storage=self._open_storage,
        )

    def _open_storage(self, *arguments):
        return VirtualStorage(*arguments, **self._storage_options())

    def _storage_options(self):
        environment = self._environment
        return {
            "disk": environment.disk,
            "suspender": self._suspender,
            "rng": environment.rng,
            "refusal": self._refusal,
            "unsaved_from": environment.function.unsaved_from,
        }

    def _job(self):
        environment = self._environment
        plan = environment.plan
        strategy = AllReduce(hang_timeout=plan.patience) if self.launch.place else AllReduce()
        return Job(
            fn=TrainingFunction(environment.function, self._suspender, environment.rng),
            args={},
            wrap=None,
            objects={},
            goal=plan.goal,
            layout=_NOWHERE,
            max_steps=plan.max_steps,
            checkpoint_every=environment.checkpoint_every,
            strategy=strategy,
            finds_state=False,  # The function's frames hold the simulator itself.
            needs_state=plan.population is not None,
        )
