"""Judging whether a training loop gives the same numbers when it is paused or killed."""

import contextlib
import io
import os
import re
import signal
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from itertools import count, zip_longest
from pathlib import Path
from unittest import mock

import budwood as bw
from budwood.trial.session import Session
from tests.helpers import VARYING, PauseEveryStep, first_time

_STEPS_KILLED_AT_A_REPORT = (1, 3)
"""The worker is killed at its first report in or after each of these steps, which count from 0."""
_STEPS_KILLED_AT_A_BATCH = (0, 2)
_FATAL_BATCH = 3
"""In those steps, the worker is killed as it reads the data of this batch of `bw.batches`."""
_NAME = re.compile(r"""(?:[`'"]|trial \d+: )([A-Za-z_]\w*)""")
"""A warning names a variable in quotes, or as its first word."""


class Verdict(StrEnum):
    EXACT = "exact"
    NAMED = "named"
    """The numbers differ or the run fails, and Budwood has named a variable."""
    NEEDLESSLY_WARNED = "needlessly warned"
    SILENTLY_WRONG = "silently wrong"
    FAILED = "failed"
    """A run has ended with an error, and Budwood has named no variable."""
    UNREPEATABLE = "unrepeatable"
    """Two unbroken runs differ, so the loop shows nothing."""


@dataclass
class Judgement:
    verdict: Verdict
    evidence: list[str]


@dataclass
class _Outcome:
    """What one way of running a loop has given."""

    history: list[dict] = field(default_factory=list)
    """The metrics of each step. The last step includes the values that the function returned."""
    attempts: int = 0
    is_completed: bool = False
    error: str | None = None
    complaints: list[str] = field(default_factory=list)
    """All that Budwood has said about the loop's variables."""


class _PauseEveryStep(PauseEveryStep):
    needs_score = False


class _FirstReports(bw.Callback):
    """Keeps the first report of each step, which the code after the loop has not added to."""

    def __init__(self):
        self.by_step = {}

    def on_report(self, trial, metrics):
        self.by_step.setdefault(metrics["step"], _repeatable_part(metrics))


def judge(loop):
    """Run a `Loop` unbroken, paused after every step, and killed in mid-step. Compare the runs."""
    unbroken = _run_unbroken(loop)
    if unbroken.error is not None:
        return Judgement(Verdict.FAILED, [f"unbroken: {unbroken.error}"])
    broken = {"paused": _run_paused(loop, len(unbroken.history)), "killed": _run_killed(loop)}

    differences = []
    complaints = list(unbroken.complaints)
    for way, outcome in broken.items():
        complaints += outcome.complaints
        if difference := _first_difference(unbroken, outcome):
            differences.append(f"{way}: {difference}")
    evidence = differences + list(dict.fromkeys(complaints))

    if not differences:
        return Judgement(Verdict.NEEDLESSLY_WARNED if complaints else Verdict.EXACT, evidence)
    # A complaint excuses only the run in which it was made.
    unexcused = [
        outcome
        for outcome in broken.values()
        if _first_difference(unbroken, outcome) and not outcome.complaints
    ]
    if not unexcused:
        return Judgement(Verdict.NAMED, evidence)
    if difference := _first_difference(unbroken, _run_unbroken(loop)):
        return Judgement(Verdict.UNREPEATABLE, [f"unbroken again: {difference}"])
    if all(outcome.error is not None for outcome in unexcused):
        return Judgement(Verdict.FAILED, evidence)
    return Judgement(Verdict.SILENTLY_WRONG, evidence)


def _run_unbroken(loop):
    with _empty_folder():
        return _train(loop)


def _run_paused(loop, steps):
    with _empty_folder():
        paused = _train(loop, scheduler=_PauseEveryStep())
    was_refused = not paused.is_completed or paused.attempts < steps
    if paused.error is not None or not was_refused:
        return paused
    forced = _run_with_growing_max_steps(loop)
    forced.complaints += paused.complaints
    return forced


