"""A virtual host, which exchanges the same bytes with the driver as a real agent does."""

from collections import defaultdict
from functools import partial

from msgspec.structs import replace

from benchmarks.many_workers.costs import CHECKPOINT_BYTES
from budwood.backends.base import Worker, WorkerNews
from budwood.backends.cluster import messages
from budwood.backends.cluster.folder_transfer import checkpoint_of
from budwood.backends.cluster.greeting import encode_greeting
from budwood.backends.cluster.host_side import uplink
from budwood.backends.cluster.host_side.trial_files import LogTimer
from budwood.backends.cluster.stream_queue import StreamQueue
from budwood.backends.cluster.timing import SHORTEST_HOLD
from budwood.checkpoints.manifest import MANIFEST, STATE
from budwood.protocol.commands import Discard, Launch, ToAttempt
from budwood.protocol.events import AttemptEnded, StepReported
from budwood.protocol.records import Part
from budwood.transport.framing import FrameDecoder

_PARTS = (Part(STATE, 1, 0), Part("tensors.safetensors", 1, 0))
"""The driver really writes a checkpoint's files, with one byte in each. The rest is charged."""


class Packet:
    """One write of a host, with the counts of what the write stands for."""

    def __init__(self, data=b""):
        self.data = data
        self.checkpoint_bytes = 0
        self.checkpoints = 0
        self.steps = 0


class VirtualHost:
    """Takes the place of `HostAgent`, of its `FileTransfer` and of its `Uplink`."""

    def __init__(self, name, world):
        self._name = name
        self._world = world
        self._costs = world.costs
        self._after = world.timeline.after
        self._frames = FrameDecoder(messages.TO_HOST.decode)
        self._config = None
        self._stream_queue = StreamQueue()
        self._packet = Packet()
        self._hold_seconds = SHORTEST_HOLD
        self._log_timer = LogTimer()
        self._unsent_logs = defaultdict(bytes)
        self._worker_count = 0
        self._idle_workers = 0
        self._checkpoint_copies = set()
        self._awaited_folders = {}
        """For each folder that is being fetched, what is to be done once it has come."""
        self._uploads = {}
        """For each process whose checkpoint is on its way, the events that wait behind it."""
        self._after(self._costs.new_agent, partial(world.carry, name, Packet(encode_greeting())))

    # From the driver

    def receive(self, data):
        for message in self._frames.feed(data):
            self._handle(message)

    def _handle(self, message):
        match message:
            case Launch():
                self._world.tally.at(self._world.now).launches += 1
                self._fetch_trial_folder(message)
            case ToAttempt():
                self._world.workers.deliver(message)
            case messages.Ping():
                self._hold_seconds = message.hold_seconds
                self._log_timer.longest_wait = message.log_seconds
                if self._log_timer.is_due(self._world.now):
                    for key in list(self._unsent_logs):
                        self._send_log(key)
                self._send(message)
            case Discard():
                self._checkpoint_copies.discard(message.checkpoint)
                self._world.disk.remove(message.checkpoint)
            case messages.HostConfig():
                self._config = message
            case messages.FolderEnd(messages.JOB_FOLDER):
                self._send(messages.HostReady(self._config.tunnel_address and 1))
            case messages.FolderEnd():
                for action in self._awaited_folders.pop(message.folder):
                    action()
            case messages.ProbePeers():
                self._send(messages.LinkReport(working=message.hosts))
            case messages.ShutDown():
                self._world.carry(self._name, Packet())

    def _fetch(self, folder, then):
        if folder not in self._awaited_folders:
            self._send(messages.FetchFolder(folder))
        self._awaited_folders.setdefault(folder, []).append(then)

    def _fetch_trial_folder(self, launch):
        if launch.attempt > 1 or (launch.place is not None and launch.place.joining):
            self._fetch(f"trials/{launch.trial}", partial(self._fetch_checkpoint, launch))
        else:
            self._fetch_checkpoint(launch)

    def _fetch_checkpoint(self, launch):
        if launch.checkpoint is None or launch.checkpoint.id in self._checkpoint_copies:
            self._start(launch)
            return
        self._checkpoint_copies.add(launch.checkpoint.id)
        download = partial(self._after, self._costs.transfer, partial(self._start, launch))
        if self._config.checkpoint_url:
            download()
        else:
            self._packet.checkpoint_bytes += CHECKPOINT_BYTES
            self._fetch(f"checkpoints/{launch.checkpoint.id}", download)

    def _start(self, launch):
        start = partial(self._world.start, launch)
        if self._idle_workers:
            self._idle_workers -= 1
            start()
            return
        self._send(WorkerNews(Worker(self._worker_count, self._name, 1), started=True))
        self._worker_count += 1
        self._after(self._costs.new_worker, start)

    # To the driver

    def print(self, launch, line):
        self._unsent_logs[launch.trial, launch.process_number] += line.encode()

    def _send_log(self, key):
        if key in self._unsent_logs:
            self._send(messages.LogChunk(*key, self._unsent_logs.pop(key)))

    def send_event(self, event):
        """Send the event's checkpoint, and then the event. A process's events keep their order."""
        key = event.trial, event.process_number
        if key in self._uploads:
            self._uploads[key].append(event)
        elif checkpoint_of(event) is not None:
            self._uploads[key] = []
            seconds = self._costs.save + self._costs.transfer
            self._after(seconds, partial(self._finish_upload, event))
        else:
            self._send_now(event)

    def _finish_upload(self, event):
        event.checkpoint = replace(event.checkpoint, host=self._name, parts=_PARTS)
        self._checkpoint_copies.add(event.checkpoint.id)
        self._packet.checkpoints += 1
        if not self._config.checkpoint_url:
            self._packet.checkpoint_bytes += CHECKPOINT_BYTES
            for name in (MANIFEST, *(part.name for part in _PARTS)):
                self._stream_queue.put(messages.FileChunk(name.encode(), 0o644, b"0"))
            self._send(messages.FolderEnd(f"checkpoints/{event.checkpoint.id}"))
        self._send_now(event)
        for held_event in self._uploads.pop((event.trial, event.process_number)):
            self.send_event(held_event)

    def _send_now(self, event):
        if isinstance(event, StepReported):
            self._packet.steps += 1
        elif isinstance(event, AttemptEnded):
            self._idle_workers += 1
            self._send_log((event.trial, event.process_number))
        self._send(event)

    def _send(self, message):
        write = partial(self._write, self._packet)
        if uplink.is_urgent(message):
            self._after(0, write)
        elif self._stream_queue.is_empty:
            self._after(self._hold_seconds, write)
        self._stream_queue.put(message)

    def _write(self, packet):
        if packet is self._packet:  # Otherwise an urgent message has taken the packet along.
            packet.data = self._stream_queue.take()
            self._packet = Packet()
            self._world.carry(self._name, packet)
