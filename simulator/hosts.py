"""Virtual hosts, which may be lost and come back. Some runs must reserve their room, as on Ray."""

from budwood.backends.cluster.engines.ray_reservations import Reservation, capacity_of, plan_changes
from budwood.protocol.events import CapacityChanged, HostLost
from budwood.protocol.hosts import Host

NODES = (Host("a", 2), Host("b", 2))
_TURN = 5


class Hosts:
    def __init__(self, plan, rng):
        self._plan, self._rng, self.reserves = plan, rng, not plan.hosts
        self._all = {host.name: host for host in plan.hosts or NODES}
        self._back_at = {}
        self._told = {host.name: host for host in plan.hosts}
        self._held, self._pending = {name: [] for name in self._all}, []

    @property
    def may_change(self):
        return bool(self.reserves or self._back_at)

    def has(self, name):
        return name in self._told

    def lose_one(self, now):
        if not self._told:
            return None
        name = self._rng.choice(sorted(self._told))
        del self._told[name]
        self._back_at[name], self._held[name] = now + self._rng.choice([0, 1, 20]), []
        return HostLost(name)

    def news(self, now, demand):
        self._back_at = {name: time for name, time in self._back_at.items() if time > now}
        there = [host for name, host in self._all.items() if name not in self._back_at]
        if self.reserves:
            self._reserve(now, demand(), there)
            usable = {
                name: [r for r in own if not r.is_withdrawn] for name, own in self._held.items()
            }
            there = [capacity_of(host.name, usable[host.name], 0) for host in there]
        changed = tuple(host for host in there if self._told.get(host.name) != host)
        self._told |= {host.name: host for host in changed}
        return [CapacityChanged(changed)] if changed else []

    def _reserve(self, now, demand, there):
        takes_turns = not (self._plan.workers or self._plan.ordered)
        more, back = plan_changes(
            self._held, self._pending, demand, now, _TURN if takes_turns else 1e9
        )
        for line in (self._pending, *self._held.values()):
            line[:] = [reservation for reservation in line if reservation not in back]
        self._pending += [Reservation(s, None, patience=self._rng.uniform(5, 15)) for s in more]
        for reservation in list(self._pending):
            for host in self._rng.sample(there, len(there)):
                if self.reserved(host.name) + reservation.size.cpus <= host.cpus:
                    reservation.granted_at, reservation.idle_since = now, None
                    self._pending.remove(reservation)
                    self._held[host.name].append(reservation)
                    break

    def reserved(self, name):
        return sum(reservation.size.cpus for reservation in self._held[name])

    def check(self, launches):
        for name, host in self._all.items():
            used = sum(launch.resources.cpus for launch in launches if launch.host == name)
            assert used <= (self.reserved(name) if self.reserves else host.cpus), f"{name} is full"
