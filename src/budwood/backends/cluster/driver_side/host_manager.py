"""The life of each host's agent, as the driver sees it: from its start until it is given up.

An agent that has been given up is never heard again, so an agent that was only frozen can do no
harm when it wakes.
"""

from __future__ import annotations

import itertools
import math
import os
import time
from collections import Counter, defaultdict

from msgspec import Struct
from msgspec.structs import replace

from budwood import limits
from budwood.backends import host
from budwood.backends.base import News, Notice, ProcessKey, process_key
from budwood.backends.cluster.driver_side.host_handle import Holders, HostHandle
from budwood.backends.cluster.driver_side.network_monitor import NetworkMonitor
from budwood.backends.cluster.engines.base import AgentData, Engine, HostSpec
from budwood.backends.cluster.messages import AddPeer, HostConfig, HostError, RemovePeer, ShutDown
from budwood.backends.cluster.timing import Timing
from budwood.backends.local.setup import Setup
from budwood.layout import Layout
from budwood.protocol.commands import Discard, Launch
from budwood.protocol.events import AttemptEnded, HostLost, Interrupted
from budwood.store.schema import storage_errors

_SECONDS_TO_START = 600
"""An engine may first have to install an environment."""
_SECONDS_TO_GREET = 60
"""A run on fixed hosts begins without any host that has said nothing for this long."""
_MAX_FAILED_STARTS = 3
_SECRET_BYTES = 32


