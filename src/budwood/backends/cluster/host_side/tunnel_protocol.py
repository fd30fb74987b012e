"""What passes on a connection between two hosts before that connection becomes a tunnel.

First, both ends prove that they know the run's secret, as `handshake.py` describes. Then the
calling end sends a `TunnelRequest` in a small frame.
"""

from __future__ import annotations

import socket
from typing import TypeVar

import msgspec

from budwood.backends.cluster.handshake import receive_exactly, send
from budwood.transport import framing

_MAX_REQUEST_BYTES = 1024

Request = TypeVar("Request")


class TunnelRequest(msgspec.Struct, array_like=True):
    """One tunnel server asks another for a connection to the socket of a process."""

    socket_name: str
    caller_host: str
    caller_port: int
    """The port of the calling tunnel server, which tells a host's agent from its successor."""


async def send_request(sock: socket.socket, request: TunnelRequest) -> None:
    await send(sock, framing.frame(msgspec.msgpack.encode(request)))


async def receive_request(sock: socket.socket, request_type: type[Request]) -> Request:
    """Read one small frame, and nothing of the tunnel's bytes that follow it."""
    header = await receive_exactly(sock, framing.HEADER_BYTES)
    body = await receive_exactly(sock, framing.decode_header(header, _MAX_REQUEST_BYTES))
    return msgspec.msgpack.decode(body, type=request_type)
