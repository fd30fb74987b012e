"""What the virtual parts of a simulation cost."""

import json
from dataclasses import dataclass

CHECKPOINT_BYTES = 6_400_000
"""The size of a 784-512-256-10 network with Adam's state."""
_LINK_BYTES_A_SECOND = 100e6
_STORAGE_LATENCY = 0.03


@dataclass(frozen=True)
class Costs:
    """Each field is in seconds. With the defaults, only the driver's own code takes time."""

    write: float = 0
    """The driver's processor time for one write to a host."""
    read: float = 0
    """The driver's processor time for one read from a host."""
    wait: float = 0
    """The driver's processor time for one wait, however many reads follow it."""
    byte: float = 0
    """The driver's processor time for each byte of a checkpoint that passes through it."""
    reserve: float = 0
    """The driver's processor time for getting one placement group."""
    release: float = 0
    """The driver's processor time for giving one placement group back."""
    connect: float = 0
    """The driver's processor time for starting one relay, and for connecting to it."""
    round_trip: float = 0
    """The time from a worker to an idle driver and back."""
    new_agent: float = 0
    """The time from the driver's call for an agent until the agent's first launch."""
    new_worker: float = 0
    """What a trial's start takes on top, in a worker that has run no trial yet."""
    start: float = 0
    """The time from the launch of a new trial to its first step."""
    restore: float = 0
    """The time from the launch of a paused trial to its next step, with its checkpoint at hand."""
    save: float = 0
    """The time for which a checkpoint holds its worker up, apart from the network."""

    @classmethod
    def read_from(cls, path):
        return cls(**json.loads(path.read_text()))

    @property
    def transfer(self):
        """The time for which a checkpoint is on the network. This is assumed, and not measured."""
        return _STORAGE_LATENCY + CHECKPOINT_BYTES / _LINK_BYTES_A_SECOND
