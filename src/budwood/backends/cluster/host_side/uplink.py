"""Sending from a host to the driver."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from budwood.backends.base import WorkerNews
from budwood.backends.cluster.messages import FolderMessage, KeepAlive, LogChunk, Ping
from budwood.backends.cluster.relay import CHUNK_BYTES
from budwood.backends.cluster.stream_queue import StreamQueue
from budwood.backends.cluster.timing import SHORTEST_HOLD
from budwood.protocol.events import AttemptStarted, RankReported, StepReported

_NEVER_URGENT = (AttemptStarted, RankReported, WorkerNews, LogChunk, Ping)


def is_urgent(message: msgspec.Struct) -> bool:
    """Returns False for a message that no process waits for."""
    if isinstance(message, StepReported):
        return message.waits
    return not isinstance(message, _NEVER_URGENT)


class Uplink:
    """The sending half of a host's connection to the driver.

    A thread does the sending. So the agent never waits for the network, and keep-alives go out
    even while the agent is busy.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.keep_alive_interval = 0.5
        """The most seconds between two messages."""
        self.hold_seconds = SHORTEST_HOLD
        """A message that is not urgent waits this long, so that it may travel with later ones."""
        self._socket = sock
        self._stream_queue = StreamQueue()
        self._changed = threading.Condition()
        self._is_urgent = False
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="budwood-uplink", daemon=True)
        self._thread.start()

    @property
    def is_congested(self) -> bool:
        """True if messages are piling up, so that whatever can wait should not be sent yet."""
        with self._changed:
            return self._stream_queue.message_bytes > CHUNK_BYTES

    def send(self, message: msgspec.Struct) -> None:
        with self._changed:
            self._stream_queue.put(message)
            if is_urgent(message):
                self._is_urgent = True
            self._changed.notify()

    def send_folder(self, messages: Iterator[FolderMessage]) -> None:
        """Queue a folder. The sending thread runs the iterator."""
        with self._changed:
            self._stream_queue.put_folder(messages)
            self._is_urgent = True
            self._changed.notify()

    def close(self, timeout: float) -> None:
        """Wait at most `timeout` seconds for the rest to be sent, and for the connection to end."""
        with self._changed:
            self._is_closing = True
            self._is_urgent = True
            self._changed.notify()
        self._thread.join(timeout)

    def _run(self) -> None:
        with suppress(OSError):
            while not (self._is_closing and self._stream_queue.is_empty):
                self._socket.sendall(self._wait_for_bytes())
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _has_work(self) -> bool:
        return self._is_closing or not self._stream_queue.is_empty

    def _wait_for_bytes(self) -> bytes:
        with self._changed:
            if not self._changed.wait_for(self._has_work, self.keep_alive_interval):
                self._stream_queue.put(KeepAlive())
            self._changed.wait_for(lambda: self._is_urgent, self.hold_seconds)
            data = self._stream_queue.take()
            self._is_urgent = self._has_work()
        return data
