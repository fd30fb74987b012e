"""The back end for any engine: an agent on each of its hosts, for as long as that answers.

An agent that has been given up is never heard again, so one that was only frozen can do no harm.
"""

from __future__ import annotations

import itertools
import math
import os
import random
import time
from collections import Counter
from dataclasses import replace

from msgspec import Struct

from budwood import limits
from budwood.backends import host
from budwood.backends.base import Backend, Deliver, News, Notice, Rounds, WorkerNews, end_of
from budwood.backends.cluster import user_modules as modules
from budwood.backends.cluster.driver_side.host_handle import HostHandle
from budwood.backends.cluster.driver_side.network_monitor import CURE, NetworkMonitor
from budwood.backends.cluster.engines.base import Engine, HostSpec
from budwood.backends.cluster.messages import JOB, PACKED, Close, HostConfig, HostError, Neighbour
from budwood.backends.cluster.timing import Timing
from budwood.backends.local.job_pickling import pack
from budwood.backends.local.setup import Setup
from budwood.errors import BudwoodError, StorageError
from budwood.protocol.commands import Discard, Launch, Place, ToAttempt
from budwood.protocol.events import (
    AttemptEnded,
    CapacityChanged,
    DriverStalled,
    HostLost,
    Interrupted,
)
from budwood.protocol.hosts import Demand
from budwood.store.schema import storage_errors
from budwood.trial.job import Job

_SECONDS_TO_START = 600
"""An engine may first have to install an environment."""
_SECONDS_TO_GREET = 60
"""A run on fixed hosts begins without any host that has said nothing for this long."""
_STARTS = 3
_SECONDS_TO_CLOSE = 10
_SUPPLY_AT_MOST_EVERY, _SUPPLY_FOR_EACH = 0.02, 0.0002
"""Seconds. Each process makes it more work, which must stay a small share of the driver's."""
_SPEAK_UP_AFTER = 10
_MASTER_PORTS = range(20_000, 32_000)
"""Below those that the system hands out, and so most likely free on any host."""


