"""Population based training (Jaderberg et al., arXiv:1711.09846)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, Literal

from budwood import validate
from budwood.core.algorithms import Decision, Scheduler, Suggestion
from budwood.core.view import RunView, TrialView
from budwood.schedule.mutation import Genome, nudged
from budwood.schedule.rounds import holders, last_good_step, round_of, standings
from budwood.space.tree import Space

_MUTATE_UNTIL = 3
"""After so many deaths in one place with no progress, the next copy is an exact one."""
_GIVE_UP_AFTER = 10
"""So many mean that no configuration gets any further."""
_NO_ROUND = (
    "PBT copied nothing, as no member ended a round before its last step: with interval={}, "
    "the objective must be reported inside the loop, and the loop must be longer than that"
)


@dataclass(frozen=True, kw_only=True)
class PBT(Scheduler):
    """Trains a population. Every `interval` steps, the weakest members copy the strongest.

    Each copy is a new trial, whose parent is the donor and whose values are mutated.

    Args:
        population: How many members there are. It may be more than `parallel`.
        synchronous: Compare the members only when all have ended the round.
        share: The weakest so many are replaced, from among the strongest so many.
        exploit: With False nothing is copied, and `explore` acts on every member in every round.
        explore: True to mutate at random, False not to, "pb2" to let a model choose the values, or
            a function `(config, rng) -> config` of your own.
        copy_values: With False a member takes the donor's state, but keeps its own mutable values.
        perturb: How far a mutation moves a value, as a share of its range.
        resample: The chance that a mutation draws a value afresh instead.

    >>> PBT(population=16, interval=5, synchronous=True).share
    0.25
    """

    population: int = 8
    interval: int = 3
    synchronous: bool = False
    share: float = 0.25
    exploit: bool = True
    explore: bool | Literal["pb2"] | Callable[[dict[str, Any], Random], dict[str, Any]] = True
    copy_values: bool = True
    perturb: float = 0.2
    resample: float = 0.1

    def __post_init__(self) -> None:
        validate.require_int("population", self.population, least=2)
        validate.require_int("interval", self.interval, least=1)
        for name in ("synchronous", "exploit", "copy_values"):
            validate.require_bool(name, getattr(self, name))
        validate.require_fraction(
            "share", validate.require_float("share", self.share, above=0), most=0.5
        )
        validate.require_fraction(
            "perturb", validate.require_float("perturb", self.perturb, above=0), most=0.5
        )
        validate.require_fraction("resample", self.resample)
        if not (isinstance(self.explore, bool) or self.explore == "pb2" or callable(self.explore)):
            raise ValueError(
                f'explore must be True, False, "pb2" or a function, not {self.explore!r}'
            )
        unused = [] if self.exploit else ["share", "copy_values"]
        unused += [] if self.explore in (True, "pb2") else ["perturb", "resample"]
        for name in unused:
            if getattr(self, name) != getattr(PBT, name):
                raise ValueError(
                    f"{name} has no effect with exploit={self.exploit} and explore={self.explore!r}"
                )

    def check(self, space: Space) -> None:
        fixed = space.parameters and not any(p.distribution.mutable for p in space.parameters)
        if fixed and self.explore in (True, "pb2"):
            raise ValueError(
                "every value of the space is mutable=False, so PBT has nothing to explore: "
                "make one mutable, or pass explore=False"
            )

    def start(self, run: RunView) -> None:
        if len(run.members) > self.population:
            raise ValueError(
                f"the run has {len(run.members)} members, so it cannot go on with "
                f"population={self.population}: raise that, or choose a new path"
            )

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        if trial.losses[-1] == math.inf:
            return Decision.stop(f"its score at step {trial.step} was not finite")
        round_ = trial.step // self.interval
        if round_ == max(trial.previous_step, trial.first_step) // self.interval:
            return None
        members = run.members
        # Pausing costs a restore and the top of the function, so it needs a reason.
        if (
            self.synchronous
            or not (trial.offer and trial.offer.step == trial.step)
            or len(members) < self.population
            or any(self._round(other) < round_ for other in members if other.status == "paused")
            or any(other.died and _is_replaceable(run, other) for other in members)
            or self._is_to_change(run, trial, members)
        ):
            return Decision.pause(f"it has ended round {round_}")
        return None

    def on_room(self, run: RunView) -> Decision | None:
        members = run.members
        if len(members) < self.population and run.trials_left:
            if run.untried() is not None:
                return None
            return Decision.start(Suggestion(run.space.sample(run.rng), "the space is used up"))
        dead = [member for member in members if member.died]
        paused = [member for member in members if member.status == "paused"]
        running = [member for member in members if member.status in ("running", "pending")]
        front = min(map(self._round, paused + running), default=math.inf)
        if self.synchronous:
            dead = [member for member in dead if self._round(member) <= front]
            paused = [member for member in paused if self._round(member) == front]
        else:
            behind = min(map(self._round, paused), default=0)
            paused = [member for member in paused if self._round(member) == behind]
        # Copies come first, while their donors still stand at the end of this round.
        for member in dead + paused:
            if decision := self._successor(run, member, members):
                return decision
        about_to_pause = self.synchronous and any(
            self._round(member) == front and self._is_to_change(run, member, members)
            for member in running
            if member.offer and member.offer.step == member.step
        )
        if paused and not about_to_pause:
            return Decision.resume(paused[0], f"round {self._round(paused[0]) + 1} begins")
        return Decision.wait("members are running" if running else self._why_idle(run, members))

    def _why_idle(self, run: RunView, members: list[TrialView]) -> str:
        if not run.trials_left:
            return "the budget of trials is spent, and the members have ended"
        if dead := [member for member in members if member.died]:
            return f"no copy gets any further than trial {dead[-1].id} ({dead[-1].status})"
        if not any(member.offer or member.parent for member in members):
            warnings.warn(_NO_ROUND.format(self.interval), stacklevel=1)
        return "the population has reached its last step"

    def _round(self, member: TrialView) -> int:
        return round_of(member, self.interval)

    def _is_to_change(self, run: RunView, member: TrialView, members: list[TrialView]) -> bool:
        return bool(run.trials_left and self._donors(member, members)[0])

    def _donors(self, member: TrialView, members: list[TrialView]) -> tuple[list[TrialView], str]:
        """Whose state may take this member's place now, and why."""
        if not self.exploit:
            goes_on = self.explore and not member.died and _can_give(member, members)
            return [member] if goes_on else [], f"explores after step {member.step}"
        ranked = standings(members, self._round(member), self.interval)
        count = max(min(round(self.share * len(ranked) + 1e-9), len(ranked) // 2), 1)
        if member.died:
            givers = [other for other in ranked if _can_give(other, members)]
            healthy = [other for other in givers if not other.died]
            return (healthy or givers)[:count], f"trial {member.id} {member.status}"
        ids = [other.id for other in ranked]
        if len(ids) < 2 or member.id not in ids[-count:]:
            return [], ""
        # Going back to a donor that is behind is allowed once from each step, so that runs end.
        before = (other.step for other in holders(member.replaces))
        least = 0 if member.step > max(before, default=0) else member.step
        strong = [
            other for other in ranked[:count] if not other.died and _can_give(other, members, least)
        ]
        return strong, f"ranked {ids.index(member.id) + 1} of {len(ids)} at step {member.step}"

    def _successor(
        self, run: RunView, member: TrialView, members: list[TrialView]
    ) -> Decision | None:
        if not _is_replaceable(run, member):
            return None
        donors, reason = self._donors(member, members)
        if donors:
            donor = run.rng.choice(donors)
            config = self._config(
                run, member, donor, members, exact=_futile_deaths(member) >= _MUTATE_UNTIL
            )
            reason += "" if donor is member else f"; it copies trial {donor.id}"
            copy = Suggestion(config, reason, start_from=donor, inherit="state")
            return Decision.start(copy, replaces=member)
        may_yet_give = self.exploit and any(
            m.status in ("running", "pending", "paused") for m in members
        )
        if not member.died or may_yet_give:
            return None
        fresh = Suggestion(run.space.sample(run.rng), f"trial {member.id} {member.status}")
        return Decision.start(fresh, replaces=member)

    def _config(
        self,
        run: RunView,
        member: TrialView,
        donor: TrialView,
        members: list[TrialView],
        exact: bool,
    ) -> dict[str, Any]:
        genome, rng = Genome(run, donor), run.rng
        positions = dict(genome.positions)
        if not self.copy_values and not member.died:
            own, mutable = (
                genome.locate(member),
                [p for p in genome.parameters if p.distribution.mutable],
            )
            positions |= {p.name: own[p.name] for p in mutable if p.name in own}
        if exact or not self.explore or callable(self.explore):
            config = (
                donor.config if positions == genome.positions else genome.config(positions, rng)
            )
            return (
                config
                if exact or not callable(self.explore)
                else _called(self.explore, config, rng)
            )
        for parameter in genome.mutable:
            distribution, name = parameter.distribution, parameter.name
            if rng.random() < self.resample:
                positions[name] = distribution.sample(rng)
            else:
                positions[name] = nudged(distribution, positions[name], self.perturb, rng)
        if self.explore == "pb2":
            from budwood.schedule import pb2  # numpy is slow to import.

            others = [other for other in members if other.id != member.id and not other.died]
            positions |= pb2.choose(run, genome, donor, others, self.interval)
        return genome.config(positions, rng)


def _futile_deaths(member: TrialView) -> int:
    """If it has died: how many have in its place, since one there last got further than before."""
    deaths, furthest = 0, -1
    for trial in reversed(list(holders(member))) if member.died else ():
        if last_good_step(trial) > furthest:
            deaths, furthest = 0, last_good_step(trial)
        deaths += trial.died
    return deaths


def _is_replaceable(run: RunView, member: TrialView) -> bool:
    return run.trials_left > 0 and _futile_deaths(member) < _GIVE_UP_AFTER


def _can_give(donor: TrialView, members: list[TrialView], least: int = 0) -> bool:
    """Nothing is copied from the last step, which may be known only from a member that ended."""
    offer = donor.offer
    if offer is None or not least <= offer.step < (donor.max_steps or math.inf):
        return False
    ends = (m.step for m in members if m.status == "completed" and m.max_steps is None)
    return offer.step not in ends


def _called(explore: Callable[..., Any], config: dict[str, Any], rng: Random) -> dict[str, Any]:
    if not isinstance(mutated := explore(config, rng), dict):
        raise TypeError(f"PBT's explore function must return the configuration, not {mutated!r}")
    return mutated
