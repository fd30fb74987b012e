"""The engine of a simulation, which charges the driver for what a real engine would cost."""

from benchmarks.many_workers.host import VirtualHost
from budwood.backends.cluster.engines.base import AgentData, AgentGone, Engine

_LONGEST_BATCH = 3
"""A driver's last round may end far too late, and the world need not catch up with all of that."""


class TimeIsUp(Exception):
    """The simulation's last period is over."""


class VirtualEngine(Engine):
    """Carries the bytes between the driver and virtual hosts, which are fixed as under MPI."""

    def __init__(self, hosts, world, clock):
        self.fixed_hosts = hosts
        self._world = world
        self._costs = world.costs
        self._clock = clock
        self._writes = []
        """What the driver has sent since it last waited: the host, the bytes and the time."""
        self._round_began_at = 0.0
        self._steps_of_round = 0
        self._is_woken = False
        self._is_over = False

    def connect(self, host):
        self._clock.advance(self._costs.connect)
        with self._clock.stopped():
            self._world.timeline.run_until(self._clock())
            self._world.hosts[host] = VirtualHost(host, self._world)

    def disconnect(self, host):
        del self._world.hosts[host]

    def can_send(self, host):
        return True

    def send(self, host, data):
        self._clock.advance(self._costs.write)
        self._writes.append((host, data, self._clock()))

    def wait(self, seconds):
        if self._is_over:
            return [AgentGone(host) for host in self._world.hosts]
        with self._clock.stopped():
            self._end_round()
            self._run_world(0 if self._is_woken else seconds)
            self._is_woken = False
            self._round_began_at = self._clock()
            self._clock.advance(self._costs.wait)
            if self._clock() >= self._world.tally.end:
                self._is_over = True
                raise TimeIsUp
            return self._read()

    def _end_round(self):
        if self._steps_of_round:
            self._world.tally.add_steps(self._steps_of_round, self._round_began_at, self._clock())
            self._steps_of_round = 0

    def _run_world(self, seconds):
        world = self._world
        for write in self._writes:
            world.carry_to(*write)
        self._writes.clear()
        began_at = self._clock()
        world.run_until_unread(min(began_at, world.tally.end + _LONGEST_BATCH), began_at + seconds)
        world.tally.add_idle_driver(began_at, world.now)
        self._clock.advance(max(world.now - began_at, 0))

    def _read(self):
        period = self._world.tally.at(self._clock())
        arrivals = []
        for host, packets in self._world.unread.items():
            self._clock.advance(self._costs.read)
            for packet in packets:
                self._clock.advance(self._costs.byte * packet.checkpoint_bytes)
                self._steps_of_round += packet.steps
                period.checkpoints += packet.checkpoints
            data = b"".join(packet.data for packet in packets)
            arrivals.append(AgentData(host, data) if data else AgentGone(host))
        self._world.unread.clear()
        return arrivals

    def wake(self):
        self._is_woken = True

    def close(self):
        with self._clock.stopped():
            self._world.workers.close()
