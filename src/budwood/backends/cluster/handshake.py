"""Proving, at both ends of a new TCP connection, that each end knows a secret.

These messages have fixed sizes and are not frames, so a stranger can make the listening end neither
decode anything nor allocate anything. A relay imports this module, so it needs no other package.
"""

from __future__ import annotations

import asyncio
import hmac
import os
import socket

from budwood.transport.framing import ConnectionClosed

_NONCE_BYTES = 32
_PROOF_BYTES = 32
_CALLER = b"caller"
_CALLED = b"called"


async def receive_exactly(sock: socket.socket, size: int) -> bytes:
    loop = asyncio.get_running_loop()
    data = b""
    while len(data) < size:
        chunk = await loop.sock_recv(sock, size - len(data))
        if not chunk:
            raise ConnectionClosed
        data += chunk
    return data


async def send(sock: socket.socket, data: bytes) -> None:
    """Send all of the bytes, and let other tasks run while the socket is full."""
    await asyncio.get_running_loop().sock_sendall(sock, data)


async def authenticate(sock: socket.socket, secret: bytes, *, is_caller: bool) -> None:
    """Exchange proofs of the secret. Raises PermissionError if the other end's proof is wrong."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    own_nonce = os.urandom(_NONCE_BYTES)
    await send(sock, own_nonce)
    other_nonce = await receive_exactly(sock, _NONCE_BYTES)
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
    proof = await receive_exactly(sock, _PROOF_BYTES)
    if not hmac.compare_digest(proof, expected):
        raise PermissionError
