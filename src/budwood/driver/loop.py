"""The driver's loop: it feeds events to the core, and carries out the core's commands."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from budwood.backends.base import Backend, News, Notice, WorkerNews
from budwood.core.ending import Ending
from budwood.core.machine import Core
from budwood.driver.background import Background
from budwood.driver.callbacks import CallbackDispatcher
from budwood.driver.gc_freezer import GcFreezer
from budwood.driver.progress import Progress
from budwood.driver.revisions import Revisions
from budwood.driver.signals import Signals
from budwood.driver.time_accounting import TimeAccounting
from budwood.protocol.commands import Announce, Command, Compute, Discard, Launch, ToAttempt, Write
from budwood.protocol.events import (
    AttemptEnded,
    CallbackNoted,
    CheckpointSaved,
    Event,
    Interrupted,
    RecordsOpened,
    Resized,
    RevisionChanged,
    StepReported,
    Tick,
)
from budwood.store.schema import RunRecord
from budwood.store.writer import Store

_COMMIT_WITHIN = 0.05
"""The seconds for which writes may be collected into one commit.

A report without a checkpoint can wait, as Budwood promises to keep only the steps that were saved.
"""
_NOTE_TIME_EVERY = 1.0
"""The seconds between updates of the run's elapsed time in the record."""
_LOOK_FOR_REQUESTS_EVERY = 0.1
"""The seconds between checks for a request to stop or resize.

A request is a file, because it may come from another machine that shares the run folder.
"""
_MAY_BRING_A_CHECKPOINT = (StepReported, CheckpointSaved)
_BRING_TIME_SPENT = (StepReported, AttemptEnded)


