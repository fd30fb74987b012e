"""Where new trials and suggested values come from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from budwood.core.algorithms import Suggestion
from budwood.core.retention.policy import Retention
from budwood.core.state import RunState
from budwood.core.view import RunView, TrialView
from budwood.protocol.records import FINISHED, Heritage, Suggested, TrialRecord
from budwood.space.distributions import Choice, Numeric
from budwood.space.suggested import position_of, rebuild, text_at
from budwood.space.tree import Parameter
from budwood.space.values import with_value

_REPEATED_SUGGESTIONS = 100
_REPEATED_VALUES = 8


class TrialFactory:
    def __init__(self, state: RunState, view: RunView, retention: Retention) -> None:
        self._state, self._view, self._plan = state, view, state.plan
        self._retention = retention
        self._space = state.plan.space
        self._picked = list(self._picks_left())
        self.dry_reason = "the space is used up"
        """Why the last call of `create` made nothing."""

    def _picks_left(self) -> Iterator[tuple[str, dict[str, Any]]]:
        used = {trial.picked for trial in self._state.trials}
        for part in self._plan.first:
            if (key := self._space.codec.key(part)) not in used:
                used.add(key)
                yield key, part

    def create(self, room: int) -> bool:
        """Queue at least one new trial, if the budget and the searcher allow."""
        before = len(self._state.trials)
        if self._budget_is_spent():
            return False
        run = self._view._for("suggest", before)
        while self._picked:
            key, part = self._picked.pop(0)
            whole = self._space.sample(run.rng, self._space.require(part)) if self._space else part
            if self._admit(Suggestion(whole, "hand-picked"), picked=key):
                return True
        searcher = self._plan.searcher
        for _ in range(_REPEATED_SUGGESTIONS):
            suggestions = searcher.suggest(run, int(min(room, self._plan.trials - before)))
            if not isinstance(suggestions, list | tuple) or not all(
                isinstance(s, Suggestion) and isinstance(s.config, dict) for s in suggestions
            ):
                raise TypeError(
                    f"{type(searcher).__name__}.suggest must return a list of "
                    f"bw.Suggestion(config, reason), not {suggestions!r}"
                )
            if sum(map(self._admit, suggestions)):
                return True
            if not suggestions:
                break
        used_up = run.untried() is None
        self.dry_reason = "the space is used up" if used_up else "the searcher has nothing new"
        return False

    def _budget_is_spent(self) -> bool:
        if spent := len(self._state.trials) >= self._plan.trials:
            spent_ones = f"the budget of {self._plan.trials} trials is spent"
            self.dry_reason = "its one trial is over" if self._plan.trials == 1 else spent_ones
        return spent

    def _admit(self, suggestion: Suggestion, picked: str | None = None) -> bool:
        state, plan = self._state, self._plan
        key, first_id = self._space.codec.key(suggestion.config), len(state.trials)
        # From other weights, the same configuration is another experiment.
        if not (state.tried.is_new(key) or isinstance(suggestion.start_from, TrialView)):
            return False
        for trial_id in range(first_id, int(min(first_id + plan.repeats, plan.trials))):
            trial = self._new_trial(suggestion)
            trial.picked, trial.repeat_of = picked, first_id if trial_id > first_id else None
            self._queue(trial, key, suggestion.reason)
        return len(state.trials) > first_id

    def start(self, suggestion: Suggestion, replaces: int | None) -> TrialRecord | None:
        """Queue a trial that a scheduler has asked for, if the budget allows."""
        if self._budget_is_spent():
            return None
        trial = self._new_trial(suggestion, replaces)
        self._queue(trial, self._state.key(trial), suggestion.reason)
        return trial

    def _queue(self, trial: TrialRecord, key: str, reason: str) -> None:
        trial.step = trial.reached = trial.first_step
        self._state.add(trial, key)
        self._retention.hold_origin(trial)
        self._state.enqueue(trial)
        self._state.decided(trial, "create", reason)

    def _new_trial(self, suggestion: Suggestion, replaces: int | None = None) -> TrialRecord:
        state, plan, trial_id = self._state, self._plan, len(self._state.trials)
        seed = plan.derive_seed("trial", trial_id)
        trial = TrialRecord(
            trial_id,
            self._space.codec.dumps(suggestion.config),
            seed if plan.origin_seed is None else plan.origin_seed,
            origin=plan.origin,
            first_step=plan.origin.step if plan.origin else 0,
            replaces=replaces,
            needs_score=suggestion.scored,
            offers=plan.choose_donor is not None if suggestion.offer is None else suggestion.offer,
            keeps=suggestion.keep,
            memo=suggestion.memo,
        )
        trial.offers |= trial.keeps
        donor, what = suggestion.start_from, suggestion.inherit
        if donor is None and plan.choose_donor is not None:
            trial.seat = state.free_seat(skip=len(state.queue))
            donor, what = (
                plan.choose_donor(self._view._for("donor", trial_id), trial.seat),
                "weights",
            )
        if donor is None or donor == "scratch":
            return trial
        parent = state.donors.get(donor.id) if isinstance(donor, TrialView) else None
        if parent is None or (origin := parent.offered) is None:
            raise ValueError(
                f'a Suggestion\'s start_from must be "scratch" or one of run.donors, not {donor!r}'
                "; a trial becomes a donor by Suggestion(offer=True), once it has saved a result"
            )
        trial.parent, trial.origin, trial.seed = parent.id, origin, parent.seed
        trial.first_step = origin.step if what == "state" else 0
        carries_on = what == "state" and parent.id == replaces
        recorded = plan.heritages[trial_id] if trial_id < len(plan.heritages) else None
        trial.heritage = recorded or Heritage(what, None if carries_on else seed)
        if what == "state":
            trial.suggested = tuple(self._passed_on(parent, suggestion.config))
        return trial

    def _passed_on(self, parent: TrialRecord, config: dict[str, Any]) -> Iterator[Suggested]:
        """What the parent asked of `bw.suggest` stays a parameter, with the child's value."""
        for asked in parent.suggested:
            if asked.name in config:
                value = self._space.codec.dumps(config[asked.name])
                if position_of(rebuild(asked.distribution), value) is not None:
                    yield Suggested(asked.name, asked.distribution, value)

    def answer(self, trial: TrialRecord, name: str, distribution: str) -> str:
        """Choose the value for a call of `bw.suggest`, and add it to the configuration."""
        if not self._plan.has_budget and rebuild(distribution).size == math.inf:
            raise ValueError(
                f"bw.suggest({name!r}, {rebuild(distribution)!r}) makes the space endless, "
                "so the run needs a budget: give trials=, total_steps= or seconds="
            )
        if known := next((s for s in trial.suggested if s.name == name), None):
            return known.value
        # Repeats of one configuration share whatever the first of them to ask is given.
        first = trial.id if trial.repeat_of is None else trial.repeat_of
        tried, has_left = self._state.tried, self._state.trials[first].status in FINISHED
        if has_left:
            tried.add(first, self._state.key(trial), trial.suggested)
        value = self._choose(trial, first, name, distribution)
        suggested = Suggested(name, distribution, value)
        tried.descend(first, suggested)
        if has_left:
            tried.finish(first)
        for other in self._state.trials[first : first + self._plan.repeats]:
            if other.id == first or (other.repeat_of == first and other.status not in FINISHED):
                other.suggested += (suggested,)
                other.config = with_value(other.config, name, value)
                self._state.touch(other)
        return value

    def _choose(self, trial: TrialRecord, owner: int, name: str, distribution: str) -> str:
        run = self._view._for("choose", trial.id, name)
        parameter = Parameter(name, rebuild(distribution))

        def candidates() -> Iterator[Any]:
            for _ in range(_REPEATED_VALUES):
                chosen = self._plan.searcher.choose(run, run.trials[trial.id], parameter)
                yield self._checked(parameter, chosen)
            if parameter.distribution.size < math.inf:
                yield from parameter.distribution.positions()

        value = ""
        for position in candidates():
            value = text_at(parameter.distribution, position)
            if self._state.tried.is_open(owner, Suggested(name, distribution, value)):
                break
        return value

    def _checked(self, parameter: Parameter, chosen: Any) -> Any:
        distribution = parameter.distribution
        if isinstance(distribution, Numeric) and distribution.locate(chosen) is not None:
            return distribution.locate(chosen)
        if isinstance(distribution, Choice) and chosen in range(len(distribution.options)):
            return int(chosen)
        raise ValueError(
            f"{type(self._plan.searcher).__name__}.choose gave {chosen!r} for {parameter.name!r}, "
            "which is no position in its distribution"
        )
