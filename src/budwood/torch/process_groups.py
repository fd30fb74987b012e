"""All-reduce through gloo or NCCL, with each bucket sent once the backward pass has filled it.

A process group lasts for one membership. Its ranks find each other through the mesh, so no store
listens anywhere.
"""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from budwood.torch.reducers import Reducer
from budwood.transport.communicator import GroupCommunicator
from budwood.transport.mesh import PeerLost

_TIMEOUT = timedelta(days=1)
"""The mesh finds a hung rank, and its death ends the wait."""
_MOST_FAILED_CONNECTS = 3
_LOOK_AT_THE_MESH_EVERY = 0.01


class _MeshStore(dist.Store):  # type: ignore[misc]
    def __init__(self, team: GroupCommunicator) -> None:
        super().__init__()
        self._mesh = team.mesh
        self._patience = team.patience
        self._values: dict[str, bytes] = {}
        self._speaking = set(team.mesh.peers)

    def _say(self, message: object) -> None:
        mesh = self._mesh
        mesh.exchange(dict.fromkeys(mesh.peers, pickle.dumps(message)), (), self._patience)

    def _listen(self) -> None:
        mesh = self._mesh
        patience = self._patience
        peer = mesh.wait_for_sender(self._speaking, patience)
        if (message := pickle.loads(mesh.exchange({}, [peer], patience)[peer])) is None:
            self._speaking.remove(peer)
        else:
            self._values.update(message)

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else bytes(value)
        self._say({key: self._values[key]})

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        while not self.check(keys):
            self._listen()

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def finish(self) -> None:
        """Leave the mesh with nothing unread."""
        self._say(None)
        while self._speaking:
            self._listen()


@contextmanager
def _may_break() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLost from error


class Gloo(Reducer):
    bucket_bytes = 1 << 22
    """Only a model of several buckets has anything to overlap."""

    def __init__(
        self, team: GroupCommunicator, parameters: list[Any], sparse: frozenset[int]
    ) -> None:
        super().__init__(team, parameters, sparse)
        self._device = self._where()
        kind = type(self)
        if kind not in team.mesh.cache:
            store = _MeshStore(team)
            held = team.mesh.cache[kind] = [store]
            team.mesh.on_close.append(partial(self._let_go, held))
            try:
                held.append(self._connect(store))
            except RuntimeError as error:
                team.failed_connects += 1
                if not team.on_one_host and team.failed_connects < _MOST_FAILED_CONNECTS:
                    raise PeerLost from error  # A new membership forms only once an outage is over.
                team.gather("connecting", None)  # If a peer is the cause, this says so.
                raise
            team.failed_connects = 0
            store.finish()
        self._held = team.mesh.cache[kind]
        self._sent: list[tuple[Any, Any]] = []
        self._hooks: list[Any] = []
        self._finished: set[int] = set()
        self._scale, self._stale = 0.0, False

    def _where(self) -> Any:
        return torch.device("cpu")

    def _connect(self, store: _MeshStore) -> Any:
        connect = partial(dist.ProcessGroupGloo, store, self.team.rank, self.team.size, _TIMEOUT)
        if self._sees_deaths:
            return connect()
        # gloo would wait for a host that is cut off until its timeout, and cannot be interrupted.
        group: Future[Any] = Future()

        def work() -> None:
            try:
                group.set_result(connect())
            except Exception as error:
                group.set_exception(error)

        threading.Thread(target=work, name="budwood-gloo", daemon=True).start()
        while not wait([group], _LOOK_AT_THE_MESH_EVERY).done:
            self.team.mesh.require_peers_alive()
        return group.result()

    def _let_go(self, held: list[Any]) -> None:
        """That waits for what is under way, which may be waiting for a hung rank."""
        threading.Thread(target=held.clear, daemon=True).start()

    def overlap(self, scale: float) -> None:
        self._scale = scale
        for index, parameter in enumerate(self.parameters) if len(self.buckets) > 1 else ():
            hook = partial(self._on_gradient, index)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def _on_gradient(self, index: int, parameter: Any) -> None:
        # With reentrant activation checkpoints, a gradient may grow after it has been sent.
        self._stale |= index in self._finished
        self._finished.add(index)
        while (count := len(self._sent)) < len(self.buckets):
            if not self._finished.issuperset(self.buckets[count].places):
                break
            with _may_break():
                self._send_next()

    def end_overlap(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._finished.clear()

    def _send_next(self) -> None:
        bucket = self.buckets[len(self._sent)]
        # New each time, as the last result may yet be needed by a peer that missed it.
        flat = torch.empty(bucket.size, dtype=bucket.dtype, device=self._device)
        self.fill(bucket.views(flat))
        self._sent.append((flat, self._held[1].allreduce([flat.mul_(self._scale)])))

    def _send(self, scale: float) -> bool:
        self._scale, stale, self._stale = scale, self._stale, False
        with _may_break():
            while len(self._sent) < len(self.buckets):
                self._send_next()
        return stale

    @property
    def _sees_deaths(self) -> bool:
        """A host that is lost closes no connection, and only the mesh hears of it."""
        return self.team.on_one_host

    def _sum(self, shares: list[float], scale: float, redo: bool) -> dict[int, Any]:
        while not (self._sees_deaths or all(work.is_completed() for _, work in self._sent)):
            self.team.mesh.require_peers_alive()
        with _may_break():
            for _, work in self._sent:
                work.wait()
        if redo:
            self._sent = []
            self._send(self._scale)
            return self._sum(shares, scale, False)
        sent, self._sent, result = self._sent, [], dict[int, Any]()
        for bucket, (flat, _) in zip(self.buckets, sent, strict=True):
            result |= bucket.views(flat if scale == 1 else flat.mul_(scale))
        return result


class Nccl(Gloo):
    bucket_bytes = 1 << 24

    def _where(self) -> Any:
        return self.parameters[0].device

    def _connect(self, store: _MeshStore) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        # By default, its watchdog would end this process too when a peer dies.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        group = dist.ProcessGroupNCCL(store, self.team.rank, self.team.size, options)
        group.allreduce([torch.zeros(1, device=self._device)]).wait()  # It connects at first use.
        return group

    def _let_go(self, held: list[Any]) -> None:
        for group in held[1:]:
            group.abort()  # Its kernels would wait for a dead peer for ever.
        held.clear()

    @property
    def _sees_deaths(self) -> bool:
        return False  # Its wait() also returns before the sum is there.
