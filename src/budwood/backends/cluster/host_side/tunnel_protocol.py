"""What passes on a connection between two hosts before that connection becomes a tunnel.

First, both ends prove that they know the run's secret. These messages have fixed sizes and are not
frames, so a stranger can make a host neither decode anything nor allocate anything. Then the
calling end sends a `TunnelRequest` in a small frame.
"""

from __future__ import annotations

import asyncio
import hmac
import os
import socket
from typing import TypeVar

import msgspec

from budwood.transport import framing

_NONCE_BYTES = 32
_PROOF_BYTES = 32
_MAX_REQUEST_BYTES = 1024
_CALLER = b"caller"
_CALLED = b"called"

Request = TypeVar("Request")


class TunnelRequest(msgspec.Struct, array_like=True):
    """One tunnel server asks another for a connection to the socket of a process."""

    socket_name: str
    caller_host: str
    caller_port: int
    """The port of the calling tunnel server, which tells a host's agent from its successor."""


async def _receive_exactly(sock: socket.socket, size: int) -> bytes:
    loop = asyncio.get_running_loop()
    data = b""
    while len(data) < size:
        chunk = await loop.sock_recv(sock, size - len(data))
        if not chunk:
            raise framing.ConnectionClosed
        data += chunk
    return data


async def send(sock: socket.socket, data: bytes) -> None:
    """Send all of the bytes, and let other tasks run while the socket is full."""
    await asyncio.get_running_loop().sock_sendall(sock, data)


async def send_request(sock: socket.socket, request: TunnelRequest) -> None:
    await send(sock, framing.frame(msgspec.msgpack.encode(request)))


async def receive_request(sock: socket.socket, request_type: type[Request]) -> Request:
    """Read one small frame, and nothing of the tunnel's bytes that follow it."""
    header = await _receive_exactly(sock, framing.HEADER_BYTES)
    body = await _receive_exactly(sock, framing.decode_header(header, _MAX_REQUEST_BYTES))
    return msgspec.msgpack.decode(body, type=request_type)


async def authenticate(sock: socket.socket, secret: bytes, *, is_caller: bool) -> None:
    """Exchange proofs of the secret. Raises PermissionError if the other end's proof is wrong."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    own_nonce = os.urandom(_NONCE_BYTES)
    await send(sock, own_nonce)
    other_nonce = await _receive_exactly(sock, _NONCE_BYTES)
    nonces = own_nonce + other_nonce if is_caller else other_nonce + own_nonce
    caller_proof = hmac.digest(secret, _CALLER + nonces, "sha256")
    called_proof = hmac.digest(secret, _CALLED + nonces, "sha256")
    # The caller proves itself first, so a stranger who calls learns nothing.
    if is_caller:
        await send(sock, caller_proof)
        await _require_proof(sock, called_proof)
    else:
        await _require_proof(sock, caller_proof)
        await send(sock, called_proof)


async def _require_proof(sock: socket.socket, expected: bytes) -> None:
    proof = await _receive_exactly(sock, _PROOF_BYTES)
    if not hmac.compare_digest(proof, expected):
        raise PermissionError
