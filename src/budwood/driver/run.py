"""One call of `bw.tune` or `bw.train`, from opening the folder to the results."""

from __future__ import annotations

import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from budwood import terminal
from budwood.backends.base import Backend
from budwood.core.ending import EndCause, Ending, EndKind
from budwood.core.machine import Core
from budwood.core.plan import Plan
from budwood.core.trials.rerun import trials_to_rerun
from budwood.driver import resume
from budwood.driver.background import Background
from budwood.driver.callbacks import CallbackDispatcher
from budwood.driver.gc_freezer import GcFreezer
from budwood.driver.hints import Hints
from budwood.driver.loop import Clock, Driver
from budwood.driver.origin import Origin
from budwood.driver.progress import Lines, Progress
from budwood.driver.revisions import Change, Revisions, cannot_compare, parts_of_call
from budwood.driver.signals import Signals
from budwood.driver.status import RunStatus
from budwood.errors import BudwoodError, RunFailed, StorageError
from budwood.identity.options import OptionNames
from budwood.protocol.records import TrialRecord
from budwood.results.run import Run
from budwood.results.trial import Trial
from budwood.space.limits import limits_in
from budwood.space.oversights import advice_after_failure
from budwood.space.values import ResultConfigCodec
from budwood.store.reader import read_reports
from budwood.store.schema import RunRecord, storage_errors
from budwood.store.writer import Store, require_run_or_empty
from budwood.terminal import unencodable_text_escaped
from budwood.trial.job import Job


@dataclass(frozen=True, eq=False, repr=False)
class RunRequest:
    """A call, checked and put into the terms of the layers below."""

    kind: str
    """The name of what was called: "tune", "train" or "Tuner"."""
    plan: Plan
    """What the core needs."""
    job: Job
    """What the workers need."""
    make_backend: Callable[[], Backend]
    inline: bool
    """The trials run in the driver's own process."""
    seed: int | None
    origin: Origin | None
    callbacks: Sequence[Any]
    quiet: bool
    notes: Sequence[str]
    """Lines to show to the user when the run begins."""
    space: dict[str, str]
    """The space in words, to compare with the run that is continued."""
    most_workers: int
    checkpoint_url: str | None
    warnings: Sequence[str] = ()
    """Lines to show when the run begins, even if it is quiet."""
    warning_without_suggest: str | None = None
    """A line to show when the run ends, unless the function has called `bw.suggest`."""
    option_names: OptionNames = field(default_factory=OptionNames)
    """What has given the objects of the space their names."""
    options: dict[str, str] = field(default_factory=dict)
    """The main options in words, by which people compare runs."""
    hints: Hints = field(default_factory=Hints)
    progress: Progress | None = None
    """Takes the place of the display that `quiet` and the terminal would choose."""


def new_record(request: RunRequest, old: RunRecord | None) -> RunRecord:
    """Returns the run's row for this call. `old` is the row of the run that the call continues."""
    layout = request.job.layout
    seed = request.seed
    if seed is None:
        seed = old.seed if old else random.SystemRandom().getrandbits(32)
    record = RunRecord(request.kind, request.plan.goal, seed, request.space, "", time.time())
    record.objects = resume.recorded_objects(old, request.option_names, layout)
    record.workers = (request.plan.least_workers, request.most_workers)
    record.limits = limits_in(request.plan.space)
    record.needs_length = request.plan.needs_length
    record.may_return = request.plan.may_return
    record.confirms = bool(request.plan.confirm)
    record.options = request.options
    record.steps_are_epochs = old is not None and old.steps_are_epochs
    if old is not None:
        resume.require_same_run(old, record, layout)
        record.created = old.created
        record.seconds = old.seconds
        record.time_spent = old.time_spent
        record.code = old.code
        record.revisions = [dict(parts) for parts in old.revisions]
        record.revision = old.revision
        record.record_files = dict(old.record_files)
    record.remote = resume.remote_folder(old, request.checkpoint_url, layout)
    return record


def execute(request: RunRequest) -> Run:
    """Begin or continue the run in the request's folder, and return its results."""
    layout = request.job.layout
    clock = Clock()
    called_at = clock()
    require_run_or_empty(layout)
    with ExitStack() as stack:
        # The backend comes first, because a fork must not inherit the store's SQLite connection.
        backend = request.make_backend()
        stack.callback(backend.close)
        store = stack.enter_context(closing(Store(layout)))
        stack.callback(backend.close)  # No worker may outlive the store's lock.
        stack.enter_context(unencodable_text_escaped())
        return _Execution(request, store, backend, clock).run(called_at)


