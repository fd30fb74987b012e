"""Connections between the workers and the servers of one attempt, over private sockets."""

from __future__ import annotations

import os
import pickle
import select
import socket
import time
from collections import deque
from contextlib import suppress
from typing import Any

from budwood.parallel.mesh import HEADER, Broken, Frame, header, listen
from budwood.trial.job import TrialEnded

_QUIET = int(getattr(socket, "MSG_NOSIGNAL", 0))
_BUFFER = 1 << 22


def _framed(message: object) -> list[bytes]:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return [header(len(body)) + body] if len(body) < 1 << 16 else [header(len(body)), body]


class Line:
    """To a server. The attempt ends with any of those, so a broken line ends this process too."""

    def __init__(self, address: str) -> None:
        pause = 0.001
        while True:  # The server starts when this process does.
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.setblocking(True)
            if self._socket.connect_ex(address) == 0:
                break
            self._socket.close()
            time.sleep(pause := min(2 * pause, 0.05))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)

    def send(self, message: object) -> None:
        try:
            for data in _framed(message):
                self._socket.sendall(data, _QUIET)
        except OSError:
            raise TrialEnded from None

    def _read(self, count: int) -> bytes:
        data = b""
        with suppress(OSError):
            while len(data) < count and (
                more := self._socket.recv(count - len(data), socket.MSG_WAITALL)
            ):
                data += more
        if len(data) < count:
            raise TrialEnded
        return data

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(HEADER))))

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # A forked child may hold it too.
        self._socket.close()


class Caller:
    """A server's end of a line. It never blocks, so a stalled worker holds up nobody."""

    def __init__(self, sock: socket.socket, poller: select.poll) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self.socket, self._poller = sock, poller
        self._frame, self._unsent = Frame(), deque[memoryview]()
        poller.register(sock, select.POLLIN)

    def send(self, message: object) -> None:
        self._unsent += map(memoryview, _framed(message))
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                rest = self._unsent[0][self.socket.send(self._unsent[0], _QUIET) :]
                self._unsent.popleft()
                self._unsent.extendleft([rest] if rest else [])
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The next read tells that it has gone.
        self._poller.modify(self.socket, select.POLLIN | select.POLLOUT * bool(self._unsent))

    def read(self) -> list[Any]:
        if not self._frame.read(self.socket):
            return []
        frame, self._frame = self._frame, Frame()
        return [pickle.loads(frame.data)]


class Switchboard:
    def __init__(self, address: str) -> None:
        self._address, self._listener = address, listen(address)
        self._poller, self._callers = select.poll(), dict[int, Caller]()
        self._poller.register(self._listener, select.POLLIN)

    def wait(self, seconds: float) -> list[tuple[Caller, Any]]:
        """The messages that have come. None stands for a caller's hanging up."""
        heard: list[tuple[Caller, Any]] = []
        for descriptor, events in self._poller.poll(seconds * 1000):
            if (caller := self._callers.get(descriptor)) is None:
                sock = self._listener.accept()[0]
                self._callers[sock.fileno()] = Caller(sock, self._poller)
                continue
            if events & select.POLLOUT:
                caller.flush()
            try:
                heard += ((caller, message) for message in caller.read())
            except (Broken, OSError):
                self._poller.unregister(descriptor)
                self._callers.pop(descriptor).socket.close()
                heard.append((caller, None))
        return heard

    def close(self) -> None:
        for sock in (self._listener, *(caller.socket for caller in self._callers.values())):
            sock.close()
        with suppress(OSError):
            os.unlink(self._address)