class ClusterBackend(Backend):
    def __init__(self, engine: Engine, job: Job, setup: Setup, has_groups: bool) -> None:
        self._engine, self._job, self._setup, self._layout = engine, job, setup, job.layout
        self._has_gates = has_groups and len(engine.fixed) != 1
        self._secret, self._worker_ids = os.urandom(32), itertools.count()
        self._ports = itertools.count(random.SystemRandom().randrange(len(_MASTER_PORTS)))
        self._master = host.LOOPBACK, 0
        self._hosts: dict[str, HostHandle] = {}
        self._timing = Timing(limits.HOST_SILENCE)
        self._network = NetworkMonitor(self._hosts, self._timing)
        self._running: dict[tuple[int, int], HostHandle] = {}
        self._unflushed: set[HostHandle] = set()
        self._failed_starts: Counter[str] = Counter()
        self._news: list[News] = []
        self._fault: Interrupted | None = None
        self._rounds = Rounds()
        self._next_supply = 0.0
        self._stuck_since: float | None = None
        self._has_spoken_up = False
        self._has_begun = self._is_closed = False

    def wait_until_ready(self) -> None:
        with storage_errors(self._layout, "write to"):
            (folder := self._layout.root / JOB).mkdir(parents=True)
            self._roots = modules.collect(folder)
            with open(folder / PACKED, "wb") as file:
                pack(self._job, file)
        while self._missing_hosts() - self._network.aside:
            self._turn(Rounds.interval)
            if self._fault:
                raise (StorageError if self._fault.by_storage else BudwoodError)(self._fault.reason)

    def _missing_hosts(self) -> set[str]:
        """The fixed hosts that the core may not use at present."""
        usable = {name for name, handle in self._hosts.items() if handle.told is not None}
        return {site.host.name for site in self._engine.fixed} - usable

    def wake(self) -> None:
        self._engine.wake()

    def send(self, command: ToAttempt) -> None:
        address = command.trial, command.process_number
        if isinstance(command, Launch):
            if command.host not in self._hosts or self._hosts[command.host].told is None:
                # The core chose it just before it heard of the loss.
                ended = end_of(command, "lost", f"its host {command.host} was lost")
                ended.by_network = command.host in self._network.aside
                self._news.append(ended)
                return
            self._running[address] = self._hosts[command.host]
            self._running[address].launch(command)
            if command.place is not None:
                self._choose_master(command, command.place)
        if (handle := self._running.get(address)) is not None:
            self._post(handle, command)
            self._flush(handle)

    def _choose_master(self, launch: Launch, place: Place) -> None:
        if launch.process_number == 0:
            is_spread = len(set(place.hosts)) > 1
            address = self._hosts[launch.host].address if is_spread else host.LOOPBACK
            self._master = address, _MASTER_PORTS[next(self._ports) % len(_MASTER_PORTS)]
        place.master = self._master  # A group's first launches come together.

    def discard(self, checkpoint_id: str) -> None:
        for handle in self._hosts.values():
            if checkpoint_id in handle.checkpoints:
                handle.checkpoints.remove(checkpoint_id)
                self._post(handle, Discard(checkpoint_id))

    def wait(self, timeout: float, deliver: Deliver) -> None:
        self._turn(0 if self._news else min(timeout, Rounds.interval))
        news, self._news = self._news, []
        deliver(news)

    def _post(self, handle: HostHandle, message: Struct) -> None:
        handle.outbox.put(message)
        self._unflushed.add(handle)

    def _flush(self, handle: HostHandle) -> None:
        with storage_errors(self._layout, "read"):
            while handle.outbox and self._engine.can_send(handle.name):
                if data := handle.outbox.take():
                    self._engine.send(handle.name, data)
        if not handle.outbox:
            self._unflushed.discard(handle)

    def _turn(self, seconds: float) -> None:
        # The core must have heard all that there is, or its demand is about other hosts.
        is_behind = self._news and self.demand
        if not (is_behind or self._is_closed) and time.monotonic() >= self._next_supply:
            self._supply(self.demand() if self.demand else None)
            seconds *= not (self._news and self.demand)
        elif not self._is_closed:
            seconds = min(seconds, max(self._next_supply - time.monotonic(), 0))
        for handle in list(self._unflushed):
            self._flush(handle)
        for name, arrival in self._engine.wait(seconds):
            if name in self._hosts and isinstance(arrival, str):
                self._lose_agent(self._hosts[name], arrival)
            elif name in self._hosts and isinstance(arrival, bytes):
                self._hear(self._hosts[name], arrival)
        if self._rounds.is_due():
            self._inspect()

    def _hear(self, handle: HostHandle, data: bytes) -> None:
        was_open = handle.port is not None
        for news in handle.hear(data):
            self._news.append(news)
            if isinstance(news, AttemptEnded):
                del self._running[news.trial, news.process_number]
                self._network.review(handle, news)
        if handle.outbox:
            self._unflushed.add(handle)
        if handle.trouble is not None:
            self._fail(handle, handle.trouble)
        elif handle.port is not None and not was_open:
            del self._failed_starts[handle.name]
            self._next_supply = 0
            for other in self._neighbours_of(handle):
                for one, two in ((handle, other), (other, handle)):
                    self._post(one, Neighbour(two.name, two.address, two.port or 0))

    def _neighbours_of(self, handle: HostHandle) -> list[HostHandle]:
        return [h for h in self._hosts.values() if h.port and handle.port and h is not handle]

    def _supply(self, demand: Demand | None) -> None:
        sites = {site.host.name: site for site in self._engine.supply(demand)}
        for name in [] if self._fault else [name for name in sites if name not in self._hosts]:
            self._connect(sites[name])
        for handle in self._hosts.values():
            if handle.name not in sites:
                self._dismiss(handle)
        self._tell_the_core(sites)
        self._speak_up(demand)
        if not self._engine.fixed:
            pause = max(_SUPPLY_AT_MOST_EVERY, len(self._running) * _SUPPLY_FOR_EACH)
        elif self._missing_hosts():
            pause = Rounds.interval
        else:
            pause = math.inf  # Hosts that never change need no look until one has been lost.
        self._next_supply = time.monotonic() + pause

    def _connect(self, site: HostSpec) -> None:
        brief = HostConfig(
            setup=replace(self._setup, host=(name := site.host.name)),
            directory=os.getcwd(),
            variables=host.variables_set_here(),
            roots=self._roots,
            cores=site.cores,
            address=site.address if self._has_gates else None,
            secret=self._secret,
            remote=self._layout.remote,
            timing=self._timing,
            driver_address=self._engine.driver_address,
        )
        self._hosts[name] = HostHandle(site, brief, self._layout, self._worker_ids)
        self._engine.connect(name)

    def _hosts_not_set_aside(self) -> list[HostHandle]:
        return [own for own in self._hosts.values() if own.name not in self._network.aside]

    def _tell_the_core(self, sites: dict[str, HostSpec]) -> None:
        staying = [handle for handle in self._hosts_not_set_aside() if not handle.is_closing]
        are_open = [handle for handle in staying if handle.port is not None]
        if self._has_gates and not self._has_begun and len(are_open) < len(staying):
            return  # Or the first group would start small, and not every kind can grow.
        if changed := [handle for handle in are_open if handle.told != sites[handle.name]]:
            self._has_begun = True
            for handle in changed:
                handle.tell(sites[handle.name])
            self._news.append(CapacityChanged(tuple(sites[handle.name].host for handle in changed)))

    def _speak_up(self, demand: Demand | None) -> None:
        """Says why a run gets nowhere, and ends the run if a partition is the reason."""
        is_stuck = demand and (demand.is_held_up or (demand.wanted and not self._running))
        is_starting = any(handle.port is None for handle in self._hosts_not_set_aside())
        if demand is None or not is_stuck or is_starting:
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = time.monotonic()
            self._has_spoken_up = False
        elif time.monotonic() >= self._stuck_since + _SPEAK_UP_AFTER and not self._fault:
            self._explain_the_wait(demand)

    def _explain_the_wait(self, demand: Demand) -> None:
        if link := self._network.lasting_partition():
            self._fault = Interrupted(f"too few hosts can reach each other: {link}. {CURE}")
            self._news.append(self._fault)
        elif not self._has_spoken_up:
            self._has_spoken_up = True
            self._news.append(Notice(f"waiting for room: {self._describe_lack(demand)}"))

    def _describe_lack(self, demand: Demand) -> str:
        cores = sum(handle.told.host.cpus for handle in self._hosts.values() if handle.told)
        if demand.wanted:
            need = demand.wanted[0]
            text = (
                f"it wants {len(demand.wanted)} processes with cpus={need.cpus:g} and "
                f"gpus={need.gpus:g}, and holds {cores:g} cores"
            )
        else:
            text = "an ordered run needs all its places"
        if absent := sorted(self._network.aside & self._hosts.keys()):
            text += f"; the network has cut off {', '.join(absent)}"
        return f"{text}; {self._engine.describe()}"

    def _inspect(self) -> None:
        now, stalled = time.monotonic(), self._rounds.stalled
        if stalled and self._running:
            self._news.insert(0, DriverStalled(stalled))
        for handle in list(self._hosts.values()):
            handle.heard = min(handle.heard + stalled, now)
            self._mind_silence(handle, now - handle.heard)
        if not self._is_closed:
            self._mind_the_network(now)

    def _mind_silence(self, handle: HostHandle, seconds: float) -> None:
        is_aside = handle.name in self._network.aside
        if handle.has_greeted:
            if seconds > self._timing.silence:
                reason = f"its agent has said nothing for {self._timing.silence:g} s"
                self._lose(handle, reason, by_network=is_aside or handle.told is not None)
        elif is_aside:
            pass  # The network may take any time to come back.
        elif self._engine.fixed and seconds > max(_SECONDS_TO_GREET, self._timing.silence):
            self._network.aside.add(handle.name)
            self._news.append(HostLost(handle.name))
            text = f"the host {handle.name} does not answer; the run goes on without it for now"
            self._news.append(Notice(text))
        elif seconds > _SECONDS_TO_START:
            self._lose(handle, f"its agent has said nothing for {_SECONDS_TO_START} s")

    def _mind_the_network(self, now: float) -> None:
        network = self._network
        while loss := network.host_to_give_up(now):
            self._lose(loss.handle, loss.reason, by_network=True, advice=loss.advice)
        if (returned := network.host_to_take_back()) is not None:
            network.aside.remove(returned.name)
            self._engine.take_back(returned.name)
            self._next_supply = 0
            self._news.append(Notice(f"the host {returned.name} can be reached again"))
        self._news += network.delays(now)
        for handle, ping in network.pings(now):
            self._post(handle, ping)
        if self._has_gates:
            for handle, watch in network.watches():
                self._post(handle, watch)

    def _dismiss(self, handle: HostHandle) -> None:
        if not handle.is_closing:
            handle.is_closing = True
            self._post(handle, Close())

    def _fail(self, handle: HostHandle, trouble: HostError) -> None:
        """The run winds down, so that the other hosts' trials can save."""
        if self._fault is None:
            text = f"on the host {handle.name}, {trouble.text.rstrip()}"
            self._fault = Interrupted(text, by_storage=trouble.of_storage)
            self._news.append(self._fault)
        handle.is_closing = True
        self._lose(handle, "it cannot go on")

    def _lose_agent(self, handle: HostHandle, reason: str) -> None:
        """The engine says that the agent is gone. An agent that is cut off ends by itself."""
        now = time.monotonic()
        is_aside = handle.name in self._network.aside
        if is_aside and not handle.has_greeted:
            self._lose(handle, reason, by_network=True)  # It is still out of reach.
        elif (is_aside or handle.told) and self._network.is_out_of_contact(handle, now):
            seconds = now - handle.last_contact
            self._lose(handle, f"{reason}, {seconds:.0f} s after its last answer", by_network=True)
        else:
            self._lose(handle, reason)

    def _lose(
        self, handle: HostHandle, reason: str, by_network: bool = False, advice: str = ""
    ) -> None:
        if by_network and not handle.is_closing:
            self._network.aside.add(handle.name)
            self._engine.set_aside(handle.name)
        elif handle.port is None and not handle.is_closing:
            self._failed_starts[handle.name] += 1
            if self._failed_starts[handle.name] >= _STARTS:
                self._fail(
                    handle, HostError(f"no agent can be started: {reason}", of_storage=False)
                )
                return
        del self._hosts[handle.name]
        self._unflushed.discard(handle)
        self._engine.disconnect(handle.name)
        self._next_supply = 0
        if handle.told is not None:
            self._stuck_since = None
        for other in self._neighbours_of(handle):
            self._post(other, Neighbour(handle.name))
        for address in handle.launches:
            del self._running[address]
        if handle.told is not None:
            self._news.append(HostLost(handle.name))
            if not handle.is_closing:
                text = f"the host {handle.name} was lost: {reason}"
                self._news.append(Notice(f"{text}. {advice}" if advice else text))
        for news in handle.last_news(reason):
            if by_network and isinstance(news, AttemptEnded):
                self._network.excuse(news)
            self._news.append(news)

    def close(self) -> list[WorkerNews]:
        if self._is_closed:
            return []
        self._is_closed, deadline = True, time.monotonic() + _SECONDS_TO_CLOSE
        try:
            for handle in list(self._hosts.values()):
                self._dismiss(handle)
                if handle.port is None:  # It has no worker, and may be slow to start.
                    self._lose(handle, "the run is over")
            while self._hosts and time.monotonic() < deadline:
                self._turn(Rounds.interval)
        finally:
            for handle in list(self._hosts.values()):
                self._lose(handle, "the run is over")
            self._engine.close()
        return [item for item in self._news if isinstance(item, WorkerNews)]
