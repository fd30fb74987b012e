"""The virtual connections between the ranks of a group."""

from collections import defaultdict, deque

from budwood.transport.mesh import PeerLost
from simulator.worker.requests import WaitForPeers


class Network:
    """The messages between the processes of one attempt, each within one membership.

    `wake` is called with a process's number whenever that process may have something new to see.
    """

    def __init__(self, wake):
        self._wake = wake
        self._queues = defaultdict(deque)
        """The unread messages for each membership's number, sender and receiver."""
        self._members = set()
        self._left = set()
        """The pairs of a membership's number and a process that has closed its mesh."""
        self._gone = set()

    def join(self, process):
        self._members.add(process)

    def send(self, membership, sender, receiver, message):
        self._queues[membership, sender, receiver].append(message)
        self._wake(receiver)

    def unread(self, membership, sender, receiver):
        return self._queues[membership, sender, receiver]

    def has_left(self, membership, process):
        return process in self._gone or (membership, process) in self._left

    def leave(self, membership, process):
        self._left.add((membership, process))
        self._wake_all()

    def remove(self, process):
        """The process has ended, and so has left every membership."""
        self._gone.add(process)
        self._wake_all()

    def cut_off(self, process, rng):
        """The process dies in the act of sending, so only some peers get its last message."""
        for (_, sender, _), queue in self._queues.items():
            if sender == process and queue and rng.random() < 0.5:
                queue.pop()
        self.remove(process)

    def _wake_all(self):
        for process in sorted(self._members - self._gone):
            self._wake(process)


class VirtualConnector:
    """Stands in for `MeshConnector`."""

    def __init__(self, launch, network, suspender):
        self.host = launch.host
        self._process = launch.process_number
        self._network = network
        self._suspender = suspender

    def listen(self):
        self._network.join(self._process)

    def connect(self, membership, rank, timeout):
        mesh = VirtualMesh(membership, rank, self._network, self._suspender)
        try:
            mesh.exchange(dict.fromkeys(mesh.peers, b"greeting"), mesh.peers, timeout)
        except PeerLost:
            mesh.close()
            raise
        return mesh

    def close(self):
        self._network.remove(self._process)


class VirtualMesh:
    """Stands in for `Mesh`: one rank's connections to its peers, for one membership."""

    def __init__(self, membership, rank, network, suspender):
        self.peers = [peer for peer in range(len(membership.members)) if peer != rank]
        self._number = membership.number
        self._processes = membership.members
        self._own_process = membership.members[rank]
        self._network = network
        self._suspender = suspender

    def exchange(self, outgoing, senders, timeout):
        self._suspender.require_alive()
        for peer, message in outgoing.items():
            self._network.send(self._number, self._own_process, self._processes[peer], message)
        while missing := [peer for peer in senders if not self._unread_from(peer)]:
            if any(self._network.has_left(self._number, self._processes[peer]) for peer in missing):
                raise PeerLost
            if not self._suspender.request(WaitForPeers(timeout)):
                raise PeerLost(timeout)
        return {peer: bytearray(self._unread_from(peer).popleft()) for peer in senders}

    def send_in_pieces(self, peers, pieces, timeout):
        self.exchange(dict.fromkeys(peers, b"".join(pieces)), (), timeout)

    def close(self):
        self._network.leave(self._number, self._own_process)

    def _unread_from(self, peer):
        return self._network.unread(self._number, self._processes[peer], self._own_process)
