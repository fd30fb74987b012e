"""The ranking that names a run's winner. It is worked out from the trials' records alone."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from budwood.core.ranking.repeats import Repeats, has_whole_score, pooled_noise, take_together
from budwood.core.ranking.terms import Terms
from budwood.protocol.goal import Goal
from budwood.protocol.records import TrialRecord

_CREDIT_FOR_A_RACE = 2
"""The credit for a configuration that `confirm` has raced, in standard deviations of the noise.

The searcher may leave a configuration out of the race because its one good score looks like luck.
That score must not then beat the means of the configurations that did race.
"""


class FinalRanking:
    """Ranks the configurations by the mean of their repeats, and leaves out partial scores.

    Attributes:
        repeats: The summary of each configuration that has a score, by its first trial's id.
        noise: The standard deviation of a score between repeats, if there are any.
        leaders: The configurations that meet the constraints, best first.
        ids: The trials of those configurations in the same order, so that the winner comes first.
    """

    def __init__(self, trials: Sequence[TrialRecord], goal: Goal) -> None:
        self._goal = goal
        self.terms = Terms.of(goal, trials)
        self.has_partial_scores = any(map(self.terms.is_partial, trials))
        by_configuration: defaultdict[int, list[TrialRecord]] = defaultdict(list)
        for trial in trials:
            if has_whole_score(trial, self.terms):
                by_configuration[trial.first_repeat].append(trial)
        self.repeats: dict[int, Repeats] = {}
        for first_id in sorted(by_configuration):
            repeats = take_together(by_configuration[first_id], goal, self.terms)
            assert repeats is not None
            self.repeats[first_id] = repeats
        self.noise = pooled_noise(self.repeats.values())

        feasible = [each for each in self.repeats.values() if goal.is_met(each.means)]
        self.leaders = in_cautious_order(feasible, goal, tried=len(self.repeats))
        self.ids: list[int] = []
        for leader in self.leaders:
            siblings = by_configuration[trials[leader.best].first_repeat]
            others = [trial for trial in siblings if trial.id != leader.best]
            others.sort(key=lambda trial: goal.losses(trial.scores))
            self.ids.append(leader.best)
            self.ids += [trial.id for trial in others if goal.is_met(trial.scores)]

    @cached_property
    def front(self) -> list[int]:
        """The ids of the trials that stand for the configurations on the Pareto front."""
        if not self._goal.has_front:
            return [each.best for each in self.leaders if each.loss == self.leaders[0].loss]
        from budwood.core.ranking.pareto import front  # Importing numpy is slow.

        return front({each.best: self._goal.losses(each.means) for each in self.leaders})

    @property
    def winners(self) -> list[int]:
        """The front if there are several objectives, and otherwise the best trial, if any."""
        return self.front if self._goal.has_front else self.ids[:1]


def in_cautious_order(configurations: list[Repeats], goal: Goal, tried: int) -> list[Repeats]:
    """Sort the configurations, best first, so that a mean of fewer repeats must lead by more.

    The luckiest of n configurations that were `tried` lies about sqrt(2 ln n) standard errors from
    its true mean, so each mean is made worse by that much. Among configurations with equally many
    repeats, the mean alone decides.
    """
    noise = pooled_noise(configurations)
    if goal.has_front or not noise or not math.isfinite(noise):
        return sorted(configurations, key=lambda each: goal.losses(each.means))
    luck = noise * math.sqrt(2 * math.log(tried))

    def cautious_loss(repeats: Repeats) -> tuple[float, float]:
        credit = _CREDIT_FOR_A_RACE * noise if repeats.has_raced else 0
        return repeats.loss + luck * repeats.size**-0.5 - credit, repeats.loss

    return sorted(configurations, key=cautious_loss)
