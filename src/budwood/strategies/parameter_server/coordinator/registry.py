"""The workers that the sequencer has, and their ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from budwood.strategies.parameter_server.coordinator.call_log import Work
from budwood.strategies.parameter_server.messages import BEFORE, Failed, Goodbye, Left, Request
from budwood.transport.connections import ClientConnection


@dataclass(eq=False)
class WorkerState:
    process_number: int
    caller: ClientConnection
    since: float
    """When it was last answered, or last asked."""
    step: int = BEFORE
    request: Request | None = None
    """The one whose reply it waits for."""
    work: Work | None = None
    """What it has been given a job of, even if that lease has been revoked since."""
    is_reserved: bool = False
    left: Left | None = None
    last_word: Failed | Goodbye | None = None
    fed_by: Work | None = None
    """The last call of which it has had a batch."""


class WorkerRegistry:
    """Rank 0 has been there longest. One that stalls, or gets no batch, goes behind the others."""

    def __init__(self, evaluators: int) -> None:
        self._evaluators = evaluators
        self.hands: list[WorkerState] = []
        self.by_caller: dict[ClientConnection, WorkerState] = {}

    def __iter__(self) -> Iterator[WorkerState]:
        return iter(list(self.hands))

    @property
    def leader(self) -> WorkerState | None:
        return self.hands[0] if self.hands and not self.hands[0].is_reserved else None

    @property
    def reserved(self) -> int:
        return sum(hand.is_reserved for hand in self.hands)

    @property
    def waits(self) -> bool:
        return any(hand.request for hand in self.hands)

    def add(self, hand: WorkerState) -> None:
        hand.is_reserved = self.leader is not None and self.reserved < self._evaluators
        self.by_caller[hand.caller] = hand
        self._append(hand)

    def _append(self, hand: WorkerState) -> None:
        self.hands = sorted([*self.hands, hand], key=lambda each: each.is_reserved)

    def remove(self, hand: WorkerState) -> None:
        self.hands.remove(hand)
        del self.by_caller[hand.caller]

    @property
    def roster(self) -> tuple[int, ...]:
        """Those that it could best do without come last."""
        others = sorted(self.hands[1:], key=lambda hand: not hand.is_reserved)
        return tuple(hand.process_number for hand in (*self.hands[:1], *others))

    def favour(self, work: Work) -> None:
        """The reports of those that have had a batch of it are the ones that mean something."""
        self.hands.sort(key=lambda hand: (hand.is_reserved, hand.fed_by is not work))

    def demote(self, member: int) -> None:
        hand = next(hand for hand in self.hands if hand.process_number == member)
        self.hands.remove(hand)
        self._append(hand)
