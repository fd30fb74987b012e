"""Evaluating a model that does not change meanwhile, in batches that any worker can score."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from msgspec import Struct, field

from budwood.data.sources import Source
from budwood.transport.communicator import Communicator


class Scorer(Struct, frozen=True):
    """One evaluation of a data set: how to score each batch, and how to merge the scores."""

    source: Source
    batch_size: int
    score: Callable[[Iterable[int]], list[Any]]
    """Takes the numbers of some batches, and returns the score of each of those batches."""
    merge: Callable[[list[Any]], Any]
    """Takes the scores of all batches in the data's order, and returns the result."""

    @property
    def batches(self) -> int:
        return math.ceil(self.source.length / self.batch_size)

    def together(self, communicator: Communicator) -> Any:
        """Evaluate as a collective operation, in which the ranks take the batches in turn."""

        def score_all_batches() -> list[Any]:
            ranks = communicator.size
            own_scores = self.score(range(communicator.rank, self.batches, ranks))
            by_rank = communicator.gather(f"evaluate of {self.source.length} samples", own_scores)
            return [by_rank[number % ranks][number // ranks] for number in range(self.batches)]

        return self.merge(communicator.run(score_all_batches))


class Cadence(Struct):
    """How often a monitor runs: every so many versions of the model, or every so many seconds."""

    versions: int | None
    seconds: float | None
    timer_start: float = field(default_factory=monotonic)

    def is_due(self, version: int) -> bool:
        if self.seconds is not None:
            return monotonic() >= self.timer_start + self.seconds
        assert self.versions is not None
        return version % self.versions == 0

    def restart_timer(self) -> None:
        """Call this when an evaluation ends, so that a slow evaluation leaves time to train."""
        self.timer_start = monotonic()


class Monitor(Struct, frozen=True):
    """An evaluation that is repeated during training. `budwood.torch.monitor` makes these."""

    scorer: Scorer
    cadence: Cadence

    def after_batch(self, version: int, communicator: Communicator) -> Any:
        """Returns the result if an evaluation is due, or else None.

        A parameter server does not call this, since its coordinator schedules the monitors.
        """
        is_due = self.cadence.is_due(version)
        if self.cadence.seconds is not None:
            # The ranks must agree, so the leader's clock decides.
            votes = communicator.run(lambda: communicator.gather("the clock of a monitor", is_due))
            is_due = votes[0]
        if not is_due:
            return None
        result = self.scorer.together(communicator)
        self.cadence.restart_timer()
        return result
