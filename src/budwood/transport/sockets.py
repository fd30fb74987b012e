"""How the processes of a group reach each other.

Each listens only on a Unix socket in a private folder. One on another host is reached through the
gate of this host's agent, so no worker has a port open.
"""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from dataclasses import dataclass

CONNECTED = b"+"
"""The gate's answer, once it has got through."""


@dataclass(frozen=True)
class Sockets:
    host: str
    folder: str
    tunnel: str = ""

    def listen(self, name: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"{self.folder}/{name}")
        listener.listen(1024)
        return listener

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(f"{self.folder}/{name}")

    def dial(self, host: str, name: str) -> socket.socket:
        """Raises OSError if nothing listens there."""
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(True)
            sock.connect(f"{self.folder}/{name}" if host == self.host else self.tunnel)
            if host != self.host:
                sock.sendall(f"{name} {host}\n".encode())
                if sock.recv(1) != CONNECTED:
                    raise ConnectionRefusedError(f"{host} has no {name}")
        except BaseException:
            sock.close()
            raise
        return sock


def socket_name(trial: int, attempt: int, member: int) -> str:
    return f"{trial}-{attempt}-{member}"
