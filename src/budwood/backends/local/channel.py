"""The messages between an agent, its fork server and its workers, and the channel for them.

Each message is a msgspec struct, sent as msgpack in one frame.
"""

from __future__ import annotations

import select
import socket
import threading
from collections import deque
from typing import Any

import msgspec

from budwood import limits
from budwood.protocol.commands import (
    HeartbeatReply,
    Launch,
    Membership,
    Recall,
    StepReply,
    SuggestReply,
)
from budwood.protocol.events import (
    AttemptEnded,
    CheckpointSaved,
    Event,
    FunctionNoted,
    Heartbeat,
    MembershipRequest,
    MonitorReported,
    RankReported,
    RecordsOpened,
    StepReported,
    SuggestRequest,
    TransferDelayed,
    WarningIssued,
    WeightsInherited,
    WeightsSampled,
    WentOnInexactly,
    WorkersChanged,
)
from budwood.system.sockets import NO_SIGPIPE, receive_descriptors, send_descriptors
from budwood.transport import framing


class Message(msgspec.Struct, tag=True, array_like=True):
    """A message between the processes of a backend, which the core never sees."""


class StartWorker(Message):
    """The agent asks the fork server for a worker. The worker's descriptors come with this."""

    worker_id: int
    visible_gpus: list[str]
    """The names of the GPUs that the worker may use."""


class JobLoaded(Message):
    """The fork server has loaded the job, or else `error` is the traceback that says why not."""

    error: str | None = None


class WorkerExited(Message):
    """The fork server reports that a worker, and every process under that worker, is gone."""

    worker_id: int
    exit_code: int


class Ready(Message):
    """A new worker is ready for its first launch."""

    pid: int


class Leaving(Message):
    """The worker will exit after the `AttemptEnded` that follows."""


WorkerEvent = (
    SuggestRequest
    | StepReported
    | CheckpointSaved
    | FunctionNoted
    | WeightsInherited
    | WentOnInexactly
    | TransferDelayed
    | RankReported
    | WeightsSampled
    | Heartbeat
    | MembershipRequest
    | AttemptEnded
    | MonitorReported
    | WorkersChanged
    | WarningIssued
    | RecordsOpened
)
WorkerCommand = Launch | StepReply | SuggestReply | HeartbeatReply | Membership | Recall

TO_FORK_SERVER = msgspec.msgpack.Decoder(StartWorker)
FROM_FORK_SERVER = msgspec.msgpack.Decoder(JobLoaded | WorkerExited)
TO_WORKER = msgspec.msgpack.Decoder(WorkerCommand)
FROM_WORKER = msgspec.msgpack.Decoder(Ready | Leaving | WorkerEvent)

_encode = msgspec.msgpack.Encoder().encode
_READ_BYTES = 1 << 16


def frame_message(message: msgspec.Struct) -> bytes:
    """Returns the frame that holds the message."""
    return framing.frame(_encode(message))


class Channel:
    """One end of a private socket pair. `decoder` says which messages this end can receive."""

    def __init__(self, sock: socket.socket, decoder: msgspec.msgpack.Decoder[Any]) -> None:
        sock.setblocking(True)  # The user may have called socket.setdefaulttimeout.
        self.socket = sock
        self._decode = decoder.decode
        self._frames = framing.FrameDecoder(decoder.decode)

    def send(self, message: msgspec.Struct) -> None:
        self.socket.sendall(framing.frame(_encode(message)), NO_SIGPIPE)

    def receive(self, flags: int = 0) -> list[Any]:
        """Returns the messages that one read completes. Raises EOFError if the peer is gone."""
        try:
            data = self.socket.recv(_READ_BYTES, flags)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        return self._frames.feed(data)

    def send_with_descriptors(self, message: msgspec.Struct, descriptors: list[int]) -> None:
        """Send a small message, together with copies of open file descriptors."""
        send_descriptors(self.socket, frame_message(message), descriptors)

    def receive_with_descriptors(self, count: int) -> tuple[Any, list[int]]:
        """Wait for the next message. Returns the message and the `count` descriptors with it.

        This reads nothing beyond the message, so that the descriptors of the next are not lost.
        For the same reason, an end that uses this method must never use `receive`.
        """
        header, descriptors = receive_descriptors(self.socket, framing.HEADER_BYTES, count)
        if not header:
            raise EOFError
        length = framing.decode_header(header, limits.MESSAGE_BYTES)
        return self._decode(framing.receive_exactly(self.socket, length)), descriptors


class ChannelLink:
    """The `Link` of a worker process. The agent passes each message on to the driver."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._commands: deque[WorkerCommand] = deque()
        self._is_recalled = False
        self._poller = select.poll()
        self._poller.register(channel.socket, select.POLLIN)

    def send(self, event: Event) -> None:
        with self._lock:  # The thread that writes a checkpoint sends too.
            self._channel.send(event)

    def ask(self, event: Event) -> Any:
        self.send(event)
        return self.next_command()

    def next_command(self) -> Any:
        """Wait for a reply or a launch. A `Recall` may come before, after or between those."""
        while not self._commands:
            self._read()
        return self._commands.popleft()

    def take_recall(self) -> bool:
        with self._lock:  # Only one thread at a time may use a poller.
            if self._poller.poll(0):
                self._read()
        is_recalled = self._is_recalled
        self._is_recalled = False
        return is_recalled

    def _read(self) -> None:
        for command in self._channel.receive():
            if isinstance(command, Recall):
                self._is_recalled = True
            else:
                self._commands.append(command)
