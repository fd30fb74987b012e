"""Ray as the engine. A relay is an actor with no resources, and a reservation a placement group.

Groups that are still pending are what the autoscaler sees.
"""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from budwood.backends.cluster.engines import ray_reservations as reservations
from budwood.backends.cluster.engines.base import AGENT_DIED, Arrival, Engine, HostSpec, unique_name
from budwood.backends.cluster.engines.ray_reservations import Reservation, Shape
from budwood.backends.cluster.relay import CalledRelay
from budwood.errors import BudwoodError
from budwood.protocol.hosts import Demand

_KEEP_AGENT = 30
"""Seconds that an agent stays on a node where nothing is reserved. The node cannot be shut down."""
_MOST_CALLS = 8
"""Two calls are under way, and a call whose connection broke may still occupy a thread."""
_OUTAGE_AFTER = 5
"""A connection that breaks after this many silent seconds is taken to have met an outage."""
_NO_CLUSTER = (
    'backend="ray" found no cluster. Start one with `ray start --head` and set RAY_ADDRESS=auto, '
    "or set RAY_ADDRESS to the address of one, or call ray.init() before the run"
)


@dataclass
class _Line:
    """At most two calls are under way: one that waits for the agent's bytes, and one that sends."""

    actor: Any
    turn: int = 0
    is_swapping: bool = False
    is_putting: bool = False
    last_return: float = field(default_factory=time.monotonic)
    has_met_an_outage: bool = False
    """From then on a broken connection is no sign that the node has died. Only Ray's word is."""


@dataclass(frozen=True)
class _Call:
    """A call of a relay, which is kept so that it can be made again."""

    host: str
    line: _Line
    is_swap: bool
    turn: int
    data: bytes


@dataclass
class _Node:
    id: str
    address: str
    gpus: list[str] = field(default_factory=list)
    held: list[Reservation] = field(default_factory=list)
    last_used: float = math.inf
    line: _Line | None = None
    is_set_aside: bool = False


