"""A trial's scores over its steps, and the ranking of trials by one objective."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from budwood.core.ranking.metric_means import MetricMean
from budwood.core.ranking.repeats import mean_of
from budwood.core.sorted_index import SortedIndex
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scalar, Scores

if TYPE_CHECKING:
    from budwood.core.ranking.pareto import ParetoRanking


class _MetricReport(NamedTuple):
    """One value of a metric, and the step that reported it."""

    step: int
    value: Scalar


class Curve:
    """The learning curve of one trial: the steps that have a score, in order.

    `steps`, `scores` and `losses` each have one entry for each such step.
    """

    __slots__ = (
        "_earlier_bests",
        "_means",
        "_metric_means",
        "_reports_by_metric",
        "before_return",
        "best",
        "losses",
        "scores",
        "steps",
    )

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.scores: list[Scores] = []
        self.losses: list[float] = []
        self.best = 0
        """The index of the lowest loss, or of the first among equal losses."""
        self._earlier_bests: list[int] = []
        """The values that `best` has had before, to which a truncation goes back."""
        self.before_return: Curve | None = None
        """A copy of the curve from before the function returned a score, if it has done so."""
        self._means: list[Scores] | None = None
        """A cache of running means: of the first score, of the first two scores, and so on."""
        self._reports_by_metric: dict[str, list[_MetricReport]] | None = None
        """The values that each of the goal's metrics has had. Only `assemble` needs them."""
        self._metric_means: list[MetricMean] | None = None
        """The reports of each of the goal's metrics, if there are several and scores are means."""

    def extend(
        self, goal: Goal, step: int, metrics: dict[str, Scalar], is_returned: bool = False
    ) -> bool:
        """Take in a report. Return True if the report gives the step a score.

        With `is_returned`, the report holds the score that the function has returned.
        """
        if goal.score == "mean" and goal.objectives and not goal.is_plain:
            return self._extend_means(goal, step, metrics, is_returned)
        if is_returned:
            self._note_return()
        if goal.is_plain or not goal.objectives:
            scores = goal.scores(metrics)
        else:
            scores = self.assemble(goal, step, metrics)
        if scores is None:
            return False
        self.put(step, scores, goal.loss(scores))
        return True

    def _extend_means(
        self, goal: Goal, step: int, metrics: dict[str, Scalar], is_returned: bool
    ) -> bool:
        """Take in a report, for a goal with several metrics whose scores are means.

        The curve stays empty until every metric has been reported. From then on it has each step
        that reported the first objective.
        """
        if self._metric_means is None:
            self._metric_means = [MetricMean() for _ in goal.metrics]
        first, *others = self._metric_means
        value, *other_values = (metrics.get(name) for name in goal.metrics)
        if value is not None and not is_returned:
            first.add(step, float(value))
        for other, other_value in zip(others, other_values, strict=True):
            if other_value is None:
                continue
            # What is reported after a `bw.steps` loop joins the loop's last step.
            if is_returned or (value is None and other.was_measured_with_objective(step)):
                other.sum_up(step, float(other_value))
            else:
                other.add(step, float(other_value), is_apart=value is None)
        if not all(other.measurements for other in others):
            return False

        # The newest step is put again, as this report may have added a metric to it.
        for measured in first.measurements[max(len(self.steps) - 1, 0) :]:
            values = (other.before(measured.step + 1).value for other in others)
            scores = (measured.value, *values)
            self.put(measured.step, scores, goal.loss(scores))
        if value is not None and is_returned:
            self._note_return()
            scores = (float(value), *(other.measurements[-1].mean for other in others))
            self.put(step, scores, goal.loss(scores))
        return value is not None

    def has_measured(self, step: int) -> bool:
        """Return True if this step is the last that has reported the first objective."""
        if self._metric_means is not None:
            return self._metric_means[0].last_step == step
        return self.steps[-1:] == [step]

    def assemble(self, goal: Goal, step: int, metrics: dict[str, Scalar]) -> Scores | None:
        """Return the scores of a step under a goal with several metrics, or None if it has none.

        A step has scores if it reports the first objective. Earlier steps may give the other
        metrics.
        """
        if not self._reports_by_metric:
            self._reports_by_metric = {name: [] for name in goal.metrics}
        by_metric = self._reports_by_metric
        for name, reports in by_metric.items():
            if metrics.get(name) is not None:
                reports.append(_MetricReport(step, metrics[name]))
        if not all(by_metric.values()):
            return None

        # What a function returns after its last report may count as one more step. So the trial's
        # first scores may take the first objective from the step before.
        max_age = 0 if self.steps else 1
        age = step - by_metric[goal.objectives[0].metric][-1].step
        if age > max_age:
            return None
        newest = {name: reports[-1].value for name, reports in by_metric.items()}
        return goal.scores(metrics, newest)

    def put(self, step: int, scores: Scores, loss: float) -> None:
        """Add the scores of a step, in place of any that the curve has from that step on."""
        if self.steps and self.steps[-1] >= step:
            self._truncate(step)
        self.steps.append(step)
        self.scores.append(scores)
        self.losses.append(loss)
        if loss < self.losses[self.best]:
            self._earlier_bests.append(self.best)
            self.best = len(self.steps) - 1

    def _note_return(self) -> None:
        """Keep a copy of the reported scores. Call this before a returned score is added."""
        if self.steps:
            self.before_return = earlier = Curve()
            earlier.steps = self.steps.copy()
            earlier.scores = self.scores.copy()
            earlier.losses = self.losses.copy()
            earlier.best = self.best
            earlier._metric_means = self._metric_means

    @property
    def reported(self) -> Curve:
        """The curve without a returned score, unless that is all that the trial has given."""
        return self.before_return or self

    def mean(self, count: int) -> Scores:
        """Return the mean of the first `count` scores.

        Each further metric has the mean of its own reports, up to the step of the next score.
        """
        if self._means is None:
            self._means = []
        means = self._means
        if not means:
            means.append(self.scores[0])
        while len(means) < count:
            pairs = zip(means[-1], self.scores[len(means)], strict=True)
            size = len(means) + 1
            means.append(tuple(mean + (score - mean) / size for mean, score in pairs))
        if self._metric_means is None:
            return means[count - 1]
        next_step = self.steps[count] if count < len(self.steps) else math.inf
        others = (other.before(next_step).mean for other in self._metric_means[1:])
        return (means[count - 1][0], *others)

    def scores_by(self, goal: Goal) -> Scores | None:
        """Return the best, last or mean scores, as the goal says, or None if not finite."""
        if not self.steps:
            return None
        if goal.score == "mean":
            scores = self.mean(len(self.steps))
        else:
            scores = self.scores[self.best if goal.score == "best" else -1]
        return scores if goal.loss(scores) < math.inf else None

    def roll_back(self, from_step: int) -> None:
        """Forget all that was reported from this step on, since those steps will be run again."""
        self.before_return = None
        self._truncate(from_step)
        if self._metric_means is not None:
            for metric in self._metric_means:
                metric.roll_back(from_step)
            if not all(metric.measurements for metric in self._metric_means):
                self._truncate(0)
        if self._reports_by_metric:
            for reports in self._reports_by_metric.values():
                while reports and reports[-1].step >= from_step:
                    reports.pop()

    def scores_at(self, step: int, goal: Goal) -> Scores | None:
        """Return the first scores at or after `step`, since not every step need have scores.

        If a score is a mean, this is the mean so far.
        """
        index = bisect_left(self.steps, step)
        if index == len(self.steps):
            return None
        return self.mean(index + 1) if goal.score == "mean" else self.scores[index]

    def _truncate(self, from_step: int) -> None:
        kept = bisect_left(self.steps, from_step)
        del self.steps[kept:]
        del self.scores[kept:]
        del self.losses[kept:]
        if self._means:
            del self._means[kept:]
        while self.best >= kept and self._earlier_bests:
            self.best = self._earlier_bests.pop()


