"""Judging the network between this host and another, from how calls to its gate went."""

from __future__ import annotations

import math
from collections.abc import Mapping

from budwood.backends.cluster.messages import Links
from budwood.backends.cluster.timing import Timing


class Link:
    """The recent history of the probes that go to one other host."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._probe_began = math.inf
        self._failing_since = math.inf
        self._recovers_at = -math.inf
        self.is_working = False
        self.error: str | None = None
        """Why the probes fail, once they have done so for longer than an outage may last."""

    def begin_probe(self, now: float) -> None:
        self._probe_began = now

    def end_probe(self, now: float, error: str | None) -> None:
        began = self._probe_began
        self._probe_began = math.inf
        self.is_working = error is None
        if error is not None:
            self._failing_since = min(self._failing_since, began)
            if began >= self._failing_since + self._timing.outage:
                self.error = error
            return
        outage = now - min(self._failing_since, began)
        if outage > self._timing.heartbeat:
            # The connections that the outage hit may be silent for as long again.
            self._recovers_at = now + min(outage, self._timing.outage) + self._timing.probe
        self._failing_since = math.inf
        self.error = None

    def is_delayed(self, now: float) -> bool:
        is_overdue = now > self._probe_began + self._timing.heartbeat
        return is_overdue or self._failing_since <= now or now < self._recovers_at


def summarize(links: Mapping[str, Link], now: float) -> Links:
    return Links(
        working=tuple(host for host, link in links.items() if link.is_working),
        delayed=tuple(host for host, link in links.items() if link.is_delayed(now)),
        broken={host: link.error for host, link in links.items() if link.error is not None},
    )
