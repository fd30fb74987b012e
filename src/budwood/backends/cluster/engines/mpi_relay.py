"""What every MPI rank but the first does: run its host's relay whenever rank 0 asks for that."""

from __future__ import annotations

import signal
import time
from enum import IntEnum
from typing import NamedTuple, NoReturn

from budwood.backends.cluster.engines.base import AgentData
from budwood.backends.cluster.engines.local_engine import LocalEngine
from budwood.backends.cluster.engines.mpi_transport import Backoff, MpiMessage, MpiTransport
from budwood.system import processes

DRIVER_RANK = 0
AGENT_NUMBERS = 8000
"""The numbers of a host's agents wrap around here, which keeps every tag within MPI's range."""
SLEEP_WITH_AGENT = 0.01
"""The longest sleep between two polls of MPI while a run is under way."""
SLEEP_WITHOUT_AGENT = 0.05
_THIS_HOST = ""


class MessageKind(IntEnum):
    """The kinds of message between rank 0 and another rank."""

    START = 0
    """Rank 0 asks for a new agent, in the place of any old agent."""
    DATA = 1
    """The message holds bytes for the agent, or from it."""
    STOP = 2
    """Rank 0 asks to stop the agent. Or the other rank says that the agent is gone, and why."""
    QUIT = 3
    """Rank 0 is about to exit."""


_KINDS = tuple(MessageKind)


class Tag(NamedTuple):
    """The contents of a message's MPI tag."""

    agent_number: int
    """The agents of a host are numbered, so that the late bytes of an old agent are told apart."""
    kind: MessageKind

    def encode(self) -> int:
        return self.agent_number * len(_KINDS) + self.kind

    @classmethod
    def decode(cls, tag: int) -> Tag:
        agent_number, kind = divmod(tag, len(_KINDS))
        return cls(agent_number, _KINDS[kind])


class RelayRank:
    """Carries bytes between rank 0 and the agent on this host, for one run after another."""

    def __init__(self, transport: MpiTransport) -> None:
        self._transport = transport
        self._local_engine = LocalEngine()
        self._backoff = Backoff(SLEEP_WITH_AGENT)
        self._agent_number: int | None = None

    def serve(self) -> NoReturn:
        """Serve until rank 0 exits, and then raise SystemExit."""
        # After a signal for the whole job, this rank is still needed for the trials' last saves.
        processes.ignore_signals(signal.SIGTERM, signal.SIGINT)
        while True:
            for message in self._transport.receive():
                self._backoff.reset()
                self._handle(message)
            if self._transport.advance_sends():
                self._backoff.reset()
            if self._agent_number is None:
                time.sleep(SLEEP_WITHOUT_AGENT)
            elif self._transport.has_unsent(DRIVER_RANK):
                time.sleep(self._backoff.pause)  # Reading on would only pile bytes up here.
            else:
                self._forward_from_agent(self._agent_number)

    def _handle(self, message: MpiMessage) -> None:
        tag = Tag.decode(message.tag)
        if tag.kind is MessageKind.DATA:
            self._local_engine.send(_THIS_HOST, message.data)
            return
        # START, STOP and QUIT all begin by stopping the agent, and STOP asks for nothing more.
        self._local_engine.disconnect(_THIS_HOST)
        self._agent_number = None
        if tag.kind is MessageKind.START:
            self._start_agent(tag.agent_number)
        elif tag.kind is MessageKind.QUIT:
            raise SystemExit(0)

    def _start_agent(self, agent_number: int) -> None:
        self._agent_number = agent_number
        try:
            self._local_engine.connect(_THIS_HOST)
        except OSError as error:
            self._send(Tag(agent_number, MessageKind.STOP), str(error).encode())

    def _forward_from_agent(self, agent_number: int) -> None:
        for arrival in self._local_engine.wait(self._backoff.pause):
            self._backoff.reset()
            if isinstance(arrival, AgentData):
                self._send(Tag(agent_number, MessageKind.DATA), arrival.data)
            else:
                self._send(Tag(agent_number, MessageKind.STOP), arrival.reason.encode())
                self._local_engine.disconnect(_THIS_HOST)

    def _send(self, tag: Tag, data: bytes) -> None:
        self._transport.send(DRIVER_RANK, tag.encode(), data)
