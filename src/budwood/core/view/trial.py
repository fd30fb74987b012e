"""What searchers and schedulers see of one trial."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from budwood.core.state import RunState
from budwood.core.view.list_view import ListView
from budwood.protocol.causes import Cause
from budwood.protocol.records import Scalar, Status, TrialRecord
from budwood.space.nodes import Parameter
from budwood.space.suggested import position_of, rebuild


class OfferView(Struct, frozen=True):
    """A checkpoint from which other trials may start.

    Attributes:
        step: The number of steps that the donor had done at the checkpoint.
        loss: The donor's loss at that step.
    """

    step: int
    loss: float
    worker: int
    """The number of the slot in which the donor ran."""


class TrialView:
    """What a searcher or a scheduler sees of one trial. Two views of the same trial are equal.

    Attributes:
        id: The trial's number, counted from 0.
    """

    __slots__ = ("_record", "_state", "id")

    def __init__(self, state: RunState, record: TrialRecord) -> None:
        self._state = state
        self._record = record
        self.id = record.id

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TrialView):
            return NotImplemented
        return self._record is other._record

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def config(self) -> dict[str, Any]:
        """The trial's configuration."""
        return self._state.config(self._record)

    @property
    def status(self) -> Status:
        """The trial's status, in the same words as `bw.Trial.status`.

        A trial that is due to run is "running" if it has a slot, and "pending" if it has none. The
        algorithms therefore see the same status whether or not a crash has cost the trial its
        process.
        """
        if self._record.turn is None:
            return self._record.status
        return "running" if self._record.has_slot else "pending"

    @property
    def step(self) -> int:
        """The number of steps done so far. (`bw.Trial.step` is the step of the score instead.)"""
        return self._record.step

    @property
    def first_step(self) -> int:
        """The number of steps that the trial took over with another trial's state."""
        return self._record.first_step

    @property
    def parent(self) -> TrialView | None:
        """The view of the trial whose state or weights this trial started from, or None."""
        return self._view_of(self._record.parent)

    @property
    def replaces(self) -> TrialView | None:
        """The view of the population member whose place this trial took, or None."""
        return self._view_of(self._record.replaces)

    def _view_of(self, trial_id: int | None) -> TrialView | None:
        if trial_id is None:
            return None
        return TrialView(self._state, self._state.trials[trial_id])

    @property
    def died(self) -> bool:
        """True if the trial failed, or was stopped for any other reason than being replaced."""
        if self.status == "stopped":
            return self._record.cause is not Cause.REPLACED
        return self.status == "failed"

    @property
    def offer(self) -> OfferView | None:
        """The `OfferView` of the checkpoint that a new trial would get from this one, or None."""
        offer = self._record.offer
        if offer is None:
            return None
        return OfferView(offer.step, self._state.settings.goal.loss(offer.scores), offer.slot)

    @property
    def max_steps(self) -> int | None:
        """The step at which this trial will end, or None if that step is not known."""
        return self._state.last_step(self._record.max_steps)

    @property
    def score(self) -> float | None:
        """The trial's value of the first objective, or None if the trial has no score."""
        return self._record.scores[0] if self._record.scores else None

    @property
    def loss(self) -> float:
        """The trial's score as a loss, for which lower is better."""
        return self._state.loss(self._record)

    @property
    def is_known_result(self) -> bool:
        """True if the trial comes from `known_results`, and so has no steps and no time."""
        return self._record.is_known_result

    @property
    def partial(self) -> bool:
        """True if the trial's score cannot win, because the trial has not got to its end."""
        return self._state.scoreboard.terms.is_partial(self._record)

    @property
    def estimate(self) -> tuple[float, ...] | None:
        """The trial's score as a tuple like those of `points`, or None if it has none or failed.

        For a partial trial, this is an estimate of the score at the trial's end, unless
        `run.steps_give_scores` is true.
        """
        scores = self._state.scoreboard.estimate_of(self._record)
        return None if scores is None else self._state.settings.goal.point(scores)

    @property
    def repeats(self) -> list[TrialView]:
        """The views of all the trials of this configuration, including this trial, by id."""
        records = self._state.scoreboard.repeats_of(self._record)
        return [TrialView(self._state, record) for record in records]

    @property
    def steps(self) -> Sequence[int]:
        """The numbers of the steps that reported the objective."""
        return ListView(self._state.curves[self.id].steps)

    @property
    def previous_step(self) -> int:
        """The second to last entry of `steps`, or -1 if there is none."""
        steps = self._state.curves[self.id].steps
        return steps[-2] if len(steps) > 1 else -1

    @property
    def losses(self) -> Sequence[float]:
        """The loss at each of `steps`."""
        return ListView(self._state.curves[self.id].losses)

    @property
    def points(self) -> Sequence[tuple[float, ...]]:
        """A tuple for each of `steps`, with the loss of every objective.

        These losses disregard the constraints. If there are constraints, the tuple ends with how
        far the step is beyond them, which is 0 or less if it meets them all.
        """
        return ListView(self._state.curves[self.id].scores, self._state.settings.goal.point)

    @property
    def reported_points(self) -> Sequence[tuple[float, ...]]:
        """The trial's `points` as they were before it returned a score."""
        curve = self._state.curves[self.id].reported
        return ListView(curve.scores, self._state.settings.goal.point)

    @property
    def score_index(self) -> int | None:
        """The index in `steps` of the step that gave the trial's score, if it has a score."""
        if not self._record.scores:
            return None
        return bisect_left(self._state.curves[self.id].steps, self._record.score_step)

    @property
    def pause_steps(self) -> float:
        """The cost of pausing and resuming this running trial, as a number of its steps.

        The cost is infinite if the trial has no state to resume from, or once a pause has shown
        that the function has state that cannot be saved. Otherwise the cost is 0 with
        `ordered=True`, as such a run measures no time.
        """
        if not self._record.resumable or self._state.has_incomplete_state:
            return math.inf
        if self._state.settings.ordered:
            return 0
        return self._state.pause_cost.in_steps(self.id)

    @property
    def seconds(self) -> float | None:
        """How long the trial has run in all its attempts. This is None with `ordered=True`."""
        if self._state.settings.ordered:
            return None
        return self._state.trials[self.id].seconds_run(self._state.now)

    @property
    def step_seconds(self) -> float | None:
        """`seconds` divided by the number of steps that the trial has done itself.

        This equals `seconds` if the trial has done no step, and is None with `ordered=True`.
        """
        seconds = self.seconds
        return None if seconds is None else seconds / max(self.step - self.first_step, 1)

    @property
    def memo(self) -> str | None:
        """The memo of the suggestion that the trial came from."""
        return self._record.memo

    @property
    def best_index(self) -> int:
        """The index in `losses` of the first lowest loss."""
        return self._state.curves[self.id].best

    @property
    def metrics(self) -> Mapping[str, Scalar]:
        """The newest value of each metric, by name."""
        return MappingProxyType(self._state.metrics[self.id])

    @property
    def suggested(self) -> list[Parameter]:
        """A `Parameter` for each value that the trial has asked of `bw.suggest` so far."""
        return [
            Parameter(suggested.name, rebuild(suggested.distribution))
            for suggested in self._record.suggested
        ]

    def positions(self, parameters: Sequence[Parameter]) -> dict[str, Any]:
        """Return the positions that `bw.suggest` gave this trial for these `parameters`, by name.

        A value is left out if it lies outside its parameter's distribution.
        """
        values = {suggested.name: suggested.value for suggested in self._record.suggested}
        positions = {}
        for parameter in parameters:
            if parameter.name in values:
                position = position_of(parameter.distribution, values[parameter.name])
                if position is not None:
                    positions[parameter.name] = position
        return positions

    def __repr__(self) -> str:
        return f"<trial {self.id}: {self.status}, step {self.step}, score {self.score}>"