class Clock:
    """Seconds since the epoch, as counted by a clock that never jumps."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        return time.monotonic() + self._offset


class Driver:
    """Connects the core to the record, the backend and the user, until the run is over.

    The driver records each action before it takes that action. So it commits before it launches an
    attempt, confirms a checkpoint, removes a checkpoint or calls a callback.
    """

    def __init__(
        self,
        core: Core,
        clock: Callable[[], float],
        store: Store,
        record: RunRecord,
        backend: Backend,
        callbacks: CallbackDispatcher,
        progress: Progress,
        signals: Signals,
        gc_freezer: GcFreezer,
        background: Background,
    ) -> None:
        self._core = core
        self._clock = clock
        self._store = store
        self._record = record
        self._backend = backend
        self._callbacks = callbacks
        self._progress = progress
        self._signals = signals
        self._gc_freezer = gc_freezer
        self._background = background
        self._revisions = Revisions(record)
        self._time_accounting = TimeAccounting(record.time_spent)
        self._has_passed_signal_on = False

        self._now = clock()
        """The time at which the backend last delivered news."""
        self._time_noted_at = self._now
        self._look_for_requests_at = self._now
        self._commit_by = math.inf
        """The time by which the collected writes must be committed."""

        self._messages: list[ToAttempt] = []
        """The commands for workers, which are held back until after the commit."""
        self._deferred: list[Command | WorkerNews | Notice] = []
        """The news for the user and the checkpoints to remove, which also wait for the commit."""

    def run(self) -> Ending:
        core = self._core
        self._backend.demand = core.demand
        self._deliver([Tick()])
        while (ending := core.ending) is None:
            wake_at = min(core.deadline, self._commit_by)
            self._backend.wait(max(wake_at - self._now, 0), self._deliver)
        self._record.ending = ending.kind.value
        self._record.reason = ending.reason
        self._note_time(self._clock())
        self._store.commit()
        return ending

    def _deliver(self, news: Sequence[News]) -> None:
        """Handle a batch of news, commit if a commit is due, and only then act on the commands."""
        now = self._now = self._clock()
        for item in self._with_own_events(news, now):
            if isinstance(item, RecordsOpened):
                self._note_records(item, now)
            elif isinstance(item, Event):
                self._handle(item, now)
            else:
                self._deferred.append(item)
        self._time_accounting.add_deciding(self._clock() - now)

        if now >= self._time_noted_at + _NOTE_TIME_EVERY:
            self._note_time(now)
            self._gc_freezer.freeze_if_grown(len(self._core.state.trials))
        if now >= self._commit_by:
            self._store.commit()
            self._commit_by = math.inf
        elif self._commit_by == math.inf and self._store.has_changes:
            self._commit_by = now + _COMMIT_WITHIN

        # Messages to workers go first, so that the workers are busy while the driver does the rest.
        if self._messages:
            self._send_messages()
        if self._deferred:
            self._carry_out_deferred()
        self._progress.refresh(now)

    def _with_own_events(self, news: Sequence[News], now: float) -> Sequence[News]:
        """Returns the backend's news, together with any signal, request, result or due tick."""
        if self._signals.received and not self._has_passed_signal_on:
            self._has_passed_signal_on = True
            news = [Interrupted(f"interrupted by {self._signals.received.name}"), *news]
        if now >= self._look_for_requests_at:
            self._look_for_requests_at = now + _LOOK_FOR_REQUESTS_EVERY
            news = [*news, *self._take_requests()]
        if (computed := self._background.take_result()) is not None:
            news = [*news, computed]
        if not news and now >= self._core.deadline:
            return [Tick()]
        return news

    def _take_requests(self) -> list[Event]:
        requests: list[Event] = []
        if self._store.is_asked_to_stop():
            requests.append(Interrupted("it was asked to stop", by_request=True))
        if self._core.groups and (workers := self._store.take_resize()) is not None:
            requests.append(Resized(workers))
        return requests

    def _handle(self, event: Event, now: float) -> None:
        """Give the event to the core, and sort the commands by when they may be carried out."""
        if isinstance(event, _MAY_BRING_A_CHECKPOINT) and event.checkpoint:
            self._commit_by = now
        if isinstance(event, _BRING_TIME_SPENT):
            self._time_accounting.add(event.spent)
        try:
            commands = self._core.handle(event, now)
        except Exception:
            self._save_what_came_before_an_error()
            raise

        for command in commands:
            if isinstance(command, Write):
                self._store.write(command)
            elif isinstance(command, ToAttempt):
                self._messages.append(command)
                if isinstance(command, Launch):
                    self._commit_by = now
                    self._time_accounting.note_processes(self._core.processes)
            elif isinstance(command, Compute):
                self._background.start(command.function)
            else:
                self._deferred.append(command)
                if not self._is_only_for_display(command):
                    self._commit_by = now

    def _note_records(self, event: RecordsOpened, now: float) -> None:
        change = self._revisions.note_records(event)
        self._store.write_run(self._record)
        if change is not None:
            self._deferred.append(Notice(str(change)))
            self._handle(RevisionChanged(change.new), now)

    def _save_what_came_before_an_error(self) -> None:
        """Commit the results that came just before the user's searcher or scheduler raised."""
        for command in self._core.take_commands():
            if isinstance(command, Write):
                self._store.write(command)
        self._store.commit()

    def _is_only_for_display(self, command: Command) -> bool:
        is_report = isinstance(command, Announce) and command.what == "report"
        return is_report and not self._callbacks.wants_reports

    def _send_messages(self) -> None:
        messages = self._messages
        self._messages = []
        for message in messages:
            self._backend.send(message)

    def _carry_out_deferred(self) -> None:
        deferred = self._deferred
        self._deferred = []
        for item in deferred:
            if isinstance(item, Announce):
                self._progress.announce(item)
                self._callbacks.dispatch(item, self._keep_notes)
            elif isinstance(item, WorkerNews):
                self._callbacks.dispatch(item)
            elif isinstance(item, Notice):
                self._progress.warn(item.text)
        # Checkpoints are removed last, so that a callback can still read them.
        for item in deferred:
            if isinstance(item, Discard):
                self._store.discard(item.checkpoint)
                self._backend.discard(item.checkpoint)

    def _keep_notes(self, event: CallbackNoted) -> None:
        self._handle(event, self._now)
        self._store.commit()

    def _note_time(self, now: float) -> None:
        elapsed = now - self._time_noted_at
        self._time_noted_at = now
        self._time_accounting.add_elapsed(elapsed)
        self._record.seconds += elapsed
        self._record.time_spent = self._time_accounting.totals()
        self._store.write_run(self._record)