def _run_with_growing_max_steps(loop):
    """Restart the function after every step, even if Budwood would not pause it."""
    first_reports = _FirstReports()
    complaints = []
    with _empty_folder():
        for max_steps in count(1):
            outcome = _train(loop, max_steps=max_steps, callbacks=[first_reports])
            complaints += outcome.complaints
            if outcome.error is not None or len(outcome.history) < max_steps:
                break
    # The code after the loop has run at every cut, and has added to the step before the cut.
    earlier = [first_reports.by_step[entry["step"]] for entry in outcome.history[:-1]]
    outcome.history[:-1] = earlier
    outcome.complaints = complaints
    return outcome


def _run_killed(loop):
    with _empty_folder() as folder:
        outcome = _train(loop, checkpoint_every=0, wrap=partial(_killing, folder))
    if outcome.error is None and outcome.attempts < 2:
        outcome.error = "the worker was never killed, as the loop reports too seldom"
    return outcome


@contextlib.contextmanager
def _killing(folder, config):
    """Make the worker kill itself in the middle of some steps, once at each place."""
    report = Session.report
    read_data = bw.Batch.data.fget
    batches_read = set()
    batches_in_step = Counter()

    def die_once(place):
        if first_time(folder / f"killed-{place}"):
            os.kill(os.getpid(), signal.SIGKILL)

    def fatal_report(session, *arguments):
        for step in _STEPS_KILLED_AT_A_REPORT:
            if bw.context().step >= step:
                die_once(f"report-{step}")
        report(session, *arguments)

    def fatal_data(batch):
        step = bw.context().step
        if batch.index not in batches_read:
            batches_read.add(batch.index)
            batches_in_step[step] += 1
        if step in _STEPS_KILLED_AT_A_BATCH and batches_in_step[step] == _FATAL_BATCH:
            die_once(f"batch-{step}")
        return read_data(batch)

    with (
        mock.patch.object(Session, "report", fatal_report),
        mock.patch.object(bw.Batch, "data", property(fatal_data)),
    ):
        yield


@contextlib.contextmanager
def _empty_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield Path(folder)


def _train(loop, **options):
    """Start or continue the job in the working directory. Each attempt gets a new process."""
    outcome = _Outcome()
    warnings = io.StringIO()
    with contextlib.redirect_stderr(warnings):
        try:
            run = bw.train(
                loop.function,
                loop.config,
                path="job",
                seed=0,
                quiet=True,
                reuse_workers=False,
                **options,
            )
        except bw.RunFailed as failure:
            run = failure.run
            outcome.error = run.trials[0].error or str(failure)
    trial = run.trials[0]
    outcome.history = [_repeatable_part(entry) for entry in trial.history]
    outcome.attempts = len(trial._record.attempts)
    outcome.is_completed = trial.status == "completed"
    outcome.complaints = _complaints(loop, trial, warnings.getvalue())
    return outcome


def _complaints(loop, trial, warnings):
    complaints = [line for line in warnings.splitlines() if _names_a_variable(loop, line)]
    for checkpoint in trial._record.checkpoints:
        if checkpoint.unsaved:
            complaints.append(f"a checkpoint lacks: {', '.join(checkpoint.unsaved)}")
    if trial.inexact:
        complaints.append(f"the trial is inexact: {trial.inexact}")
    return complaints


def _names_a_variable(loop, warning):
    """A name in an exception that the warning quotes does not count."""
    own_words = warning.partition("Error: ")[0]
    return not loop.identifiers.isdisjoint(_NAME.findall(own_words))


def _repeatable_part(entry):
    return {name: value for name, value in entry.items() if name not in VARYING}


def _first_difference(expected, outcome):
    if outcome.error is not None:
        return outcome.error
    for wanted, got in zip_longest(expected.history, outcome.history, fillvalue={}):
        for name in sorted(wanted.keys() | got.keys()):
            # As text, NaN equals itself, and two floats are equal only if all their bits are.
            if repr(wanted.get(name)) != repr(got.get(name)):
                step = (wanted or got)["step"]
                return f"{name} at step {step} is {got.get(name)}, and not {wanted.get(name)}"
    return None
