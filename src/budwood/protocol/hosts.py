"""Hosts as the core sees them, which is as amounts of cores and GPUs."""

from __future__ import annotations

from msgspec import Struct

from budwood.protocol.records import Resources

SLACK = 1e-6
"""The allowance for rounding: ten shares of 0.1 must fit into 1."""


class Host(Struct, array_like=True):
    """An amount of one machine's cores and GPUs."""

    name: str
    cpus: float
    gpus: tuple[float, ...] = ()
    """A share of each of the machine's GPUs, from 0 to 1."""

    def room_for(self, need: Resources) -> int:
        """Returns how many processes with this need fit into the amount."""
        count = int((self.cpus + SLACK) / need.cpus)
        if need.gpus >= 1:
            whole_gpus = [share for share in self.gpus if share > 1 - SLACK]
            count = min(count, len(whole_gpus) // int(need.gpus))
        elif need.gpus:
            on_each_gpu = [max(int((share + SLACK) / need.gpus), 0) for share in self.gpus]
            count = min(count, sum(on_each_gpu))
        return max(count, 0)


class Demand(Struct, frozen=True):
    """What an engine needs to know in order to reserve no more than the run can use."""

    wanted: list[Resources]
    """The needs of the processes that would start if they had room."""
    spare: dict[str, Host]
    """What the run holds but does not use, by the name of the host."""
    is_held_up: bool = False
    """The run is ordered and lacks a slot, so even the trials that have a process only wait."""
