"""All-reduce through gloo or NCCL, with each bucket sent once the backward pass has filled it."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from budwood.torch.reducers.base import Reducer, TensorsByParameter
from budwood.torch.reducers.mesh_store import MeshStore
from budwood.transport.communicator import GroupCommunicator
from budwood.transport.mesh import PeerLost

_TIMEOUT = timedelta(days=1)
"""torch's own timeout is not needed: the mesh finds a hung rank, and its death ends the wait."""
_MOST_FAILED_CONNECTS = 3
_SECONDS_BETWEEN_PEER_CHECKS = 0.01


@dataclass
class _Connection:
    """A process group and its store. All reducers of one class share it for one membership."""

    store: MeshStore | None
    group: Any = None

    def release(self) -> None:
        """Drop the only references to the group and the store, so that torch destroys them."""
        self.group = None
        self.store = None


class _SentBucket(NamedTuple):
    """A bucket whose all-reduce has begun."""

    flat: Any
    """The tensor that is summed in place."""
    work: Any
    """torch's handle for the all-reduce."""


@contextmanager
def _errors_as_peer_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLost from error


class ProcessGroupReducer(Reducer):
    """Sums the buckets with a torch process group, which a subclass makes."""

    def __init__(
        self, communicator: GroupCommunicator, parameters: list[Any], sparse: frozenset[int]
    ) -> None:
        super().__init__(communicator, parameters, sparse)
        self._device = self._device_of_buckets()
        self._connection: _Connection = communicator.mesh.cache.get(type(self)) or self._connect()
        self._prescale = 0.0
        self._sent: list[_SentBucket] = []
        self._hooks: list[Any] = []
        self._finished_parameters: set[int] = set()
        """The indexes of the parameters that the current backward pass has given a gradient."""
        self._has_sent_too_early = False

    # What differs between gloo and NCCL.

    def _device_of_buckets(self) -> Any:
        raise NotImplementedError

    def _make_group(self, store: MeshStore) -> Any:
        raise NotImplementedError

    def _disconnect(self, connection: _Connection) -> None:
        raise NotImplementedError

    @property
    def _may_block_on_group(self) -> bool:
        """A wait for the group ends if a peer is lost, so the mesh need not be watched."""
        raise NotImplementedError

    # Connecting.

    def _connect(self) -> _Connection:
        communicator = self._communicator
        store = MeshStore(communicator)
        connection = _Connection(store)
        communicator.mesh.cache[type(self)] = connection
        communicator.mesh.on_close.append(partial(self._disconnect, connection))
        try:
            connection.group = self._make_group(store)
        except RuntimeError as error:
            communicator.failed_connects += 1
            may_be_an_outage = not communicator.on_one_host
            if may_be_an_outage and communicator.failed_connects < _MOST_FAILED_CONNECTS:
                # Try again in a new membership, which forms only once the outage is over.
                raise PeerLost from error
            # If a lost peer has caused the error, this raises `PeerLost` in its place.
            communicator.gather("connecting", None)
            raise
        communicator.failed_connects = 0
        store.finish()
        return connection

    # Sending during the backward pass.

    def begin_overlap(self, prescale: float) -> None:
        self._prescale = prescale
        if len(self._buckets) <= 1:
            return  # The only bucket is not full before the backward pass is over.
        for index, parameter in enumerate(self.parameters):
            hook = partial(self._on_gradient, index)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def _on_gradient(self, index: int, parameter: Any) -> None:
        # With reentrant activation checkpoints, a gradient may grow after it has been sent.
        if index in self._finished_parameters:
            self._has_sent_too_early = True
        self._finished_parameters.add(index)
        # All ranks must send the buckets in the same order.
        while len(self._sent) < len(self._buckets):
            next_bucket = self._buckets[len(self._sent)]
            if not self._finished_parameters.issuperset(next_bucket.places):
                break
            with _errors_as_peer_lost():
                self._send_next_bucket()

    def end_overlap(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._finished_parameters.clear()

    def _send_next_bucket(self) -> None:
        bucket = self._buckets[len(self._sent)]
        # The tensor is new each time, since a peer that has missed the last result may yet need it.
        flat = torch.empty(bucket.size, dtype=bucket.dtype, device=self._device)
        self._copy_gradients_into(bucket.views(flat))
        flat.mul_(self._prescale)
        self._sent.append(_SentBucket(flat, self._connection.group.allreduce([flat])))

    # Summing after the backward pass.

    def _send_buckets(self, prescale: float) -> bool:
        must_resend = self._has_sent_too_early
        self._has_sent_too_early = False
        self._prescale = prescale
        self._send_remaining_buckets()
        return must_resend

    def _send_remaining_buckets(self) -> None:
        with _errors_as_peer_lost():
            while len(self._sent) < len(self._buckets):
                self._send_next_bucket()

    def _sum_buckets(
        self, factors: list[float], postscale: float, must_resend: bool
    ) -> TensorsByParameter:
        flat_sums = self._wait_for_sums()
        if must_resend:
            flat_sums.clear()
            self._send_remaining_buckets()
            flat_sums = self._wait_for_sums()
        sums: TensorsByParameter = {}
        for bucket, flat in zip(self._buckets, flat_sums, strict=True):
            if postscale != 1:
                flat.mul_(postscale)
            sums |= bucket.views(flat)
        return sums

    def _wait_for_sums(self) -> list[Any]:
        """Returns the flat sum of each bucket. Afterwards, all buckets count as unsent."""
        if not self._may_block_on_group:
            while not all(sent.work.is_completed() for sent in self._sent):
                self._communicator.mesh.require_peers_alive()
        with _errors_as_peer_lost():
            for sent in self._sent:
                sent.work.wait()
        flat_sums = [sent.flat for sent in self._sent]
        self._sent = []
        return flat_sums


class GlooReducer(ProcessGroupReducer):
    """Sums the buckets on the CPU, with gloo."""

    bucket_bytes = 1 << 22
    """The buckets are small, since only a model of several buckets has anything to overlap."""

    def _device_of_buckets(self) -> Any:
        return torch.device("cpu")

    @property
    def _may_block_on_group(self) -> bool:
        # A host that is lost closes none of gloo's connections, and only the mesh hears of it.
        return self._communicator.on_one_host

    def _make_group(self, store: MeshStore) -> Any:
        communicator = self._communicator
        make = partial(dist.ProcessGroupGloo, store, communicator.rank, communicator.size, _TIMEOUT)
        # gloo would wait until its timeout for a peer that is lost before it has connected, even on
        # one host. That wait cannot be interrupted.
        group: Future[Any] = Future()

        def make_in_background() -> None:
            try:
                group.set_result(make())
            except Exception as error:
                group.set_exception(error)

        threading.Thread(target=make_in_background, name="budwood-gloo", daemon=True).start()
        while not wait([group], _SECONDS_BETWEEN_PEER_CHECKS).done:
            communicator.mesh.require_peers_alive()
        return group.result()

    def _disconnect(self, connection: _Connection) -> None:
        # Destroying a group waits for its all-reduces, which may be waiting for a hung rank.
        threading.Thread(target=connection.release, daemon=True).start()


class NcclReducer(ProcessGroupReducer):
    """Sums the buckets on the GPUs, with NCCL."""

    bucket_bytes = 1 << 24

    def _device_of_buckets(self) -> Any:
        return self.parameters[0].device

    @property
    def _may_block_on_group(self) -> bool:
        # NCCL does not notice a lost peer, and its `wait` returns before the sum is there.
        return False

    def _make_group(self, store: MeshStore) -> Any:
        communicator = self._communicator
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        # By default, NCCL's watchdog would end this process too when a peer dies.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        group = dist.ProcessGroupNCCL(store, communicator.rank, communicator.size, options)
        # The group connects at its first use, which must come while the store has the mesh.
        group.allreduce([torch.zeros(1, device=self._device)]).wait()
        return group

    def _disconnect(self, connection: _Connection) -> None:
        if connection.group is not None:
            connection.group.abort()  # The group's kernels would wait for a dead peer for ever.
        connection.release()
