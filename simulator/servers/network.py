"""The virtual connections to the servers of one attempt."""

import math
from collections import deque

from budwood.errors import TrialEnded
from budwood.strategies.parameter_server.messages import LoopLeft
from budwood.strategies.parameter_server.pipeline import Pipeline
from budwood.transport import array_pickling
from budwood.transport.connections import Received
from simulator.worker.requests import WaitForPeers, Work

_CHANCE_OF_A_SLOW_SEND = 0.1
_CHANCE_THAT_A_MESSAGE_IS_OVERTAKEN = 0.3


class Switchboard:
    """Knows the connections between the processes of one attempt, and which processes are gone.

    `wake` is called with a process's number whenever that process may have something new to see.
    """

    def __init__(self, wake):
        self.wake = wake
        self.servers = {}
        """The servers that listen, by their process numbers."""
        self.gone = set()
        self.ends = []

    def remove(self, process):
        self.gone.add(process)
        self.servers.pop(process, None)
        for end in self.ends:
            if end.process == process:
                self.wake(end.peer.process)

    def cut_off(self, process, rng):
        """The process dies in the act of sending, so only some peers get its last message."""
        for end in self.ends:
            if end.process == process and end.peer.unread and rng.random() < 0.5:
                end.peer.unread.pop()
        self.remove(process)


class _End:
    """One end of a connection. As a server's end, it stands in for `ClientConnection`."""

    def __init__(self, process, switchboard, suspender):
        self.process = process
        self.peer = None
        self.unread = deque()
        self._switchboard = switchboard
        self._suspender = suspender
        switchboard.ends.append(self)

    @property
    def is_peer_gone(self):
        return self.peer.process in self._switchboard.gone

    def send(self, message):
        if self._suspender.is_killed:
            return  # This may be a finaliser, which must not raise.
        self.peer.unread.append(bytearray().join(array_pickling.encode(message)))
        self._switchboard.wake(self.peer.process)

    def read(self):
        return array_pickling.decode(self.unread.popleft())


class _ServerConnection:
    """Stands in for `ServerConnection`."""

    def __init__(self, end, suspender, rng):
        self._end = end
        self._suspender = suspender
        self._rng = rng

    def send(self, message):
        # A finaliser sends `LoopLeft`, and would swallow a kill that came meanwhile.
        may_wait = not isinstance(message, LoopLeft)
        if may_wait and self._rng.random() < _CHANCE_OF_A_SLOW_SEND:
            self._suspender.request(Work(self._rng.expovariate(20)))
        if self._end.is_peer_gone:
            raise TrialEnded
        self._end.send(message)

    def receive(self):
        while not self._end.unread:
            if self._end.is_peer_gone:
                raise TrialEnded
            self._suspender.request(WaitForPeers(math.inf))
        return self._end.read()


class _Server:
    """Stands in for `Server`. Only the messages of one client keep their order."""

    def __init__(self, process, switchboard, suspender, rng):
        self._process = process
        self._switchboard = switchboard
        self._suspender = suspender
        self._rng = rng
        self._clients = []

    def accept(self, peer):
        end = _End(self._process, self._switchboard, self._suspender)
        end.peer = peer
        self._clients.append(end)
        return end

    def wait(self, seconds):
        if not self._ready_clients():
            self._suspender.request(WaitForPeers(seconds))
        ready = self._ready_clients()
        self._rng.shuffle(ready)
        received = []
        for client in ready:
            if self._rng.random() < _CHANCE_THAT_A_MESSAGE_IS_OVERTAKEN:
                continue
            if client.unread:
                received.append(Received(client, client.read()))
            else:
                self._clients.remove(client)
                received.append(Received(client, None))
        return received

    def _ready_clients(self):
        return [client for client in self._clients if client.unread or client.is_peer_gone]


class VirtualNetwork:
    """Stands in for the `Network` of one process."""

    def __init__(self, launch, switchboard, suspender, rng):
        self._process = launch.process_number
        self._server_count = len(launch.place.hosts)
        self._switchboard = switchboard
        self._suspender = suspender
        self._rng = rng

    def listen(self):
        server = _Server(self._process, self._switchboard, self._suspender, self._rng)
        self._switchboard.servers[self._process] = server
        return server

    def connect(self, first_server):
        return [self._dial(server) for server in range(first_server, self._server_count)]

    def _dial(self, server):
        switchboard = self._switchboard
        while server not in switchboard.servers:
            self._suspender.request(Work(0.05))
        end = _End(self._process, switchboard, self._suspender)
        end.peer = switchboard.servers[server].accept(end)
        return Pipeline(_ServerConnection(end, self._suspender, self._rng))

    def close(self):
        self._switchboard.remove(self._process)
