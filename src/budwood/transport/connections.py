"""Connections between the workers and the parameter servers of one attempt.

A `Server` listens, and holds a `ClientConnection` for each process that has connected. That
process holds a `ServerConnection`. Each message is a pickled object in one frame, or on one host
in a `SharedArea`. Only processes of the run can connect: see `sockets`.
"""

from __future__ import annotations

import select
import socket
import time
from contextlib import suppress
from typing import Any, NamedTuple

from budwood.errors import TrialEnded
from budwood.system.sockets import widen_send_buffer
from budwood.transport.framing import IncomingFrame, frame_pieces
from budwood.transport.polling import spin_then_poll
from budwood.transport.send_queue import SendQueue
from budwood.transport.shared_area import SharedArea
from budwood.transport.sockets import Sockets

_SEND_BUFFER_BYTES = 1 << 22
_FIRST_RETRY_SECONDS = 0.002
_LONGEST_RETRY_SECONDS = 0.05


def _dial_until_listening(sockets: Sockets, host: str, name: str) -> socket.socket:
    """Connect to a server, which starts together with this process and may not listen yet."""
    pause = _FIRST_RETRY_SECONDS
    while True:
        with suppress(OSError):
            return sockets.dial(host, name)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_RETRY_SECONDS)


class ServerConnection:
    """A client's blocking connection to one server.

    An attempt ends when any of its servers does, so a broken connection raises `TrialEnded`.
    """

    def __init__(self, sockets: Sockets, host: str, name: str) -> None:
        self._socket = _dial_until_listening(sockets, host, name)
        widen_send_buffer(self._socket, _SEND_BUFFER_BYTES)
        try:
            self._area = SharedArea.offer(self._socket, is_on_this_host=host == sockets.host)
        except ConnectionError:
            raise TrialEnded from None
        self._send_queue = SendQueue(self._socket, blocks=True)
        self._is_mid_message = False
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    def send(self, message: object) -> None:
        # If a signal ended the trial in the middle of a message, nothing can follow that message.
        if self._is_mid_message:
            raise TrialEnded
        self._is_mid_message = True
        try:
            self._send_queue.add(frame_pieces(self._area.encode(message)))
            self._send_queue.flush()
        except OSError:
            raise TrialEnded from None
        self._is_mid_message = False

    def receive(self) -> Any:
        """Wait for the server's next message."""
        frame = IncomingFrame()
        try:
            while not frame.read(self._socket):
                spin_then_poll(self._poller)
        except OSError:
            raise TrialEnded from None
        return self._area.decode(frame.body)

    def close(self) -> None:
        # Closing alone would not end the connection if a forked child holds the socket too.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._area.close()


class ClientConnection:
    """A server's connection to one client. It never blocks, so no client can hold up another."""

    def __init__(self, sock: socket.socket, poller: select.poll) -> None:
        sock.setblocking(False)
        widen_send_buffer(sock, _SEND_BUFFER_BYTES)
        self.socket = sock
        self._area: SharedArea | None = None
        """This is None until the client's first byte has come."""
        self._frame = IncomingFrame()
        self._send_queue = SendQueue(sock)
        self._poller = poller
        poller.register(sock, select.POLLIN)

    def send(self, message: object) -> None:
        """Send as much of the message as the socket takes. `Server.wait` sends the rest."""
        assert self._area is not None
        self._send_queue.add(frame_pieces(self._area.encode(message)))
        self.flush()
        if not self._send_queue.is_empty:
            # The rest may be part of the model, which will have changed by the time it is sent.
            self._send_queue.copy_unsent()

    def flush(self) -> None:
        with suppress(OSError):  # The next read finds that the client has gone.
            self._send_queue.flush()
        self._poller.modify(self.socket, self._send_queue.poll_events)

    def read(self) -> list[Any]:
        """Returns the next message if all of it has come. Raises OSError if the client is gone."""
        if self._area is None:
            self._area = SharedArea.accept(self.socket)
        if not self._frame.read(self.socket):
            return []
        body = self._frame.body
        self._frame = IncomingFrame()
        return [self._area.decode(body)]

    def close(self) -> None:
        self.socket.close()
        if self._area is not None:
            self._area.close()


class Received(NamedTuple):
    """A message from a client. The message is None if the client has disconnected."""

    client: ClientConnection
    message: Any


class Server:
    """A listening socket, with the connections of all the clients that have come to it."""

    def __init__(self, sockets: Sockets, name: str) -> None:
        self._sockets = sockets
        self._name = name
        self._listener = sockets.listen(name)
        self._clients_by_descriptor: dict[int, ClientConnection] = {}
        self._poller = select.poll()
        self._poller.register(self._listener, select.POLLIN)

    def wait(self, seconds: float) -> list[Received]:
        """Wait at most `seconds` for any socket to be ready. Returns the messages that came."""
        received = []
        for descriptor, events in spin_then_poll(self._poller, seconds):
            client = self._clients_by_descriptor.get(descriptor)
            if client is None:
                self._accept()
                continue
            if events & select.POLLOUT:
                client.flush()
            try:
                for message in client.read():
                    received.append(Received(client, message))
            except OSError:
                self._drop(descriptor)
                received.append(Received(client, None))
        return received

    def _accept(self) -> None:
        sock, _ = self._listener.accept()
        self._clients_by_descriptor[sock.fileno()] = ClientConnection(sock, self._poller)

    def _drop(self, descriptor: int) -> None:
        self._poller.unregister(descriptor)
        self._clients_by_descriptor.pop(descriptor).close()

    def close(self) -> None:
        self._listener.close()
        for client in self._clients_by_descriptor.values():
            client.close()
        self._sockets.remove(self._name)
