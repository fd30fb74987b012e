"""Matching the run's hosts to what the core wants and to what the engine can supply."""

from __future__ import annotations

import math
import time

from budwood.backends.base import News, Notice
from budwood.backends.cluster.driver_side.host_manager import HostManager
from budwood.backends.cluster.driver_side.network_monitor import PARTITION_ADVICE
from budwood.backends.cluster.engines.base import Engine, HostSpec
from budwood.backends.inspection_timer import INSPECTION_INTERVAL
from budwood.protocol.events import CapacityChanged, Interrupted
from budwood.protocol.hosts import Demand

_SHORTEST_UPDATE_INTERVAL = 0.02
_UPDATE_INTERVAL_PER_PROCESS = 0.0002
"""Each process makes an update more work, and updates must stay a small share of the driver's."""
_PAUSE_PER_HOST = 0.0002
"""An update for a change waits this long after the last update, as hosts tend to come together."""
_SECONDS_BEFORE_EXPLAINING = 10


class CapacityManager:
    """Asks the engine for hosts, starts and dismisses their agents, and offers them to the core.

    If the run cannot get the room that it needs, the manager tells the user why.
    """

    def __init__(self, engine: Engine, hosts: HostManager, news: list[News]) -> None:
        """Whatever the driver must hear of is appended to `news`."""
        self._engine = engine
        self._hosts = hosts
        self._news = news
        self._next_update_at = 0.0
        self._pause_ends_at = 0.0
        self._has_offered_hosts = False
        self._starved_since: float | None = None
        self._has_explained_wait = False

    def seconds_until_update(self) -> float:
        due_at = self._pause_ends_at if self._hosts.has_changed else self._next_update_at
        return max(due_at - time.monotonic(), 0)

    def update(self, demand: Demand | None) -> None:
        """Bring the hosts in line with `demand`, which is None until the core exists."""
        self._hosts.has_changed = False
        specs = {spec.host.name: spec for spec in self._engine.supply(demand)}
        if self._hosts.failure is None:
            for name, spec in specs.items():
                if name not in self._hosts.handles:
                    self._hosts.connect(spec)
        for name, handle in self._hosts.handles.items():
            if name not in specs:
                self._hosts.dismiss(handle)
        self._offer_to_core(specs)
        self._check_starvation(demand)
        now = time.monotonic()
        self._next_update_at = now + self._update_interval()
        self._pause_ends_at = now + len(self._hosts.handles) * _PAUSE_PER_HOST

    def _update_interval(self) -> float:
        if not self._engine.fixed_hosts:
            process_count = len(self._hosts.running)
            return max(_SHORTEST_UPDATE_INTERVAL, process_count * _UPDATE_INTERVAL_PER_PROCESS)
        if self._hosts.missing_fixed_hosts():
            return INSPECTION_INTERVAL
        return math.inf  # Fixed hosts need no update until one of them is lost.

    def _offer_to_core(self, specs: dict[str, HostSpec]) -> None:
        """Tell the core about each ready host that is new or has changed."""
        staying = [handle for handle in self._hosts.not_set_aside() if not handle.is_closing]
        ready = [handle for handle in staying if handle.is_ready]
        if self._hosts.needs_tunnels and not self._has_offered_hosts and len(ready) < len(staying):
            return  # The first group would otherwise start small, and not every group can grow.
        changed = [handle for handle in ready if handle.offered != specs[handle.name]]
        if not changed:
            return
        self._has_offered_hosts = True
        for handle in changed:
            handle.offer(specs[handle.name])
        self._news.append(CapacityChanged(tuple(specs[handle.name].host for handle in changed)))

    def _check_starvation(self, demand: Demand | None) -> None:
        """Keep track of how long the run has been unable to go on for lack of room."""
        now = time.monotonic()
        if demand is None or not self._is_starved(demand):
            self._starved_since = None
        elif self._starved_since is None or self._starved_since < self._hosts.capacity_lost_at:
            self._starved_since = now
            self._has_explained_wait = False
        elif now >= self._starved_since + _SECONDS_BEFORE_EXPLAINING:
            self._explain_wait(demand)

    def _is_starved(self, demand: Demand) -> bool:
        nothing_can_start = bool(demand.wanted) and not self._hosts.running
        if not (nothing_can_start or demand.is_held_up):
            return False
        is_any_starting = any(not handle.is_ready for handle in self._hosts.not_set_aside())
        return not is_any_starting

    def _explain_wait(self, demand: Demand) -> None:
        """Tell the user why the run waits, or end the run if a partition is the reason."""
        if self._hosts.failure is not None:
            return
        if (link := self._hosts.network.lasting_partition()) is not None:
            reason = f"too few hosts can reach each other: {link}. {PARTITION_ADVICE}"
            self._hosts.fail_run(Interrupted(reason))
        elif not self._has_explained_wait:
            self._has_explained_wait = True
            self._news.append(Notice(f"waiting for room: {self._describe_shortage(demand)}"))

    def _describe_shortage(self, demand: Demand) -> str:
        handles = self._hosts.handles
        if demand.wanted:
            need = demand.wanted[0]
            cores = sum(handle.offered.host.cpus for handle in handles.values() if handle.offered)
            parts = [
                f"it wants {len(demand.wanted)} processes with cpus={need.cpus:g} and "
                f"gpus={need.gpus:g}, and holds {cores:g} cores"
            ]
        else:
            parts = ["an ordered run needs all its places"]
        cut_off = sorted(self._hosts.network.set_aside & handles.keys())
        if cut_off:
            parts.append(f"the network has cut off {', '.join(cut_off)}")
        parts.append(self._engine.describe_supply())
        return "; ".join(parts)
