"""Finding how many workers speed a trial up, by trying one more at a time."""

from __future__ import annotations

from budwood.protocol.events import Heartbeat

_WINDOW_SECONDS = 0.5
"""The seconds of training over which a speed is measured."""
_LEAST_GAIN = 0.15
"""The share of a worker's full worth that one more must add."""


class Autoscaler:
    def __init__(self, least: int, most: int) -> None:
        self.size, self._most = least, most
        """How many workers the trial should have."""
        self._speeds: dict[int, float] = {}
        self._since: tuple[tuple[int, ...], Heartbeat] | None = None

    def note(self, ranks: list[int], pulse: Heartbeat) -> None:
        size = len(ranks)
        if self._since is None or self._since[0] != tuple(ranks):
            self._since = tuple(ranks), pulse
            return
        seconds = pulse.seconds - self._since[1].seconds
        if seconds < _WINDOW_SECONDS or size in self._speeds:
            return
        self._speeds[size] = (pulse.samples - self._since[1].samples) / seconds
        before = self._speeds.get(size - 1)
        if before is not None and self._speeds[size] < before * (1 + _LEAST_GAIN / (size - 1)):
            self.size = self._most = size - 1

    @property
    def wants_more(self) -> bool:
        return self.size in self._speeds and self.size < self._most
