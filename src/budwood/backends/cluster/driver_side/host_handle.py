"""The driver's end of one host's agent."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from budwood.backends import logs
from budwood.backends.base import News, Worker, WorkerNews, end_of
from budwood.backends.cluster import relay
from budwood.backends.cluster.engines.base import HostSpec
from budwood.backends.cluster.folder_transfer import Inbox, is_whole, whole_folder
from budwood.backends.cluster.host_side.file_transfer import checkpoint_of
from budwood.backends.cluster.messages import (
    FROM_HOST,
    JOB,
    Devices,
    Fetch,
    HostConfig,
    HostError,
    Links,
    Logged,
    Opened,
    Outbox,
    Piece,
    Ping,
    Whole,
)
from budwood.backends.local.channel import Frames
from budwood.checkpoints.manifest import DamagedCheckpoint, read_manifest
from budwood.checkpoints.remote import RemoteStorage
from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.protocol.commands import Launch
from budwood.protocol.events import UNORDERED, AttemptEnded, AttemptEvent
from budwood.protocol.hosts import SLACK


class HostHandle:
    def __init__(
        self, site: HostSpec, brief: HostConfig, layout: Layout, ids: Iterator[int]
    ) -> None:
        """`ids` numbers the workers of the whole run."""
        self.name, self.address, self._layout = site.host.name, site.address, layout
        self._brief, self._ids = brief, ids
        self.outbox, self._inbox, self._frames = Outbox(), Inbox(layout), Frames(FROM_HOST)
        self._greeting: bytes | None = b""
        self.heard = time.monotonic()
        self.last_contact = self.heard
        """When the driver sent the last ping that the host has answered."""
        self.unanswered_ping: Ping | None = None
        self.links = Links()
        self.watched: set[str] = set()
        """The hosts that its gate has been told to probe."""
        self.port: int | None = None
        """That of its gate, once it is open for trials."""
        self.trouble: HostError | None = None
        self.is_closing = False
        self.told: HostSpec | None = None
        """What the core knows of it."""
        self.launches: dict[tuple[int, int], Launch] = {}
        self.checkpoints: set[str] = set()
        """Those of which it may have a copy."""
        self._workers: dict[int, Worker] = {}

    @property
    def has_greeted(self) -> bool:
        return self._greeting is None

    def tell(self, site: HostSpec) -> None:
        self.told = site
        withdrawn = tuple(n for n, share in enumerate(site.host.gpus) if share < SLACK)
        if site.gpus:
            self.outbox.put(Devices(site.gpus, withdrawn))

    def launch(self, launch: Launch) -> None:
        self.launches[launch.trial, launch.process_number] = launch
        if launch.checkpoint:
            self.checkpoints.add(launch.checkpoint.id)

    def hear(self, data: bytes) -> list[News]:
        self.heard = time.monotonic()
        if self._greeting is not None:
            line, is_whole, data = (self._greeting + data).partition(b"\n")
            self._greeting = None if is_whole else line
            if is_whole:
                self._greet(json.loads(line))
        messages = self._frames.feed(data) if data and not self.trouble else ()
        return [news for own in messages if not self.trouble and (news := self._take(own))]

    def _greet(self, theirs: dict[str, str]) -> None:
        for name, ours in relay.versions().items():
            if theirs.get(name) != ours:
                text = f"it has {name} {theirs.get(name)}, and the driver {ours}: install the same"
                self.trouble = HostError(text, of_storage=False)
                return
        if "error" in theirs:
            self.trouble = HostError(f"{theirs['error']}: install Budwood there", of_storage=False)
        elif not self.is_closing:
            self.last_contact = self.heard
            self.outbox.put(self._brief)
            self.outbox.put_folder(whole_folder(self._layout, JOB))

    def _take(self, message: Any) -> News | None:
        match message:
            case AttemptEvent():
                return self._admit(message)
            case WorkerNews(worker=worker, started=True):
                self._workers[worker.id] = replace(worker, id=next(self._ids))
                return WorkerNews(self._workers[worker.id], True)
            case WorkerNews(worker=worker):
                return WorkerNews(self._workers.pop(worker.id), False)
            case Opened():
                self.port = message.port
            case Ping():
                self.last_contact = message.sent
                self.unanswered_ping = None
            case Links():
                self.links = message
            case HostError():
                self.trouble = message
            case Fetch():
                self.outbox.put_folder(whole_folder(self._layout, message.folder))
            case Piece() | Whole() | Logged():
                self._store(message)
        return None

    def _admit(self, event: AttemptEvent) -> AttemptEvent | None:
        if record := checkpoint_of(event):
            self.checkpoints.add(record.id)
            is_due_here = record.committed and not self._layout.remote
            if is_due_here and not is_whole(self._layout.checkpoint(record.id), record):
                if event.sequence != UNORDERED:  # Or the core let go of it while it was pending.
                    self.trouble = HostError(f"files of the checkpoint {record.id} vanished", True)
                return None
        if isinstance(event, AttemptEnded):
            start = self.launches.pop((event.trial, event.process_number)).checkpoint
            is_suspect = event.outcome == "damaged checkpoint"
            if start and is_suspect and not self._is_damaged_at_home(start.id):
                event.outcome = "unreadable checkpoint"
                event.reason = f"the checkpoint {start.id} did not reach the host {self.name} whole"
        return event

    def _is_damaged_at_home(self, checkpoint_id: str) -> bool:
        """A host only ever sees a copy, which may have suffered on its way or on the host."""
        path = self._layout.checkpoint(checkpoint_id)
        try:
            if self._layout.remote and not path.exists():
                RemoteStorage(self._layout.remote).get(path)
            read_manifest(path)
        except StorageError as error:
            return isinstance(error, DamagedCheckpoint)
        return False

    def _store(self, message: Piece | Whole | Logged) -> None:
        try:
            if isinstance(message, Logged):
                with open(
                    path := self._layout.log(message.trial, message.process_number), "ab"
                ) as log:
                    log.write(message.text)
                logs.limit_size(path)
            elif isinstance(message, Piece):
                self._inbox.add(message)
            else:
                self._inbox.finish(message)
        except OSError as error:
            raise StorageError(f"cannot write to the run at {self._layout.root}: {error}") from None

    def last_news(self, reason: str) -> list[News]:
        self._inbox.abandon()
        cause = f"its host {self.name} was lost ({reason})"
        ends = [end_of(launch, "lost", cause) for launch in self.launches.values()]
        return [*ends, *(WorkerNews(worker, False) for worker in self._workers.values())]
