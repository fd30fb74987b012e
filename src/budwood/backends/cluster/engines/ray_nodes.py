"""The nodes of a Ray cluster on which a run holds room.

The room for each worker is reserved as a placement group, and the placement groups that are still
pending are what Ray's autoscaler sees.
"""

from __future__ import annotations

import math
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from budwood.backends.cluster.engines import ray_reservations
from budwood.backends.cluster.engines.base import HostSpec, unique_name
from budwood.backends.cluster.engines.ray_calls import CompletionQueue
from budwood.backends.cluster.engines.ray_reservations import Reservation, Size
from budwood.protocol.hosts import Demand

_IDLE_AGENT_SECONDS = 30
"""How long an agent stays on a node where nothing is reserved. It keeps the node from scaling
down meanwhile."""
_SECONDS_BETWEEN_TURNS = 0.1
"""Turns end at least this far apart, as each new reservation costs the driver milliseconds."""


@dataclass
class Node:
    """A node of the Ray cluster on which the run has, or lately had, a reservation."""

    id: str
    address: str
    gpus: list[str] = field(default_factory=list)
    """The GPUs that the run has been granted here so far. The core knows them by their indexes."""
    held: list[Reservation] = field(default_factory=list)
    last_used_at: float = math.inf
    is_set_aside: bool = False
    """The network has cut the node off. It stays among the hosts, so that it can come back."""


class _Grant(NamedTuple):
    """A reservation that Ray has placed, with its GPUs as CUDA names them."""

    reservation: Reservation
    gpus: list[str]


class RayNodes:
    """Makes and gives back the run's reservations, and knows each node by the name of its host."""

    def __init__(self, completions: CompletionQueue, takes_turns: bool) -> None:
        self._completions = completions
        self._turn_seconds = ray_reservations.TURN_SECONDS if takes_turns else math.inf
        self._latest_turn_begins_at = -math.inf
        self._nodes: dict[str, Node] = {}
        self._names_by_node_id: dict[str, str] = {}
        self._taken_names: set[str] = set()
        self._descriptions: dict[str, dict[str, Any]] = {}
        """Ray's descriptions of the nodes that were alive at the last look, by their ids."""
        self._pending: dict[Reservation, None] = {}
        """The reservations that the run has asked for, as a set that keeps its order."""
        self._new_grants: list[_Grant] = []

    def __getitem__(self, host: str) -> Node:
        return self._nodes[host]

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
        avoided_ids = [node.id for node in self._nodes.values() if node.is_set_aside]
        for size in changes.to_request:
            self._request(size, avoided_ids)

    def _request(self, size: Size, avoided_ids: list[str]) -> None:
        bundle = {"CPU": size.cpus}
        if size.gpus:
            bundle["GPU"] = size.gpus
        selector = None
        if avoided_ids:
            selector = [{"ray.io/node-id": f"!in({','.join(avoided_ids)})"}]
        placement_group = ray.util.placement_group([bundle], bundle_label_selector=selector)
        reservation = Reservation(size, placement_group)
        self._pending[reservation] = None
        placing = placement_group.ready().future()
        self._completions.when_done(placing, partial(self._on_placed, reservation))

    def _on_placed(self, reservation: Reservation, future: Future[Any]) -> None:
        if future.exception() is not None or reservation not in self._pending:
            self._give_back(reservation)
        elif reservation.size.gpus:
            on_answer = partial(self._on_gpus_named, reservation)
            self._completions.when_done(_ask_for_gpu_names(reservation).future(), on_answer)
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
        self._latest_turn_begins_at = max(self._latest_turn_begins_at + _SECONDS_BETWEEN_TURNS, now)
        reservation.extra_turn_seconds = self._latest_turn_begins_at - now

    def _host_of(self, reservation: Reservation) -> str | None:
        """Returns the name of the reservation's node, and registers the node if it is new."""
        table = ray.util.placement_group_table(reservation.placement_group)
        node_id = table.get("bundles_to_node_id", {}).get(0)
        if self._names_by_node_id.get(node_id) in self._nodes:
            return self._names_by_node_id[node_id]
        if node_id not in self._descriptions:  # Ray describes its nodes only all at once.
            self._descriptions = _living_nodes()
        description = self._descriptions.pop(node_id, None)
        if description is None:
            return None
        new_name = unique_name(description["NodeManagerHostname"], self._taken_names)
        name = self._names_by_node_id.setdefault(node_id, new_name)
        self._taken_names.add(name)
        self._nodes[name] = Node(node_id, description["NodeManagerAddress"])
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

    def describe(self) -> str:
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

    def release(self, host: str) -> None:
        """Give back all that the run holds on the host."""
        node = self._nodes[host]
        for reservation in list(node.held):
            self._give_back(reservation)
        may_come_back = node.is_set_aside and node.id in _living_nodes()
        if not may_come_back:
            del self._nodes[host]

    def release_all(self) -> None:
        for host in list(self._nodes):
            self.release(host)
        self._cancel_requests()


def _living_nodes() -> dict[str, dict[str, Any]]:
    """Returns Ray's description of each living node, by the node's id."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def _ask_for_gpu_names(reservation: Reservation) -> Any:
    """Start a task that returns the reservation's GPUs. Ray names them only to such a task."""
    inside = PlacementGroupSchedulingStrategy(reservation.placement_group)
    as_task = ray.remote(num_cpus=0, num_gpus=reservation.size.gpus, scheduling_strategy=inside)
    # A lambda is sent by value, so the task runs even on a node that lacks Budwood.
    return as_task(lambda: [str(gpu) for gpu in ray.get_gpu_ids()]).remote()
