"""Judging faults of the network, from the driver's pings and from the hosts' probes."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from budwood.backends.cluster.driver_side.host_handle import HostHandle
from budwood.backends.cluster.messages import Ping, ProbePeers
from budwood.backends.cluster.timing import LOG_SECONDS_PER_PROCESS, Timing
from budwood.core.groups import root_cause
from budwood.protocol.events import UNORDERED, AttemptEnded, TransferDelayed

PARTITION_ADVICE = (
    "Let the hosts reach each other on any TCP port, or under MPI name the right interface in "
    "GLOO_SOCKET_IFNAME"
)
_MAX_EXCUSES_PER_TRIAL = 20
"""A trial that freezes its host looks like a fault of the network, and must not do so for ever."""


@dataclass(frozen=True)
class BrokenLink:
    """Two hosts, of which the first has failed to reach the second for too long."""

    caller: str
    called: str
    error: str

    @property
    def hosts(self) -> tuple[str, str]:
        return self.caller, self.called

    def __str__(self) -> str:
        return f"the host {self.caller} cannot reach the host {self.called} at {self.error}"


@dataclass(frozen=True)
class HostLoss:
    """A host that the run must do without, with the reason and any advice for the user."""

    handle: HostHandle
    reason: str
    advice: str = ""


class _CostOfLoss(NamedTuple):
    """What the run would lose with a host. The fields are compared in this order."""

    has_server: bool
    """An attempt ends with any of its parameter servers."""
    process_count: int
    seniority: int
    """The host's lowest process number, negated, so that the host of a leader costs the most."""


