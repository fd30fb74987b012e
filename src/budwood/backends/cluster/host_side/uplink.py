"""A host's line to the driver. A thread does the sending, so that nothing else waits for it."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from budwood.backends.cluster.messages import Alive, Outbox
from budwood.backends.cluster.relay import CHUNK
from budwood.backends.local.channel import Message

_LINGER = 0.005
"""What nobody waits for is kept back this long, so that it may share the next message's trip."""


class Uplink:
    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._outbox, self._changed = sock, Outbox(), threading.Condition()
        self._is_urgent = self._is_closing = False
        self.heartbeat = 0.5
        """The most seconds between two messages."""
        self._thread = threading.Thread(target=self._work, name="budwood-uplink", daemon=True)
        self._thread.start()

    def send(self, message: msgspec.Struct, urgent: bool = True) -> None:
        with self._changed:
            self._outbox.put(message)
            self._is_urgent |= urgent
            self._changed.notify()

    @property
    def is_behind(self) -> bool:
        with self._changed:
            return self._outbox.backlog > CHUNK

    def send_folder(self, pieces: Iterator[Message]) -> None:
        with self._changed:
            self._outbox.put_folder(pieces)
            self._is_urgent = True
            self._changed.notify()

    def close(self, seconds: float) -> None:
        """Waits for what is still to be sent."""
        with self._changed:
            self._is_closing = self._is_urgent = True
            self._changed.notify()
        self._thread.join(seconds)

    def _work(self) -> None:
        with suppress(OSError):
            while self._outbox or not self._is_closing:
                self._socket.sendall(self._next())
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _next(self) -> bytes:
        with self._changed:
            if not self._changed.wait_for(lambda: self._outbox or self._is_closing, self.heartbeat):
                self._outbox.put(Alive())
            self._changed.wait_for(lambda: self._is_urgent, _LINGER)
            data = self._outbox.take()
            self._is_urgent = bool(self._outbox) or self._is_closing
        return data
