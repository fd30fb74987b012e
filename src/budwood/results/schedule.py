"""A trial's configurations over time, through all its ancestors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from budwood.protocol.goal import Goal
from budwood.protocol.records import TrialRecord
from budwood.space.values import ConfigCodec


class Schedule(list[tuple[int, dict[str, Any]]]):
    """Pairs of a step and the configuration that applied from it on.

    Beyond the list, it holds what `bw.train(fn, schedule=...)` needs to give the same numbers.
    """

    def __init__(
        self, trial: TrialRecord, trials: Sequence[TrialRecord], names: ConfigCodec, goal: Goal
    ) -> None:
        line = [trial]
        while (parent := line[-1].parent) is not None and line[-1].first_step:
            line.append(trials[parent])
        line.reverse()
        super().__init__((each.first_step, names.loads(each.config)) for each in line)
        self.goal, self.seed, self.warm_from = goal, trial.seed, line[0].parent
        self.heritages = tuple(each.heritage for each in line)
        self.max_steps = trial.cap
        self.cut_at = None if trial.status == "completed" else trial.step
        """The step at which a scheduler or a fault ended the trial."""
