"""What an event costs the core and the record, in a small run and in a large one.

Each case feeds events by hand to the real core, and commits what follows to a real record. The
workers are left out. A case is a generator: it builds a run of the given size, and then yields
once before each piece of work that is measured.
"""

import itertools
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import budwood as bw
from budwood.core.machine import Core
from budwood.core.plan import Plan
from budwood.layout import Layout
from budwood.protocol.commands import Launch, StepReply, Write
from budwood.protocol.events import (
    AttemptEnded,
    AttemptStarted,
    CapacityChanged,
    FunctionNoted,
    Heartbeat,
    HostLost,
    RankReported,
    StepReported,
    Tick,
)
from budwood.protocol.goal import Goal, Objective
from budwood.protocol.hosts import Host
from budwood.protocol.records import CheckpointRecord, Position, ProcessRecord, Report
from budwood.schedule.auto import AutoScheduler
from budwood.search.random import RandomSearch
from budwood.space.tree import Space
from budwood.store.writer import Store

LOSS = Objective("loss", "minimize")
COST = Objective("cost", "minimize")
CORES_OF_A_HOST = 8
GROUP_SIZE = 4
_REPETITIONS = 400


class HandDrivenRun:
    """Plays the driver and the workers. The settings are those of `Plan`."""

    def __init__(self, store, cores, objectives=(LOSS,), **settings):
        self.store = store
        self.rng = Random(0)
        self.line = deque()
        """The ids of the trials that have been launched, with the longest idle first."""
        self._sequences = itertools.count()
        count = -(-cores // CORES_OF_A_HOST)
        hosts = tuple(Host(str(number), CORES_OF_A_HOST) for number in range(count))
        settings = {"trials": 10**9, "hosts": hosts, "searcher": RandomSearch()} | settings
        plan = Plan(Space({"x": bw.uniform(0, 1)}), Goal(objectives, "best"), **settings)
        self.core = Core(plan, 0)
        self.send(Tick())
        store.commit()

    def send(self, event):
        """Handle the event as the driver does. Returns the reply to a step, if there is one."""
        reply = None
        launches = []
        for command in self.core.handle(event, 0):
            if isinstance(command, Write):
                self.store.write(command)
            elif isinstance(command, Launch):
                launches.append(command)
            elif isinstance(command, StepReply):
                reply = command
        self.core.deadline  # noqa: B018  # The driver asks for this after each event.
        for launch in launches:
            if launch.process_number == 0:
                self.line.append(launch.trial)
            process = ProcessRecord(launch.host, 1)
            self.tell(AttemptStarted, launch.trial, (process,), process=launch.process_number)
        return reply

    def tell(self, kind, trial_id, *values, process=0, **fields):
        attempt = self.core.live[trial_id].number
        return self.send(kind(trial_id, attempt, process, next(self._sequences), *values, **fields))

    def step(self, trial_id, max_steps=None, **metrics):
        """Report the trial's next step, with a checkpoint. Returns True if the trial may go on."""
        trial = self.core.state.trials[trial_id]
        step = trial.step + 1
        name = f"{trial_id}-{len(trial.attempts)}-{step}"
        checkpoint = CheckpointRecord(name, Position(step), "0", step, committed=True)
        report = Report(step, metrics or {"loss": self.rng.random()}, 1, step, 0)
        fields = {"can_save": True, "resumable": True, "max_steps": max_steps}
        return self.tell(StepReported, trial_id, report, checkpoint, **fields).go_on

    def end(self, trial_id, outcome="returned", processes=1):
        for process in range(processes):
            self.tell(AttemptEnded, trial_id, outcome, process=process)


def groups(store, count):
    """The groups are elastic, and have a time limit."""
    options = {"parallel": count, "workers": (2, GROUP_SIZE), "step_timeout": 100}
    run = HandDrivenRun(store, count * GROUP_SIZE, **options)
    for trial_id in run.line:
        run.tell(Heartbeat, trial_id, elastic=True, samples=1, seconds=1)
    while True:
        yield
        trial_id = run.line.popleft()
        run.tell(Heartbeat, trial_id, elastic=True, samples=1, seconds=1)
        for rank in range(1, GROUP_SIZE):
            run.tell(RankReported, trial_id, rank, Report(1, {"loss": 1}, 1, 1, 0), process=rank)
        run.step(trial_id)
        run.core.demand()
        run.end(trial_id, processes=GROUP_SIZE)


def holders(store, count):
    """Each trial that finishes is the best so far, and so moves the cutoff for all the others."""
    run = HandDrivenRun(store, count, parallel=count, keep_checkpoints=count, step_timeout=100)
    losses = itertools.count(0, -1)
    for _ in range(count):
        run.step(run.line[0], loss=next(losses))
        run.end(run.line.popleft())
    for trial_id in run.line:
        run.step(trial_id)
    while True:
        yield
        run.step(run.line[0], loss=next(losses))
        run.end(run.line.popleft())


def front(store, size):
    """Every trial is on the front, and keeps its checkpoint."""
    run = HandDrivenRun(store, 1, (LOSS, COST), parallel=1)
    for number in itertools.count():
        if number >= size:
            yield
        loss = run.rng.random()
        run.step(run.line[0], loss=loss, cost=1 - loss)
        run.end(run.line.popleft())


class _PauseAtEachStep(bw.Scheduler):
    def after_step(self, run, trial):
        return bw.Decision.pause(f"it has run for {trial.seconds} s")

    def on_room(self, run):
        return bw.Decision.resume(run.paused[0], "it may go on") if run.paused else None


def pauses(store, count):
    run = HandDrivenRun(store, 1, parallel=1, schedulers=(_PauseAtEachStep(),))
    for number in itertools.count(1):
        if number >= count:
            yield
        run.step(0)
        run.end(0, "obeyed")


def hosts(store, count):
    """Every host has free cores. One is lost and comes back, and a trial of it starts again."""
    run = HandDrivenRun(store, count * CORES_OF_A_HOST, parallel=count * 2, restarts=10**9)
    while True:
        yield
        trial_id = run.line[0]
        name = run.core.state.trials[trial_id].attempts[-1].members[0].host
        run.send(HostLost(name))
        run.send(CapacityChanged((Host(name, CORES_OF_A_HOST),)))
        run.end(run.line.popleft(), "lost")


def restarts(store, count):
    """The trial that has run longest loses its worker, and the run is near the end of its steps."""
    run = HandDrivenRun(store, count, parallel=count, total_steps=count, restarts=10**9)
    while True:
        yield
        run.end(run.line.popleft(), "lost")


def running_trials(store, count):
    """The default scheduler pauses, promotes and stops trials of 16 steps."""
    run = HandDrivenRun(store, count, parallel=count, schedulers=(AutoScheduler(),))
    for number in itertools.count():
        if number >= 6 * count and number % 10 == 0:
            yield
        trial = run.core.state.trials[run.line.popleft()]
        loss = Random(trial.id).random() + run.rng.random() / 10 + 1 / (trial.step + 1)
        if not run.step(trial.id, max_steps=16, loss=loss):
            run.end(trial.id, "obeyed")
        elif trial.step == 16:
            run.end(trial.id)
        else:
            run.line.append(trial.id)


def notes(store, characters):
    run = HandDrivenRun(store, 1, parallel=1)
    run.tell(FunctionNoted, 0, {"text": f'"{"x" * characters}"'}, steps_done=0)
    while True:
        yield
        run.step(0)


class Case(NamedTuple):
    """One way in which a run can be large."""

    what: str
    work: str
    """What is measured."""
    run: Callable
    sizes: tuple[int, int]


CASES = (
    Case("groups of 4", "a group's start, step and end", groups, (10, 1000)),
    Case("holders of checkpoints", "a trial's start, step and end", holders, (10, 5000)),
    Case("trials on the front", "a trial's start, step and end", front, (10, 10_000)),
    Case("pauses of one trial", "a step, a pause and a start", pauses, (1, 1000)),
    Case("hosts", "a host's loss and return", hosts, (10, 1250)),
    Case("running trials", "a worker's loss and a restart", restarts, (10, 10_000)),
    Case("running trials", "10 steps under the default scheduler", running_trials, (100, 10_000)),
    Case("characters of notes", "a step", notes, (10, 500_000)),
)


def repeat(case, sizes, measure, repetitions):
    """Returns, for each size, what `measure` gives for each repetition. The sizes take turns.

    `measure` is given the work and the store.
    """
    with ExitStack() as stack:
        runs = []
        for size in sizes:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            store = stack.enter_context(closing(Store(Layout(Path(folder)))))
            work = partial(_do_next_piece, case.run(store, size), store)
            work()
            runs.append((work, store))
        rounds = [[measure(*run) for run in runs] for _ in range(repetitions)]
    return list(zip(*rounds, strict=True))


def _do_next_piece(pieces, store):
    next(pieces)
    store.commit()


def _seconds(work, store):
    began = time.thread_time()
    work()
    return time.thread_time() - began


def main():
    print("\nThe driver's time in the core and the record, with a commit each time (the median)")
    for case in CASES:
        # Each repetition adds a pause, so that case would soon outgrow its small size.
        repetitions = 20 if case.run is pauses else _REPETITIONS
        times = repeat(case, case.sizes, _seconds, repetitions)
        figures = [
            f"{statistics.median(seconds) * 1e6:.0f} us with {size:,}"
            for size, seconds in zip(case.sizes, times, strict=True)
        ]
        print(f"  {case.what}: {case.work} takes {', and '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
