"""One process's hold on the run of a `bw.Tuner`, which other processes may share.

Each process has a core of its own. For every call it waits for its turn, brings the core up to date
with what the others have recorded, acts, and commits.
"""

from __future__ import annotations

import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from budwood.core.ask_tell import AskTellCore
from budwood.driver import resume
from budwood.driver.progress import Progress
from budwood.driver.run import RunRequest, new_record
from budwood.errors import BudwoodError, StorageError
from budwood.protocol.commands import Announce, Write
from budwood.protocol.records import ProcessRecord, TrialRecord
from budwood.store.presence import Presence
from budwood.store.schema import RunRecord, storage_errors
from budwood.store.shared_record import ChangesSeen, SharedRecord
from budwood.store.writer import require_run_or_empty
from budwood.system.forks import around_each_fork
from budwood.trial.metrics import clean

_OWNERS_CHECKED_AT_ONCE = 16
"""Checking a lock is a round trip to the file server, so one `ask` checks at most this many."""


class TunerRun:
    """The core, the record and the locks of one Tuner.

    Attributes:
        core: It is up to date only inside `transaction`.
        lock: Keeps this process's threads apart.
    """

    core: AskTellCore
    record: RunRecord
    _presence: Presence

    def __init__(self, request: RunRequest, make_request_again: Callable[[], RunRequest]) -> None:
        self.request = request
        self.layout = request.job.layout
        self.lock = threading.RLock()
        self.is_closed = False
        self._progress = Progress()
        self._pid = os.getpid()
        self._store: SharedRecord | None = None
        self._seen = ChangesSeen()
        self._is_in_a_call = False
        self._close_after_call: Callable[[], None] | None = None
        self._core_may_be_wrong = True
        """True from the start of a transaction until its commit, and so also after a failure."""

        require_run_or_empty(self.layout)
        with self.lock, storage_errors(self.layout, "write to"):
            _open_runs.add(self)
            self.layout.root.mkdir(parents=True, exist_ok=True)
            with self._new_presence():
                self._open(make_request_again)

    @contextmanager
    def _new_presence(self) -> Iterator[None]:
        """Take the locks of a Tuner, and run the block as its first turn."""
        presence = Presence(self.layout, self._progress.warn)
        with ExitStack() as on_failure:
            on_failure.callback(presence.leave)
            with presence.turn():
                presence.enter()
                self._presence = presence
                try:
                    yield
                except BaseException:
                    if self._store is not None:
                        self._store.close()
                        self._store = None
                    raise
            on_failure.pop_all()

    def _open(self, make_request_again: Callable[[], RunRequest]) -> None:
        """Begin the run in the folder, or continue the run that the folder holds."""
        store = self._connect()
        store.begin()
        trials = store.reader.trials()
        # A run with no trials sets no terms for this call, unless another Tuner relies on them.
        earlier = store.reader.run() if trials or self._presence.has_company else None
        if resume.has_outdated_names(earlier, self.request.option_names):
            self.request = make_request_again()
        if earlier is not None:
            resume.require_fit_for_a_tuner(earlier, trials, self.layout)
        self.record = new_record(self.request, earlier)
        self._load_core(trials)
        if earlier is not None:
            if earlier.kind != "Tuner":
                self.core.take_over_from_driver()
            for change in resume.changes(earlier, self.record):
                self._progress.warn(change)
            for doubt in self.request.option_names.doubts:
                self._progress.warn(doubt)
        for warning in self.request.warnings:
            self._progress.warn(warning)
        self.core.add_known_results(time.time())
        store.write_run(self.record)
        self._commit()

    def _load_core(self, trials: list[TrialRecord]) -> None:
        plan = replace(self.request.plan, seed=self.record.seed, revision=self.record.revision)
        self.core = AskTellCore(plan, trials, self._connect().reader.past_reports())
        for trial in trials:  # `bw.tune` may have ended a trial, and it keeps no list of owners.
            if trial.status != "running":
                self._seen.owners.set(trial.id, None)

    def _connect(self) -> SharedRecord:
        if self._store is None:
            self._store = SharedRecord(self.layout, self._seen, uses_log=self._presence.uses_log)
        return self._store

    def _disconnect(self) -> None:
        """Drop the connection, and with it any changes that were not committed."""
        store = self._store
        self._store = None
        if store is not None:
            store.disconnect()

    # One call.

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Give one thread an up-to-date core, and afterwards commit what the core has changed.

        If the block raises, nothing is recorded.
        """
        with self.lock:
            if self.is_closed:
                path = str(self.layout.root)
                raise BudwoodError(f"this Tuner is closed; make one with path={path!r}")
            if self._is_in_a_call:
                raise BudwoodError("this Tuner was called while one of its calls was under way")
            with ExitStack() as stack:
                stack.callback(self._end_call)
                self._is_in_a_call = True
                with storage_errors(self.layout, "write to"):
                    if self._pid != os.getpid() or self._presence.was_taken_for_dead:
                        self._renew_presence()
                    stack.enter_context(self._presence.turn())
                    stack.callback(self._drop_uncommitted_changes)
                    self._catch_up()
                try:
                    yield
                except (TypeError, ValueError):
                    if not self.core.drain():  # The call was refused before it changed the core.
                        self._commit()
                    raise
                self._commit()

    def _catch_up(self) -> None:
        """Begin a transaction, and take in what the other processes have recorded."""
        if self._core_may_be_wrong:
            self._reload()
            return
        self._core_may_be_wrong = True
        store = self._connect()
        for trial_id in store.begin():
            reports = store.reader.past_reports_after(trial_id, *self.core.last_report(trial_id))
            self.core.follow(store.reader.trial(trial_id), reports)

    def _reload(self) -> None:
        """Begin a transaction, and make a new core from the whole record."""
        self._disconnect()
        self._seen = ChangesSeen()
        store = self._connect()
        store.begin()
        run = store.reader.run()
        if run is None or run.kind != "Tuner" or run.created != self.record.created:
            raise StorageError(
                f"another call has taken over the run at {self.layout.root}: make a new Tuner"
            )
        self._load_core(store.reader.trials())

    def _commit(self) -> None:
        store = self._connect()
        for command in self.core.drain():
            if isinstance(command, Write):
                store.write(command)
            elif isinstance(command, Announce):
                self._progress.announce(command)
        store.commit()
        self._core_may_be_wrong = False

    def _drop_uncommitted_changes(self) -> None:
        if self._core_may_be_wrong:
            self._disconnect()

    def _end_call(self) -> None:
        self._is_in_a_call = False
        if self._close_after_call is not None:
            self._close_after_call()

    def _renew_presence(self) -> None:
        """Take new locks: in a forked child, or after this Tuner's own lock has been lost."""
        earlier = self._presence
        is_child = self._pid != os.getpid()
        self._core_may_be_wrong = True
        self._disconnect()
        if is_child:
            earlier.leave_to_parent()
        else:
            earlier.leave()
        with self._new_presence():
            self._reload()
            if not is_child:
                for trial_id in self._seen.owners.trials_of(earlier.name):
                    self._take(trial_id)
            self._commit()
        self._pid = os.getpid()
        if not is_child:
            self._progress.warn(
                f"this Tuner had lost its lock in {self.layout.tuners}, so other processes may "
                "have taken it for dead. It has taken a new lock. Unless the network has failed, "
                "the file system may not share locks: run all processes on one host"
            )

    # Who owns a trial. Call these methods inside a transaction.

    def hand_out(self) -> TrialRecord | None:
        """Start a trial that this Tuner then owns. The trial of a dead process comes first."""
        process = ProcessRecord(self._presence.host, self._pid)
        record = (
            self._restart_orphan(process, _OWNERS_CHECKED_AT_ONCE)
            or self.core.ask(time.time(), process)
            or self._restart_orphan(process, most_owners=None)
        )
        if record is not None:
            self._take(record.id)
        return record

    def _restart_orphan(
        self, process: ProcessRecord, most_owners: int | None
    ) -> TrialRecord | None:
        for trial_id in self._seen.owners.orphans(self._presence.is_alive, most_owners):
            if (record := self.core.restart(trial_id, time.time(), process)) is not None:
                return record
        return None

    def has_other_owner(self, trial_id: int) -> bool:
        return self._seen.owners.of(trial_id) not in (None, self._presence.name)

    def adopt_if_orphan(self, trial_id: int) -> None:
        """Take over the trial if its owner has died, so that the trial is not restarted."""
        owner = self._seen.owners.of(trial_id)
        if owner is not None and not self._presence.is_alive(owner):
            self._take(trial_id)
            self.core.note_error(trial_id, None)

    def _take(self, trial_id: int) -> None:
        self._connect().set_owner(trial_id, self._presence.name)

    # The end.

    def close(self, error: BaseException | None = None) -> None:
        """Release the run folder. After an error, this Tuner's trials are handed out again."""
        with self.lock:
            if self.is_closed:
                return
            if self._is_in_a_call:  # A signal handler has interrupted the call.
                self._close_after_call = partial(self.close, error)
                return
            self._close_after_call = None
            if self._pid != os.getpid():
                self.is_closed = True
                self._presence.leave_to_parent()
                return
            try:
                if not self._presence.was_taken_for_dead:  # The folder may even have been removed.
                    self._leave_trials(error)
                    with storage_errors(self.layout, "write to"), self._presence.turn():
                        self._connect().close()
                        self._store = None
            except StorageError as problem:
                self._progress.warn(f"{problem}. Its unfinished trials may be handed out again")
            finally:
                self.is_closed = True
                self._disconnect()
                self._presence.leave()

    def _leave_trials(self, error: BaseException | None) -> None:
        if not (self._core_may_be_wrong or self._seen.owners.trials_of(self._presence.name)):
            return
        with self.transaction():
            for trial_id in self._seen.owners.trials_of(self._presence.name):
                if error is None:
                    self._connect().set_owner(trial_id, None)
                else:
                    summary = traceback.format_exception_only(error)[0].strip()
                    self.core.note_error(trial_id, clean(summary))

    def prepare_for_fork(self) -> None:
        """SQLite's connections must not pass into a child. The next call makes a new one."""
        if not self._is_in_a_call:
            self._disconnect()


_open_runs: weakref.WeakSet[TunerRun] = weakref.WeakSet()
_forking = threading.local()
"""Its `locks` keep other threads out of the open runs while this thread forks."""


def _before_fork() -> None:
    _forking.locks = ExitStack()
    for run in list(_open_runs):
        _forking.locks.enter_context(run.lock)
        run.prepare_for_fork()


def _after_fork() -> None:
    _forking.locks.close()


around_each_fork(_before_fork, _after_fork)
