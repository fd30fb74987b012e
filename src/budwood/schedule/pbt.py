"""Population based training (Jaderberg et al., arXiv:1711.09846).

At the end of a round, a weak member *exploits* a strong member, the donor, by copying its state. It
then *explores*, by mutating the donor's values. `population.py` defines rounds, places and deaths.
`evidence.py` holds copies back for as long as the scores are only noise.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any, Literal, NamedTuple

from budwood.core.algorithms import Decision, Scheduler, Suggestion
from budwood.core.interval import Default
from budwood.core.view import RunView, TrialView
from budwood.schedule import mutation
from budwood.schedule.evidence import Evidence, noise_of
from budwood.schedule.lineage import Lineage
from budwood.schedule.mutation import Hyperparameters
from budwood.schedule.population import Population, deaths_without_progress, last_round
from budwood.schedule.run_cache import cache_of
from budwood.space.nodes import Positions
from budwood.space.tree import Space
from budwood.validate import require_bool, require_float, require_fraction, require_int

_DEATHS_BEFORE_EXACT_COPY = 3
"""After so many deaths without progress in one place, the next copy there is not mutated."""
_DEATHS_BEFORE_GIVING_UP = 10
"""After so many deaths without progress, the place is given up: no configuration gets further."""
_TRIES_TO_MEET_CONDITIONS = 200
"""If so many mutations all break a condition of the space, the copy keeps its donor's values."""
_TRIES_OF_PB2 = 3
"""Each try fits a model, so the later tries are random."""
_NO_ROUND_WARNING = (
    "PBT copied nothing, as no member ended a round before its last step: with interval={}, "
    "the objective must be reported inside the loop, and the loop must be longer than that. "
    "If your loop ends early, give a shorter interval"
)
_DEFAULT_POPULATION = Default(8)
_FEWEST_PLACES = 4
"""A budget of steps does not make the default population smaller than this."""
_DEFAULT_INTERVAL = Default(3)
"""This is the interval for as long as the length of the loop is unknown."""


class _Moment(NamedTuple):
    """All that one decision knows of the population."""

    population: Population
    evidence: Evidence


class _Selection(NamedTuple):
    """The members whose state may take one member's place, and the reason to record."""

    donors: list[TrialView]
    reason: str


