"""The interface between the cluster backend and an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import NamedTuple

from msgspec import Struct

from budwood.backends.host import LOOPBACK
from budwood.protocol.hosts import Demand, Host


class HostSpec(Struct, frozen=True):
    """A host, as far as the run may use it."""

    host: Host
    """The host's name, and the amounts of cores and GPUs that the core may give out."""
    address: str
    gpus: tuple[str, ...] = ()
    """The host's GPUs, as CUDA names them."""
    cores: tuple[int, ...] = ()
    """The cores that workers may run on. If this is empty, they run on the relay's cores."""


class AgentData(NamedTuple):
    """The next bytes from the agent on a host."""

    host: str
    data: bytes


class AgentGone(NamedTuple):
    """The agent on a host has ended, or the engine has lost it."""

    host: str
    reason: str = "its agent has died"


Arrival = AgentData | AgentGone


class Engine(ABC):
    """Finds hosts, starts a relay on each, and carries bytes to and from the relays."""

    fixed_hosts: Sequence[HostSpec] = ()
    """All the hosts that the run will ever have. This is empty if hosts come and go."""
    driver_address: str = LOOPBACK
    """The address by which the hosts reach the driver's machine."""

    def supply(self, demand: Demand | None) -> Sequence[HostSpec]:
        """Ask for what is wanted, and give back what is spare. Returns what the run has now."""
        return self.fixed_hosts

    def describe_supply(self) -> str:
        """Returns a clause about what room there is, for a user whose run is waiting."""
        return "it continues when its hosts are back"

    @abstractmethod
    def connect(self, host: str) -> None:
        """Start a relay on the host."""

    @abstractmethod
    def disconnect(self, host: str) -> None:
        """Stop the host's relay. Nothing more arrives from that relay."""

    def set_aside(self, host: str) -> None:  # noqa: B027
        """Keep supplying the host, even after `disconnect`, but reserve nothing there."""

    def take_back(self, host: str) -> None:  # noqa: B027
        """Undo `set_aside`."""

    @abstractmethod
    def can_send(self, host: str) -> bool:
        """Returns whether the engine takes more for the host. If not, `wait` ends once it does."""

    @abstractmethod
    def send(self, host: str, data: bytes) -> None:
        """Send bytes to the host's agent, without blocking."""

    @abstractmethod
    def wait(self, seconds: float) -> list[Arrival]:
        """Wait at most `seconds` for anything from the agents, and return what has come."""

    @abstractmethod
    def wake(self) -> None:
        """Make `wait` return at once. This is safe to call in a signal handler."""

    @abstractmethod
    def close(self) -> None:
        """Stop all the relays, and give back all that the run holds."""


def unique_name(name: str, taken: Container[str]) -> str:
    """Returns `name`, with a number added if it is taken.

    Containers, and nodes that share a machine, may all have the same host name.
    """
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}-{number}"
    return candidate
