"""Ray as the engine.

A relay is an actor that takes no resources. The room for each worker is reserved as a placement
group, and the placement groups that are still pending are what Ray's autoscaler sees.
"""

from __future__ import annotations

import logging
import math
import os
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from budwood.backends.cluster.engines import ray_reservations
from budwood.backends.cluster.engines.base import Arrival, Engine, HostSpec, unique_name
from budwood.backends.cluster.engines.ray_calls import CompletionQueue, RelayClient
from budwood.backends.cluster.engines.ray_reservations import Reservation, Size
from budwood.backends.cluster.relay import RpcRelay
from budwood.errors import BudwoodError
from budwood.protocol.hosts import Demand

_IDLE_AGENT_SECONDS = 30
"""How long an agent stays on a node where nothing is reserved. It keeps the node from scaling
down meanwhile."""
_MAX_CONCURRENT_CALLS = 8
"""Two calls are under way, and each call whose connection broke may still occupy a thread."""
_SECONDS_TO_STOP = 2
_NO_CLUSTER = (
    'backend="ray" found no cluster. Start one with `ray start --head` and set RAY_ADDRESS=auto, '
    "or set RAY_ADDRESS to the address of one, or call ray.init() before the run"
)


@dataclass
class _Node:
    """A node of the Ray cluster on which the run has, or lately had, a reservation."""

    id: str
    address: str
    gpus: list[str] = field(default_factory=list)
    """The GPUs that the run has been granted here so far. The core knows them by their indexes."""
    held: list[Reservation] = field(default_factory=list)
    last_used_at: float = math.inf
    relay: RelayClient | None = None
    is_set_aside: bool = False
    """The network has cut the node off. It stays among the hosts, so that it can come back."""


class _Grant(NamedTuple):
    """A reservation that Ray has placed, with its GPUs as CUDA names them."""

    reservation: Reservation
    gpus: list[str]


