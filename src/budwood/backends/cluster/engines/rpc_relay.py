"""The relay of an engine that makes remote calls, as Ray does. It needs no other package."""

from __future__ import annotations

import threading
from contextlib import suppress

from budwood.backends.cluster.engines.direct_connection import DriverListener
from budwood.backends.cluster.relay import CHUNK_BYTES, Relay


class RpcRelay(Relay):
    """Carries the agent's bytes on a direct connection, or else in the calls themselves.

    The calls run in threads, so each carries a `sequence` number that gives their order. A call
    may be made again if its connection broke, and then has its effect only once.
    """

    def __init__(self) -> None:
        super().__init__()
        self._listener: DriverListener | None = None
        self._next_sequence = 0
        self._sequence_changed = threading.Condition()
        self._reading = threading.Lock()
        self._sequence_of_last_read = -1
        self._last_read = b""

    def listen(self, address: str, secret: bytes) -> int:
        """Open a port for a direct connection, and return that port. A `write` closes it."""
        self._listener = DriverListener(address, secret, self.socket)
        return self._listener.port

    def write(self, sequence: int, data: bytes) -> None:
        """Send the bytes to the agent, after those of all the earlier calls."""
        with self._sequence_changed:
            self._close_port()
            self._sequence_changed.wait_for(lambda: self._next_sequence >= sequence)
            is_repeat = self._next_sequence > sequence
            if is_repeat:
                return
            with suppress(OSError):  # The next read finds that the agent is gone.
                self.socket.sendall(data)
            self._next_sequence += 1
            self._sequence_changed.notify_all()

    def write_and_read(self, sequence: int, data: bytes) -> bytes:
        """Send the bytes to the agent, then wait for the agent's next bytes and return them."""
        self.write(sequence, data)
        with self._reading:
            if sequence > self._sequence_of_last_read:
                self._last_read = self._read()
                self._sequence_of_last_read = sequence
            return self._last_read

    def _read(self) -> bytes:
        """Returns the next bytes from the agent, or no bytes once the agent is gone."""
        try:
            return self.socket.recv(CHUNK_BYTES)
        except OSError:
            return b""

    def _close_port(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None
