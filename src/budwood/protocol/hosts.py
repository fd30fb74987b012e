"""A machine, as the core sees it: an amount of cores and GPUs."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec import Struct

from budwood.protocol.records import Resources

SLACK = 1e-6  # Ten shares of 0.1 must fit into one.


class Host(Struct, array_like=True):
    """An amount of one machine."""

    name: str
    cpus: float
    gpus: tuple[float, ...] = ()
    """A share of each, from 0 to 1."""

    def room_for(self, need: Resources) -> int:
        count = int((self.cpus + SLACK) / need.cpus)
        if need.gpus >= 1:
            count = min(count, sum(free > 1 - SLACK for free in self.gpus) // int(need.gpus))
        elif need.gpus:
            count = min(count, sum(max(int((free + SLACK) / need.gpus), 0) for free in self.gpus))
        return max(count, 0)


@dataclass(frozen=True)
class Demand:
    """What an engine needs to know, to reserve no more than the run can use."""

    wanted: list[Resources]
    """Processes that would start if they had room."""
    spare: dict[str, Host]
    """What is not in use, by host."""
    is_held_up: bool = False
    """The run is ordered and lacks a seat, so even the trials that have a process only wait."""
