"""The monitors that the function has set up above its loop."""

from __future__ import annotations

from collections.abc import Iterator

from budwood.protocol.records import Scalar
from budwood.transport.communicator import Communicator
from budwood.trial.scorer import Monitor


class MonitorSet:
    """Gives each monitor one chance to run after each batch."""

    def __init__(self) -> None:
        self.monitors: list[Monitor] = []
        self._has_unmonitored_batch = False

    @property
    def is_due(self) -> bool:
        """Whether a batch has been trained on since the monitors had their last chance."""
        return self._has_unmonitored_batch

    def add(self, monitor: Monitor) -> None:
        self.monitors.append(monitor)

    def note_batch(self) -> None:
        self._has_unmonitored_batch = bool(self.monitors)

    def run(self, version: int, communicator: Communicator) -> Iterator[dict[str, Scalar]]:
        """Run the monitors that are due, and give the metrics of each."""
        self._has_unmonitored_batch = False
        for monitor in self.monitors:
            metrics = monitor.after_batch(version, communicator)
            if metrics is not None:
                yield metrics
