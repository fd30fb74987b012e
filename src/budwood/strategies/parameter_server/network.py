"""What the sequencer, the other servers and the workers have in common."""

from __future__ import annotations

from contextlib import ExitStack, closing

from budwood.protocol.commands import Launch
from budwood.strategies.settings import ParameterServer
from budwood.transport.connections import Server, ServerConnection
from budwood.transport.sockets import Sockets, socket_name
from budwood.trial.job import Job, Link
from budwood.trial.session import Session


class ProcessSession(Session):
    def __init__(self, job: Job, launch: Launch, link: Link, sockets: Sockets) -> None:
        super().__init__(job, launch, link, sockets.host)
        assert isinstance(job.strategy, ParameterServer)
        self.strategy, self._sockets, self._exits = job.strategy, sockets, ExitStack()
        self._set_up()

    def _set_up(self) -> None:
        raise NotImplementedError

    def _name(self, server: int) -> str:
        return socket_name(self.launch.trial, self.launch.attempt, server)

    def _listen(self) -> Server:
        board = Server(self._sockets, self._name(self.launch.process_number))
        return self._exits.enter_context(closing(board))

    def _connect(self, first: int = 0) -> list[ServerConnection]:
        """To the servers from that one on."""
        assert self.launch.place is not None
        servers = list(enumerate(self.launch.place.hosts))[first:]
        lines = (ServerConnection(self._sockets, host, self._name(n)) for n, host in servers)
        return [self._exits.enter_context(closing(line)) for line in lines]

    def close(self) -> None:
        super().close()
        self._exits.close()
