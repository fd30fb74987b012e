"""The connections of one process to the servers of its attempt.

The strategy reaches sockets and shared memory only through a `Network`, and starts no thread. So
a stand-in needs no more than `Server.wait`, `ClientConnection.send`, and the `send` and `receive`
of `ServerConnection`.
"""

from __future__ import annotations

from contextlib import ExitStack, closing

from budwood.protocol.commands import Launch
from budwood.strategies.parameter_server.pipeline import Pipeline
from budwood.transport.connections import Server, ServerConnection
from budwood.transport.sockets import Sockets, socket_name


class Network:
    """Opens the sockets of a server or a worker, and closes them all at the end of the attempt."""

    def __init__(self, launch: Launch, sockets: Sockets) -> None:
        self._launch = launch
        self._sockets = sockets
        self._opened = ExitStack()

    def listen(self) -> Server:
        server = Server(self._sockets, self._name_of(self._launch.process_number))
        return self._opened.enter_context(closing(server))

    def connect(self, first_server: int) -> list[Pipeline]:
        """Connect to this server, and to every server after it. Server 0 is the coordinator."""
        assert self._launch.place is not None
        hosts = self._launch.place.hosts
        pipelines = []
        for server in range(first_server, len(hosts)):
            connection = ServerConnection(self._sockets, hosts[server], self._name_of(server))
            pipelines.append(Pipeline(self._opened.enter_context(closing(connection))))
        return pipelines

    def close(self) -> None:
        self._opened.close()

    def _name_of(self, process_number: int) -> str:
        return socket_name(self._launch.trial, self._launch.attempt, process_number)
