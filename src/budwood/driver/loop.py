"""The driver's loop: it feeds the core events, and carries out its commands."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence

from budwood.backends.base import Backend, News, Notice, WorkerNews
from budwood.core.ending import Ending
from budwood.core.machine import Core
from budwood.driver.callbacks import CallbackDispatcher
from budwood.driver.gc_freezer import GcFreezer
from budwood.driver.progress import Progress
from budwood.driver.signals import Signals
from budwood.driver.time_accounting import TimeAccounting
from budwood.protocol.commands import Announce, Command, Discard, Launch, ToAttempt, Write
from budwood.protocol.events import (
    AttemptEnded,
    CheckpointSaved,
    Event,
    Interrupted,
    Resized,
    StepReported,
    Tick,
)
from budwood.protocol.records import ASKED_TO_STOP
from budwood.store.schema import RunRecord
from budwood.store.writer import Store

_COMMIT_WITHIN = 0.05
"""Plain reports share a commit: nothing is promised of a step until it has a checkpoint."""
_NOTE_TIME_EVERY = 1.0
_LOOK_FOR_REQUESTS_EVERY = 0.1
"""A request is a file, as it may come from another machine that shares the folder."""
_MAY_BRING_A_CHECKPOINT = (StepReported, CheckpointSaved)
_TELL_THE_TIME = (StepReported, AttemptEnded)


class Clock:
    """Seconds since the epoch, as counted by a clock that never jumps."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        return time.monotonic() + self._offset


class Driver:
    def __init__(
        self,
        core: Core,
        clock: Clock,
        store: Store,
        record: RunRecord,
        backend: Backend,
        audience: CallbackDispatcher,
        progress: Progress,
        signals: Signals,
        heap: GcFreezer,
    ) -> None:
        self._core, self._clock, self._store, self._record = core, clock, store, record
        self._backend, self._audience, self._progress = backend, audience, progress
        self._signals, self._signal_seen, self._heap = signals, False, heap
        self._commit_by = math.inf
        self._sheet = TimeAccounting(record.time_spent)
        self._time_noted = self._now = self._next_look = clock()

    def run(self) -> Ending:
        self._backend.demand = self._core.demand
        self._deliver([Tick()])
        core, wait, deliver = self._core, self._backend.wait, self._deliver
        while (ending := core.ending) is None:
            wait(max(min(core.deadline, self._commit_by) - self._now, 0), deliver)
        self._record.ending, self._record.reason = ending.kind, ending.reason
        self._note_time(self._clock())
        self._store.commit()
        return ending

    def _note_time(self, now: float) -> None:
        self._record.seconds += now - self._time_noted
        self._record.time_spent = self._sheet.totals(now - self._time_noted)
        self._time_noted = now
        self._store.write_run(self._record)

    def _requests(self) -> Iterator[Event]:
        if self._store.is_asked_to_stop():
            yield Interrupted(ASKED_TO_STOP)
        if self._core.groups and (workers := self._store.take_resize()) is not None:
            yield Resized(workers)

    def _deliver(self, news: Sequence[News]) -> None:
        now = self._now = self._clock()
        if self._signals.received and not self._signal_seen:
            self._signal_seen = True
            news = [Interrupted(f"interrupted by {self._signals.received.name}"), *news]
        if now >= self._next_look:
            self._next_look = now + _LOOK_FOR_REQUESTS_EVERY
            news = [*news, *self._requests()]
        messages: list[ToAttempt] = []
        deeds: list[Command | WorkerNews | Notice] = []
        must_commit = now >= self._commit_by
        for item in news or ([Tick()] if now >= self._core.deadline else []):
            if not isinstance(item, Event):
                deeds.append(item)
                continue
            if isinstance(item, _MAY_BRING_A_CHECKPOINT) and item.checkpoint:
                must_commit = True
            if isinstance(item, _TELL_THE_TIME):
                self._sheet.add(item.spent)
            for command in self._handle(item, now):
                if isinstance(command, Write):
                    self._store.write(command)
                elif isinstance(command, ToAttempt):
                    messages.append(command)
                    if isinstance(command, Launch):
                        must_commit = True
                        self._sheet.workers = max(self._sheet.workers, self._core.processes)
                else:
                    deeds.append(command)
                    must_commit = must_commit or not self._is_mere_display(command)
        self._sheet.deciding += self._clock() - now
        if now >= self._time_noted + _NOTE_TIME_EVERY:
            self._note_time(now)
            self._heap.settle(len(self._core.state.trials))
        if must_commit:
            self._store.commit()
            self._commit_by = math.inf
        elif self._commit_by == math.inf and self._store.has_changes:
            self._commit_by = now + _COMMIT_WITHIN
        for message in messages:  # Workers hear first, so that they are busy during the rest.
            self._backend.send(message)
        if deeds:
            self._carry_out(deeds)
        self._progress.refresh(now)

    def _handle(self, event: Event, now: float) -> list[Command]:
        try:
            return self._core.handle(event, now)
        except Exception:
            # The user's searcher or scheduler has raised. A result that came just before is kept.
            for command in self._core.state.drain():
                if isinstance(command, Write):
                    self._store.write(command)
            self._store.commit()
            raise

    def _is_mere_display(self, command: Command) -> bool:
        is_report = isinstance(command, Announce) and command.what == "report"
        return is_report and not self._audience.wants_reports

    def _carry_out(self, deeds: list[Command | WorkerNews | Notice]) -> None:
        for deed in deeds:
            if isinstance(deed, Announce):
                self._progress.announce(deed)
                self._audience.dispatch(deed)
            elif isinstance(deed, WorkerNews):
                self._audience.dispatch(deed)
            elif isinstance(deed, Notice):
                self._progress.warn(deed.text)
        for deed in deeds:
            if isinstance(deed, Discard):
                self._store.discard(deed.checkpoint)
                self._backend.discard(deed.checkpoint)