class HostManager:
    """Starts agents through an engine, exchanges messages with them, and gives them up."""

    def __init__(
        self, engine: Engine, layout: Layout, setup: Setup, news: list[News], has_groups: bool
    ) -> None:
        """Whatever the driver must hear of is appended to `news`."""
        self._engine = engine
        self._layout = layout
        self._setup = setup
        self._news = news
        self._timing = Timing(limits.HOST_SILENCE)
        self._secret = os.urandom(_SECRET_BYTES)
        self._worker_ids = itertools.count()
        self._failed_starts: Counter[str] = Counter()
        self._unflushed: set[HostHandle] = set()
        self._holders: Holders = defaultdict(set)

        self.needs_tunnels = has_groups and len(engine.fixed_hosts) != 1
        self.module_roots: list[str] = []
        """The folders that the user's modules were copied from. Set this before `connect`."""
        self.handles: dict[str, HostHandle] = {}
        self.running: dict[ProcessKey, HostHandle] = {}
        """The host of each process that has been launched and has not ended."""
        self.network = NetworkMonitor(self.handles, self._timing)
        self.has_changed = False
        """Becomes True when a host is ready, lost or taken back. Whoever acts on it resets it."""
        self.capacity_lost_at = -math.inf
        """When the run last lost a host that the core was using."""
        self.failure: Interrupted | None = None
        """The fault that ends the run, if there has been one."""

    def connect(self, spec: HostSpec) -> None:
        """Start an agent on the host."""
        name = spec.host.name
        config = HostConfig(
            setup=replace(self._setup, host=name),
            working_directory=os.getcwd(),
            variables=host.variables_set_by_program(),
            module_roots=self.module_roots,
            cores=spec.cores,
            tunnel_address=spec.address if self.needs_tunnels else None,
            secret=self._secret,
            checkpoint_url=self._layout.remote,
            timing=self._timing,
            driver_address=self._engine.driver_address,
        )
        self.handles[name] = HostHandle(spec, config, self._layout, self._worker_ids, self._holders)
        self._engine.connect(name)

    def dismiss(self, handle: HostHandle) -> None:
        """Ask the agent to exit. The engine reports when the agent has done so."""
        if not handle.is_closing:
            handle.is_closing = True
            self.queue(handle, ShutDown())

    def not_set_aside(self) -> list[HostHandle]:
        return [
            handle for name, handle in self.handles.items() if name not in self.network.set_aside
        ]

    def missing_fixed_hosts(self) -> set[str]:
        """Returns the engine's fixed hosts that the core may not use at present."""
        offered = {name for name, handle in self.handles.items() if handle.offered is not None}
        return {spec.host.name for spec in self._engine.fixed_hosts} - offered

    def note_launch(self, handle: HostHandle, launch: Launch) -> None:
        self.running[process_key(launch)] = handle
        handle.note_launch(launch)
        self.network.note_launch(launch.trial, handle.name)

    def _note_end(self, handle: HostHandle, trial: int, process_number: int) -> None:
        del self.running[trial, process_number]
        self.network.note_end(trial, handle.name)

    def discard_copies(self, checkpoint_id: str) -> None:
        """Have the hosts remove a checkpoint. The word goes with their next message or ping."""
        for handle in self._holders.pop(checkpoint_id, ()):
            if self.handles.get(handle.name) is handle:
                handle.stream_queue.put(Discard(checkpoint_id))

    def fail_run(self, failure: Interrupted) -> None:
        """Have the run wind down, so that trials can still save. Only the first failure counts."""
        if self.failure is None:
            self.failure = failure
            self._news.append(failure)

    # Sending and receiving

    def queue(self, handle: HostHandle, message: Struct) -> None:
        """Queue a message, which goes at the next `flush` or `exchange`."""
        handle.stream_queue.put(message)
        self._unflushed.add(handle)

    def flush(self) -> None:
        """Give the engine as much of what is queued as the engine takes."""
        if not self._unflushed:
            return
        with storage_errors(self._layout, "read"):
            for handle in list(self._unflushed):
                self._flush_host(handle)

    def _flush_host(self, handle: HostHandle) -> None:
        while not handle.stream_queue.is_empty and self._engine.can_send(handle.name):
            data = handle.stream_queue.take()
            if data:
                self._engine.send(handle.name, data)
        if handle.stream_queue.is_empty:
            self._unflushed.discard(handle)

    def exchange(self, timeout: float) -> None:
        """Send what is queued, and act on whatever arrives within `timeout` seconds."""
        self.flush()
        for arrival in self._engine.wait(timeout):
            handle = self.handles.get(arrival.host)
            if handle is None:  # An earlier arrival has made the driver give this host up.
                continue
            if isinstance(arrival, AgentData):
                self._receive(handle, arrival.data)
            else:
                self._on_agent_gone(handle, arrival.reason)

    def _receive(self, handle: HostHandle, data: bytes) -> None:
        was_ready = handle.is_ready
        for item in handle.receive(data):
            self._news.append(item)
            if isinstance(item, AttemptEnded):
                self._note_end(handle, item.trial, item.process_number)
                self.network.excuse_if_caused_by_outage(handle, item)
        if not handle.stream_queue.is_empty:
            self._unflushed.add(handle)
        if handle.error is not None:
            self._on_host_error(handle, handle.error)
        elif handle.is_ready and not was_ready:
            self._on_ready(handle)

    def _on_ready(self, handle: HostHandle) -> None:
        del self._failed_starts[handle.name]
        self.has_changed = True
        for peer in self._tunnel_peers_of(handle):
            self._introduce(peer, to=handle)
            self._introduce(handle, to=peer)

    def _introduce(self, peer: HostHandle, to: HostHandle) -> None:
        assert peer.tunnel_port is not None
        self.queue(to, AddPeer(peer.name, peer.address, peer.tunnel_port))

    def _tunnel_peers_of(self, handle: HostHandle) -> list[HostHandle]:
        if handle.tunnel_port is None:
            return []
        return [
            peer
            for peer in self.handles.values()
            if peer is not handle and peer.tunnel_port is not None
        ]

    # Periodic checks

    def check_silence(self, now: float, stalled_seconds: float) -> None:
        """Deal with silent agents. The driver's own `stalled_seconds` do not count as silence."""
        for handle in list(self.handles.values()):
            handle.last_heard_at = min(handle.last_heard_at + stalled_seconds, now)
            silence = now - handle.last_heard_at
            if not handle.has_greeted:
                self._check_time_to_greet(handle, silence)
            elif silence > self._timing.silence:
                reason = f"its agent has said nothing for {self._timing.silence:g} s"
                self.give_up(handle, reason, by_network=self._has_worked_before(handle))

    def _has_worked_before(self, handle: HostHandle) -> bool:
        """Returns whether the host has been in use, so that its silence points to the network."""
        return handle.offered is not None or handle.name in self.network.set_aside

    def _check_time_to_greet(self, handle: HostHandle, silence: float) -> None:
        name = handle.name
        if name in self.network.set_aside:
            return  # The network may take any time to come back.
        if self._engine.fixed_hosts and silence > max(_SECONDS_TO_GREET, self._timing.silence):
            self.network.set_aside.add(name)
            self._news.append(HostLost(name))
            text = f"the host {name} does not answer; the run continues without it for now"
            self._news.append(Notice(text))
        elif silence > _SECONDS_TO_START:
            self.give_up(handle, f"its agent has said nothing for {_SECONDS_TO_START} s")

    def check_network(self, now: float) -> None:
        """Carry out the network monitor's decisions, and send its pings and probe lists."""
        while (loss := self.network.host_to_give_up(now)) is not None:
            self.give_up(loss.handle, loss.reason, by_network=True, advice=loss.advice)
        if (returned := self.network.host_to_take_back()) is not None:
            self.network.set_aside.remove(returned.name)
            self._engine.take_back(returned.name)
            self.has_changed = True
            self._news.append(Notice(f"the host {returned.name} can be reached again"))
        self._news.extend(self.network.delays(now))
        for handle, ping in self.network.due_pings(now, len(self.running)):
            self.queue(handle, ping)
        if self.needs_tunnels:
            for handle, probe_list in self.network.probe_changes():
                self.queue(handle, probe_list)

    # Giving agents up

    def _on_host_error(self, handle: HostHandle, error: HostError) -> None:
        text = f"on the host {handle.name}, {error.text.rstrip()}"
        self.fail_run(Interrupted(text, by_storage=error.is_storage_error))
        handle.is_closing = True
        self.give_up(handle, "it cannot continue")

    def _on_agent_gone(self, handle: HostHandle, reason: str) -> None:
        """Act on the engine's word that an agent is gone.

        An agent that is cut off ends by itself, so this too may be the network's doing.
        """
        now = time.monotonic()
        is_still_out_of_reach = handle.name in self.network.set_aside and not handle.has_greeted
        if is_still_out_of_reach:
            self.give_up(handle, reason, by_network=True)
        elif self._has_worked_before(handle) and self.network.is_out_of_contact(handle, now):
            seconds = now - handle.last_round_trip_at
            reason = f"{reason}, {seconds:.0f} s after its last answer"
            self.give_up(handle, reason, by_network=True)
        else:
            self.give_up(handle, reason)

    def give_up(
        self, handle: HostHandle, reason: str, by_network: bool = False, advice: str = ""
    ) -> None:
        """Stop the host's agent, and end its attempts. The host may get a new agent later."""
        if by_network and not handle.is_closing:
            self.network.set_aside.add(handle.name)
            self._engine.set_aside(handle.name)
        elif not handle.is_ready and not handle.is_closing:
            self._failed_starts[handle.name] += 1
            if self._failed_starts[handle.name] >= _MAX_FAILED_STARTS:
                self._on_host_error(handle, HostError(f"no agent can be started: {reason}"))
                return
        self._disconnect(handle)
        if handle.offered is not None:
            self._announce_loss(handle, reason, advice)
        for item in handle.give_up(reason):
            if by_network and isinstance(item, AttemptEnded):
                self.network.excuse(item)
            self._news.append(item)

    def _disconnect(self, handle: HostHandle) -> None:
        del self.handles[handle.name]
        self._unflushed.discard(handle)
        self._engine.disconnect(handle.name)
        self.has_changed = True
        for peer in self._tunnel_peers_of(handle):
            self.queue(peer, RemovePeer(handle.name))
        for trial, process_number in handle.launches:
            self._note_end(handle, trial, process_number)

    def _announce_loss(self, handle: HostHandle, reason: str, advice: str) -> None:
        self.capacity_lost_at = time.monotonic()
        self._news.append(HostLost(handle.name))
        if not handle.is_closing:
            text = f"the host {handle.name} was lost: {reason}"
            self._news.append(Notice(f"{text}. {advice}" if advice else text))
