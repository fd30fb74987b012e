"""How long the driver and the hosts wait for each other."""

from __future__ import annotations

from msgspec import Struct

_SHORTEST_HEARTBEAT = 0.25
SHORTEST_HOLD = 0.005
_HOLD_PER_HOST = 0.0004
LOG_SECONDS_PER_PROCESS = 0.0025
"""The driver opens a file for each piece of a log, so a large run sends its logs less often."""


class Timing(Struct, frozen=True, array_like=True):
    """The time limits for faults of the network, in seconds. All are derived from `silence`.

    TCP doubles its pause after each lost packet, so a connection stays silent for up to twice as
    long as the outage that hit it. A new connection has no such pause, and so shows at once
    whether the network works.
    """

    silence: float
    """The silence after which a host or a driver is given up: 65 s by default."""

    @property
    def outage(self) -> float:
        """The longest outage that loses no host: 30 s by default."""
        return self.silence * 30 / 65

    @property
    def heartbeat(self) -> float:
        """The time between two signs of life: 1 s by default."""
        return max(self.silence / 65, _SHORTEST_HEARTBEAT)

    @property
    def probe(self) -> float:
        """The time that a new connection may take before it counts as failed: 4 s by default."""
        return 4 * self.heartbeat

    def hold(self, host_count: int) -> float:
        """The time for which a host holds a message that is not urgent: 5 to 500 ms by default.

        The message may then share a write with later messages. It takes many hosts for that to
        matter to the driver. The answer to a ping is held too, and must not look late.
        """
        return min(max(host_count * _HOLD_PER_HOST, SHORTEST_HOLD), self.heartbeat / 2)
