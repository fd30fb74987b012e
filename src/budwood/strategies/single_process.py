"""The strategy of a trial that is one process."""

from __future__ import annotations

from budwood.protocol.records import Scalar
from budwood.strategies.replicated import ReplicatedStrategy
from budwood.transport.communicator import Communicator


class SingleProcess(ReplicatedStrategy):
    """The only worker is the leader, and takes each batch whole."""

    communicator = Communicator()

    def settle_step(self, metrics: dict[str, Scalar]) -> None:
        reporter = self.parts.reporter
        reporter.obey(reporter.submit(metrics))