class Ranking:
    """Keeps trials sorted by their loss.

    Args:
        scores: Pairs of a trial's id and its scores, to begin with.

    Attributes:
        losses: The loss of each trial in the ranking, by id.
        entries: Pairs of a loss and a trial's id, best first.
    """

    def __init__(self, goal: Goal, scores: Iterable[tuple[int, Scores]] = ()) -> None:
        self._goal = goal
        self.entries = SortedIndex({trial_id: goal.loss(each) for trial_id, each in scores})
        self.losses = self.entries.keys

    def __len__(self) -> int:
        return len(self.losses)

    def has(self, trial_id: int) -> bool:
        return trial_id in self.losses

    def set(self, trial_id: int, scores: Scores | None) -> None:
        """Add a trial or move it to the place of its new scores. With None, take the trial out."""
        self.entries.set(trial_id, None if scores is None else self._goal.loss(scores))

    def place(self, trial_id: int) -> int:
        """Return how many trials are strictly better than this trial."""
        return self.entries.count_below(self.losses.get(trial_id, math.inf))


def pareto_ranking(goal: Goal, scores: Iterable[tuple[int, Scores]] = ()) -> ParetoRanking:
    """Make a `ParetoRanking`. Only a run with several objectives pays for its import of numpy."""
    from budwood.core.ranking.pareto import ParetoRanking

    return ParetoRanking(goal, scores)


