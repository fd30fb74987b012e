"""Ending a wait for sockets from a signal handler or from another thread."""

from __future__ import annotations

import socket
from contextlib import suppress


class Waker:
    """A socket that becomes readable on demand. Poll it together with the other sockets."""

    def __init__(self) -> None:
        self.socket, self._sender = socket.socketpair()
        self._sender.setblocking(False)

    def wake(self) -> None:
        with suppress(OSError):  # If the socket is full, a wake-up is pending anyway.
            self._sender.send(b"!")

    def reset(self) -> None:
        """Consume the pending wake-ups. Call this only when the socket is readable."""
        self.socket.recv(4096)

    def close(self) -> None:
        self.socket.close()
        self._sender.close()
