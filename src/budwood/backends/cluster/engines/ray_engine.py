"""Ray as the engine.

A relay is an actor that takes no resources. A call of an actor costs the driver tens of times
as much as a message on a socket, so the driver connects to each relay directly where it can.
Where it cannot, the calls carry the bytes.
"""

from __future__ import annotations

import logging
import os
import signal
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from budwood.backends.cluster.engines import direct_connection
from budwood.backends.cluster.engines.base import Arrival, Engine, HostSpec
from budwood.backends.cluster.engines.ray_calls import CompletionQueue, RelayClient
from budwood.backends.cluster.engines.ray_nodes import RayNodes
from budwood.backends.cluster.engines.rpc_relay import RpcRelay
from budwood.backends.cluster.engines.socket_streams import SocketStreams
from budwood.errors import BudwoodError
from budwood.protocol.hosts import Demand
from budwood.system import open_files

_MAX_CONCURRENT_CALLS = 8
"""Two calls are under way, and each call whose connection broke may still occupy a thread."""
_SECONDS_TO_STOP = 2
_SECRET_BYTES = 32
_DIALING_THREADS = 32
_FILES_PER_HOST = 3
"""A host takes the direct connection, and Ray's own connections to its relay and its raylet."""
_OTHER_FILES = 512
_NO_CLUSTER = (
    'backend="ray" found no cluster. Start one with `ray start --head` and set RAY_ADDRESS=auto, '
    "or set RAY_ADDRESS to the address of one, or call ray.init() before the run"
)


class RayEngine(Engine):
    """Reserves room on a Ray cluster as the run needs it, and runs a relay on each such node."""

    def __init__(self, takes_turns: bool) -> None:
        """If the run `takes_turns`, it gives room back from time to time, for others to use."""
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _join_cluster()
        self.driver_address = ray.util.get_node_ip_address()
        self._relay_class = ray.remote(num_cpus=0, max_concurrency=_MAX_CONCURRENT_CALLS)(RpcRelay)
        self._streams = SocketStreams()
        self._completions = CompletionQueue(self._streams.wake)
        self._nodes = RayNodes(self._completions, takes_turns)
        self._dialing_threads = ThreadPoolExecutor(_DIALING_THREADS, "budwood-dial")
        self._relays: dict[str, RelayClient] = {}
        self._called_relays: dict[str, RelayClient] = {}
        """The relays whose bytes travel in calls. A new relay is neither here nor in `_streams`."""
        self._arrivals: list[Arrival] = []
        self._hosts_to_read: set[str] = set()
        """The hosts that may have no call waiting for their agent's next bytes."""
        self._stop_calls: list[Any] = []

    def supply(self, demand: Demand | None) -> list[HostSpec]:
        return self._nodes.supply(demand)

    def describe_supply(self) -> str:
        return self._nodes.describe()

    def set_aside(self, host: str) -> None:
        self._nodes.set_aside(host)

    def take_back(self, host: str) -> None:
        self._nodes.take_back(host)

    # Starting and stopping relays

    def connect(self, host: str) -> None:
        node = self._nodes[host]
        on_that_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
        actor = self._relay_class.options(scheduling_strategy=on_that_node).remote()
        relay = RelayClient(host, actor, self._completions, self._arrivals.append)
        self._relays[host] = relay
        if may_connect_directly(len(self._relays)):
            secret = os.urandom(_SECRET_BYTES)
            listening = actor.listen.remote(node.address, secret).future()
            self._completions.when_done(listening, partial(self._dial, relay, secret))
        else:
            self._fall_back_on_calls(relay)

    def _dial(self, relay: RelayClient, secret: bytes, port: Future[int]) -> None:
        if relay.is_stopped:
            return
        if port.exception() is not None:  # If the relay is gone, its first call will say why.
            self._fall_back_on_calls(relay)
            return
        address = self._nodes[relay.host].address
        dialing = self._dialing_threads.submit(
            direct_connection.dial, address, port.result(), secret
        )
        self._completions.when_done(dialing, partial(self._on_dialed, relay))

    def _on_dialed(self, relay: RelayClient, dialing: Future[socket.socket]) -> None:
        try:
            connection = dialing.result()
        except OSError:
            if not relay.is_stopped:
                self._fall_back_on_calls(relay)
            return
        if relay.is_stopped:
            connection.close()
        else:
            self._streams.add(relay.host, connection)

    def _fall_back_on_calls(self, relay: RelayClient) -> None:
        self._called_relays[relay.host] = relay
        relay.keep_reading()

    def disconnect(self, host: str) -> None:
        self._nodes.release(host)
        if host in self._streams:
            self._streams.remove(host)
        self._called_relays.pop(host, None)
        self._hosts_to_read.discard(host)
        if (relay := self._relays.pop(host, None)) is not None:
            self._stop_calls.append(relay.stop())

    # Carrying bytes

    def can_send(self, host: str) -> bool:
        if host in self._streams:
            return self._streams.can_send(host)
        return host in self._called_relays and self._called_relays[host].can_send

    def send(self, host: str, data: bytes) -> None:
        if host in self._streams:
            self._streams.send(host, data)
        else:
            self._called_relays[host].send(data)

    def wait(self, seconds: float) -> list[Arrival]:
        # Reading starts only here, so that a reply to the last arrival can travel with the call.
        for host in self._hosts_to_read:
            self._called_relays[host].keep_reading()
        from_sockets = self._streams.wait(seconds)
        self._completions.run_callbacks()
        from_calls = self._arrivals.copy()
        self._arrivals.clear()
        self._hosts_to_read = {arrival.host for arrival in from_calls}
        return from_sockets + from_calls

    def wake(self) -> None:
        self._streams.wake()

    def close(self) -> None:
        try:
            for host in list(self._relays):
                self.disconnect(host)
            self._nodes.release_all()
            with suppress(RayError):
                calls = self._stop_calls
                ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_STOP)
        finally:
            self._dialing_threads.shutdown(wait=False, cancel_futures=True)
            self._streams.close()
            if self._owns_connection:
                ray.shutdown()


def may_connect_directly(host_count: int) -> bool:
    """Returns whether a run that has so many hosts may open one more direct connection."""
    if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
        return False  # The cluster encrypts its traffic, and a direct connection would not.
    files_needed = _OTHER_FILES + _FILES_PER_HOST * host_count
    return open_files.raise_limit(files_needed) >= files_needed


def _join_cluster() -> None:
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        raise BudwoodError(_NO_CLUSTER)
    own_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise BudwoodError(
            f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}"
        ) from None
    finally:
        # Ray puts in a handler of its own, which would outlast the run.
        if own_handler is not None and signal.getsignal(signal.SIGTERM) is not own_handler:
            signal.signal(signal.SIGTERM, own_handler)
