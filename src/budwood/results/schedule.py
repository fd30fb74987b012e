"""A trial's configurations over time, through all its ancestors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from budwood.protocol.goal import Goal
from budwood.protocol.records import TrialRecord
from budwood.space.values import ConfigCodec


class Schedule(list[tuple[int, dict[str, Any]]]):
    """A list of pairs: a step, and the configuration that applied from that step on.

    The attributes hold what else `bw.train(fn, schedule=...)` needs to give the same numbers.
    """

    def __init__(
        self, trial: TrialRecord, trials: Sequence[TrialRecord], codec: ConfigCodec, goal: Goal
    ) -> None:
        lineage = _lineage(trial, trials)
        super().__init__((record.first_step, codec.loads(record.config)) for record in lineage)
        self.goal = goal
        self.seed = trial.seed
        self.warm_from = lineage[0].parent
        """The id of the trial whose weights the first ancestor took, if it had a warm start."""
        self.heritages = tuple(record.heritage for record in lineage)
        self.max_steps = trial.cap
        self.cut_at = None if trial.status == "completed" else trial.step
        """The step at which a scheduler or a fault ended the trial."""


def _lineage(trial: TrialRecord, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    """Return the trial and the ancestors whose steps it continued, oldest first."""
    lineage = [trial]
    while trial.parent is not None and trial.first_step > 0:
        trial = trials[trial.parent]
        lineage.append(trial)
    lineage.reverse()
    return lineage
