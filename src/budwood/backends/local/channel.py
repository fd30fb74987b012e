"""Typed messages over a private socket pair."""

from __future__ import annotations

import socket
from typing import Any

import msgspec

from budwood.protocol.commands import HeartbeatReply, Launch, Membership, StepReply, SuggestReply
from budwood.protocol.events import (
    AttemptEnded,
    CheckpointSaved,
    Heartbeat,
    MembershipRequest,
    MonitorReported,
    RankReported,
    StepReported,
    SuggestRequest,
    WarningIssued,
    WeightsInherited,
    WorkersChanged,
)


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Loaded(Message):
    """From the template: it has the function, or `error` says why not."""

    error: str | None = None


class Exited(Message):
    """From the template: a worker, and every process under it, is gone."""

    worker: int
    code: int


class Ready(Message):
    pid: int


class Leaving(Message):
    """The worker will exit after the `AttemptEnded` that follows."""


WorkerEvent = (
    SuggestRequest
    | StepReported
    | CheckpointSaved
    | WeightsInherited
    | RankReported
    | Heartbeat
    | MembershipRequest
    | AttemptEnded
    | MonitorReported
    | WorkersChanged
    | WarningIssued
)
WorkerCommand = Launch | StepReply | SuggestReply | HeartbeatReply | Membership
FROM_TEMPLATE = msgspec.msgpack.Decoder(Loaded | Exited)
FROM_WORKER = msgspec.msgpack.Decoder(Ready | Leaving | WorkerEvent)
TO_WORKER = msgspec.msgpack.Decoder(WorkerCommand)
_encode = msgspec.msgpack.Encoder().encode
_HEADER = 4
_NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))


def framed(message: msgspec.Struct) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_HEADER) + body


class Frames:
    """Cuts a stream of bytes into messages."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[Any]) -> None:
        self._decode, self._buffer = decoder.decode, bytearray()

    def feed(self, data: bytes) -> list[Any]:
        buffer, messages = self._buffer, []
        if not buffer and len(data) == _HEADER + int.from_bytes(data[:_HEADER]):
            return [self._decode(data[_HEADER:])]
        buffer += data
        while len(buffer) >= _HEADER:
            end = _HEADER + int.from_bytes(buffer[:_HEADER])
            if len(buffer) < end:
                break
            messages.append(self._decode(buffer[_HEADER:end]))
            del buffer[:end]
        return messages


class Channel:
    def __init__(self, sock: socket.socket, decoder: msgspec.msgpack.Decoder[Any]) -> None:
        sock.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        self.socket, self._feed = sock, Frames(decoder).feed

    def send(self, message: msgspec.Struct) -> None:
        self.socket.sendall(framed(message), _NO_SIGPIPE)

    def receive(self, flags: int = 0) -> list[Any]:
        """The messages that one read completes. Raises EOFError once the other end is gone."""
        try:
            data = self.socket.recv(1 << 16, flags)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        return self._feed(data)

    def receive_one(self) -> Any:
        """For an end that is only ever sent one message at a time."""
        while not (messages := self.receive()):
            pass
        (message,) = messages
        return message
