"""Feeding events to the core by hand, with no processes, disk or clock."""

import itertools
from collections import defaultdict

import msgspec
from msgspec.structs import astuple

import budwood as bw
from budwood.core.machine import Core
from budwood.core.plan import Plan
from budwood.protocol.commands import (
    Announce,
    Discard,
    Launch,
    StepReply,
    Supersede,
    SupersedeLastReport,
    WriteReport,
    WriteTrial,
)
from budwood.protocol.events import AttemptEnded, AttemptStarted, StepReported, Tick
from budwood.protocol.goal import Goal, Objective
from budwood.protocol.hosts import Host
from budwood.protocol.records import CheckpointRecord, Position, ProcessRecord, Report, TrialRecord
from budwood.search.grid import GridSearch
from budwood.space.tree import Space
from simulator import invariants


def only(commands, kind):
    """Returns the commands of this kind."""
    return [command for command in commands if isinstance(command, kind)]


def the(commands, kind):
    """Returns the one command of this kind."""
    [command] = only(commands, kind)
    return command


def launched(commands):
    """Returns the trial and the attempt of each `Launch`."""
    return [(launch.trial, launch.attempt) for launch in only(commands, Launch)]


def discarded(commands):
    return [discard.checkpoint for discard in only(commands, Discard)]


def warnings(commands):
    return [news.text for news in only(commands, Announce) if news.what == "warning"]


class Harness:
    """Plays the driver and the workers for a core that minimizes "loss" over a grid of `values`.

    The other arguments are those of `Plan`. By default there is one trial, and room for one.
    After each event, the harness checks the simulator's invariants, and that the commands have
    written every change of a trial.
    """

    def __init__(self, values=100, **settings):
        self.now = 0.0
        self.kept = set()
        """The ids of the checkpoints that were written, and not discarded."""
        self._settings = {"trials": 1, "parallel": 1, "hosts": (Host("a", 8),)} | settings
        self._values = values
        self._rows = {}
        self._reports = defaultdict(list)
        self._sequences = itertools.count()
        self._begin_driver()

    def _begin_driver(self, findings=None):
        space = Space({"x": bw.grid(range(self._values))})
        goal = Goal((Objective("loss", "minimize"),), "best")
        plan = Plan(space, goal, **({"searcher": GridSearch()} | self._settings))
        records = [self.trial(trial_id) for trial_id in sorted(self._rows)]
        reports = [
            (trial_id, report.step, report.metrics)
            for trial_id, history in self._reports.items()
            for report in history
        ]
        self.core = Core(plan, self.now, records, reports, findings)
        self.first_commands = self.send(Tick())

    def continue_run(self, findings=None, **changed_settings):
        """Begin a new driver on what has been written. Returns its first commands."""
        self._settings |= changed_settings
        self._begin_driver(findings)
        return self.first_commands

    def trial(self, trial_id=0):
        """Returns the trial as it was last written."""
        return msgspec.json.decode(self._rows[trial_id], type=TrialRecord)

    def steps_in_history(self, trial_id=0):
        return [report.step for report in self._reports[trial_id]]

    def send(self, event):
        commands = self.core.handle(event, self.now)
        for command in commands:
            self._carry_out(command)
        invariants.after_event(self.core)
        for trial in self.core.state.trials:
            assert astuple(trial) == astuple(self.trial(trial.id)), "a change was not written"
        return commands

    def _carry_out(self, command):
        match command:
            case WriteTrial(trial=trial):
                self._rows[trial.id] = msgspec.json.encode(trial)
            case WriteReport(trial=trial_id, report=report, rank=0):
                self._reports[trial_id].append(report)
            case Supersede(trial=trial_id, from_step=from_step, evaluations=False):
                history = self._reports[trial_id]
                self._reports[trial_id] = [each for each in history if each.step < from_step]
            case SupersedeLastReport(trial=trial_id):
                self._reports[trial_id].pop()
            case Discard(checkpoint=checkpoint_id):
                self.kept.discard(checkpoint_id)

    def wait(self, seconds):
        self.now += seconds
        return self.send(Tick())

    # The events of a trial's current attempt.

    def event(self, kind, trial_id=0, *, process=0, **fields):
        """Returns the next event of one of the trial's processes."""
        attempt = len(self.trial(trial_id).attempts)
        return kind(trial_id, attempt, process, next(self._sequences), **fields)

    def start(self, trial_id=0, *, process=0):
        members = (ProcessRecord("a", pid=100 + process),)
        return self.send(self.event(AttemptStarted, trial_id, process=process, members=members))

    def step_event(
        self, trial_id, step, loss, *, saved=True, resumable=True, process=0, unsaved=()
    ):
        has_checkpoint = saved and resumable
        return self.event(
            StepReported,
            trial_id,
            process=process,
            report=Report(step, {"loss": loss}, 1, step, self.now),
            checkpoint=self.checkpoint(trial_id, step, unsaved=unsaved) if has_checkpoint else None,
            can_save=resumable,
            resumable=resumable,
        )

    def step(self, trial_id, step, loss, **options):
        """Report a step, by default with a checkpoint. Returns the core's reply."""
        return the(self.send(self.step_event(trial_id, step, loss, **options)), StepReply)

    def end(self, trial_id, outcome, *, process=0, **fields):
        event = self.event(AttemptEnded, trial_id, process=process, outcome=outcome, **fields)
        return self.send(event)

    def complete(self, trial_id, loss):
        """Take the trial through one step to its end. Returns the commands that follow its end."""
        self.step(trial_id, 1, loss)
        return self.end(trial_id, "returned")

    def checkpoint(self, trial_id, step, *, committed=True, unsaved=()):
        """Returns a new checkpoint, whose id is made of the trial, the attempt and the step."""
        checkpoint_id = f"{trial_id}-{len(self.trial(trial_id).attempts)}-{step}"
        self.kept.add(checkpoint_id)
        return CheckpointRecord(
            checkpoint_id, Position(step), "a", step, committed, unsaved=unsaved
        )
