"""The store through which the ranks of a torch process group find each other."""

from __future__ import annotations

import pickle
from typing import Any

import torch.distributed as dist

from budwood.transport.communicator import GroupCommunicator


class MeshStore(dist.Store):  # type: ignore[misc]
    """Sends each value to all peers through the mesh, so that no server has to listen anywhere.

    A message is a dict of new values, or None if the sender will set no more values.
    """

    def __init__(self, communicator: GroupCommunicator) -> None:
        super().__init__()
        self._mesh = communicator.mesh
        self._patience = communicator.patience
        self._values: dict[str, bytes] = {}
        self._unfinished_peers = set(self._mesh.peers)

    # The methods that torch calls.

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else bytes(value)
        self._send_to_all({key: self._values[key]})

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        while not self.check(keys):
            self._receive_one()

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    # The messages.

    def finish(self) -> None:
        """Read all that the peers have sent, so that the mesh is free for other messages."""
        self._send_to_all(None)
        while self._unfinished_peers:
            self._receive_one()

    def _send_to_all(self, values: dict[str, bytes] | None) -> None:
        outgoing = dict.fromkeys(self._mesh.peers, pickle.dumps(values))
        self._mesh.exchange(outgoing, (), self._patience)

    def _receive_one(self) -> None:
        peer = self._mesh.wait_for_sender(self._unfinished_peers, self._patience)
        values = pickle.loads(self._mesh.exchange({}, [peer], self._patience)[peer])
        if values is None:
            self._unfinished_peers.remove(peer)
        else:
            self._values.update(values)
