"""A TCP connection from the driver to a relay, for an engine whose own messages are costly.

The relay listens only until the driver has come, or has chosen the engine's messages after all. The
driver alone makes that choice, so the two ends never disagree on which way the bytes take.

A relay imports this module, so it needs no other package.
"""

from __future__ import annotations

import asyncio
import socket
import threading
from contextlib import suppress

from budwood.backends.cluster.handshake import authenticate

_SECONDS_TO_CONNECT = 2
"""A firewall that drops the call delays a host's start by this much."""
_SECONDS_TO_AUTHENTICATE = 10
_CHOSEN = b"!"
"""The driver's word that it has chosen this connection."""
_COPY_BYTES = 1 << 18


def dial(address: str, port: int, secret: bytes) -> socket.socket:
    """Returns a connection that leads to the relay's agent, or raises OSError. This blocks."""
    connection = socket.create_connection((address, port), _SECONDS_TO_CONNECT)
    try:
        _authenticate(connection, secret, is_caller=True)
        connection.sendall(_CHOSEN)
    except OSError:
        connection.close()
        raise
    return connection


class DriverListener:
    """Waits on a host for the driver's call, and then joins the driver to the agent's socket."""

    def __init__(self, address: str, secret: bytes, agent_socket: socket.socket) -> None:
        self._secret = secret
        self._agent_socket = agent_socket
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self._listener.setblocking(True)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._serve, name="budwood-from-driver", daemon=True).start()

    def close(self) -> None:
        """Close the port. A connection that the driver has chosen stays open."""
        with suppress(OSError):  # On Linux, closing alone would not end a wait in `accept`.
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self) -> None:
        connection = self._accept_driver()
        self.close()
        if connection is None:
            return
        to_driver = threading.Thread(
            target=_copy,
            args=(self._agent_socket, connection),
            name="budwood-to-driver",
            daemon=True,
        )
        with connection:
            to_driver.start()
            _copy(connection, self._agent_socket)
            to_driver.join()

    def _accept_driver(self) -> socket.socket | None:
        """Returns None once the port is closed."""
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return None
            with suppress(OSError):
                _authenticate(connection, self._secret, is_caller=False)
                if connection.recv(len(_CHOSEN)) == _CHOSEN:
                    return connection
            connection.close()


def _authenticate(connection: socket.socket, secret: bytes, *, is_caller: bool) -> None:
    connection.setblocking(False)
    exchange_of_proofs = authenticate(connection, secret, is_caller=is_caller)
    asyncio.run(asyncio.wait_for(exchange_of_proofs, _SECONDS_TO_AUTHENTICATE))
    connection.setblocking(True)


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_COPY_BYTES):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