@dataclass(frozen=True, kw_only=True)
class PBT(Scheduler):
    """Population based training, in which the weakest members regularly copy the strongest.

    Each copy is a new trial. It starts from the checkpoint of a strong member, its donor, and has a
    mutation of the donor's configuration.

    Args:
        population: The number of members, which may exceed `parallel`. If you leave this out, there
            are 8 members, or as few as 4 if `total_steps` is too small to train more to the end.
        interval: The number of steps in a round, after which members are compared. If you leave
            this out, a round is a tenth of the training loop, or 3 steps if the loop's length is
            unknown.
        synchronous: If True, the members are compared only when all of them have ended the round.
        share: The share of the members that count as the weakest, and also as the strongest.
        exploit: If False, nothing is copied, and `explore` acts on every member in every round.
        explore: How a configuration is mutated. True mutates it at random, False leaves it
            unchanged, and `"pb2"` lets a model choose the values. You can also give a function
            `(config, rng) -> config`.
        copy_values: If False, a member takes the donor's state but keeps its own mutable values.
        perturb: How far a mutation moves a value, as a share of the value's range.
        resample: The probability that a mutation draws a new value instead of moving the old value.

    >>> import budwood as bw
    >>> bw.PBT(population=16, interval=5, synchronous=True).share
    0.25
    """

    population: int = _DEFAULT_POPULATION
    interval: int = _DEFAULT_INTERVAL
    synchronous: bool = False
    share: float = 0.25
    exploit: bool = True
    explore: bool | Literal["pb2"] | Callable[[dict[str, Any], Random], dict[str, Any]] = True
    copy_values: bool = True
    perturb: float = 0.2
    resample: float = 0.1

    def __post_init__(self) -> None:
        require_int("population", self.population, least=2)
        require_int("interval", self.interval, least=1)
        for name in ("synchronous", "exploit", "copy_values"):
            require_bool(name, getattr(self, name))
        for name in ("share", "perturb"):
            value = require_float(name, getattr(self, name), above=0)
            require_fraction(name, value, most=0.5)
        require_fraction("resample", self.resample)
        if not (isinstance(self.explore, bool) or self.explore == "pb2" or callable(self.explore)):
            raise ValueError(
                f'explore must be True, False, "pb2" or a function, not {self.explore!r}'
            )
        self._refuse_settings_without_effect()

    def _refuse_settings_without_effect(self) -> None:
        unused = []
        if not self.exploit:
            unused += ["share", "copy_values"]
        if not self._uses_built_in_mutation:
            unused += ["perturb", "resample"]
        for name in unused:
            default = getattr(PBT, name)
            if getattr(self, name) != default:
                raise ValueError(
                    f"{name} has no effect with exploit={self.exploit} and explore={self.explore!r}"
                )

    @property
    def _uses_built_in_mutation(self) -> bool:
        return self.explore in (True, "pb2")

    def _places(self, run: RunView) -> int:
        """Return how many members there are to be.

        The default population shrinks to what `total_steps` can take to the last step, unless the
        budget is too small even for a few members.
        """
        may_shrink = isinstance(self.population, Default) and self.exploit
        # Until the searcher has been asked, some of the user's own configurations may lack a place.
        if not may_shrink or not run.configurations or run.max_steps is None:
            return self.population
        affordable = run.total_steps / run.max_steps
        return (
            int(affordable) if _FEWEST_PLACES <= affordable < self.population else self.population
        )

    def _interval(self, run: RunView) -> int:
        if isinstance(self.interval, Default):
            return run.interval or self.interval
        return self.interval

    def _moment(self, run: RunView) -> _Moment:
        population = Population(run, self._interval(run))
        return _Moment(population, Evidence(run, population.members))

    def check(self, space: Space) -> None:
        has_mutable = any(parameter.distribution.mutable for parameter in space.parameters)
        if space.parameters and not has_mutable and self._uses_built_in_mutation:
            raise ValueError(
                "every value of the space is mutable=False, so PBT has nothing to explore: "
                "make one mutable, or pass explore=False"
            )

    def start(self, run: RunView) -> None:
        if len(run.members) > self.population:
            raise ValueError(
                f"the run has {len(run.members)} members, so it cannot continue with "
                f"population={self.population}: raise that, or choose a new path"
            )

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        if trial.losses[-1] == math.inf:
            return Decision.stop(f"its score at step {trial.step} was not finite")
        interval = self._interval(run)
        round_ = trial.step // interval
        previous_round = max(trial.previous_step, trial.first_step) // interval
        if round_ != previous_round and self._must_pause(run, trial, round_):
            return Decision.pause(f"it has ended round {round_}")
        return None

    def on_room(self, run: RunView) -> Decision | None:
        moment = self._moment(run)
        members = moment.population.members
        if len(members) < self._places(run) and run.trials_left:
            if run.untried() is not None:
                return None  # The searcher gives the first members their configurations.
            return Decision.start(Suggestion(run.space.sample(run.rng), "the space is used up"))

        interval = self._interval(run)
        dead = [member for member in members if member.died]
        paused = [member for member in members if member.status == "paused"]
        running = [member for member in members if member.status in ("running", "pending")]
        # Only the members that are furthest behind have their turn. In a synchronous population,
        # the paused and the dead members also wait for any running member that is behind them.
        contenders = paused + running if self.synchronous else paused
        current_round = min((last_round(each, interval) for each in contenders), default=math.inf)
        paused = [member for member in paused if last_round(member, interval) == current_round]
        if self.synchronous:
            dead = [member for member in dead if last_round(member, interval) <= current_round]

        # Copies come first, while their donors still stand at the end of this round.
        for member in dead + paused:
            if (replacement := self._replace(run, member, moment)) is not None:
                return replacement
        if paused and not self._awaits_a_copy(run, running, current_round, moment):
            return Decision.resume(paused[0], f"round {current_round + 1} begins")
        if running:
            return Decision.wait("members are running")
        return Decision.wait(self._explain_end(run, members))

    def _must_pause(self, run: RunView, member: TrialView, round_: int) -> bool:
        """Return whether a member that has just ended a round has a reason to pause.

        A pause needs a reason, since it costs a restore and another run of the function's set-up.
        """
        # A member that has not saved at this step pauses in order to offer a checkpoint.
        if self.synchronous or not _offers_current_step(member):
            return True
        # The member's worker may be needed by a member that has not started yet, by a member that
        # is behind, or by the copy that replaces a dead member.
        moment = self._moment(run)
        members = moment.population.members
        if len(members) < self._places(run):
            return True
        interval = self._interval(run)
        paused = [other for other in members if other.status == "paused"]
        if any(last_round(other, interval) < round_ for other in paused):
            return True
        if any(other.died and _may_be_replaced(run, other) for other in members):
            return True
        return self._will_be_replaced(run, member, moment)

    def _awaits_a_copy(
        self, run: RunView, running: list[TrialView], round_: float, moment: _Moment
    ) -> bool:
        """Return whether the next round must wait for a member that is pausing to be replaced."""
        return self.synchronous and any(
            _offers_current_step(member)
            and last_round(member, self._interval(run)) == round_
            and self._will_be_replaced(run, member, moment)
            for member in running
        )

    def _will_be_replaced(self, run: RunView, member: TrialView, moment: _Moment) -> bool:
        return run.trials_left > 0 and bool(self._select_donors(run, member, moment).donors)

    def _explain_end(self, run: RunView, members: list[TrialView]) -> str:
        """Say why no member can go on, and warn if nothing was ever copied."""
        if not run.trials_left:
            return "the budget of trials is spent, and the members have ended"
        dead = [member for member in members if member.died]
        if dead:
            return f"no copy gets any further than trial {dead[-1].id} ({dead[-1].status})"
        if not any(member.offer or member.parent for member in members):
            warnings.warn(_NO_ROUND_WARNING.format(self._interval(run)), stacklevel=1)
        elif self.exploit and len(run.trials) == len(members) and noise_of(members):
            return (
                "the population has reached its last step, and no member stood out from the noise"
            )
        return "the population has reached its last step"

    def _replace(self, run: RunView, member: TrialView, moment: _Moment) -> Decision | None:
        """Start a new trial in a paused or dead member's place, if that is due."""
        if not _may_be_replaced(run, member):
            return None
        members = moment.population.members
        donors, reason = self._select_donors(run, member, moment)
        if donors:
            donor = run.rng.choice(donors)
            if donor is not member:
                reason += f"; it copies trial {donor.id}"
            config = self._config_of_copy(run, member, donor, members)
            copy = Suggestion(config, reason, start_from=donor, inherit="state")
            return Decision.start(copy, replaces=member)

        # A dead member with no donor is replaced by a fresh draw, unless a donor may yet appear.
        if not member.died:
            return None
        is_any_unfinished = any(each.status in ("running", "pending", "paused") for each in members)
        if self.exploit and is_any_unfinished:
            return None
        fresh = Suggestion(run.space.sample(run.rng), f"trial {member.id} {member.status}")
        return Decision.start(fresh, replaces=member)

    def _select_donors(self, run: RunView, member: TrialView, moment: _Moment) -> _Selection:
        """Exploit by truncation selection. A member that is to stay as it is has no donors."""
        population, evidence = moment
        if not self.exploit:
            # To explore without exploiting, a member is replaced by a mutated copy of itself.
            explores = self.explore and not member.died and population.can_donate(member)
            return _Selection([member] if explores else [], f"explores after step {member.step}")

        interval = self._interval(run)
        round_ = last_round(member, interval)
        if round_ <= member.first_step // interval:
            # The member has ended no round, as when a run is continued with a longer interval.
            return _Selection([], "")
        ranks = population.ranks(round_)
        cutoff = self._truncation_size(len(ranks))
        if member.died:
            donors = [other for other in ranks if population.can_donate(other)]
            living = [other for other in donors if not other.died]
            return _Selection((living or donors)[:cutoff], f"trial {member.id} {member.status}")

        rank = ranks.get(member, 0)
        if len(ranks) < 2 or rank <= len(ranks) - cutoff:
            return _Selection([], "")
        # A place may go back to a donor that is behind only once from each step, so that runs end.
        furthest_before = cache_of(run, Lineage).furthest_step_before(member)
        min_step = 0 if member.step > furthest_before else member.step
        donors = [
            other
            for other in islice(ranks, cutoff)
            if not other.died and population.can_donate(other, min_step)
        ]
        donors = evidence.clearly_better_donors(donors, member, round_ * interval)
        return _Selection(donors, f"ranked {rank} of {len(ranks)} at step {member.step}")

    def _truncation_size(self, ranked_count: int) -> int:
        """Return how many of the ranked members count as the weakest, and as the strongest."""
        # The tiny addend makes a half round up, where `round` alone would go to the even number.
        size = round(self.share * ranked_count + 1e-9)
        return max(min(size, ranked_count // 2), 1)

    def _config_of_copy(
        self, run: RunView, member: TrialView, donor: TrialView, members: list[TrialView]
    ) -> dict[str, Any]:
        """Return the configuration of the copy of `donor` that replaces `member`."""
        for failures in range(_TRIES_TO_MEET_CONDITIONS):
            config = self._explored(run, member, donor, members, failures)
            if run.space.allows(config):
                return config
        if run.space.allows(donor.config):
            return donor.config
        # The run has been continued with a condition that the donor breaks.
        hyperparameters = Hyperparameters(run, donor)
        mutable = {parameter.name for parameter in hyperparameters.mutable}
        fixed = {name: at for name, at in hyperparameters.positions.items() if name not in mutable}
        return donor.config | run.space.sample(run.rng, fixed)

    def _explored(
        self,
        run: RunView,
        member: TrialView,
        donor: TrialView,
        members: list[TrialView],
        failures: int,
    ) -> dict[str, Any]:
        """Explore once. So many `failures` to meet the conditions make the mutation smaller."""
        hyperparameters = Hyperparameters(run, donor)
        positions = dict(hyperparameters.positions)
        if not self.copy_values and not member.died:
            positions |= _mutable_positions(hyperparameters, member)

        may_explore = deaths_without_progress(member) < _DEATHS_BEFORE_EXACT_COPY
        if may_explore and self._uses_built_in_mutation:
            strength = self.perturb * (1 - failures / _TRIES_TO_MEET_CONDITIONS) ** 2
            self._mutate_at_random(hyperparameters, positions, strength, run.rng)
            if self.explore == "pb2" and failures < _TRIES_OF_PB2:
                from budwood.schedule import pb2  # It needs numpy, which is slow to import.

                others = [other for other in members if other.id != member.id and not other.died]
                interval = self._interval(run)
                positions |= pb2.choose_numbers(run, hyperparameters, donor, others, interval)
            return hyperparameters.config_with(positions, run.rng)

        if positions == hyperparameters.positions:
            config = donor.config
        else:
            config = hyperparameters.config_with(positions, run.rng)
        if may_explore and callable(self.explore):
            return _call_explore_function(self.explore, config, run.rng)
        return config

    def _mutate_at_random(
        self, hyperparameters: Hyperparameters, positions: Positions, strength: float, rng: Random
    ) -> None:
        """Resample or perturb each mutable parameter, by changing `positions` in place."""
        for parameter in hyperparameters.mutable:
            name = parameter.name
            distribution = parameter.distribution
            if rng.random() < self.resample:
                positions[name] = distribution.sample(rng)
            else:
                positions[name] = mutation.perturb(distribution, positions[name], strength, rng)


def _may_be_replaced(run: RunView, member: TrialView) -> bool:
    return run.trials_left > 0 and deaths_without_progress(member) < _DEATHS_BEFORE_GIVING_UP


def _offers_current_step(member: TrialView) -> bool:
    offer = member.offer
    return offer is not None and offer.step == member.step


def _mutable_positions(hyperparameters: Hyperparameters, member: TrialView) -> Positions:
    """Return the member's own positions for those of the hyperparameters that are mutable."""
    positions = hyperparameters.positions_of(member)
    return {
        parameter.name: positions[parameter.name]
        for parameter in hyperparameters.parameters
        if parameter.distribution.mutable and parameter.name in positions
    }


def _call_explore_function(
    explore: Callable[..., Any], config: dict[str, Any], rng: Random
) -> dict[str, Any]:
    mutated = explore(config, rng)
    if not isinstance(mutated, dict):
        raise TypeError(f"PBT's explore function must return the configuration, not {mutated!r}")
    return mutated
