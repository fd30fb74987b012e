"""Unix sockets, as Linux and macOS have them. Windows imports this module, and calls nothing.

On macOS a socket holds only 8 KB, and a send to a full socket blocks in spite of `MSG_DONTWAIT`.
So a socket whose sends must not block is made non-blocking, and no send is given that flag.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))
"""The flag that makes sending to a closed socket raise, whatever the user does with SIGPIPE."""
DONT_WAIT = int(getattr(socket, "MSG_DONTWAIT", 0))
"""The flag that keeps one receive from blocking. A plain int is quicker to use than the enum."""
MOST_BYTES_PER_CALL = 1 << 30
"""macOS refuses to send or receive 2 GB or more in one call."""
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"

_MAX_SOCKET_PARENT_BYTES = 50
"""A socket's path may have 103 bytes on macOS, and 107 on Linux. This leaves 31 for its name."""
_DESCRIPTOR = struct.Struct("i")
_NO_ROOM_FOR_DESCRIPTORS = (errno.EAGAIN, errno.EMSGSIZE, errno.ENOBUFS)
"""A full socket of macOS refuses descriptors with the last two errors, even if it is blocking."""
_RETRY_SECONDS = 0.001

_Bytes = bytes | bytearray | memoryview


def new_socket_folder_path(parent: str) -> str:
    """Returns a new path for a folder of sockets: in `parent`, or in /tmp if that is too long."""
    if len(os.fsencode(parent)) > _MAX_SOCKET_PARENT_BYTES:
        parent = "/tmp"
    return os.path.join(parent, f"budwood-{os.urandom(6).hex()}")


def widen_send_buffer(sock: socket.socket, size: int) -> None:
    """Ask for a larger buffer. macOS refuses if the size is too large, or the peer has gone."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size)


def send_pieces(sock: socket.socket, pieces: Iterable[_Bytes]) -> int:
    """Send the beginning of the pieces in one call. Returns how many bytes have gone."""
    if sys.platform == "darwin":
        pieces = _first_bytes(pieces, MOST_BYTES_PER_CALL)
    return sock.sendmsg(pieces, (), NO_SIGPIPE)


def _first_bytes(pieces: Iterable[_Bytes], count: int) -> Iterator[_Bytes]:
    for piece in pieces:
        if len(piece) >= count:
            yield memoryview(piece)[:count]
            return
        yield piece
        count -= len(piece)


def send_descriptors(
    sock: socket.socket, data: bytes, descriptors: list[int], timeout: float = float("inf")
) -> None:
    """Send a few bytes with copies of open descriptors, and wait for room if there is none.

    A socket among the descriptors must stay open here until the peer has received it. macOS takes
    a socket that only a message refers to for garbage, and shuts that socket's reading end.
    """
    # `socket.send_fds` would drop the flags.
    packed = b"".join(map(_DESCRIPTOR.pack, descriptors))
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)]
    deadline = time.monotonic() + timeout
    while True:
        try:
            count = sock.sendmsg([data], rights, NO_SIGPIPE)
            break
        except OSError as error:
            if error.errno not in _NO_ROOM_FOR_DESCRIPTORS or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)
    if count < len(data):
        sock.sendall(data[count:], NO_SIGPIPE)


def receive_descriptors(sock: socket.socket, size: int, count: int) -> tuple[bytes, list[int]]:
    """Returns at most `size` bytes, and the at most `count` descriptors that came with them."""
    try:
        data, descriptors, flags, _ = socket.recv_fds(sock, size, count)
    except OSError as error:
        if error.errno not in (errno.EMSGSIZE, errno.EMFILE):
            raise
    else:
        if not flags & socket.MSG_CTRUNC:
            return data, descriptors
    # Linux drops the descriptors that it has no room for, and macOS fails the call.
    raise RuntimeError("a process of the run has too many open files: raise the limit by ulimit -n")
