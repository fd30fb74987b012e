"""Judging the network between this host and another host, from the results of probes."""

from __future__ import annotations

import math
from collections.abc import Mapping

from budwood.backends.cluster.messages import LinkReport
from budwood.backends.cluster.timing import Timing


class LinkHealth:
    """The recent history of the probes that go to one other host."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._probe_began_at = math.inf
        """When the current probe began. It is infinite between two probes."""
        self._failing_since = math.inf
        """When the first of the failed probes began. It is infinite while probes succeed."""
        self._recovers_at = -math.inf
        self.is_working = False
        self.error: str | None = None
        """Why the probes fail, once they have done so for longer than an outage may last."""

    def begin_probe(self, now: float) -> None:
        self._probe_began_at = now

    def end_probe(self, now: float, error: str | None) -> None:
        """Note the result of the current probe. `error` is None if the probe got through."""
        began_at = self._probe_began_at
        self._probe_began_at = math.inf
        self.is_working = error is None
        if error is None:
            self._note_success(began_at, now)
        else:
            self._note_failure(began_at, error)

    def _note_failure(self, began_at: float, error: str) -> None:
        self._failing_since = min(self._failing_since, began_at)
        if began_at >= self._failing_since + self._timing.outage:
            self.error = error

    def _note_success(self, began_at: float, now: float) -> None:
        outage = now - min(self._failing_since, began_at)
        if outage > self._timing.heartbeat:
            # The connections that the outage hit may be silent for as long again.
            self._recovers_at = now + min(outage, self._timing.outage) + self._timing.probe
        self._failing_since = math.inf
        self.error = None

    def is_delayed(self, now: float) -> bool:
        """Returns whether an outage, or its aftermath, may be holding up messages on this link."""
        is_probe_overdue = now > self._probe_began_at + self._timing.heartbeat
        is_failing = self._failing_since <= now
        is_recovering = now < self._recovers_at
        return is_probe_overdue or is_failing or is_recovering


def summarize(links: Mapping[str, LinkHealth], now: float) -> LinkReport:
    """Returns the report for the driver, given the link to each host that is being probed."""
    return LinkReport(
        working=tuple(host for host, link in links.items() if link.is_working),
        delayed=tuple(host for host, link in links.items() if link.is_delayed(now)),
        broken={host: link.error for host, link in links.items() if link.error is not None},
    )