class RayEngine(Engine):
    def __init__(self, takes_turns: bool) -> None:
        self._turn = reservations.TURN if takes_turns else math.inf
        self._has_connected = not ray.is_initialized()
        if self._has_connected:
            _connect()
        self._actor = ray.remote(num_cpus=0, max_concurrency=_MOST_CALLS)(CalledRelay)
        self.driver_address = ray.util.get_node_ip_address()
        self._names: dict[str, str] = {}
        """By the node's id."""
        self._nodes: dict[str, _Node] = {}
        self._pending: dict[Reservation, None] = {}
        self._granted: list[tuple[Reservation, list[str]]] = []
        self._unheard: dict[str, _Line] = {}
        """Those with no call that waits for their agent."""
        self._stopping: list[Any] = []
        self._done: SimpleQueue[Callable[[], Arrival | None]] = SimpleQueue()

    def _when_done(self, reference: Any, then: Callable[[Any], Arrival | None]) -> None:
        reference.future().add_done_callback(lambda future: self._done.put(partial(then, future)))

    def wake(self) -> None:
        self._done.put(lambda: None)

    def wait(self, seconds: float) -> list[Arrival]:
        for host in list(self._unheard):
            self.send(host, b"")
        done = []
        with suppress(Empty):
            done.append(self._done.get(timeout=seconds))
            while True:
                done.append(self._done.get_nowait())
        return [arrival for then in done if (arrival := then())]

    def supply(self, demand: Demand | None) -> list[HostSpec]:
        now = time.monotonic()
        if demand is not None:
            held = {name: node.held for name, node in self._nodes.items()}
            more, back = reservations.plan_changes(
                held, list(self._pending), demand, now, self._turn
            )
            for reservation in back:
                self._give_back(reservation)
            for shape in more:
                self._reserve(shape)
        while self._granted:
            self._take(*self._granted.pop(), now)
        sites = []
        for name, node in self._nodes.items():
            node.last_used = now if node.held or node.is_set_aside else node.last_used
            if now < node.last_used + _KEEP_AGENT:
                usable = [own for own in node.held if not own.is_withdrawn]
                host = reservations.capacity_of(name, usable, len(node.gpus))
                sites.append(HostSpec(host, node.address, tuple(node.gpus)))
        return sites

    def _reserve(self, shape: Shape) -> None:
        bundle = {name: size for name, size in zip(("CPU", "GPU"), shape, strict=True) if size}
        selector = None
        if shunned := [node.id for node in self._nodes.values() if node.is_set_aside]:
            selector = [{"ray.io/node-id": f"!in({','.join(shunned)})"}]
        ticket = ray.util.placement_group([bundle], bundle_label_selector=selector)
        reservation = Reservation(shape, ticket)
        self._pending[reservation] = None
        self._when_done(reservation.ticket.ready(), partial(self._placed, reservation))

    def _placed(self, reservation: Reservation, future: Any) -> None:
        if future.exception() or reservation not in self._pending:
            self._give_back(reservation)
        elif not reservation.shape[1]:
            self._granted.append((reservation, []))
        elif isinstance(future.result(), list):
            self._granted.append((reservation, future.result()))
        else:  # Only a task in the group is told which GPUs it has.
            inside = PlacementGroupSchedulingStrategy(reservation.ticket)
            task = ray.remote(num_cpus=0, num_gpus=reservation.shape[1], scheduling_strategy=inside)
            ask = task(lambda: list(map(str, ray.get_gpu_ids())))  # A lambda needs no Budwood.
            self._when_done(ask.remote(), partial(self._placed, reservation))

    def _take(self, reservation: Reservation, gpus: list[str], now: float) -> None:
        if reservation not in self._pending:
            return
        places = ray.util.placement_group_table(reservation.ticket).get("bundles_to_node_id", {})
        if (name := self._find(places.get(0))) is None:  # Its node has gone again.
            self._give_back(reservation)
            return
        del self._pending[reservation]
        node = self._nodes[name]
        node.gpus += [gpu for gpu in gpus if gpu not in node.gpus]
        reservation.host, reservation.gpus = name, tuple(map(node.gpus.index, gpus))
        reservation.granted_at, reservation.idle_since = now, None
        node.held.append(reservation)

    def _find(self, node_id: str | None) -> str | None:
        if self._names.get(node_id or "") in self._nodes:
            return self._names[node_id or ""]
        for node in ray.nodes():
            if node["NodeID"] == node_id and node["Alive"]:
                new = unique_name(node["NodeManagerHostname"], self._names.values())
                name = self._names.setdefault(node["NodeID"], new)
                self._nodes[name] = _Node(node["NodeID"], node["NodeManagerAddress"])
                return name
        return None

    def _give_back(self, reservation: Reservation) -> None:
        if reservation.host is not None:
            self._nodes[reservation.host].held.remove(reservation)
        elif self._pending.pop(reservation, False) is False:
            return
        reservation.host = None
        ray.util.remove_placement_group(reservation.ticket)

    def describe(self) -> str:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        free, parts = ray.available_resources(), []
        for kind in ("CPU", "GPU"):
            sizes = [own.get(kind, 0) for own in nodes]
            parts.append(
                f"{sum(sizes):g} {kind}s ({free.get(kind, 0):g} free, "
                f"at most {max(sizes):g} on a node)"
            )
        return f"the Ray cluster has {' and '.join(parts)}"

    def connect(self, host: str) -> None:
        node = self._nodes[host]
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        node.line = _Line(self._actor.options(scheduling_strategy=there).remote())
        self._unheard[host] = node.line

    def disconnect(self, host: str) -> None:
        node = self._nodes[host]
        for reservation in list(node.held):
            self._give_back(reservation)
        if not (node.is_set_aside and self._is_alive(node)):
            del self._nodes[host]
        self._unheard.pop(host, None)
        if node.line is not None:  # Ray ends the actor after this, as nothing refers to it.
            self._stopping.append(node.line.actor.stop.remote())
            node.line.actor = None
            node.line = None

    def _is_alive(self, node: _Node) -> bool:
        return any(own["NodeID"] == node.id and own["Alive"] for own in ray.nodes())

    def set_aside(self, host: str) -> None:
        self._nodes[host].is_set_aside = True
        self._withdraw_requests()

    def take_back(self, host: str) -> None:
        self._nodes[host].is_set_aside = False
        self._withdraw_requests()

    def _withdraw_requests(self) -> None:
        """Each request names the nodes to avoid. The next `supply` asks again for what it wants."""
        for reservation in list(self._pending):
            self._give_back(reservation)

    def can_send(self, host: str) -> bool:
        line = self._nodes[host].line
        return line is not None and not (line.is_swapping and line.is_putting)

    def send(self, host: str, data: bytes) -> None:
        line = self._nodes[host].line
        assert line is not None
        is_swap, line.turn = not line.is_swapping, line.turn + 1
        line.is_swapping, line.is_putting = True, line.is_putting or not is_swap
        self._unheard.pop(host, None)
        self._call(_Call(host, line, is_swap, line.turn - 1, data))

    def _call(self, call: _Call) -> None:
        method = call.line.actor.swap if call.is_swap else call.line.actor.put
        self._when_done(method.remote(call.turn, call.data), partial(self._returned, call))

    def _returned(self, call: _Call, future: Any) -> Arrival | None:
        host = call.host
        line = call.line
        if line.actor is None:
            return None
        error = future.exception()
        was_silent = time.monotonic() > line.last_return + _OUTAGE_AFTER
        if isinstance(error, ActorUnavailableError) and (was_silent or line.has_met_an_outage):
            # Ray drops a connection after an outage of 20 s, though the actor lives on.
            line.has_met_an_outage = True
            self._call(call)
            return None
        if error is not None:
            return host, _cause(error)
        line.last_return = time.monotonic()
        if not call.is_swap:
            line.is_putting = False
            return None
        line.is_swapping, self._unheard[host] = False, line
        return host, future.result() or AGENT_DIED

    def close(self) -> None:
        try:
            for host in list(self._nodes):
                self.disconnect(host)
            self._withdraw_requests()
            with suppress(RayError):
                ray.wait(self._stopping, num_returns=len(self._stopping), timeout=2)
        finally:
            if self._has_connected:
                ray.shutdown()


def _connect() -> None:
    if not (address := os.environ.get("RAY_ADDRESS")):
        raise BudwoodError(_NO_CLUSTER)
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise BudwoodError(
            f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}"
        ) from None


def _cause(error: BaseException) -> str:
    """Ray's errors run to many lines."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    telling = [line for line in lines if "Error: " in line or "node" in line.lower()]
    return (telling or lines)[-1][:300]
