"""Passing large messages between two processes of one host through memory that both have mapped.

The memory has no name, so no kill can leave it behind. Every message is still announced by a frame
on the socket, which keeps the messages in order, wakes the receiver and shows the sender's death.
"""

from __future__ import annotations

import mmap
import os
import socket
import struct
from typing import Any

from budwood.system.disk import anonymous_file
from budwood.system.sockets import NO_SIGPIPE, receive_descriptors, send_descriptors
from budwood.transport import array_pickling
from budwood.transport.framing import Bytes, ConnectionClosed

_BYTES_EACH_WAY = 1 << 25
"""Only the pages that a message has used take up memory. A larger message goes by the socket."""
_FEWEST_BYTES_TO_SHARE = 1 << 14
_ENVELOPE = struct.Struct("!QQQ")
"""Begins each frame: the number of shared messages that the sender has read, and the start and the
length of this message in the memory. With a length of 0, the message follows in the frame."""


class SharedArea:
    """One end's view of a connection's memory, of which each end writes one half.

    The sender puts each message behind the last, and starts over once the receiver has read all.
    """

    def __init__(self, descriptor: int | None, *, is_client: bool) -> None:
        """Without a descriptor, the area has no room, and so all messages go by the socket."""
        memory = memoryview(b"" if descriptor is None else mmap.mmap(descriptor, 0))
        middle = len(memory) // 2
        self._outgoing = memory[:middle] if is_client else memory[middle:]
        self._incoming = memory[middle:] if is_client else memory[:middle]
        self._used_bytes = 0
        self._sent_count = 0
        self._read_count = 0

    @classmethod
    def offer(cls, sock: socket.socket, *, is_on_this_host: bool) -> SharedArea:
        """The client begins a connection with one byte, which may bring the memory with it."""
        if not is_on_this_host:
            sock.sendall(b"!", NO_SIGPIPE)
            return cls(None, is_client=True)
        with anonymous_file() as file:
            file.truncate(2 * _BYTES_EACH_WAY)
            send_descriptors(sock, b"!", [file.fileno()])
            return cls(file.fileno(), is_client=True)

    @classmethod
    def accept(cls, sock: socket.socket) -> SharedArea:
        """Read the client's offer, once the socket is readable."""
        data, descriptors = receive_descriptors(sock, size=1, count=1)
        if not data:
            raise ConnectionClosed
        if not descriptors:
            return cls(None, is_client=False)
        try:
            return cls(descriptors[0], is_client=False)
        finally:
            os.close(descriptors[0])

    def encode(self, message: object) -> list[Bytes]:
        """Returns the pieces of the frame's body. They may be views of the message's arrays."""
        pieces = array_pickling.encode(message)
        length = sum(map(len, pieces))
        start = self._used_bytes
        if not _FEWEST_BYTES_TO_SHARE <= length <= len(self._outgoing) - start:
            return [_ENVELOPE.pack(self._read_count, 0, 0), *pieces]
        for piece in pieces:
            self._outgoing[self._used_bytes : self._used_bytes + len(piece)] = piece
            self._used_bytes += len(piece)
        self._sent_count += 1
        return [_ENVELOPE.pack(self._read_count, start, length)]

    def decode(self, body: bytearray) -> Any:
        """Returns the message of a frame. Its arrays are the receiver's own to keep."""
        read_by_peer, start, length = _ENVELOPE.unpack_from(body)
        if read_by_peer == self._sent_count:
            self._used_bytes = 0
        if length == 0:
            return array_pickling.decode(memoryview(body)[_ENVELOPE.size :])
        self._read_count += 1
        return array_pickling.decode(bytearray(self._incoming[start : start + length]))

    def close(self) -> None:
        """The memory is unmapped together with its last view."""
        self._outgoing = memoryview(b"")
        self._incoming = memoryview(b"")
