"""How far the trials that are due to run have got, known without a look at each of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from budwood.core.changes import ChangeFeed, Order, Total
from budwood.core.ranking.curves import Curve
from budwood.core.state.lines import Lines
from budwood.core.state.rankings import Rankings
from budwood.core.trials.trial_state import TrialState


class DueProgress:
    """Sums and counts over the trials that hold a slot or wait for one."""

    def __init__(
        self,
        new_feed: Callable[[], ChangeFeed[TrialState]],
        lines: Lines,
        curves: Sequence[Curve],
        rankings: Rankings,
    ) -> None:
        self._new_feed = new_feed
        self._lines = lines
        self._curves = curves
        self._rankings = rankings
        self.allocated_steps = Total(new_feed(), self._steps_if_allocated)
        """The steps of the trials that hold a slot."""
        self.reserved_steps = Total(new_feed(), self._reserved_steps)
        """The steps of `total_steps` that are set aside."""
        self._by_last_score = Order(new_feed(), self._last_scored_step)
        self._past_step: dict[tuple[int, int], tuple[ChangeFeed[TrialState], dict[int, None]]] = {}
        """The answer to each question that `configurations_past` was asked, with its feed."""

    def _steps_if_allocated(self, trial: TrialState) -> int:
        return trial.step if trial.id in self._lines.allocated else 0

    def _reserved_steps(self, trial: TrialState) -> int:
        return 1 if trial.has_reserved_step and trial.turn is not None else 0

    def _last_scored_step(self, trial: TrialState) -> int | None:
        """Returns None for a trial that is not due, or has no score."""
        steps = self._curves[trial.id].steps
        return steps[-1] if steps and trial.turn is not None else None

    def count_scored_from(self, step: int) -> int:
        """Returns how many of the trials have a score at or after this step."""
        index = self._by_last_score.read()
        return len(index) - index.count_below(step)

    def configurations_past(self, step: int, next_step: int) -> Collection[int]:
        """Returns the first trials of the configurations that have gone on from `step`.

        Such a configuration has a mean at `next_step`, or has a repeat on its way there.
        """
        if (step, next_step) not in self._past_step:
            self._past_step[step, next_step] = self._new_feed(), {}
        feed, first_ids = self._past_step[step, next_step]
        arrived = self._rankings.by_step.means_at(next_step)
        last_steps = self._by_last_score.read().keys
        for first_id in {trial.first_repeat for trial in feed.take()}:
            repeat_ids = self._rankings.scoreboard.repeat_ids(first_id)
            is_on_its_way = any(step <= last_steps.get(each, -1) < next_step for each in repeat_ids)
            if is_on_its_way or arrived.has(first_id):
                first_ids[first_id] = None
            else:
                first_ids.pop(first_id, None)
        return first_ids.keys()
