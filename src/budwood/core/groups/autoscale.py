"""Finding how many workers speed a trial up, by trying one more worker at a time."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from budwood.protocol.events import Heartbeat

_WINDOW_SECONDS = 0.5
"""The seconds of training over which a speed is measured."""
_LEAST_GAIN = 0.15
"""One more worker must add this share of what each of the other workers contributes."""
_FINDINGS_KEPT = 4
"""A new group starts at the smallest size that the last so many groups have grown to."""
_GROUPS_FOR_EACH_CHECK = 32
"""One in so many groups starts small all the same, as other configurations may scale worse."""


class _WindowStart(NamedTuple):
    """The first heartbeat that a group sent with these ranks."""

    ranks: tuple[int, ...]
    heartbeat: Heartbeat


class SizeFindings:
    """Remembers how far the latest groups grew, so that a new group can start at that size."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._sizes: deque[int] = deque(maxlen=_FINDINGS_KEPT)
        self._groups_started = 0

    def add(self, size: int) -> None:
        self._sizes.append(size)

    def next_starting_size(self) -> int:
        """Returns how many workers the next group should start with, if they are free."""
        self._groups_started += 1
        if len(self._sizes) < _FINDINGS_KEPT or self._groups_started % _GROUPS_FOR_EACH_CHECK == 0:
            return self._least
        return min(self._sizes)


class Autoscaler:
    """Measures one group's speed at each size, and stops its growth when that no longer pays."""

    def __init__(self, size: int, most: int, findings: SizeFindings | None) -> None:
        """`findings` is told of the size at which the growth has stopped."""
        self._findings = findings
        self.size = size
        """How many workers the trial should have."""
        self._most = most
        self._speeds: dict[int, float] = {}
        """The samples per second at each size that has been measured."""
        self._window_start: _WindowStart | None = None

    @property
    def wants_more(self) -> bool:
        """True if the present size has been measured, and a larger size is worth a try."""
        return self.size in self._speeds and self.size < self._most

    def needs_heartbeats(self, ranks: list[int]) -> bool:
        """Returns True until the speed of a group of this size has been measured."""
        return len(ranks) not in self._speeds

    def grow(self) -> None:
        self.size += 1

    def shrink_to(self, size: int) -> None:
        """Give workers back to the run. The group may grow again later."""
        self.size = size

    def note_heartbeat(self, ranks: list[int], heartbeat: Heartbeat) -> None:
        start = self._window_start
        if start is None or start.ranks != tuple(ranks):
            self._window_start = _WindowStart(tuple(ranks), heartbeat)
            return
        size = len(ranks)
        seconds = heartbeat.seconds - start.heartbeat.seconds
        if seconds < _WINDOW_SECONDS or size in self._speeds:
            return
        speed = (heartbeat.samples - start.heartbeat.samples) / seconds
        self._speeds[size] = speed

        smaller = size - 1
        if smaller in self._speeds and speed < self._speeds[smaller] * (1 + _LEAST_GAIN / smaller):
            self.size = smaller
            self._most = smaller
        if self._findings is not None and self._most in self._speeds:
            self._findings.add(self._most)
            self._findings = None
