"""How busy one driver keeps many virtual workers.

The core, the algorithms, the driver's loop and its record are real, and the virtual clock moves on
by the time that they really take. Each message is also charged what one costs on Ray.
"""

import heapq
import itertools
import tempfile
import time
from contextlib import closing
from pathlib import Path
from random import Random
from types import SimpleNamespace

import budwood as bw
from budwood.core.machine import Core
from budwood.driver.callbacks import CallbackDispatcher
from budwood.driver.gc_freezer import GcFreezer
from budwood.driver.loop import Driver
from budwood.driver.progress import Progress
from budwood.layout import Layout
from budwood.protocol.commands import Abort, Launch
from budwood.protocol.events import AttemptEnded, AttemptStarted, StepReported
from budwood.protocol.goal import Goal, Objective
from budwood.protocol.hosts import Host
from budwood.protocol.records import ProcessRecord
from budwood.store.schema import RunRecord
from budwood.store.writer import Store
from simulator import trial
from simulator.scenario import Faults, Function, Scenario

FUNCTION = Function("loop", 27, 1, False, ())
GOAL = Goal((Objective("loss", "minimize"),), "best")
CORES_OF_A_HOST, STEPS_OF_A_WORKER = 8, 20
HEARTBEAT = 5


class TimeIsUp(Exception):
    pass


class Workers:
    def __init__(self, plan, step, round_trip, processor):
        self._plan, self._step, self._end = plan, step, STEPS_OF_A_WORKER * step
        self._one_way, self._charge = round_trip / 2, processor
        self._agenda, self._order, self._rng = [], itertools.count(), Random(0)
        self._programs, self._disk = {}, {}
        self._now, self._since = 0.0, time.perf_counter()
        self.training = self.idle = self.steps = self._last = 0

    def clock(self):
        return self._now + time.perf_counter() - self._since

    def _pause(self):
        """The workers' own code is no cost of the driver's."""
        self._now = self.clock()

    def _resume(self):
        self._since = time.perf_counter()

    def wait(self, timeout, deliver):
        self._pause()
        if self._now > self._end:
            raise TimeIsUp
        idle = max(min(self._agenda[0][0] - self._now, timeout), 0)
        self._now, self.idle, news = self._now + idle, self.idle + idle, []
        while self._agenda and self._agenda[0][0] <= self._now:
            news.append(heapq.heappop(self._agenda)[2])
        beats = len(self._plan.hosts) * (self._now - self._last) / HEARTBEAT
        self._last = self._now
        self._now += self._charge * (beats + sum(not isinstance(e, AttemptStarted) for e in news))
        self._resume()
        deliver(news)

    def send(self, command):
        self._pause()
        at = self._now + self._one_way
        if isinstance(command, Launch):
            self._programs[command.trial] = trial.attempt(command, FUNCTION, self._plan, self._disk)
            self._post(
                at,
                AttemptStarted(
                    command.trial, command.attempt, 0, 0, (ProcessRecord(command.host, 1),)
                ),
            )
        assert not isinstance(command, Abort)
        self._run(command.trial, None if isinstance(command, Launch) else command, at)
        self._resume()

    def _run(self, number, reply, at):
        while True:
            event, reply = self._programs[number].send(reply), None
            if isinstance(event, StepReported):
                seconds = self._step * self._rng.uniform(0.8, 1.2)
                self.training += max(min(seconds, self._end - at), 0)
                at += seconds
                self.steps += at < self._end
            self._post(at, event)
            if isinstance(event, AttemptEnded) or (isinstance(event, StepReported) and event.waits):
                return

    def _post(self, at, event):
        heapq.heappush(self._agenda, (at + self._one_way, next(self._order), event))

    def discard(self, name):
        self._disk.pop(name, None)


def simulate(count, step, round_trip, processor):
    """Returns the share of the time that the workers train, and that the driver is at work."""
    hosts = tuple(Host(str(n), CORES_OF_A_HOST) for n in range(count // CORES_OF_A_HOST))
    options = {"goal": GOAL, "schedulers": (bw.ASHA(),), "hosts": hosts, "trials": 10**9}
    plan = Scenario(0, FUNCTION, Faults(), "tpe", options).plan()
    with tempfile.TemporaryDirectory() as folder, closing(Store(Layout(Path(folder)))) as store:
        workers = Workers(plan, step, round_trip, processor)
        record, signals = RunRecord("tune", GOAL, 0, {}, "", 0), SimpleNamespace(received=None)
        parts = store, record, workers, CallbackDispatcher((), None), Progress(), signals
        try:
            with closing(GcFreezer(inline=False)) as heap:
                Driver(Core(plan, 0), workers.clock, *parts, heap).run()
        except TimeIsUp:
            seconds = STEPS_OF_A_WORKER * step
    return workers.training / count / seconds, 1 - workers.idle / seconds, workers.steps / seconds


def main(round_trip, processor):
    costs = f"{round_trip * 1e3:.2f} ms, and {processor * 1e3:.2f} ms of the driver's time"
    print(f"\nVirtual workers under ASHA and TPE. A round trip on Ray takes {costs}")
    for count, step in ((1000, 10), (2000, 10), (4000, 10), (1000, 2), (1000, 1)):
        busy, driver, rate = simulate(count, step, round_trip, processor)
        figures = f"workers {busy:.1%} busy, the driver {driver:.0%}, {rate:.0f} steps a second"
        print(f"  {count:5} workers, steps of {step:2} s: {figures}", flush=True)
