"""What searchers and schedulers see of a run. Nothing can be changed through it.

A *loss* is a score turned so that lower is better; NaN and infinity become `math.inf`.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from budwood.core.ranking.curves import Ranking
from budwood.core.state import RunState
from budwood.protocol.causes import Cause
from budwood.protocol.records import Scalar, Status, TrialRecord
from budwood.space.suggested import position_of, rebuild
from budwood.space.tree import Parameter, Space

if TYPE_CHECKING:
    from budwood.core.ranking.pareto import ParetoRanking

T = TypeVar("T")


class _Items(Sequence[T]):
    """A read-only window on a list that costs nothing to open."""

    def __init__(self, source: Sequence[Any], make: Callable[[Any], T] | None = None) -> None:
        self._source, self._make = source, make

    def __len__(self) -> int:
        return len(self._source)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        found = self._source[index]
        if self._make is None:
            return found
        return list(map(self._make, found)) if isinstance(index, slice) else self._make(found)


class Standings(Sequence[tuple[float, int]]):
    """Pairs of a loss and a trial's id, best first.

    With several objectives, the number of trials that dominate one stands in for its loss.
    """

    def __init__(self, ranking: Ranking | ParetoRanking) -> None:
        self._ranking = ranking

    def __len__(self) -> int:
        return len(self._ranking)

    @overload
    def __getitem__(self, index: int) -> tuple[float, int]: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[tuple[float, int]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._ranking.entries[index]

    def place(self, trial: TrialView) -> int:
        """How many trials are strictly better than this one."""
        return self._ranking.place(trial.id)


@dataclass(frozen=True)
class OfferView:
    """A checkpoint from which other trials may start."""

    step: int
    loss: float
    worker: int


class TrialView:
    """One trial, as it is now."""

    __slots__ = ("_record", "_state", "id")

    def __init__(self, state: RunState, record: TrialRecord) -> None:
        self._state, self._record, self.id = state, record, record.id

    @property
    def config(self) -> dict[str, Any]:
        return self._state.config(self._record)

    @property
    def status(self) -> Status:
        if self._record.turn is None:
            return self._record.status
        return "running" if self._record.seated else "pending"

    @property
    def step(self) -> int:
        """The steps done so far."""
        return self._record.step

    @property
    def first_step(self) -> int:
        """The steps that it took over with another trial's state."""
        return self._record.first_step

    @property
    def parent(self) -> TrialView | None:
        """The trial whose state or weights it started from."""
        return self._other(self._record.parent)

    @property
    def replaces(self) -> TrialView | None:
        """The member whose place it took."""
        return self._other(self._record.replaces)

    def _other(self, trial: int | None) -> TrialView | None:
        return None if trial is None else TrialView(self._state, self._state.trials[trial])

    @property
    def died(self) -> bool:
        """It failed, or was stopped for any reason but to be replaced."""
        status = self.status
        return status == "failed" or (
            status == "stopped" and self._record.cause is not Cause.REPLACED
        )

    @property
    def offer(self) -> OfferView | None:
        """What a trial that started from this one now would get."""
        if (offer := self._record.offer) is None:
            return None
        return OfferView(offer.step, self._state.plan.goal.loss(offer.scores), offer.seat)

    @property
    def max_steps(self) -> int | None:
        """The step at which this trial will end, if that is known."""
        return self._state.capped(self._record.max_steps)

    @property
    def score(self) -> float | None:
        return self._record.scores[0] if self._record.scores else None

    @property
    def loss(self) -> float:
        return self._state.loss(self._record)

    @property
    def steps(self) -> Sequence[int]:
        """The steps that reported the objective."""
        return _Items(self._state.curves[self.id].steps)

    @property
    def previous_step(self) -> int:
        """The last but one of `steps`, or -1."""
        steps = self._state.curves[self.id].steps
        return steps[-2] if len(steps) > 1 else -1

    @property
    def losses(self) -> Sequence[float]:
        """The loss at each of `steps`."""
        return _Items(self._state.curves[self.id].losses)

    @property
    def points(self) -> Sequence[tuple[float, ...]]:
        """At each of `steps`: every objective, turned so that lower is better and with no regard
        to constraints; and if there are any, how far beyond them it is (0 or less if within)."""
        return _Items(self._state.curves[self.id].scores, self._state.plan.goal.point)

    @property
    def score_index(self) -> int | None:
        """Where in `steps` its score stands, if it has one."""
        steps = self._state.curves[self.id].steps
        return bisect_left(steps, self._record.score_step) if self._record.scores else None

    @property
    def pause_steps(self) -> float:
        """While it runs: how many of its steps take as long as pausing and continuing it would.

        This is infinite if it has no state to continue from. An ordered run measures no time.
        """
        if not self._record.resumable:
            return math.inf
        return 0 if self._state.plan.ordered else self._state.pause_cost.in_steps(self.id)

    @property
    def memo(self) -> str | None:
        """That of the suggestion that it came from."""
        return self._record.memo

    @property
    def best_index(self) -> int:
        """Where in `losses` the lowest one first stands."""
        return self._state.curves[self.id].best

    @property
    def metrics(self) -> Mapping[str, Scalar]:
        """The newest value of each metric."""
        return MappingProxyType(self._state.metrics[self.id])

    @property
    def suggested(self) -> list[Parameter]:
        """What the trial has asked `bw.suggest` for so far."""
        return [Parameter(s.name, rebuild(s.distribution)) for s in self._record.suggested]

    def positions(self, parameters: Sequence[Parameter]) -> dict[str, Any]:
        """What `bw.suggest` gave this trial for these, less any that lie outside them."""
        values = {suggested.name: suggested.value for suggested in self._record.suggested}
        asked = [parameter for parameter in parameters if parameter.name in values]
        found = {p.name: position_of(p.distribution, values[p.name]) for p in asked}
        return {name: position for name, position in found.items() if position is not None}

    def __repr__(self) -> str:
        return f"<trial {self.id}: {self.status}, step {self.step}, score {self.score}>"


