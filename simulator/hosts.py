"""Virtual hosts, which may be lost and come back. Some runs must reserve their room, as on Ray."""

from budwood.backends.cluster.engines.ray_reservations import Reservation, capacity_of, plan_changes
from budwood.protocol.events import CapacityChanged, HostLost
from budwood.protocol.hosts import Host

NODES = (Host("a", 2), Host("b", 2))
_TURN_SECONDS = 5
"""A reservation is given back after this time, which is short so that it happens in most runs."""
_ENDLESS_TURN_SECONDS = 1e9


class Hosts:
    """Stands in for an engine. If the plan names no hosts, the run must reserve room on `NODES`."""

    def __init__(self, plan, rng):
        self._plan = plan
        self._rng = rng
        self._needs_reservations = not plan.hosts
        self._all = {host.name: host for host in plan.hosts or NODES}
        self._known_to_core = {host.name: host for host in plan.hosts}
        """What the core has been told that it may use of each host."""
        self._back_at = {}
        """When each lost host comes back."""
        self._granted = {name: [] for name in self._all}
        """The run's reservations on each host."""
        self._requested = []
        """The reservations that wait for room."""

    @property
    def may_change(self):
        """True if `news` may have something to tell."""
        return self._needs_reservations or bool(self._back_at)

    def has(self, name):
        return name in self._known_to_core

    def lose_one(self, now):
        """Lose a host for a while. Returns the event for that, or None if the run has no host."""
        if not self._known_to_core:
            return None
        name = self._rng.choice(sorted(self._known_to_core))
        del self._known_to_core[name]
        self._back_at[name] = now + self._rng.choice([0, 1, 20])
        self._granted[name] = []
        return HostLost(name)

    def news(self, now, get_demand):
        """Returns the events that tell the core how its capacity has changed."""
        self._back_at = {name: time for name, time in self._back_at.items() if time > now}
        present = [host for name, host in self._all.items() if name not in self._back_at]
        capacities = present
        if self._needs_reservations:
            self._follow_demand(now, get_demand())
            self._grant_requests(now, present)
            capacities = [self._reserved_capacity(host.name) for host in present]
        changed = tuple(host for host in capacities if self._known_to_core.get(host.name) != host)
        self._known_to_core |= {host.name: host for host in changed}
        return [CapacityChanged(changed)] if changed else []

    def check(self, launches):
        """Check that the live processes, which have these launches, fit on their hosts."""
        for name, host in self._all.items():
            used = sum(launch.resources.cpus for launch in launches if launch.host == name)
            allowed = self._reserved_cpus(name) if self._needs_reservations else host.cpus
            assert used <= allowed, f"the host {name} has too many processes"

    def _follow_demand(self, now, demand):
        """Request and give back reservations, by the same rules as on Ray."""
        takes_turns = not (self._plan.workers or self._plan.ordered)
        turn_seconds = _TURN_SECONDS if takes_turns else _ENDLESS_TURN_SECONDS
        changes = plan_changes(self._granted, self._requested, demand, now, turn_seconds)
        for reservations in (self._requested, *self._granted.values()):
            reservations[:] = [each for each in reservations if each not in changes.to_give_back]
        for size in changes.to_request:
            patience = self._rng.uniform(5, 15)
            self._requested.append(Reservation(size, placement_group=None, patience=patience))

    def _grant_requests(self, now, hosts):
        """Put each request on a random host that has room for it."""
        for reservation in list(self._requested):
            for host in self._rng.sample(hosts, len(hosts)):
                if self._reserved_cpus(host.name) + reservation.size.cpus <= host.cpus:
                    reservation.granted_at = now
                    reservation.idle_since = None
                    self._requested.remove(reservation)
                    self._granted[host.name].append(reservation)
                    break

    def _reserved_cpus(self, name):
        return sum(reservation.size.cpus for reservation in self._granted[name])

    def _reserved_capacity(self, name):
        usable = [each for each in self._granted[name] if not each.is_withdrawn]
        return capacity_of(name, usable, gpu_count=0)
