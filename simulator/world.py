"""One simulated run: virtual time and workers around the real driver, with faults thrown in."""

import heapq
import itertools
import math
import signal
import warnings
from dataclasses import replace
from random import Random
from types import SimpleNamespace

from budwood.backends.base import end_of
from budwood.core.machine import Core
from budwood.driver.gc_freezer import GcFreezer
from budwood.driver.loop import Driver
from budwood.driver.progress import Progress
from budwood.protocol.commands import Abort, Announce, Launch, Membership
from budwood.protocol.events import (
    UNORDERED,
    AttemptEnded,
    AttemptStarted,
    CheckpointSaved,
    Event,
    MembershipRequest,
    Resized,
)
from budwood.protocol.records import ProcessRecord
from budwood.store.schema import RunRecord
from simulator import invariants, trial
from simulator.hosts import Hosts
from simulator.member import Replica, Work
from simulator.meshes import Mesh
from simulator.record import Record
from simulator.scenario import Faults

MOST_DRIVERS = 40
"""After this many the faults cease, so that every run ends."""
MOST_EVENTS = 200_000


class DriverKilled(BaseException):
    pass


class _Silent(Progress):
    def warn(self, text):
        pass


class World:
    """To the driver it is the back end, the clock and the user's callbacks."""

    wants_reports = False

    def __init__(self, scenario, tell=None, checks=True):
        self._checks = checks
        self.scenario, self.faults, self._tell = scenario, scenario.faults, tell
        self.rng = Random(f"{scenario.seed} {scenario.faults}")
        self.now, self.events, self.drivers = 0.0, 0, 0
        self.record = Record(self._maybe_die)
        self._announced = {}
        self._agenda, self._order = [], itertools.count()

    def run(self):
        """Start drivers until one ends by itself."""
        while True:
            self.drivers += 1
            if self.drivers == MOST_DRIVERS:
                self.faults = Faults()
            try:
                core = self._drive()
            except DriverKilled:
                self._say("the driver is killed")
                continue
            if core.ending.kind not in ("interrupted", "storage") and not self._signals.received:
                self.ending = core.ending
                invariants.at_end(core, self.record, self.scenario)
                return self.record

    def _drive(self):
        self._processes, self._meshes, self._dying = {}, {}, []
        self._signals = SimpleNamespace(received=None)
        plan = self.scenario.plan()
        self._plan = plan = replace(plan, seconds_spent=self.record.seconds)
        self._hosts, self._last_event = Hosts(plan, self.rng), self.now
        core = Core(plan, self.now, *self.record.reopen())
        handle = core.handle

        def handle_and_check(event, now):
            commands = handle(event, now)
            self._say(event, commands)
            self.events += 1
            assert self.events < MOST_EVENTS, "the run never ends"
            if self._checks:
                invariants.after_event(core)
            return commands

        core.handle = handle_and_check
        run = RunRecord("tune", plan.goal, plan.seed, {}, "", 0, self.record.seconds)
        parts = self.record, run, self, self, _Silent(), self._signals, GcFreezer(inline=True)
        Driver(core, lambda: self.now, *parts).run()
        return core

    def _say(self, what, commands=()):
        if self._tell:
            self._tell(f"{self.now:8.2f} {what}")
            for command in commands:
                if not type(command).__name__.startswith(("WriteTrial", "WriteReport", "Announce")):
                    self._tell(f"{'':12}{command}")

    def _chance(self, probability):
        return self.rng.random() < probability

    def _maybe_die(self):
        if self._checks:
            invariants.of_record(self.record, self._announced)
        if self._chance(self.faults.driver_kill):
            raise DriverKilled

    def _after(self, delay, action):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), action))

    def dispatch(self, news):
        if isinstance(news, Announce) and news.what in ("finish", "fail"):
            done = news.trial
            self._announced[done.id] = done.status, done.scores, done.step
            invariants.of_record(self.record, self._announced)

    def wait(self, timeout, deliver):
        if self._hosts.may_change:
            assert self.now < self._last_event + 2000, "the run waits for room for ever"
            if news := self._hosts.news(self.now, self.demand):
                deliver(news)
                return
            timeout = min(timeout, 1)
        assert self._agenda or timeout < math.inf, "the run is stuck"
        if self._checks:
            self._hosts.check([process.launch for process in self._processes.values()])
        if self._chance(self.faults.interrupt / (10 if self._plan.workers else 1)):
            self._signals.received = signal.SIGINT
        until, news = self.now + timeout, []
        if self._agenda and self._agenda[0][0] <= until:  # Some arrive together.
            until = self._agenda[0][0] + self.rng.choice(
                [0, 0, self.scenario.function.latency * 30]
            )
        while self._agenda and self._agenda[0][0] <= until:
            self.now, _, action = heapq.heappop(self._agenda)
            news += action()
        if news and self.faults.host_loss:
            news += self._lose_a_host()
        self._last_event = self.now if news else self._last_event
        if self._plan.workers and self._chance(self.faults.resize):
            news.append(Resized(self.rng.randint(1, 4)))
        self.now = max(self.now, until)
        deliver(news)

    def _lose_a_host(self):
        chance = self.faults.host_loss / (10 if self._plan.workers else 1)
        if not self._chance(chance) or (lost := self._hosts.lose_one(self.now)) is None:
            return []
        for running in [p for p in self._processes.values() if p.launch.host == lost.host]:
            self._kill(running)
        ends = [end_of(own, "lost", "host") for own in self._dying if own.host == lost.host]
        self._dying = [launch for launch in self._dying if launch.host != lost.host]
        return [lost, *ends]

    def discard(self, checkpoint_id):
        pass

    def send(self, command):
        self._maybe_die()
        if isinstance(command, Launch):
            self._launch(command)
        elif (running := self._processes.get((command.trial, command.process_number))) is not None:
            assert running.launch.attempt == command.attempt
            if isinstance(command, Membership):
                key = command.trial, command.attempt, command.number
                running.mesh = self._meshes.setdefault(key, Mesh(command.members))
            if not isinstance(command, Abort):
                self._proceed(running, command)
            elif command.kill or self._chance(0.5):  # Otherwise it does not listen.
                self._kill(running)

    def _launch(self, launch):
        if not self.record.trials[launch.trial].attempts[-1].is_retraining:
            assert launch.trial not in self._announced, "a finished trial is run again"
        others = (p.launch for p in self._processes.values() if p.launch.trial == launch.trial)
        assert all(launch.place and o.attempt == launch.attempt for o in others), "it runs twice"
        assert len(self.record.trials[launch.trial].attempts) == launch.attempt
        if launch.checkpoint and self._chance(self.faults.damage):
            self.record.disk[launch.checkpoint.id] = None
        facts = launch, self.scenario.function, self._plan, self.record.disk
        program = Replica(*facts, self.rng).program() if launch.place else trial.attempt(*facts)
        if launch.own_checkpoint and self._chance(self.faults.refusal):
            program = trial.refusal(launch, self.rng)
        running = SimpleNamespace(launch=launch, program=program, mesh=Mesh(()))
        self._processes[launch.trial, launch.process_number] = running
        if not self._hosts.has(launch.host):
            self._kill(running)
        began = AttemptStarted(
            launch.trial, launch.attempt, launch.process_number, 0, (ProcessRecord("host", 1),)
        )
        self._after(0, lambda: [began] if self._is_alive(running) else [])
        self._proceed(running, None, self.scenario.function.start_seconds)

    def _is_alive(self, running):
        return self._processes.get((running.launch.trial, running.launch.process_number)) is running

    def _proceed(self, running, reply, delay=0):
        place, function = running.launch.place, self.scenario.function
        kill_chance = self.faults.worker_kill / (20 if place else 2)

        def act():
            if not self._is_alive(running):
                return []
            event = running.program.send(reply)
            if event is trial.HANG:
                return []
            if self._chance(kill_chance):
                self._kill(running, unsent=event if isinstance(event, Event) else None)
                return []
            if self._chance(kill_chance):
                self._after(self.rng.random(), lambda: self._kill(running) or [])
            if not isinstance(event, Event):
                self._do(running, event)
                return []
            if isinstance(event, AttemptEnded | MembershipRequest):
                running.mesh.leave(running.launch.process_number)
            if isinstance(event, AttemptEnded):
                del self._processes[event.trial, event.process_number]
            elif isinstance(event, CheckpointSaved) or not getattr(event, "waits", True):
                self._proceed(running, None)
            if self._chance(self.faults.duplicate) and event.sequence != UNORDERED:
                self._after(self.rng.choice([0, 1, 20]), lambda: [event])
            return [event]

        self._after(delay + self.rng.expovariate(1) * (function.latency if place else 1), act)

    def _do(self, running, action):
        if isinstance(action, Work):
            self._proceed(running, None, action.seconds)
            return
        mesh, member, patience = running.mesh, running.launch.process_number, self._plan.patience

        def answer(values):
            self._proceed(running, values)

        def lose_patience():
            if mesh.waiting.get(member) is answer:
                mesh.leave(member)
                answer(patience)
            return []

        mesh.post(member, action.value, answer)
        if "hangs" in self.scenario.function.mishaps:
            self._after(patience, lose_patience)

    def _kill(self, running, unsent=None):
        """What it had not sent may still turn up, after the news of its death."""
        if not self._is_alive(running):
            return
        self._dying.append(launch := running.launch)
        del self._processes[launch.trial, launch.process_number]
        running.mesh.leave(
            launch.process_number, [m for m in running.mesh.members if self._chance(0.5)]
        )

        def bury():
            count, self._dying = len(self._dying), [own for own in self._dying if own is not launch]
            return [end_of(launch, "lost", "killed")] if len(self._dying) < count else []

        self._after(0.01, bury)
        if unsent is not None:
            self._after(self.rng.uniform(0.02, 5), lambda: [unsent])


def check(scenario, tell=None):
    """Run the scenario. Returns its world, and raises AssertionError if an invariant breaks."""
    world = World(scenario, tell)
    warnings.filterwarnings("ignore", "PBT copied nothing")
    record = world.run()
    # A trial that started from another's checkpoint cannot redo its steps once that is gone.
    inherits = {"population", "choose_donor"} & scenario.options.keys()
    loses_checkpoints = scenario.faults.damage or scenario.faults.refusal
    # Right after a restart, a population that fails as a whole is taken for a typo.
    is_stranded = world.ending.reason == "no member could go on"
    if scenario.options["ordered"] and not (is_stranded or (inherits and loses_checkpoints)):
        if tell:
            tell("Now with no faults:")
        unbroken = World(replace(scenario, faults=Faults()), tell).run()
        for ours, theirs in itertools.zip_longest(record.essence(), unbroken.essence()):
            assert ours == theirs, f"faults changed an ordered run:\n{ours}\n{theirs}"
    return world
