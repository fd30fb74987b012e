"""The entry point of a host's agent process, which the relay starts."""

from __future__ import annotations

import socket

from budwood.backends.cluster.greeting import encode_greeting


def main(descriptor: int, scratch_folder: str) -> None:
    """Greet the driver through the relay's socket, and then serve until the run is over."""
    sock = socket.socket(fileno=descriptor)
    sock.setblocking(True)
    sock.set_inheritable(False)
    try:
        from budwood.backends.cluster.host_side.host_agent import run_host_agent
    except ImportError as error:  # The host lacks one of Budwood's dependencies.
        sock.sendall(encode_greeting(error))
        return
    sock.sendall(encode_greeting())
    run_host_agent(sock, scratch_folder)
