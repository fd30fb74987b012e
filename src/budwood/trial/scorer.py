"""Going over a data set with a model that stays as it is, in batches that any worker can take."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from budwood.data.sources import Source
from budwood.transport.communicator import Communicator


@dataclass(frozen=True)
class Scorer:
    source: Source
    batch_size: int
    score: Callable[[Iterable[int]], list[Any]]
    """Gives a part of the result for the batch with each of these numbers."""
    merge: Callable[[list[Any]], Any]

    @property
    def batches(self) -> int:
        return -(-self.source.length // self.batch_size)

    def together(self, team: Communicator) -> Any:
        """As a collective operation."""

        def operation() -> list[Any]:
            own = self.score(range(team.rank, self.batches, team.size))
            by_rank = team.gather(f"evaluate of {self.source.length} samples", own)
            return [by_rank[n % team.size][n // team.size] for n in range(self.batches)]

        return self.merge(team.run(operation))


@dataclass
class Cadence:
    versions: int | None
    seconds: float | None
    last: float = field(default_factory=monotonic)

    def is_due(self, version: int) -> bool:
        if self.seconds is not None:
            return monotonic() >= self.last + self.seconds
        return version % (self.versions or 1) == 0

    def start_anew(self) -> None:
        """The seconds count from the end of an evaluation, so a slow one leaves time to train."""
        self.last = monotonic()


@dataclass(frozen=True)
class Monitor:
    scorer: Scorer
    cadence: Cadence

    def after_batch(self, version: int, team: Communicator) -> Any:
        """Without servers: the result, if one is due."""
        is_due = self.cadence.is_due(version)
        if self.cadence.seconds is not None:
            is_due = team.run(lambda: team.gather("the clock of a monitor", is_due)[0])
        if not is_due:
            return None
        result = self.scorer.together(team)
        self.cadence.start_anew()
        return result