class _Execution:
    """One call's work on a run folder: preparing the core, driving it, and giving the results."""

    def __init__(self, request: RunRequest, store: Store, backend: Backend, clock: Clock) -> None:
        self._request = request
        self._store = store
        self._backend = backend
        self._layout = store.layout
        self._clock = clock
        self._is_job = request.kind == "train"
        self._callbacks = CallbackDispatcher(request.callbacks, self._make_trial)
        with storage_errors(self._layout, "read"):
            self._trials: Sequence[TrialRecord] = store.reader.trials()
            """The trials as they were read; and once there is a core, the core's own list."""
            self._old = store.reader.run() if self._trials else None
            """The run that this call continues. A run with no trials sets no terms for a call."""
        self._record = new_record(request, self._old)
        self._parts = parts_of_call(request.job, request.origin)
        self._change = Revisions(self._record).begin_call(self._parts, request.job)
        self._rerun_count = 0
        self._untold_warning = self._old and resume.untold_trials(self._old, self._trials)

    def run(self, called_at: float) -> Run:
        request = self._request
        set_aside = self._prepare_folder()
        core = self._make_core()
        self._trials = core.state.trials
        status = RunStatus(
            core.state, called_at, self._clock(), is_job=self._is_job, hints=request.hints
        )
        progress = request.progress or _choose_progress(
            status, quiet=request.quiet, may_redraw=not request.inline
        )
        self._introduce(progress, status)
        _warn_of_set_aside(progress, set_aside)
        self._store.write_run(self._record)

        signals = Signals(self._backend.wake, progress.interrupted)
        ending = self._drive(core, progress, signals)

        with suppress(StorageError):  # The next driver tidies too.
            _warn_of_set_aside(progress, self._store.tidy(self._trials))
        self._store.flush()
        make_run = cache(self._make_run)
        self._callbacks.dispatch_run_end(make_run)
        self._raise_if_cut_short(ending, progress, signals)
        run = make_run()
        progress.conclude(run, ending, self._clock())
        progress.warn_of_inexact([trial._record for trial in run._winners])

        self._warn_of_outdated_scores(run, progress)
        self._warn_if_nothing_was_searched(progress)
        return self._results(run, ending)

    # Before the first event.

    def _prepare_folder(self) -> list[str]:
        """Clear up after earlier drivers. Returns the checkpoints that were set aside."""
        if self._record.remote:
            is_new = not (self._old and self._old.remote)
            self._store.checkpoints.use_remote(self._record.remote, is_new)
        return self._store.tidy(self._trials)

    def _make_core(self) -> Core:
        plan = self._final_plan()
        with storage_errors(self._layout, "read"):
            findings = self._store.checkpoints.inspect(self._trials, plan.goal)
        if self._request.origin is not None:
            self._request.origin.copy_into(self._layout)
        self._backend.wait_until_ready()
        self._prepare_rerun(plan)
        reports = self._store.reader.past_reports()
        return Core(plan, self._clock(), self._trials, reports, findings)

    def _prepare_rerun(self, plan: Plan) -> None:
        outdated = trials_to_rerun(self._trials, plan)
        if outdated and plan.seconds_spent >= plan.seconds:
            raise ValueError(
                f"the run has used {plan.seconds_spent:.0f} seconds, so seconds={plan.seconds:g} "
                "leaves no time to run its outdated trials again: raise it"
            )
        resume.set_trial_folders_aside(outdated, self._layout)
        self._rerun_count = len(outdated)

    def _final_plan(self) -> Plan:
        """Returns the request's plan, with the settings that depend on the run so far."""
        plan = self._request.plan
        origin = self._request.origin
        return replace(
            plan,
            seed=self._record.seed,
            code_changed=self._change is not None,
            revision=self._record.revision,
            steps_are_epochs=self._record.steps_are_epochs,
            announce_reports=self._callbacks.wants_reports or self._is_job,
            seconds_spent=self._record.seconds,
            retry_failed=plan.retry_failed or self._is_presumably_mended(),
            origin=origin.record if origin else None,
            origin_seed=origin.seed if origin else plan.origin_seed,
        )

    def _is_presumably_mended(self) -> bool:
        """Returns True if failed trials should run again although the call does not ask for it."""
        was_broken = self._old is not None and self._old.ending == EndKind.BROKEN
        if self._request.plan.population:  # A population has no other way to get members back.
            return was_broken or self._change is not None
        if not was_broken:
            return False
        own_trials = (trial for trial in self._trials if not trial.is_known_result)
        return not any(trial.scores and trial.status != "failed" for trial in own_trials)

    def _introduce(self, progress: Progress, status: RunStatus) -> None:
        if self._old is None:
            progress.say(f"Run folder: {self._layout.root}")
        else:
            progress.say(f"Continuing the run at {self._layout.root}. {status.position()}.")
            for change in resume.changes(self._old, self._record):
                progress.warn(change)
            if self._untold_warning:
                progress.warn(self._untold_warning)
            for doubt in self._request.option_names.doubts:
                progress.warn(doubt)
            if (blind_spot := cannot_compare(self._old, self._parts)) is not None:
                progress.warn(blind_spot)
            if self._change is not None:
                progress.warn(self._describe_change(self._change))
            if self._request.plan.rerun_outdated:
                progress.say(f"Outdated trials that are run again: {self._rerun_count}.")
        for warning in self._request.warnings:
            progress.warn(warning)
        for note in self._request.notes:
            progress.say(note)

    def _describe_change(self, change: Change) -> str:
        if self._request.plan.rerun_outdated:
            return str(change)
        if self._is_job:
            return (
                f"{change}. The job keeps the steps that it has done. To start it over, use a new "
                "path; to train its model on new data, also give its checkpoint as start_from, "
                'with inherit="weights+optimizer"'
            )
        return f"{change}. Earlier trials keep their results. {self._how_to_rerun()}"

    def _how_to_rerun(self) -> str:
        if self._request.plan.population:
            return "To start over, use a new path"
        return f"To run the outdated trials again, pass {self._request.hints.rerun}"

    # The run itself.

    def _drive(self, core: Core, progress: Progress, signals: Signals) -> Ending:
        gc_freezer = GcFreezer(inline=self._request.inline)
        background = Background(self._backend.wake)
        driver = Driver(
            core,
            self._clock,
            self._store,
            self._record,
            self._backend,
            self._callbacks,
            progress,
            signals,
            gc_freezer,
            background,
        )
        try:
            with signals, closing(progress), closing(gc_freezer), closing(background):
                ending = driver.run()
                for news in self._backend.close():
                    self._callbacks.dispatch(news)
        except KeyboardInterrupt:
            progress.warn(self._how_to_continue("ended at once"))
            raise signals.exception() from None
        return ending

    def _make_trial(self, record: TrialRecord) -> Trial:
        codec = ResultConfigCodec(self._request.job.objects)
        reports = partial(read_reports, self._layout)
        return Trial(record, self._trials, self._record, self._layout, codec, reports)

    # After the last event.

    def _make_run(self) -> Run:
        objects = self._request.job.objects
        return Run(self._layout, self._record, self._trials, self._store.reader, objects)

    def _warn_if_nothing_was_searched(self, progress: Progress) -> None:
        warning = self._request.warning_without_suggest
        if warning is None or any(trial.suggested for trial in self._trials):
            return
        # A searcher or a scheduler of the user's may have varied the constants.
        if len({trial.config for trial in self._trials if trial.status != "failed"}) == 1:
            progress.warn(warning)

    def _warn_of_outdated_scores(self, run: Run, progress: Progress) -> None:
        note = run._ranking_note
        if note is None:
            return
        if self._request.plan.rerun_outdated:
            advice = "A trial is not run again if the space no longer holds its values"
        else:
            advice = self._how_to_rerun()
        progress.warn(f"{note}. {advice}")

    def _raise_if_cut_short(self, ending: Ending, progress: Progress, signals: Signals) -> None:
        if signals.received:
            progress.warn(self._how_to_continue("interrupted"))
            raise signals.exception()
        if ending.kind is EndKind.STORAGE:
            raise StorageError(self._how_to_continue(ending.reason))
        if ending.kind is EndKind.INTERRUPTED and ending.cause is not EndCause.ASKED_TO_STOP:
            raise BudwoodError(self._how_to_continue(ending.reason))

    def _how_to_continue(self, what_happened: str) -> str:
        how = self._request.hints.go_on.format(path=str(self._layout.root))
        return terminal.lines(f"{what_happened}. To continue, {how}")

    def _results(self, run: Run, ending: Ending) -> Run:
        """Returns the run, or raises `RunFailed` with it if the function seems to be broken."""
        if self._record.remote and run._best:
            _ = run._best.checkpoint  # Reading this property downloads the checkpoint.
        culprit = ending.culprit
        if culprit is None:
            return run
        heading = "the job failed" if self._is_job else f"{ending.reason}. Trial {culprit.id}"
        message = f"{heading}: {culprit.error}"
        if advice := self._advice_on_constants(culprit):
            message += f"\n\n{advice}"
        raise RunFailed(terminal.lines(message), run)

    def _advice_on_constants(self, culprit: TrialRecord) -> str | None:
        if self._is_job:
            return None
        has_suggested = any(trial.suggested for trial in self._trials)
        return advice_after_failure(self._request.plan.space, culprit.reason or "", has_suggested)


def _choose_progress(status: RunStatus, *, quiet: bool, may_redraw: bool) -> Progress:
    if quiet:
        return Progress()
    # A program may have no standard output at all, or a stand-in that can only write.
    is_terminal = hasattr(sys.stdout, "isatty") and sys.stdout.isatty()
    if may_redraw and is_terminal and os.environ.get("TERM") != "dumb":
        from budwood.driver.display import Display  # Importing rich is slow.

        return Display(status)
    return Lines(status)


def _warn_of_set_aside(progress: Progress, paths: list[str]) -> None:
    if paths:
        progress.warn(
            "the run does not use these checkpoints, which a kill may have left unrecorded, so "
            f"they were set aside: {', '.join(paths)}. You can delete them"
        )
