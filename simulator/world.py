"""One simulated run: virtual time and workers around the real driver, with faults thrown in."""

import itertools
import math
import signal
import warnings
from contextlib import closing
from dataclasses import replace
from random import Random
from types import SimpleNamespace

from budwood.core.ending import EndCause, EndKind
from budwood.core.machine import Core
from budwood.driver.gc_freezer import GcFreezer
from budwood.driver.loop import Driver
from budwood.driver.progress import Progress
from budwood.protocol.commands import Announce, Launch, WriteReport, WriteTrial
from budwood.protocol.events import Computed, Resized
from budwood.store.schema import RunRecord
from budwood.trial.state import rng as global_rng
from simulator import invariants
from simulator.hosts import Hosts
from simulator.permits import PermitCheck
from simulator.record import Record
from simulator.timeline import Timeline
from simulator.worker.process import Environment
from simulator.worker.storage import Disk
from simulator.workers import Workers

MOST_DRIVERS = 40
"""After this many drivers the faults cease, so that every run ends."""
MOST_EVENTS = 200_000
_LONGEST_WAIT_FOR_ROOM = 2000


class DriverKilled(BaseException):
    """Unwinds the driver from any place where a kill could fall."""


class _SilentProgress(Progress):
    """Shows nothing, not even warnings."""

    def warn(self, text):
        pass


class _Background:
    """Stands in for the searcher's thread. The answer comes after a while, among the other news."""

    def __init__(self, timeline, rng, emit):
        self._timeline = timeline
        self._rng = rng
        self._emit = emit

    def start(self, function):
        result = function()
        self._timeline.after(self._rng.choice([0, 0.1, 5]), lambda: self._answer(result))

    def _answer(self, result):
        if self._emit is not None:
            self._emit(Computed(lambda: result))

    def take_result(self):
        return None

    def close(self):
        self._emit = None


