"""Finding how many workers speed a trial up, by trying one more worker at a time."""

from __future__ import annotations

from typing import NamedTuple

from budwood.protocol.events import Heartbeat

_WINDOW_SECONDS = 0.5
"""The seconds of training over which a speed is measured."""
_LEAST_GAIN = 0.15
"""One more worker must add this share of what each of the other workers contributes."""


class _WindowStart(NamedTuple):
    """The first heartbeat that a group sent with these ranks."""

    ranks: tuple[int, ...]
    heartbeat: Heartbeat


class Autoscaler:
    """Measures one group's speed at each size, and stops its growth when that no longer pays."""

    def __init__(self, least: int, most: int) -> None:
        self.size = least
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
