"""What the fleet needs of an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass

from budwood.backends.host import LOOPBACK
from budwood.protocol.hosts import Demand, Host

Arrival = tuple[str, bytes | str]
"""A host, and what its agent has sent; or as text, why that agent is gone."""
AGENT_DIED = "its agent has died"


@dataclass(frozen=True)
class HostSpec:
    """A host, as far as the run may use it."""

    host: Host
    address: str
    gpus: tuple[str, ...] = ()
    """As CUDA names them."""
    cores: tuple[int, ...] = ()
    """Those that its workers may run on, if they are not those of the relay."""


class Engine(ABC):
    fixed: Sequence[HostSpec] = ()
    """All that there will ever be, if that is known."""
    driver_address: str = LOOPBACK
    """The address by which the hosts reach the driver's machine."""

    def supply(self, demand: Demand | None) -> Sequence[HostSpec]:
        """Ask for what is wanted, give back what is spare, and say what the run has now."""
        return self.fixed

    def describe(self) -> str:
        """What there is to be had, for a user whose run is waiting."""
        return "it goes on when its hosts are back"

    @abstractmethod
    def connect(self, host: str) -> None:
        """Start a relay there."""

    @abstractmethod
    def disconnect(self, host: str) -> None:
        """Stop its relay. Nothing more arrives from that one."""

    def set_aside(self, host: str) -> None:  # noqa: B027
        """Keep supplying the host, even after `disconnect`, but reserve nothing there."""

    def take_back(self, host: str) -> None:  # noqa: B027
        """Undo `set_aside`."""

    @abstractmethod
    def can_send(self, host: str) -> bool:
        """If not, `wait` returns once it can."""

    @abstractmethod
    def send(self, host: str, data: bytes) -> None:
        """This never blocks."""

    @abstractmethod
    def wait(self, seconds: float) -> list[Arrival]: ...

    @abstractmethod
    def wake(self) -> None:
        """End a `wait` now. Safe in a signal handler."""

    @abstractmethod
    def close(self) -> None: ...


def unique_name(name: str, taken: Container[str]) -> str:
    """Containers, and nodes that share a machine, may all have the same host name."""
    own, number = name, 1
    while own in taken:
        own = f"{name}-{(number := number + 1)}"
    return own