class RunView:
    """The run, as it is now."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._purpose: tuple[object, ...] = ()
        self._rng: Random | None = None
        self._is_dry = False

    def _for(self, *purpose: object, is_dry: bool = False) -> RunView:
        """Begin one decision, with a random stream of its own."""
        self._purpose, self._rng, self._is_dry = purpose, None, is_dry
        return self

    @property
    def rng(self) -> Random:
        """Seeded by the run and the question at hand, so a continued run draws the same."""
        if self._rng is None:
            self._rng = Random(self._state.plan.derive_seed(*self._purpose))
        return self._rng

    @property
    def space(self) -> Space:
        return self._state.plan.space

    @property
    def max_steps(self) -> int | None:
        """The length of a whole trial, if that is known."""
        return self._state.capped(self._state.max_steps)

    @property
    def steps_done(self) -> int:
        return self._state.steps_done

    @property
    def total_steps(self) -> float:
        """The run's budget of steps; infinite if it has none."""
        return self._state.plan.total_steps

    @property
    def repeats(self) -> int:
        return self._state.plan.repeats

    @property
    def trials_left(self) -> float:
        """How many more the budget allows; none if the searcher has just had nothing new."""
        return 0 if self._is_dry else max(self._state.plan.trials - len(self._state.trials), 0)

    @property
    def steps_left(self) -> float:
        """What `total_steps` allows, or at the pace so far `seconds`, unless the run is ordered."""
        state, plan = self._state, self._state.plan
        left = plan.total_steps - state.steps_done
        if plan.seconds < math.inf and not plan.ordered:
            pace = max(state.steps_done, 1) / max(state.seconds, 1e-9)
            left = min(left, pace * (plan.seconds - state.seconds))
        return max(left, 0)

    @property
    def directions(self) -> list[Literal["minimize", "maximize"]]:
        """That of each objective."""
        return [objective.direction for objective in self._state.plan.goal.objectives]

    @property
    def share_spent(self) -> float:
        """From 0 to 1, of the budget that is nearest its end. An ordered run leaves out time."""
        return self._state.share_spent(by_the_clock=not self._state.plan.ordered)

    @property
    def configurations(self) -> int:
        """How many configurations the searcher has given: trials, less repeats and hand-picks."""
        return self._state.configurations

    @property
    def trials(self) -> Sequence[TrialView]:
        """Every trial, by id."""
        return _Items(self._state.trials, self._view)

    @property
    def running(self) -> list[TrialView]:
        """The trials that are running or about to, by id."""
        return self._views({**self._state.seated, **self._state.queue})

    @property
    def paused(self) -> list[TrialView]:
        """The trials that a scheduler may resume, by id."""
        return self._views(self._state.paused)

    @property
    def members(self) -> list[TrialView]:
        """If the run has a population: the trials that no other has replaced, by id."""
        return self._views(self._state.members)

    @property
    def donors(self) -> list[TrialView]:
        """The trials that have an `offer`, with the most recent one last."""
        offers = ((t.offer.number, t.id) for t in self._state.donors.values() if t.offer)
        return [self._view(self._state.trials[trial]) for _, trial in sorted(offers)]

    @property
    def scoreless(self) -> Sequence[int]:
        """The ids of trials that failed, or ended with no finite score."""
        return _Items(self._state.scoreless)

    def ranking(self, step: int | None = None) -> Standings:
        """Trials by their score; or with `step`, by their first loss at or after that step."""
        state = self._state
        if step is not None:
            return Standings(state.by_step.at(step))
        return Standings(state.ranking if state.pareto is None else state.pareto)

    def loss(self, score: float) -> float:
        return self._state.plan.goal.loss((score,))

    def is_new(self, config: Mapping[str, Any]) -> bool:
        """Whether trying this would repeat no trial."""
        return self._state.tried.is_new(self.space.codec.key(config))

    def untried(self) -> dict[str, Any] | None:
        """Some new configuration, the first in order if the space is finite; None if used up."""
        return self._state.tried.untried(self.rng)

    def _view(self, record: TrialRecord) -> TrialView:
        return TrialView(self._state, record)

    def _views(self, records: dict[int, TrialRecord]) -> list[TrialView]:
        return [self._view(records[trial_id]) for trial_id in sorted(records)]
