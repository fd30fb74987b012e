"""All that lies beyond the driver in a simulation: the network, the hosts and their workers."""

from collections import defaultdict
from functools import partial
from random import Random

from simulator.scenario import Faults, Function
from simulator.timeline import Timeline
from simulator.worker.process import Environment
from simulator.worker.storage import Disk
from simulator.workers import Workers


class World:
    """Runs in virtual time, behind the driver's clock. The engine has it catch up."""

    def __init__(self, request, costs, tally):
        self.costs = costs
        self.tally = tally
        self.timeline = Timeline()
        self.disk = Disk({})
        self.hosts = {}
        self.unread = defaultdict(list)
        """For each host, the packets that have reached the driver's machine."""
        self._host_of_process = {}
        # Only the latency of this description counts, as the benchmark has a function of its own.
        description = Function("loop", 0, 1, False, (), latency=0)
        environment = Environment(
            description,
            request.plan,
            self.disk,
            clock=lambda: self.now,
            rng=Random(0),
            checkpoint_every=request.job.checkpoint_every,
        )
        self.workers = Workers(environment, self.timeline, Faults(), self._pass_to_host)

    @property
    def now(self):
        return self.timeline.now

    def start(self, launch):
        self._host_of_process[launch.trial, launch.process_number] = self.hosts[launch.host]
        self.workers.start(launch, is_host_lost=False)

    def _pass_to_host(self, event):
        self._host_of_process[event.trial, event.process_number].send_event(event)

    def carry(self, host, packet):
        """Take a packet from a host to the driver. An empty packet says that the agent is gone."""
        self.timeline.after(self.costs.round_trip / 2, partial(self._arrive, host, packet))

    def _arrive(self, host, packet):
        self.unread[host].append(packet)

    def carry_to(self, host, data, sent_at):
        delay = sent_at - self.now + self.costs.round_trip / 2
        self.timeline.after(delay, partial(self.hosts[host].receive, data))

    def run_until_unread(self, earliest, latest):
        """Run up to `earliest`, and then until something has come, but not beyond `latest`."""
        self.timeline.run_until(earliest)
        while not self.unread and self.now < latest:
            self.timeline.run_until(min(self.timeline.next_time, latest))
