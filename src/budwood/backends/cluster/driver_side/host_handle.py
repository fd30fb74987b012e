"""The driver's end of the connection to one host's agent."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from budwood.backends import logs
from budwood.backends.base import News, ProcessKey, Worker, WorkerNews, end_of, process_key
from budwood.backends.cluster.engines.base import HostSpec
from budwood.backends.cluster.folder_transfer import (
    FolderReceiver,
    checkpoint_of,
    has_all_parts,
    read_folder,
)
from budwood.backends.cluster.greeting import END_OF_GREETING, problem_in_greeting
from budwood.backends.cluster.messages import (
    FROM_HOST,
    JOB_FOLDER,
    FetchFolder,
    FileChunk,
    FolderEnd,
    FolderMessage,
    HostConfig,
    HostError,
    HostReady,
    LinkReport,
    LogChunk,
    Ping,
    SetGpus,
    Subfolder,
    Symlink,
)
from budwood.backends.cluster.stream_queue import StreamQueue
from budwood.checkpoints.manifest import DamagedCheckpoint, read_manifest
from budwood.checkpoints.remote import RemoteStorage
from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.protocol.commands import Launch
from budwood.protocol.events import UNORDERED, AttemptEnded, AttemptEvent
from budwood.protocol.hosts import SLACK
from budwood.protocol.records import CheckpointRecord
from budwood.transport.framing import FrameDecoder

Holders = defaultdict[str, set["HostHandle"]]
"""For the id of each checkpoint, the hosts that may have a copy. All hosts share one such table."""


class HostHandle:
    """Holds what the driver knows about one agent, and turns that agent's bytes into news.

    An agent goes through three stages. It *greets* the driver, and is sent the job. It is *ready*
    once it has loaded the job. Then its host is *offered* to the core, and gets attempts.
    """

    def __init__(
        self,
        spec: HostSpec,
        config: HostConfig,
        layout: Layout,
        worker_ids: Iterator[int],
        holders: Holders,
    ) -> None:
        """`worker_ids` numbers the workers of the whole run."""
        self.name = spec.host.name
        self.address = spec.address
        self.stream_queue = StreamQueue()

        self.has_greeted = False
        self.is_ready = False
        self.offered: HostSpec | None = None
        """The host as the core was last told of it, or None if the core has not been told."""
        self.is_closing = False
        self.error: HostError | None = None

        self.tunnel_port: int | None = None
        self.last_heard_at = time.monotonic()
        """When anything last came from the agent."""
        self.last_round_trip_at = self.last_heard_at
        """When the driver sent the last ping that the agent has answered."""
        self.unanswered_ping: Ping | None = None
        self.probed_peers: set[str] = set()
        """The hosts that this host has been told to probe."""
        self.link_report = LinkReport()

        self.launches: dict[ProcessKey, Launch] = {}

        self._config = config
        self._layout = layout
        self._worker_ids = worker_ids
        self._holders = holders
        self._workers: dict[int, Worker] = {}
        """The living workers, by the ids that their own agent gave them."""
        self._partial_greeting = b""
        self._frames = FrameDecoder(FROM_HOST.decode)
        self._folder_receiver = FolderReceiver(layout)

    def offer(self, spec: HostSpec) -> None:
        """Note what the core is told of this host, and tell the agent about its GPUs."""
        self.offered = spec
        if spec.gpus:
            withdrawn = tuple(index for index, share in enumerate(spec.host.gpus) if share < SLACK)
            self.stream_queue.put(SetGpus(spec.gpus, withdrawn))

    def note_launch(self, launch: Launch) -> None:
        self.launches[process_key(launch)] = launch
        if launch.checkpoint is not None:
            self._holders[launch.checkpoint.id].add(self)

    def receive(self, data: bytes) -> list[News]:
        """Take the next bytes from the agent. Returns the news in them, up to any `error`."""
        self.last_heard_at = time.monotonic()
        if not self.has_greeted:
            data = self._receive_greeting(data)
        if not data or self.error is not None:
            return []
        news = []
        for message in self._frames.feed(data):
            if (item := self._handle(message)) is not None:
                news.append(item)
            if self.error is not None:
                break
        return news

    def _receive_greeting(self, data: bytes) -> bytes:
        """Answer the greeting if all of it has come. Returns the bytes that follow it."""
        line, line_end, rest = (self._partial_greeting + data).partition(END_OF_GREETING)
        if not line_end:
            self._partial_greeting = line
            return b""
        self.has_greeted = True
        if (problem := problem_in_greeting(line)) is not None:
            self.error = HostError(problem)
        elif not self.is_closing:
            self.last_round_trip_at = self.last_heard_at
            self.stream_queue.put(self._config)
            self.stream_queue.put_folder(read_folder(self._layout, JOB_FOLDER))
        return rest

    def _handle(self, message: Any) -> News | None:
        """Act on one message. Returns the news that the message holds for the driver, if any."""
        match message:
            case AttemptEvent():
                return self._check_event(message)
            case WorkerNews():
                return self._renumber(message)
            case HostReady():
                self.is_ready = True
                self.tunnel_port = message.tunnel_port
            case Ping():
                self.last_round_trip_at = message.sent_at
                self.unanswered_ping = None
            case LinkReport():
                self.link_report = message
            case HostError():
                self.error = message
            case FetchFolder():
                self.stream_queue.put_folder(read_folder(self._layout, message.folder))
            case LogChunk() | FileChunk() | Subfolder() | Symlink() | FolderEnd():
                self._write_to_run_folder(message)
        return None

    def _renumber(self, news: WorkerNews) -> WorkerNews:
        """Replace the id that the agent gave a worker with an id that is unique in the run."""
        if news.started:
            worker = replace(news.worker, id=next(self._worker_ids))
            self._workers[news.worker.id] = worker
        else:
            worker = self._workers.pop(news.worker.id)
        return WorkerNews(worker, news.started)

    def _check_event(self, event: AttemptEvent) -> AttemptEvent | None:
        """Check an event against the run's storage. Returns None if the core must not see it."""
        if (checkpoint := checkpoint_of(event)) is not None:
            self._holders[checkpoint.id].add(self)
            if self._is_missing(checkpoint):
                # The core may discard a checkpoint while that is being written in the background.
                if event.sequence != UNORDERED:
                    text = f"files of the checkpoint {checkpoint.id} vanished"
                    self.error = HostError(text, is_storage_error=True)
                return None
        if isinstance(event, AttemptEnded):
            launch = self.launches.pop((event.trial, event.process_number))
            if event.outcome == "damaged checkpoint" and launch.checkpoint is not None:
                self._check_claim_of_damage(event, launch.checkpoint.id)
        return event

    def _is_missing(self, checkpoint: CheckpointRecord) -> bool:
        """Returns whether the checkpoint should have reached the run folder, and has not."""
        if not checkpoint.committed or self._layout.remote:
            return False
        return not has_all_parts(self._layout.checkpoint(checkpoint.id), checkpoint)

    def _check_claim_of_damage(self, ended: AttemptEnded, checkpoint_id: str) -> None:
        """Keep the core from throwing away an intact checkpoint because a copy was damaged."""
        if not self._is_original_damaged(checkpoint_id):
            ended.outcome = "unreadable checkpoint"
            ended.reason = (
                f"the checkpoint {checkpoint_id} did not reach the host {self.name} whole"
            )

    def _is_original_damaged(self, checkpoint_id: str) -> bool:
        path = self._layout.checkpoint(checkpoint_id)
        try:
            if self._layout.remote and not path.exists():
                RemoteStorage(self._layout.remote).get(path)
            read_manifest(path)
        except StorageError as error:
            return isinstance(error, DamagedCheckpoint)
        return False

    def _write_to_run_folder(self, message: LogChunk | FolderMessage) -> None:
        try:
            if isinstance(message, LogChunk):
                self._append_to_log(message)
            else:
                self._folder_receiver.receive(message)
        except OSError as error:
            raise StorageError(f"cannot write to the run at {self._layout.root}: {error}") from None

    def _append_to_log(self, chunk: LogChunk) -> None:
        path = self._layout.log(chunk.trial, chunk.process_number)
        with open(path, "ab") as log:
            log.write(chunk.text)
        logs.limit_size(path)

    def give_up(self, reason: str) -> list[News]:
        """Returns the news that ends each of the host's attempts and workers."""
        self._folder_receiver.discard_unfinished()
        cause = f"its host {self.name} was lost ({reason})"
        news: list[News] = [end_of(launch, "lost", cause) for launch in self.launches.values()]
        news.extend(WorkerNews(worker, started=False) for worker in self._workers.values())
        return news
