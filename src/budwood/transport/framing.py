"""Marking where each message ends in a stream of bytes.

A *frame* is a header of eight bytes, which gives the length of the body, followed by that body.
The sender and the receiver agree on what the body holds: msgpack, a pickle or plain bytes.

There are three ways to receive frames, for three kinds of receiver:

- `receive_frame` blocks until one frame has come.
- `IncomingFrame` never blocks, and reads a large body straight into its final place.
- `FrameDecoder` is fed bytes that were read elsewhere, and suits many small messages.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from typing import Any

from budwood import limits
from budwood.system.sockets import DONT_WAIT, MOST_BYTES_PER_CALL

Bytes = bytes | bytearray | memoryview
"""A flat buffer, whose `len` is its size in bytes."""

HEADER_BYTES = 8


class ConnectionClosed(ConnectionError):
    """The other end closed the connection before a whole frame had come."""


class FrameTooLarge(RuntimeError):
    """A header announced a longer body than the receiver accepts."""


def encode_header(length: int) -> bytes:
    """Returns the header for a body of `length` bytes."""
    return length.to_bytes(HEADER_BYTES)


def decode_header(header: Bytes, max_bytes: int) -> int:
    """Returns the length of the body. Raises FrameTooLarge before anything is allocated for it."""
    length = int.from_bytes(header)
    if length > max_bytes:
        raise FrameTooLarge(
            f"a message of {length:,} bytes is over the limit of {max_bytes:,} for messages "
            "between processes"
        )
    return length


def frame(body: bytes) -> bytes:
    """Returns the frame for a small body, which is copied."""
    return len(body).to_bytes(HEADER_BYTES) + body


def frame_pieces(pieces: Sequence[Bytes]) -> list[Bytes]:
    """Returns the pieces of one frame whose body is made of `pieces`, without copying them."""
    return [encode_header(sum(map(len, pieces))), *pieces]


def receive_exactly(sock: socket.socket, size: int) -> bytes:
    """Wait for `size` bytes on a blocking socket."""
    data = b""
    while len(data) < size:
        chunk = sock.recv(size - len(data))
        if not chunk:
            raise ConnectionClosed
        data += chunk
    return data


def receive_frame(sock: socket.socket, max_bytes: int) -> bytes:
    """Wait for one small frame on a blocking socket, and return its body."""
    header = receive_exactly(sock, HEADER_BYTES)
    return receive_exactly(sock, decode_header(header, max_bytes))


class IncomingFrame:
    """One frame that is read without blocking, over as many calls as it takes.

    Nothing beyond the frame is read, because a file descriptor may follow it on the socket.
    """

    def __init__(self) -> None:
        self.body = bytearray(HEADER_BYTES)
        """The body, once `read` has returned True. The header is read into this at first."""
        self._has_header = False
        self._unfilled = memoryview(self.body)

    def read(self, sock: socket.socket) -> bool:
        """Read what has come so far. Returns whether the frame is complete."""
        while self._unfilled:
            try:
                count = sock.recv_into(self._unfilled[:MOST_BYTES_PER_CALL], 0, DONT_WAIT)
            except BlockingIOError:
                return False
            if count == 0:
                raise ConnectionClosed
            self._unfilled = self._unfilled[count:]
            if not self._unfilled and not self._has_header:
                self._has_header = True
                self.body = bytearray(decode_header(self.body, limits.MESSAGE_BYTES))
                self._unfilled = memoryview(self.body)
        return True


class FrameDecoder:
    """Cuts a stream of bytes into frames, and decodes the body of each."""

    def __init__(self, decode: Callable[[Bytes], Any]) -> None:
        self._decode = decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Take the next bytes of the stream. Returns the messages that they complete."""
        buffer = self._buffer
        if not buffer and len(data) == HEADER_BYTES + int.from_bytes(data[:HEADER_BYTES]):
            # Most reads bring exactly one frame, which need not go through the buffer.
            return [self._decode(data[HEADER_BYTES:])]
        buffer += data
        messages = []
        while len(buffer) >= HEADER_BYTES:
            end = HEADER_BYTES + decode_header(buffer[:HEADER_BYTES], limits.MESSAGE_BYTES)
            if len(buffer) < end:
                break
            messages.append(self._decode(buffer[HEADER_BYTES:end]))
            del buffer[:end]
        return messages
