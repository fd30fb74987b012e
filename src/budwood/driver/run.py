"""One call of `bw.tune` or `bw.train`, from opening the folder to the results."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from budwood import terminal
from budwood.backends.base import Backend
from budwood.core.ending import Ending
from budwood.core.machine import Core
from budwood.core.plan import Plan
from budwood.driver import progress, resume
from budwood.driver.callbacks import CallbackDispatcher
from budwood.driver.fingerprint import fingerprint, has_changed
from budwood.driver.gc_freezer import GcFreezer
from budwood.driver.hints import Hints
from budwood.driver.loop import Clock, Driver
from budwood.driver.origin import Origin
from budwood.driver.signals import Signals
from budwood.driver.status import Status
from budwood.errors import BudwoodError, RunFailed, StorageError
from budwood.protocol.records import ASKED_TO_STOP, TrialRecord
from budwood.results.run import Run
from budwood.results.trial import Trial
from budwood.space.values import ResultConfigCodec
from budwood.store.reader import read_reports
from budwood.store.schema import RunRecord, storage_errors
from budwood.store.writer import Store, require_run_or_empty
from budwood.trial.job import Job


@dataclass(frozen=True)
class Request:
    """A call, checked and put into the terms of the layers below."""

    kind: str
    plan: Plan
    job: Job
    make_backend: Callable[[], Backend]
    inline: bool
    seed: int | None
    origin: Origin | None
    callbacks: Sequence[Any]
    quiet: bool
    notes: Sequence[str]
    space: dict[str, str]
    """The space in words, to compare with the run that is continued."""
    most_workers: int
    checkpoint_url: str | None
    hints: Hints = field(default_factory=Hints)


def new_record(request: Request, old: RunRecord | None) -> RunRecord:
    seed = request.seed
    if seed is None:
        seed = old.seed if old else random.SystemRandom().getrandbits(32)
    code = fingerprint(request.job.fn, request.job.args)
    record = RunRecord(request.kind, request.plan.goal, seed, request.space, code, time.time())
    record.workers = (request.plan.workers or (1, 1))[0], request.most_workers
    if old is not None:
        resume.require_same_run(old, record, request.job.layout)
        record.created, record.seconds = old.created, old.seconds
        record.time_spent = old.time_spent
    record.remote = resume.remote_folder(old, request.checkpoint_url, request.job.layout)
    return record


def execute(request: Request) -> Run:
    layout = request.job.layout
    require_run_or_empty(layout)
    with ExitStack() as stack:
        # Before the record is opened: a fork must not inherit an SQLite connection.
        backend = request.make_backend()
        stack.callback(backend.close)
        store = stack.enter_context(closing(Store(layout)))
        stack.callback(backend.close)  # No worker may outlive the lock.
        return _Conductor(request, store, backend).execute()


class _Conductor:
    def __init__(self, request: Request, store: Store, backend: Backend) -> None:
        self._request, self._store, self._backend = request, store, backend
        self._layout, self._clock = store.layout, Clock()
        self._objects = request.job.objects
        self._audience = CallbackDispatcher(request.callbacks, self._trial)
        with storage_errors(self._layout, "read"):
            self._trials = store.reader.trials()
            self._old = store.reader.run() if self._trials else None
        self._record = new_record(request, self._old)

    @property
    def _code_has_changed(self) -> bool:
        return self._old is not None and has_changed(self._old.code, self._record.code)

    def _is_presumably_mended(self) -> bool:
        """Whether failed trials should run again although the call does not ask for that."""
        was_broken = self._old is not None and self._old.ending == "broken"
        if self._request.plan.population:  # It has no other way to get its failed members back.
            return was_broken or self._code_has_changed
        return was_broken and not any(t.scores and t.status != "failed" for t in self._trials)

    def _make_core(self) -> Core:
        plan, origin = self._request.plan, self._request.origin
        plan = replace(
            plan,
            seed=self._record.seed,
            code_changed=self._code_has_changed,
            announce_reports=self._audience.wants_reports or self._request.kind == "train",
            seconds_spent=self._record.seconds,
            retry_failed=plan.retry_failed or self._is_presumably_mended(),
            origin=origin.record if origin else None,
            origin_seed=origin.seed if origin else plan.origin_seed,
        )
        if self._record.remote:
            is_new = not (self._old and self._old.remote)
            self._store.checkpoints.use_remote(self._record.remote, is_new)
        self._set_aside = self._store.tidy(self._trials)
        with storage_errors(self._layout, "read"):
            findings = self._store.checkpoints.inspect(self._trials, plan.goal)
        if origin is not None:
            origin.copy_into(self._layout)
        self._backend.wait_until_ready()
        reports = self._store.reader.past_reports()
        core = Core(plan, self._clock(), self._trials, reports, findings)
        self._trials = core.state.trials
        return core

    def execute(self) -> Run:
        request, store, backend, audience = (
            self._request,
            self._store,
            self._backend,
            self._audience,
        )
        core = self._make_core()
        status = Status(core.state, self._clock(), request.kind == "train", request.hints)
        shown = progress.choose(status, quiet=request.quiet, may_redraw=not request.inline)
        self._introduce(shown, status)
        store.write_run(self._record)
        signals, heap = Signals(backend.wake, shown.interrupted), GcFreezer(inline=request.inline)
        driver = Driver(
            core, self._clock, store, self._record, backend, audience, shown, signals, heap
        )
        try:
            with signals, closing(shown), closing(heap):
                ending = driver.run()
                for news in backend.close():
                    audience.dispatch(news)
        except KeyboardInterrupt:
            shown.warn(self._how_to_continue("ended at once"))
            raise signals.exception() from None
        with suppress(StorageError):  # The next driver tidies too.
            self._tell_of_set_aside(shown, store.tidy(core.state.trials))
        store.flush()
        make_run = cache(
            lambda: Run(self._layout, self._record, self._trials, store.reader, self._objects)
        )
        audience.tell_end(make_run)
        if signals.received:
            shown.warn(self._how_to_continue("interrupted"))
            raise signals.exception()
        if ending.kind == "storage":
            raise StorageError(self._how_to_continue(ending.reason))
        if ending.kind == "interrupted" and ending.reason != ASKED_TO_STOP:
            raise BudwoodError(self._how_to_continue(ending.reason))
        shown.conclude(ending, self._clock(), self._record.time_spent)
        return self._results(make_run(), ending)

    def _introduce(self, shown: progress.Progress, status: Status) -> None:
        if self._old is None:
            shown.say(f"Run folder: {self._layout.root}")
        else:
            shown.say(f"Continuing the run at {self._layout.root}: {status.tally()}")
            for change in resume.changes(self._old, self._record):
                shown.warn(change)
        for note in self._request.notes:
            shown.say(note)
        self._tell_of_set_aside(shown, self._set_aside)

    def _tell_of_set_aside(self, shown: progress.Progress, places: list[str]) -> None:
        if places:
            shown.warn(
                f"checkpoints that the record does not know were set aside: {', '.join(places)}. "
                "Each can be given to a new run as start_from, or be deleted"
            )

    def _how_to_continue(self, what: str) -> str:
        how = self._request.hints.go_on.format(path=str(self._layout.root))
        return terminal.lines(f"{what}. To continue, {how}")

    def _trial(self, record: TrialRecord) -> Trial:
        names, reports = ResultConfigCodec(self._objects), partial(read_reports, self._layout)
        return Trial(record, self._trials, self._record, self._layout, names, reports)

    def _results(self, run: Run, ending: Ending) -> Run:
        if self._record.remote and run.best:
            _ = run.best.checkpoint  # This brings it into the run folder.
        if ending.culprit is None:
            return run
        what = f"{ending.reason}. Trial {ending.culprit.id}"
        if self._request.kind == "train":
            what = "the job failed"
        raise RunFailed(terminal.lines(f"{what}: {ending.culprit.error}"), run)
