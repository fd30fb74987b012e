"""Holding launches back until their files are here, and events until their files are home."""

from __future__ import annotations

import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from budwood.backends.base import Backend, end_of
from budwood.backends.cluster.folder_transfer import is_whole, whole_folder
from budwood.backends.cluster.host_side.trial_files import TrialFiles
from budwood.backends.cluster.host_side.uplink import Uplink
from budwood.backends.cluster.messages import Fetch
from budwood.backends.local.channel import Message
from budwood.checkpoints.remote import RemoteStorage
from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.protocol.commands import Abort, Launch
from budwood.protocol.events import (
    UNORDERED,
    AttemptEnded,
    AttemptEvent,
    AttemptStarted,
    CheckpointSaved,
    StepReported,
    TransferDelayed,
)
from budwood.protocol.records import CheckpointRecord


def checkpoint_of(event: object) -> CheckpointRecord | None:
    return (
        event.checkpoint
        if isinstance(event, StepReported | CheckpointSaved | AttemptEnded)
        else None
    )


def _is_in_the_background(line: deque[AttemptEvent]) -> bool:
    return len(line) == 1 and line[0].sequence == UNORDERED


class FileTransfer:
    def __init__(
        self, layout: Layout, agent: Backend, uplink: Uplink, remote: RemoteStorage | None
    ) -> None:
        self._layout, self._agent, self._uplink, self._remote = layout, agent, uplink, remote
        self._outputs = TrialFiles(layout)
        self._launches: list[tuple[Launch, list[str]]] = []
        """With the folders that each needs."""
        self._awaited: dict[str, int | None] = {}
        """The trial, for a folder that is a trial's own."""
        self._lines: dict[tuple[int, int], deque[AttemptEvent]] = {}
        """For a process: the event whose files are on their way, and those behind it."""
        self._leaving: set[str] = set()
        self._copies: dict[tuple[int, int], Path] = {}
        """For each process, this host's copy of the checkpoint that it starts from."""
        self._excused = time.monotonic()
        self._threads = ThreadPoolExecutor(4, "budwood-remote")
        self._due: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def go_on(self) -> None:
        """With whatever other threads have finished."""
        while not self._due.empty():
            self._due.get()()

    def _soon(self, action: Callable[[], object]) -> None:
        self._due.put(action)
        self._agent.wake()

    def _in_a_thread(self, work: Callable[[], Any], then: Callable[[Any], object]) -> None:
        future = self._threads.submit(work)
        future.add_done_callback(lambda _: self._soon(lambda: then(future.result())))

    def launch(self, launch: Launch) -> None:
        layout, trial, needs = self._layout, launch.trial, []
        if launch.attempt > 1 or (launch.place and launch.place.joining):
            needs.append(own := layout.relative(layout.trial_dir(trial)))
            if not self._outputs.has(trial) and own not in self._awaited:
                self._awaited[own] = trial
                self._uplink.send(Fetch(own))
        path = layout.checkpoint(launch.checkpoint.id) if launch.checkpoint else None
        if path:
            self._copies[trial, launch.process_number] = path
        if path and not path.exists():
            needs.append(folder := layout.relative(path))
            if folder not in self._awaited:
                self._awaited[folder] = None
                then = partial(self._looked, folder)
                self._in_a_thread(partial(self._remote.get, path), then) if self._remote else then()
        self._outputs.begin(trial, launch.process_number)
        self._launches.append((launch, needs))
        self._start()

    def _looked(self, folder: str, was_found: bool = False) -> None:
        """What is not at the run's URL may be in its folder."""
        self.arrived(folder) if was_found else self._uplink.send(Fetch(folder))

    def arrived(self, folder: str) -> None:
        """If home has no such checkpoint, the worker finds that out as it would on any back end."""
        if (trial := self._awaited.pop(folder)) is not None:
            self._outputs.came_from_home(trial)
        self._start()

    def _start(self) -> None:
        launches, self._launches = self._launches, []
        for launch, needs in launches:
            if self._awaited.keys().isdisjoint(needs):
                self._agent.send(launch)
            else:
                self._launches.append((launch, needs))

    def abort(self, abort: Abort) -> None:
        for index, (launch, _) in enumerate(self._launches):
            if (launch.trial, launch.process_number) == (abort.trial, abort.process_number):
                del self._launches[index]
                self.pass_on(end_of(launch, "obeyed", None))
                return
        self._agent.send(abort)

    def discard(self, checkpoint_id: str) -> None:
        if checkpoint_id not in self._leaving:  # The core decides again when that has arrived.
            shutil.rmtree(self._layout.checkpoint(checkpoint_id), ignore_errors=True)

    def send_logs(self) -> None:
        for text in self._outputs.logs():
            self._uplink.send(text, urgent=False)

    def excuse_delays(self) -> None:
        seconds, self._excused = time.monotonic() - self._excused, time.monotonic()
        waiting: list[Launch | AttemptEvent] = [launch for launch, _ in self._launches]
        waiting += [line[0] for line in self._lines.values() if not _is_in_the_background(line)]
        for one in {one.trial: one for one in waiting}.values():
            self._uplink.send(
                TransferDelayed(one.trial, one.attempt, one.process_number, UNORDERED, seconds)
            )

    def _check_copy(self, ended: AttemptEnded) -> None:
        """A damaged copy is removed, so that the next attempt fetches the checkpoint again."""
        path = self._copies.pop((ended.trial, ended.process_number), None)
        if path is not None and ended.outcome == "damaged checkpoint":
            shutil.rmtree(path, ignore_errors=True)

    def pass_on(self, event: AttemptEvent) -> None:
        line = self._lines.get((event.trial, event.process_number))
        if isinstance(event, AttemptEnded):
            self._check_copy(event)
        # A trial trains on beside a checkpoint that it writes in the background, but no further
        # than to its next one.
        may_pass = not (checkpoint_of(event) or isinstance(event, AttemptEnded))
        if line is None or (may_pass and _is_in_the_background(line)):
            self._send_files(event)
        else:
            line.append(event)

    def _send_files(self, event: AttemptEvent) -> None:
        record = checkpoint_of(event)
        path = self._layout.checkpoint(record.id) if record and record.committed else None
        if path and record and not is_whole(path, record):
            if isinstance(event, CheckpointSaved) and event.sequence == UNORDERED:
                return  # The core let go of it while it was pending.
            raise StorageError(f"the checkpoint {path} was removed before it could be sent home")
        changes = (
            self._outputs.changes(event.trial) if path or isinstance(event, AttemptEnded) else None
        )
        if path is None and changes is None:
            self._send(event)
            return
        self._lines[event.trial, event.process_number] = deque([event])
        files: Iterator[Message] = changes or iter(())
        if path is not None:
            self._leaving.add(path.name)
            if self._remote is not None:
                put = partial(self._remote.put, path)
                self._in_a_thread(put, lambda _: self._send_ahead_of(event, files))
                return
            files = chain(whole_folder(self._layout, self._layout.relative(path)), files)
        self._send_ahead_of(event, files)

    def _send_ahead_of(self, event: AttemptEvent, files: Iterator[Message]) -> None:
        def messages() -> Iterator[Message]:
            yield from files
            self._soon(partial(self._release, event))

        self._uplink.send_folder(messages())

    def _release(self, event: AttemptEvent) -> None:
        if record := checkpoint_of(event):
            self._leaving.discard(record.id)
        self._send(event)
        for later in list(self._lines.pop((event.trial, event.process_number)))[1:]:
            self.pass_on(later)

    def _send(self, event: AttemptEvent) -> None:
        if isinstance(event, AttemptEnded):
            for text in self._outputs.log(event.trial, event.process_number):
                self._uplink.send(text, urgent=False)
            self._outputs.end(event.trial, event.process_number)
        is_mere_news = isinstance(event, AttemptStarted) or (
            isinstance(event, StepReported) and not event.waits
        )
        self._uplink.send(event, urgent=not is_mere_news)