class NetworkMonitor:
    """Decides which hosts the run must do without, and excuses the trials that a fault holds up.

    A host that the network has cut off, from the driver or from another host, is *set aside*. It
    gets a new agent, but no work until that agent and all hosts in use can reach each other.
    """

    def __init__(self, hosts: Mapping[str, HostHandle], timing: Timing) -> None:
        """`hosts` is the caller's own table of hosts, which changes as they come and go."""
        self._hosts = hosts
        self._timing = timing
        self.set_aside: set[str] = set()
        self._decide_at = math.inf
        """When to choose the host to give up, among hosts that cannot reach each other."""
        self._delay_reported_at: dict[int, float] = {}
        self._excuses_by_trial: Counter[int] = Counter()
        self._hosts_by_trial: dict[int, list[str]] = {}
        """For each running trial, the host of each of its processes."""

    def note_launch(self, trial: int, host: str) -> None:
        self._hosts_by_trial.setdefault(trial, []).append(host)

    def note_end(self, trial: int, host: str) -> None:
        self._hosts_by_trial[trial].remove(host)
        if not self._hosts_by_trial[trial]:
            del self._hosts_by_trial[trial]

    # What to send to the hosts

    def due_pings(self, now: float, process_count: int) -> Iterator[tuple[HostHandle, Ping]]:
        """Yield the pings to send. A host gets no further ping until it has answered the last."""
        ping = Ping(
            now, self._timing.hold(len(self._hosts)), process_count * LOG_SECONDS_PER_PROCESS
        )
        a_heartbeat_ago = now - self._timing.heartbeat
        for handle in self._hosts.values():
            is_due = handle.last_round_trip_at <= a_heartbeat_ago
            if is_due and handle.has_greeted and handle.unanswered_ping is None:
                handle.unanswered_ping = ping
                yield handle, ping

    def probe_changes(self) -> Iterator[tuple[HostHandle, ProbePeers]]:
        """Yield the changes to whom each host probes: the hosts with which it has to talk."""
        peers: defaultdict[str, set[str]] = defaultdict(set)
        for hosts_of_trial in map(set, self._hosts_by_trial.values()):
            if len(hosts_of_trial) > 1:
                for name in hosts_of_trial:
                    peers[name] |= hosts_of_trial
        for candidate in self._candidates_to_return():
            for other in self._hosts_in_use():
                peers[candidate.name].add(other.name)
                peers[other.name].add(candidate.name)
        for name, handle in self._hosts.items():
            # A doubtful link is probed until it is clear, even if its trial has moved meanwhile.
            wanted = (peers[name] | self._delayed_peers(handle)) - {name}
            if wanted != handle.probed_peers:
                handle.probed_peers = wanted
                yield handle, ProbePeers(tuple(sorted(wanted)))

    # Excusing trials

    def delays(self, now: float) -> list[TransferDelayed]:
        """Returns an event for each trial that waits for the network, so that no limit ends it."""
        heartbeat = self._timing.heartbeat
        events: dict[int, TransferDelayed] = {}
        for handle in self._hosts.values():
            ping = handle.unanswered_ping
            is_host_late = ping is not None and now > ping.sent_at + heartbeat
            delayed_peers = handle.link_report.delayed
            if not (is_host_late or delayed_peers):
                continue
            for (trial, process_number), launch in handle.launches.items():
                has_delayed_peer = not set(delayed_peers).isdisjoint(self._hosts_by_trial[trial])
                if is_host_late or has_delayed_peer:
                    # It takes two heartbeats to notice a delay.
                    since = self._delay_reported_at.get(trial, now - 2 * heartbeat)
                    events[trial] = TransferDelayed(
                        trial, launch.attempt, process_number, UNORDERED, now - since
                    )
        self._delay_reported_at = dict.fromkeys(events, now)
        return list(events.values())

    def excuse(self, ended: AttemptEnded) -> None:
        """Mark the end of a process as the network's doing."""
        self._excuses_by_trial[ended.trial] += 1
        if self._excuses_by_trial[ended.trial] <= _MAX_EXCUSES_PER_TRIAL:
            ended.outcome = "lost"
            ended.by_network = True

    def excuse_if_caused_by_outage(self, handle: HostHandle, ended: AttemptEnded) -> None:
        """Excuse a connection error in an outage. Code for torchrun makes its own connections."""
        if (
            ended.outcome == "error"
            and self._delayed_peers(handle)
            and root_cause.is_connection_error(ended)
        ):
            self.excuse(ended)

    # Setting hosts aside, and taking them back

    def is_out_of_contact(self, handle: HostHandle, now: float) -> bool:
        """Returns whether the host stopped answering a while ago, rather than only just now."""
        longest_normal_gap = max(self._timing.outage / 3, self._timing.probe)
        return now > handle.last_round_trip_at + longest_normal_gap

    def host_to_give_up(self, now: float) -> HostLoss | None:
        """If some hosts in use cannot reach each other, choose one of them to do without."""
        broken = _broken_links(self._hosts_in_use())
        if not broken:
            self._decide_at = math.inf
            return None
        for link in broken:
            called = self._hosts[link.called]
            silence = now - called.last_heard_at
            if silence > self._timing.outage:
                reason = f"its agent has said nothing for {silence:.0f} s, and {link}"
                return HostLoss(called, reason)
        # The other hosts' findings show which host is the odd one out, and may be a probe behind.
        self._decide_at = min(self._decide_at, now + self._timing.probe + self._timing.heartbeat)
        if now < self._decide_at:
            return None
        name = self._odd_one_out(broken)
        link = next(link for link in broken if name in link.hosts)
        return HostLoss(self._hosts[name], str(link), PARTITION_ADVICE)

    def _odd_one_out(self, broken: list[BrokenLink]) -> str:
        """Returns the host with the most broken links. In a tie, the cheapest to lose goes."""
        counts = Counter(name for link in broken for name in link.hosts)
        most = max(counts.values())
        tied = [name for name, count in counts.items() if count == most]
        return min(tied, key=lambda name: _cost_of_losing(self._hosts[name]))

    def host_to_take_back(self) -> HostHandle | None:
        """Returns a host that is set aside and can work again.

        Hosts return one at a time, as two of them may be unable to reach each other.
        """
        for candidate in self._candidates_to_return():
            if candidate.tunnel_port is None:  # The host needs to reach only the driver.
                return candidate
            if all(_reach_each_other(candidate, other) for other in self._hosts_in_use()):
                return candidate
        return None

    def lasting_partition(self) -> BrokenLink | None:
        """Returns a link that keeps a host out of the run, though that host reaches the driver."""
        for candidate in self._candidates_to_return():
            broken = _broken_links([candidate, *self._hosts_in_use()])
            if broken:
                return broken[0]
        return None

    # Views of the hosts

    def _delayed_peers(self, handle: HostHandle) -> set[str]:
        return {name for name in handle.link_report.delayed if name in self._hosts} - self.set_aside

    def _hosts_in_use(self) -> list[HostHandle]:
        return [
            handle
            for name, handle in self._hosts.items()
            if handle.is_ready and not handle.is_closing and name not in self.set_aside
        ]

    def _candidates_to_return(self) -> list[HostHandle]:
        """Returns the hosts that are set aside, and have a ready agent again."""
        handles = [self._hosts[name] for name in sorted(self.set_aside & self._hosts.keys())]
        return [handle for handle in handles if handle.is_ready and not handle.is_closing]


def _broken_links(handles: list[HostHandle]) -> list[BrokenLink]:
    """Returns the broken links that have both of their ends among these hosts."""
    names = {handle.name for handle in handles}
    links = []
    for handle in handles:
        for called, error in handle.link_report.broken.items():
            if called in names:
                links.append(BrokenLink(handle.name, called, error))
    return links


def _cost_of_losing(handle: HostHandle) -> _CostOfLoss:
    launches = handle.launches.values()
    return _CostOfLoss(
        has_server=any(launch.place is not None and launch.place.is_server for launch in launches),
        process_count=len(launches),
        seniority=-min((launch.process_number for launch in launches), default=0),
    )


def _reach_each_other(first: HostHandle, second: HostHandle) -> bool:
    return second.name in first.link_report.working and first.name in second.link_report.working