class RayEngine(Engine):
    """Reserves room on a Ray cluster as the run needs it, and runs a relay on each such node."""

    def __init__(self, takes_turns: bool) -> None:
        """If the run `takes_turns`, it gives room back from time to time, for others to use."""
        self._turn_seconds = ray_reservations.TURN_SECONDS if takes_turns else math.inf
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _join_cluster()
        self.driver_address = ray.util.get_node_ip_address()
        self._relay_class = ray.remote(num_cpus=0, max_concurrency=_MAX_CONCURRENT_CALLS)(RpcRelay)
        self._nodes: dict[str, _Node] = {}
        self._names_by_node_id: dict[str, str] = {}
        self._pending: dict[Reservation, None] = {}
        """The reservations that the run has asked for, as a set that keeps its order."""
        self._new_grants: list[_Grant] = []
        self._completions = CompletionQueue()
        self._arrivals: list[Arrival] = []
        self._hosts_to_read: set[str] = set()
        """The hosts that may have no call waiting for their agent's next bytes."""
        self._stop_calls: list[Any] = []

    # Reservations

    def supply(self, demand: Demand | None) -> list[HostSpec]:
        now = time.monotonic()
        if demand is not None:
            self._follow_demand(demand, now)
        while self._new_grants:
            self._accept(self._new_grants.pop(), now)
        specs = []
        for name, node in self._nodes.items():
            if node.held or node.is_set_aside:
                node.last_used_at = now
            if now < node.last_used_at + _IDLE_AGENT_SECONDS:
                usable = [reservation for reservation in node.held if not reservation.is_withdrawn]
                capacity = ray_reservations.capacity_of(name, usable, len(node.gpus))
                specs.append(HostSpec(capacity, node.address, tuple(node.gpus)))
        return specs

    def _follow_demand(self, demand: Demand, now: float) -> None:
        held = {name: node.held for name, node in self._nodes.items()}
        changes = ray_reservations.plan_changes(
            held, list(self._pending), demand, now, self._turn_seconds
        )
        for reservation in changes.to_give_back:
            self._give_back(reservation)
        for size in changes.to_request:
            self._request(size)

    def _request(self, size: Size) -> None:
        bundle = {"CPU": size.cpus}
        if size.gpus:
            bundle["GPU"] = size.gpus
        avoided_ids = [node.id for node in self._nodes.values() if node.is_set_aside]
        selector = None
        if avoided_ids:
            selector = [{"ray.io/node-id": f"!in({','.join(avoided_ids)})"}]
        placement_group = ray.util.placement_group([bundle], bundle_label_selector=selector)
        reservation = Reservation(size, placement_group)
        self._pending[reservation] = None
        self._completions.when_done(placement_group.ready(), partial(self._on_placed, reservation))

    def _on_placed(self, reservation: Reservation, future: Future[Any]) -> None:
        if future.exception() is not None or reservation not in self._pending:
            self._give_back(reservation)
        elif reservation.size.gpus:
            on_answer = partial(self._on_gpus_named, reservation)
            self._completions.when_done(_ask_for_gpu_names(reservation), on_answer)
        else:
            self._new_grants.append(_Grant(reservation, gpus=[]))

    def _on_gpus_named(self, reservation: Reservation, future: Future[list[str]]) -> None:
        if future.exception() is not None or reservation not in self._pending:
            self._give_back(reservation)
        else:
            self._new_grants.append(_Grant(reservation, future.result()))

    def _accept(self, grant: _Grant, now: float) -> None:
        """Add a granted reservation to its node, unless the run has given it back meanwhile."""
        reservation = grant.reservation
        if reservation not in self._pending:
            return
        name = self._host_of(reservation)
        if name is None:  # The node has gone again.
            self._give_back(reservation)
            return
        del self._pending[reservation]
        node = self._nodes[name]
        node.gpus += [gpu for gpu in grant.gpus if gpu not in node.gpus]
        node.held.append(reservation)
        reservation.host = name
        reservation.gpus = tuple(node.gpus.index(gpu) for gpu in grant.gpus)
        reservation.granted_at = now
        reservation.idle_since = None

    def _host_of(self, reservation: Reservation) -> str | None:
        """Returns the name of the reservation's node, and registers the node if it is new."""
        table = ray.util.placement_group_table(reservation.placement_group)
        node_id = table.get("bundles_to_node_id", {}).get(0)
        if self._names_by_node_id.get(node_id) in self._nodes:
            return self._names_by_node_id[node_id]
        description = _living_nodes().get(node_id)
        if description is None:
            return None
        new_name = unique_name(description["NodeManagerHostname"], self._names_by_node_id.values())
        name = self._names_by_node_id.setdefault(node_id, new_name)
        self._nodes[name] = _Node(node_id, description["NodeManagerAddress"])
        return name

    def _give_back(self, reservation: Reservation) -> None:
        if reservation.host is not None:
            self._nodes[reservation.host].held.remove(reservation)
            reservation.host = None
        elif reservation in self._pending:
            del self._pending[reservation]
        else:
            return  # The reservation has been given back already.
        ray.util.remove_placement_group(reservation.placement_group)

    def _cancel_requests(self) -> None:
        for reservation in list(self._pending):
            self._give_back(reservation)

    def set_aside(self, host: str) -> None:
        self._nodes[host].is_set_aside = True
        # Each request names the nodes to avoid. The next `supply` makes the requests again.
        self._cancel_requests()

    def take_back(self, host: str) -> None:
        self._nodes[host].is_set_aside = False
        self._cancel_requests()

    def describe_supply(self) -> str:
        nodes = _living_nodes().values()
        free = ray.available_resources()
        parts = []
        for kind in ("CPU", "GPU"):
            amounts = [node["Resources"].get(kind, 0) for node in nodes]
            parts.append(
                f"{sum(amounts):g} {kind}s ({free.get(kind, 0):g} free, "
                f"at most {max(amounts):g} on a node)"
            )
        return f"the Ray cluster has {' and '.join(parts)}"

    # Relays

    def connect(self, host: str) -> None:
        node = self._nodes[host]
        on_that_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
        actor = self._relay_class.options(scheduling_strategy=on_that_node).remote()
        node.relay = RelayClient(host, actor, self._completions, self._arrivals.append)
        self._hosts_to_read.add(host)

    def disconnect(self, host: str) -> None:
        node = self._nodes[host]
        for reservation in list(node.held):
            self._give_back(reservation)
        may_come_back = node.is_set_aside and node.id in _living_nodes()
        if not may_come_back:
            del self._nodes[host]
        self._hosts_to_read.discard(host)
        if node.relay is not None:
            self._stop_calls.append(node.relay.stop())
            node.relay = None

    def _relay_of(self, host: str) -> RelayClient:
        relay = self._nodes[host].relay
        assert relay is not None
        return relay

    def can_send(self, host: str) -> bool:
        relay = self._nodes[host].relay
        return relay is not None and relay.can_send

    def send(self, host: str, data: bytes) -> None:
        self._relay_of(host).send(data)

    def wait(self, seconds: float) -> list[Arrival]:
        # Reading starts only here, so that a reply to the last arrival can travel with the call.
        for host in self._hosts_to_read:
            self._relay_of(host).keep_reading()
        self._completions.run_callbacks(seconds)
        arrivals = self._arrivals.copy()
        self._arrivals.clear()
        self._hosts_to_read = {arrival.host for arrival in arrivals}
        return arrivals

    def wake(self) -> None:
        self._completions.wake()

    def close(self) -> None:
        try:
            for host in list(self._nodes):
                self.disconnect(host)
            self._cancel_requests()
            with suppress(RayError):
                calls = self._stop_calls
                ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_STOP)
        finally:
            if self._owns_connection:
                ray.shutdown()


def _join_cluster() -> None:
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        raise BudwoodError(_NO_CLUSTER)
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise BudwoodError(
            f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}"
        ) from None


def _living_nodes() -> dict[str, dict[str, Any]]:
    """Returns Ray's description of each living node, by the node's id."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def _ask_for_gpu_names(reservation: Reservation) -> Any:
    """Start a task that returns the reservation's GPUs. Ray names them only to such a task."""
    inside = PlacementGroupSchedulingStrategy(reservation.placement_group)
    as_task = ray.remote(num_cpus=0, num_gpus=reservation.size.gpus, scheduling_strategy=inside)
    # A lambda is sent by value, so the task runs even on a node that lacks Budwood.
    return as_task(lambda: [str(gpu) for gpu in ray.get_gpu_ids()]).remote()
