"""Sending to a socket that may not take everything at once."""

from __future__ import annotations

import select
import socket
from collections import deque
from collections.abc import Iterable
from itertools import islice

from budwood.system.sockets import send_pieces
from budwood.transport.framing import Bytes

_MAX_PIECES_PER_CALL = 512
"""The kernel refuses a call with more than 1,024 pieces."""


class SendQueue:
    """The bytes that are still to go out on one socket.

    The queue refers to the buffers that it is given, and does not copy them. A caller that is
    about to change a buffer calls `copy_unsent` first.
    """

    def __init__(self, sock: socket.socket, *, blocks: bool = False) -> None:
        """This sets the socket's mode, as macOS has no flag that keeps one send from blocking."""
        sock.setblocking(blocks)
        self._socket = sock
        self._unsent: deque[Bytes] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._unsent

    @property
    def poll_events(self) -> int:
        """The events to poll the socket for: input always, and room while bytes are unsent."""
        return select.POLLIN | select.POLLOUT if self._unsent else select.POLLIN

    def add(self, pieces: Iterable[Bytes]) -> None:
        self._unsent.extend(pieces)

    def flush(self) -> bool:
        """Send as much as the socket takes. Returns whether everything has gone.

        A queue that `blocks` waits until everything has gone. If the connection is broken, this
        empties the queue and raises OSError.
        """
        unsent = self._unsent
        try:
            while unsent:
                count = send_pieces(self._socket, islice(unsent, _MAX_PIECES_PER_CALL))
                while unsent and count >= len(unsent[0]):
                    count -= len(unsent.popleft())
                if count:
                    unsent[0] = memoryview(unsent[0])[count:]
        except BlockingIOError:
            return False
        except OSError:
            unsent.clear()
            raise
        return True

    def copy_unsent(self) -> None:
        """Replace the unsent buffers with copies, so that their owners may change them."""
        self._unsent = deque(map(bytes, self._unsent))
