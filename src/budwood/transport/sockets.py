"""How the processes of a group reach each other.

Each process listens only on a Unix socket in a private folder, so no worker has a port open. A
process on another host is reached through a tunnel, which the agent of this host opens on request.
"""

from __future__ import annotations

import os
import socket
from contextlib import suppress

import msgspec
from msgspec import Struct

from budwood.transport.framing import frame

CONNECTED = b"+"
"""The first byte that comes out of a tunnel, once the tunnel has reached the listening socket."""


class DialRequest(msgspec.Struct, array_like=True):
    """A worker's request for a tunnel to the socket `name` on another host."""

    host: str
    name: str


class Sockets(Struct, frozen=True):
    """Listens and connects by name, as seen from one host."""

    host: str
    """The name of this host."""
    folder: str
    """The private folder that holds the listening sockets of this host."""
    tunnel: str = ""
    """The path of the socket at which this host's agent takes requests for tunnels."""

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def listen(self, name: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self.path(name))
        listener.listen(1024)
        return listener

    def remove(self, name: str) -> None:
        """Remove the file of a listening socket."""
        with suppress(OSError):
            os.unlink(self.path(name))

    def dial(self, host: str, name: str) -> socket.socket:
        """Connect to the socket `name` on `host`. Raises OSError if nothing listens there."""
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(True)
            if host == self.host:
                sock.connect(self.path(name))
            else:
                self._connect_through_tunnel(sock, DialRequest(host, name))
        except BaseException:
            sock.close()
            raise
        return sock

    def _connect_through_tunnel(self, sock: socket.socket, request: DialRequest) -> None:
        sock.connect(self.tunnel)
        sock.sendall(frame(msgspec.msgpack.encode(request)))
        if sock.recv(1) != CONNECTED:
            raise ConnectionRefusedError(f"{request.host} has no {request.name}")


def socket_name(trial: int, attempt: int, process_number: int) -> str:
    """Returns the name of the socket at which a process of a group listens."""
    return f"{trial}-{attempt}-{process_number}"


def states_socket_name(trial: int, attempt: int) -> str:
    """Returns the name of the socket at which a leader takes the states of the other ranks.

    A tunnel leads only to a name of three numbers, and no process's number is written as "00".
    """
    return f"{trial}-{attempt}-00"