class World:
    """To the driver, this is the back end and the user's callbacks.

    `tell` is called with a line of text for each event and command. With `checks` off, the
    invariants are checked only at the end.
    """

    wants_reports = False
    workers_class = Workers

    def __init__(self, scenario, tell=None, checks=True):
        self.scenario = scenario
        self.record = Record(self._maybe_kill_driver)
        self.events = 0
        self.drivers = 0
        self.ending = None
        self._tell = tell
        self._checks = checks
        self._faults = scenario.faults
        self._rng = Random(f"{scenario.seed} {scenario.faults}")
        self._timeline = Timeline()
        self._disk = Disk(self.record.disk)
        self._news = []
        """The events that the driver is about to get."""
        self._announced = {}
        """For each trial whose end the callbacks have heard of, the result that they were told."""

    @property
    def now(self):
        return self._timeline.now

    def run(self):
        """Start drivers until one ends by itself. Returns the record."""
        while True:
            self.drivers += 1
            if self.drivers == MOST_DRIVERS:
                self._faults = self._faults.none()
            try:
                core = self._run_one_driver()
            except DriverKilled:
                self._narrate("the driver is killed")
                continue
            if core.ending.kind not in ("interrupted", "storage") and not self._signals.received:
                self.ending = core.ending
                invariants.at_end(core, self.record, self.scenario)
                return self.record

    def _run_one_driver(self):
        plan = replace(
            self.scenario.plan(), seconds_spent=self.record.seconds, computes_in_background=True
        )
        self._plan = plan
        self._hosts = Hosts(plan, self._rng)
        self._signals = SimpleNamespace(received=None)
        self._last_event_time = self.now
        environment = self._environment()
        self._workers = self.workers_class(environment, self._timeline, self._faults, self._emit)

        core = Core(plan, self.now, *self.record.reopen())
        self._watch(core)
        run = RunRecord("tune", plan.goal, plan.seed, {}, "", 0, self.record.seconds)
        services = self.record, run, self, self, _SilentProgress(), self._signals
        background = _Background(self._timeline, self._rng, self._emit)
        # The step loop seeds the global RNGs, which belong to whoever called the simulator.
        with global_rng.preserved(), closing(self._workers), closing(background):
            Driver(core, lambda: self.now, *services, GcFreezer(inline=True), background).run()
        return core

    def _environment(self):
        function = self.scenario.function
        return Environment(
            function=function,
            plan=self._plan,
            disk=self._disk,
            clock=lambda: self.now,
            rng=self._rng,
            checkpoint_every=function.checkpoint_every,
        )

    def _watch(self, core):
        """Have the invariants checked after each event that the core handles."""
        handle = core.handle
        permit_check = PermitCheck(core)

        def handle_and_check(event, now):
            commands = handle(event, now)
            self._narrate(event, commands)
            self.events += 1
            assert self.events < MOST_EVENTS, "the run never ends"
            if self._checks:
                invariants.after_event(core)
                permit_check.after_event(event, commands)
            return commands

        core.handle = handle_and_check

    def _narrate(self, event, commands=()):
        if self._tell is None:
            return
        self._tell(f"{self.now:8.2f} {event}")
        for command in commands:
            if not isinstance(command, WriteTrial | WriteReport | Announce):
                self._tell(f"{'':12}{command}")

    def _emit(self, event):
        self._news.append(event)

    def _happens(self, chance):
        return self._rng.random() < chance

    def _happens_in_a_round(self, chance):
        """The driver of a run with groups has many more rounds, so each takes less of a chance."""
        return self._happens(chance / 10 if self._plan.workers else chance)

    def _maybe_kill_driver(self):
        if self._checks:
            invariants.of_record(self.record, self._announced)
        if self._happens(self._faults.driver_kill):
            raise DriverKilled

    # What the driver calls on the user's callbacks.

    def dispatch(self, news, keep_notes=None):
        if isinstance(news, Announce) and news.what in ("finish", "fail"):
            trial = news.trial
            self._announced[trial.id] = trial.status, trial.scores, trial.step
            invariants.of_record(self.record, self._announced)

    # What the driver calls on its backend.

    def send(self, command):
        self._maybe_kill_driver()
        if isinstance(command, Launch):
            self._check_launch(command)
            self._workers.start(command, is_host_lost=not self._hosts.has(command.host))
        else:
            self._workers.deliver(command)

    def discard(self, checkpoint_id):
        pass

    def wait(self, timeout, deliver):
        if self._hosts.may_change:
            has_waited = self.now - self._last_event_time
            assert has_waited < _LONGEST_WAIT_FOR_ROOM, "the run waits for room for ever"
            if host_news := self._hosts.news(self.now, self.demand):
                deliver(host_news)
                return
            timeout = min(timeout, 1)
        if self._checks:
            self._hosts.check(self._workers.launches)
        if self._happens_in_a_round(self._faults.interrupt):
            self._signals.received = signal.SIGINT

        self._pass_time(timeout)
        if self._news:
            self._last_event_time = self.now
            self._maybe_lose_a_host()
        if self._plan.workers and self._happens(self._faults.resize):
            self._emit(Resized(self._rng.randint(1, 4)))
        news = self._news
        self._news = []
        deliver(news)

    def _pass_time(self, timeout):
        """Let the workers run until they have news for the driver, or until the timeout."""
        deadline = self.now + timeout
        while not self._news:
            time = min(self._timeline.next_time, deadline)
            assert time < math.inf, "the run is stuck"
            self._timeline.run_until(time)
            if time == deadline:
                return
        # The driver is sometimes slow to wake, so that several events arrive together.
        delay = self._rng.choice([0, 0, 30 * self.scenario.function.latency])
        self._timeline.run_until(self.now + delay)

    def _maybe_lose_a_host(self):
        if not self._happens_in_a_round(self._faults.host_loss):
            return
        host_lost = self._hosts.lose_one(self.now)
        if host_lost is not None:
            self._emit(host_lost)
            self._workers.lose_host(host_lost.host)

    def _check_launch(self, launch):
        attempts = self.record.trials[launch.trial].attempts
        assert len(attempts) == launch.attempt, "an attempt is launched before it is recorded"
        if not attempts[-1].is_retraining:
            assert launch.trial not in self._announced, "a finished trial is run again"
            if launch.continues_from and launch.continues_from.unsaved:
                assert self.record.trials[launch.trial].inexact, "an inexact trial has no mark"
        for other in self._workers.launches:
            is_same_group = launch.place is not None and other.attempt == launch.attempt
            assert other.trial != launch.trial or is_same_group, "a trial runs twice at once"


def check(scenario, tell=None, world_class=World):
    """Run the scenario. Returns its world, and raises AssertionError if an invariant breaks."""
    warnings.filterwarnings("ignore", "PBT copied nothing")
    world = world_class(scenario, tell)
    record = world.run()
    if _must_match_an_unbroken_run(scenario, world.ending):
        if tell:
            tell("Now with no faults:")
        unbroken = world_class(replace(scenario, faults=scenario.faults.none()), tell).run()
        for ours, theirs in itertools.zip_longest(record.essence(), unbroken.essence()):
            assert ours == theirs, f"faults changed an ordered run:\n{ours}\n{theirs}"
    return world


def _must_match_an_unbroken_run(scenario, ending):
    if not scenario.options["ordered"]:
        return False
    # Right after a restart, a population that fails as a whole is taken for a typo.
    if ending.cause is EndCause.POPULATION_STRANDED:
        return False
    # A function that never saves breaks a run that needs state, through whichever trial ends first.
    function = scenario.function
    never_saves = function.style == "by hand" and function.steps < function.score_every
    if never_saves and ending.kind is EndKind.BROKEN:
        return False
    # With no grace, the trials that are running when a scheduler ends the run lose unsaved steps.
    if ending.kind is EndKind.SCHEDULER and scenario.options["grace"] == 0:
        return False
    # A trial that started from another's checkpoint cannot redo its steps once that is gone.
    inherits = "population" in scenario.options or "choose_donor" in scenario.options
    loses_checkpoints = scenario.faults.damage or scenario.faults.refusal
    return not (inherits and loses_checkpoints)
