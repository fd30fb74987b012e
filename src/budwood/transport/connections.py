"""Connections between the workers and the servers of one attempt, wherever they are."""

from __future__ import annotations

import pickle
import select
import socket
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any

from budwood.errors import TrialEnded
from budwood.transport.mesh import HEADER, Frame, PeerLost, header, wait
from budwood.transport.sockets import Sockets

_QUIET = int(getattr(socket, "MSG_NOSIGNAL", 0))
_BUFFER = 1 << 22
_LARGE = 1 << 14
_MOST_PIECES = 512
_PADDING = memoryview(bytes(HEADER))


def _framed(message: object) -> list[memoryview]:
    """Large arrays follow the pickle as they are, which saves a copy at each end."""
    large: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if is_large := (raw := buffer.raw()).nbytes >= _LARGE:
            large.append(raw)
        return not is_large

    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=is_in_band)
    pieces = [memoryview(body), *large]
    table = b"".join(map(header, [len(pieces), *map(len, pieces)]))
    padded = [own for piece in pieces for own in (piece, _PADDING[: -len(piece) % HEADER]) if own]
    return [memoryview(header(len(table) + sum(map(len, padded))) + table), *padded]


def _unframed(frame: bytearray) -> Any:
    data = memoryview(frame)
    at, pieces = HEADER * (1 + int.from_bytes(data[:HEADER])), []
    for entry in range(HEADER, at, HEADER):
        length = int.from_bytes(data[entry : entry + HEADER])
        pieces.append(data[at : at + length])
        at += length + -length % HEADER
    return pickle.loads(pieces[0], buffers=pieces[1:])


def _send_some(sock: socket.socket, unsent: deque[memoryview]) -> None:
    sent = sock.sendmsg(islice(unsent, _MOST_PIECES), (), _QUIET)
    while sent and sent >= len(unsent[0]):
        sent -= len(unsent.popleft())
    if sent:
        unsent[0] = unsent[0][sent:]


class ServerConnection:
    """To a server. The attempt ends with any of those, so a broken line ends this process too."""

    def __init__(self, sockets: Sockets, host: str, name: str) -> None:
        self._is_cut_short, pause = False, 0.001
        while True:  # The server starts when this process does.
            with suppress(OSError):
                self._socket = sockets.dial(host, name)
                break
            time.sleep(pause := min(2 * pause, 0.05))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    def send(self, message: object) -> None:
        if self._is_cut_short:
            raise TrialEnded
        try:
            self._is_cut_short = True  # It stays so if a signal ends the trial in mid-message.
            unsent = deque(_framed(message))
            while unsent:
                _send_some(self._socket, unsent)
            self._is_cut_short = False
        except OSError:
            raise TrialEnded from None

    def receive(self) -> Any:
        frame = Frame()
        try:
            while wait(self._poller) and not frame.read(self._socket):
                pass
        except (PeerLost, OSError):
            raise TrialEnded from None
        return _unframed(frame.data)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # A forked child may hold it too.
        self._socket.close()


class ClientConnection:
    """A server's end of a line. It never blocks, so a stalled worker holds up nobody."""

    def __init__(self, sock: socket.socket, poller: select.poll) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self.socket, self._poller = sock, poller
        self._frame, self._unsent = Frame(), deque[memoryview]()
        poller.register(sock, select.POLLIN)

    def send(self, message: object) -> None:
        self._unsent += _framed(message)
        self.flush()
        # What is left may be part of the model, which will have changed by the time that it goes.
        self._unsent = deque(memoryview(bytes(piece)) for piece in self._unsent)

    def flush(self) -> None:
        try:
            while self._unsent:
                _send_some(self.socket, self._unsent)
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The next read tells that it has gone.
        self._poller.modify(self.socket, select.POLLIN | select.POLLOUT * bool(self._unsent))

    def read(self) -> list[Any]:
        if not self._frame.read(self.socket):
            return []
        frame, self._frame = self._frame, Frame()
        return [_unframed(frame.data)]


class Server:
    def __init__(self, sockets: Sockets, name: str) -> None:
        self._sockets, self._name, self._listener = sockets, name, sockets.listen(name)
        self._poller, self._callers = select.poll(), dict[int, ClientConnection]()
        self._poller.register(self._listener, select.POLLIN)

    def wait(self, seconds: float) -> list[tuple[ClientConnection, Any]]:
        """The messages that have come. None stands for a caller's hanging up."""
        heard: list[tuple[ClientConnection, Any]] = []
        for descriptor, events in wait(self._poller, seconds):
            if (caller := self._callers.get(descriptor)) is None:
                sock = self._listener.accept()[0]
                self._callers[sock.fileno()] = ClientConnection(sock, self._poller)
                continue
            if events & select.POLLOUT:
                caller.flush()
            try:
                heard += ((caller, message) for message in caller.read())
            except (PeerLost, OSError):
                self._poller.unregister(descriptor)
                self._callers.pop(descriptor).socket.close()
                heard.append((caller, None))
        return heard

    def close(self) -> None:
        for sock in (self._listener, *(caller.socket for caller in self._callers.values())):
            sock.close()
        self._sockets.remove(self._name)
