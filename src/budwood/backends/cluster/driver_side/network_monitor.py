"""Judging faults of the network, from what the driver and the gates of its hosts can see."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from budwood.backends.cluster.driver_side.host_handle import HostHandle
from budwood.backends.cluster.messages import Ping, Watch
from budwood.backends.cluster.timing import Timing
from budwood.core.groups import root_cause
from budwood.protocol.events import UNORDERED, AttemptEnded, TransferDelayed

_MOST_EXCUSES = 20
"""A trial that freezes its host looks like a fault of the network, and must not do so for ever."""
CURE = (
    "Let the hosts reach each other on any TCP port, or under MPI name the right interface in "
    "GLOO_SOCKET_IFNAME"
)


@dataclass(frozen=True)
class BrokenLink:
    """Two hosts, of which the first has failed to reach the second for too long."""

    caller: str
    called: str
    error: str

    def __str__(self) -> str:
        return f"the host {self.caller} cannot reach the host {self.called} at {self.error}"


@dataclass(frozen=True)
class HostLoss:
    """A host that the run must do without, with the reason and any advice for the user."""

    handle: HostHandle
    reason: str
    advice: str = ""


class NetworkMonitor:
    """Decides which hosts the run must do without, and excuses the trials that a fault holds up.

    A host that the network has cut off, from the driver or from another host, is *set aside*. It
    gets a new agent, but no work until that agent and all hosts in use can reach each other.
    """

    def __init__(self, hosts: Mapping[str, HostHandle], timing: Timing) -> None:
        """`hosts` is the fleet's own table of its hosts, which changes as they come and go."""
        self._hosts = hosts
        self._timing = timing
        self.aside: set[str] = set()
        self._decide_at = math.inf
        self._excused_until: dict[int, float] = {}
        self._excuses: Counter[int] = Counter()

    def pings(self, now: float) -> Iterator[tuple[HostHandle, Ping]]:
        """The pings that are due. A host gets no further ping until it has answered the last."""
        for handle in self._hosts.values():
            is_due = now >= handle.last_contact + self._timing.heartbeat
            if is_due and handle.has_greeted and handle.unanswered_ping is None:
                handle.unanswered_ping = Ping(now)
                yield handle, handle.unanswered_ping

    def is_out_of_contact(self, handle: HostHandle, now: float) -> bool:
        """Whether the host had stopped answering well before now, as opposed to dying at once."""
        return now > handle.last_contact + max(self._timing.outage / 3, self._timing.probe)

    def delays(self, now: float) -> list[TransferDelayed]:
        """Tells the core which trials are waiting for the network, so that no limit ends them."""
        heartbeat = self._timing.heartbeat
        hosts_by_trial = self._hosts_by_trial()
        events: dict[int, TransferDelayed] = {}
        for handle in self._hosts.values():
            ping = handle.unanswered_ping
            is_late = ping is not None and now > ping.sent + heartbeat
            for (trial, member), launch in handle.launches.items():
                if is_late or hosts_by_trial[trial].intersection(handle.links.delayed):
                    # It takes two heartbeats to notice a delay.
                    since = self._excused_until.get(trial, now - 2 * heartbeat)
                    events[trial] = TransferDelayed(
                        trial, launch.attempt, member, UNORDERED, now - since
                    )
        self._excused_until = dict.fromkeys(events, now)
        return list(events.values())

    def excuse(self, ended: AttemptEnded) -> None:
        """Marks the end of a process as the network's doing."""
        self._excuses[ended.trial] += 1
        if self._excuses[ended.trial] <= _MOST_EXCUSES:
            ended.outcome = "lost"
            ended.by_network = True

    def review(self, handle: HostHandle, ended: AttemptEnded) -> None:
        """Code that makes its own connections, as for torchrun, raises when an outage hits them."""
        if (
            ended.outcome == "error"
            and self._delayed_peers(handle)
            and root_cause.is_connection_error(ended)
        ):
            self.excuse(ended)

    def _delayed_peers(self, handle: HostHandle) -> set[str]:
        return {name for name in handle.links.delayed if name in self._hosts} - self.aside

    def _hosts_by_trial(self) -> dict[int, set[str]]:
        hosts: defaultdict[int, set[str]] = defaultdict(set)
        for handle in self._hosts.values():
            for trial, _ in handle.launches:
                hosts[trial].add(handle.name)
        return hosts

    def _in_use(self) -> list[HostHandle]:
        return [
            handle
            for name, handle in self._hosts.items()
            if handle.port is not None and not handle.is_closing and name not in self.aside
        ]

    def _candidates(self) -> list[HostHandle]:
        """The hosts that are set aside and have an agent again."""
        handles = (self._hosts[name] for name in sorted(self.aside & self._hosts.keys()))
        return [own for own in handles if own.port is not None and not own.is_closing]

    def watches(self) -> Iterator[tuple[HostHandle, Watch]]:
        """The changes to whom each gate probes. Only hosts that must talk to each other do so."""
        circles = list(self._hosts_by_trial().values())
        for candidate in self._candidates():
            circles += [{candidate.name, other.name} for other in self._in_use()]
        peers: defaultdict[str, set[str]] = defaultdict(set)
        for circle in circles:
            for name in circle:
                peers[name] |= circle
        for name, handle in self._hosts.items():
            # A doubt is pursued to its end, even if the trial that raised it has started again.
            wanted = (peers[name] | self._delayed_peers(handle)) - {name}
            if wanted != handle.watched:
                handle.watched = wanted
                yield handle, Watch(tuple(sorted(wanted)))

    def _broken_links(self, among: list[HostHandle]) -> list[BrokenLink]:
        names = {handle.name for handle in among}
        return [
            BrokenLink(handle.name, other, error)
            for handle in among
            for other, error in handle.links.broken.items()
            if other in names
        ]

    def host_to_give_up(self, now: float) -> HostLoss | None:
        """If some hosts in use cannot reach each other, chooses one of them to do without."""
        broken = self._broken_links(self._in_use())
        if not broken:
            self._decide_at = math.inf
            return None
        for link in broken:
            silence = now - self._hosts[link.called].heard
            if silence > self._timing.outage:
                reason = f"its agent has said nothing for {silence:.0f} s, and {link}"
                return HostLoss(self._hosts[link.called], reason)
        # The other hosts' findings show which host is the odd one out, and may be a probe behind.
        self._decide_at = min(self._decide_at, now + self._timing.probe + self._timing.heartbeat)
        if now < self._decide_at:
            return None
        counts = Counter(name for link in broken for name in (link.caller, link.called))
        name = max(counts, key=lambda name: (counts[name], self._dispensability(name)))
        link = next(link for link in broken if name in (link.caller, link.called))
        return HostLoss(self._hosts[name], str(link), CURE)

    def _dispensability(self, name: str) -> tuple[bool, int, int]:
        """An attempt ends with any of its servers, and each process that is lost costs work."""
        launches = self._hosts[name].launches.values()
        has_a_server = any(launch.place and launch.place.is_server for launch in launches)
        first_member = min((launch.process_number for launch in launches), default=0)
        return not has_a_server, -len(launches), first_member

    def host_to_take_back(self) -> HostHandle | None:
        """One at a time, as two hosts that are set aside may be unable to reach each other."""
        for candidate in self._candidates():
            if not candidate.port:  # It has no gate, so it needs to reach only the driver.
                return candidate
            if all(_reach_each_other(candidate, other) for other in self._in_use()):
                return candidate
        return None

    def lasting_partition(self) -> BrokenLink | None:
        """A link that keeps a host out of the run, though that host reaches the driver."""
        for candidate in self._candidates():
            for link in self._broken_links([candidate, *self._in_use()]):
                return link
        return None


def _reach_each_other(one: HostHandle, other: HostHandle) -> bool:
    return other.name in one.links.working and one.name in other.links.working