class StepRankings:
    """The rankings of the trials by their scores at given steps, such as a scheduler's rungs.

    A step's ranking is built when it is first asked for, and is kept up to date from then on.

    Args:
        repeat_ids: Gives the ids of all the trials of a trial's configuration, in order.
    """

    def __init__(
        self, goal: Goal, curves: list[Curve], repeat_ids: Callable[[int], Sequence[int]]
    ) -> None:
        self._goal = goal
        self._curves = curves
        self._repeat_ids = repeat_ids
        self._mean_rankings: dict[int, Ranking | ParetoRanking] = {}
        self._rankings: dict[int, Ranking | ParetoRanking] = {}
        self._sorted_steps: list[int] = []
        """The keys of `_rankings`."""

    def at(self, step: int) -> Ranking | ParetoRanking:
        """Return the ranking by each trial's first reported scores at or after `step`."""
        if step not in self._rankings:
            by_trial = (
                (trial_id, self._curves[trial_id].reported.scores_at(step, self._goal))
                for trial_id in self._ids_that_may_have_reached(step)
            )
            scored = ((trial_id, scores) for trial_id, scores in by_trial if scores)
            make_ranking = pareto_ranking if self._goal.has_front else Ranking
            self._rankings[step] = make_ranking(self._goal, scored)
            insort(self._sorted_steps, step)
        return self._rankings[step]

    def _ids_that_may_have_reached(self, step: int) -> Iterable[int]:
        """A trial that has a score from this step on is in the ranking of each earlier step."""
        index = bisect_left(self._sorted_steps, step)
        if index == 0:
            return range(len(self._curves))
        return [trial_id for _, trial_id in self._rankings[self._sorted_steps[index - 1]].entries]

    def means_at(self, step: int) -> Ranking | ParetoRanking:
        """Return a ranking of each configuration's first trial, by its repeats' mean at `step`."""
        if step not in self._mean_rankings:
            first_ids = {self._repeat_ids(trial_id)[0] for _, trial_id in self.at(step).entries}
            means = ((first_id, self._mean_at(first_id, step)) for first_id in sorted(first_ids))
            scored = ((first_id, scores) for first_id, scores in means if scores)
            make_ranking = pareto_ranking if self._goal.has_front else Ranking
            self._mean_rankings[step] = make_ranking(self._goal, scored)
        return self._mean_rankings[step]

    def _mean_at(self, first_id: int, step: int) -> Scores | None:
        """Return the mean scores of a configuration's repeats at this step.

        Repeats that have not reached the step, or have no finite score there, are left out.
        """
        curves = (self._curves[trial_id].reported for trial_id in self._repeat_ids(first_id))
        rows = (curve.scores_at(step, self._goal) for curve in curves)
        finite = [row for row in rows if row and self._goal.loss(row) < math.inf]
        return tuple(map(mean_of, zip(*finite, strict=True))) or None

    def refresh(self, trial_id: int, after: float = -1, upto: float = math.inf) -> None:
        """Follow a change of a trial's curve, in the rankings with `after` < step <= `upto`."""
        steps = self._sorted_steps
        index = bisect_right(steps, after)
        while index < len(steps) and steps[index] <= upto:
            step = steps[index]
            scores = self._curves[trial_id].reported.scores_at(step, self._goal)
            self._rankings[step].set(trial_id, scores)
            if step in self._mean_rankings:
                first_id = self._repeat_ids(trial_id)[0]
                self._mean_rankings[step].set(first_id, self._mean_at(first_id, step))
            index += 1
