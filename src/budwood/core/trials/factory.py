"""Where new trials come from, and the values that `bw.suggest` gives them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from budwood.core.algorithms import Suggestion
from budwood.core.elsewhere import Guide
from budwood.core.ending import Ending, EndKind
from budwood.core.plan import Plan
from budwood.core.retention.policy import Retention
from budwood.core.state import RunState
from budwood.core.trials.exactness import why_copy_is_inexact
from budwood.core.trials.rerun import can_run
from budwood.core.trials.suggestions import SuggestionSource
from budwood.core.trials.trial_state import TrialState
from budwood.core.view import RunView, TrialView, ViewProvider
from budwood.protocol.records import FINISHED, Heritage, Suggested, TrialRecord
from budwood.space.distributions import Choice, Numeric
from budwood.space.nodes import Parameter
from budwood.space.suggested import position_of, rebuild, text_at

if TYPE_CHECKING:
    from budwood.core.trials.confirmation import Confirmation

_TRIES_FOR_A_NEW_CONFIG = 100
"""A searcher that repeats known configurations is asked so many times before it is given up."""
_TRIES_FOR_A_NEW_VALUE = 8
"""The same limit for one call of `bw.suggest`."""
_RUNNING_TO_ASK_AHEAD = 8
"""With so many trials running, a choice loses little by lacking the very latest result."""


class TrialFactory:
    """Makes trials out of hand-picked configurations and of the algorithms' suggestions."""

    def __init__(
        self, plan: Plan, state: RunState, views: ViewProvider, retention: Retention
    ) -> None:
        self._plan = plan
        self._space = plan.space
        self._state = state
        self._views = views
        self._retention = retention
        self.suggestions = SuggestionSource(plan, state.outbox)
        self._hand_picked = self._find_unused_hand_picks()
        self._guides = {guide.key: guide for guide in plan.guides}
        self._unused_guides = self._find_unused_guides()
        self._short_of_repeats = self._find_short_of_repeats()
        self._warn_if_repeats_do_not_fit()
        self._confirmation: Confirmation | None = None
        if plan.confirm:
            from budwood.core.trials import confirmation  # Other runs skip this import.

            self._confirmation = confirmation.Confirmation(state, plan.searcher, views)
        self._refused: set[str] = set()
        """The keys of the searcher's latest suggestions that have broken a condition."""
        self._budget_spent = Ending.trials_spent(plan.trials)
        self.why_no_trial = Ending.space_used_up()
        """How the run ends if nothing is running after `create` or `create_one` made no trial."""

    def _find_unused_hand_picks(self) -> dict[str, dict[str, Any]]:
        """Returns the configurations of `first=` that no trial stands for yet, by their keys."""
        used = {trial.hand_picked for trial in self._state.trials}
        unused: dict[str, dict[str, Any]] = {}
        for config in self._plan.first:
            key = self._space.codec.key(config)
            if key not in used:
                unused.setdefault(key, config)
        return unused

    def _find_unused_guides(self) -> list[Guide]:
        used = {trial.hand_picked for trial in self._state.trials}
        return [guide for guide in self._plan.guides if guide.key not in used]

    def _find_short_of_repeats(self) -> list[TrialState]:
        """Returns the first trial of each configuration that lacks repeats, with the best last."""
        if self._plan.repeats == 1:
            return []
        firsts = [trial for trial in self._state.trials if trial.repeat_of is None]
        firsts = [trial for trial in firsts if not trial.is_known_result]
        # A trial that carries on another trial's state cannot be made a second time.
        repeatable = [trial for trial in firsts if trial.parent is None or not trial.first_step]
        short = [
            trial
            for trial in repeatable
            if self._repeats_missing(trial) > 0 and can_run(trial, self._plan)
        ]
        return sorted(short, key=lambda trial: (self._state.loss(trial), trial.id), reverse=True)

    def _repeats_missing(self, first: TrialState) -> int:
        return self._plan.repeats - len(self._state.scoreboard.repeats_of(first))

    def _warn_if_repeats_do_not_fit(self) -> None:
        """It is no news that `trials` cuts the repeats of one configuration short."""
        plan = self._plan
        needed = len(self._state.trials) + sum(map(self._repeats_missing, self._short_of_repeats))
        if len(self._short_of_repeats) > 1 and needed > plan.trials:
            self._state.outbox.warn(
                self._short_of_repeats[0],
                f"trials={plan.trials} leaves no room for the rest of its repeats={plan.repeats}. "
                f"For all configurations so far to get theirs, give trials={needed}",
            )

    def create(self, free_slots: int) -> bool:
        """Queue new trials, if the budget and the searcher allow. Returns True if they do."""
        if not self._check_budget():
            return False
        run = self._views.for_question("suggest", len(self._state.trials))
        if self._create_missing_repeats() or self._create_hand_picked(run):
            return True
        if self._create_guided():
            return True
        is_confirming = self._confirmation is not None and self._confirmation.is_due
        if is_confirming and self._create_confirmation():
            return True
        if self._create_suggested(run, free_slots):
            return True
        if self.suggestions.is_waiting:
            return False
        if not is_confirming and self._create_confirmation():
            return True
        if run.untried() is None:
            self.why_no_trial = Ending.space_used_up()
        elif self._refused:
            reason = "the searcher has nothing new that meets the conditions"
            self.why_no_trial = Ending(EndKind.FINISHED, reason)
        else:
            self.why_no_trial = Ending(EndKind.FINISHED, "the searcher has nothing new")
        return False

    def ask_ahead(self) -> None:
        """Let a slow searcher work out its next trial now, so that no worker has to wait for it."""
        state = self._state
        if not self.suggestions.can_ask_ahead or state.ending is not None:
            return
        if len(state.allocated) >= _RUNNING_TO_ASK_AHEAD and len(state.trials) < self._plan.trials:
            self.suggestions.ask_ahead(self._views.for_question("suggest", len(state.trials)))

    def create_urgent_confirmation(self) -> bool:
        """Queue a repeat for `confirm`, if that goes before any paused trial. True if it does."""
        if self._confirmation is None or not self._confirmation.is_urgent:
            return False
        return self._check_budget() and self._create_confirmation()

    def _create_confirmation(self) -> bool:
        # The race asks the searcher too, which must not be at work on another thread.
        if self._confirmation is None or self.suggestions.is_waiting:
            return False
        rerun = self._confirmation.choose()
        if rerun is None:
            return False
        record = self._new_repeat_of(rerun.first)
        record.confirms = True
        self._enqueue(record, self._state.config_key(record), rerun.reason)
        return True

    def _create_missing_repeats(self) -> bool:
        """Queue the repeats that one configuration of an earlier call lacks. True if any does."""
        while self._short_of_repeats:
            first = self._short_of_repeats.pop()
            trials_left = self._plan.trials - len(self._state.trials)
            count = int(min(self._repeats_missing(first), trials_left))
            for _ in range(count):
                record = self._new_repeat_of(first)
                record.hand_picked = first.hand_picked
                record.needs_score = first.needs_score
                record.memo = first.memo
                self._inherit(record, Suggestion({}))
                reason = f"a repeat that trial {first.id} lacked"
                self._enqueue(record, self._state.config_key(record), reason)
            if count > 0:
                return True
        return False

    def _new_repeat_of(self, first: TrialRecord) -> TrialRecord:
        record = self._new_record(Suggestion({}))
        record.config = first.config
        record.suggested = first.suggested
        record.repeat_of = first.id
        return record

    def create_one(self, suggestion: Suggestion, replaces: int | None) -> TrialState | None:
        """Queue a trial that a scheduler has asked for, if the budget allows."""
        if not self._check_budget():
            return None
        if (broken := self._space.broken_condition(suggestion.config)) is not None:
            raise ValueError(
                f"a scheduler has asked for a trial of {suggestion.config}, which breaks the "
                f"condition {broken}. run.space.allows(config) tells which may be tried"
            )
        record = self._new_record(suggestion)
        record.replaces = replaces
        self._inherit(record, suggestion)
        return self._enqueue(record, self._state.config_key(record), suggestion.reason)

    def _check_budget(self) -> bool:
        """Returns True if the budget allows another trial."""
        if len(self._state.trials) < self._plan.trials:
            return True
        self.why_no_trial = self._budget_spent
        return False

    def _create_hand_picked(self, run: RunView) -> bool:
        while self._hand_picked:
            key = next(iter(self._hand_picked))
            config = self._hand_picked.pop(key)
            if self._space:  # The parameters that the user left out are drawn at random.
                config = self._space.complete(config, run.rng)
            if self._create_repeats(Suggestion(config, "hand-picked"), hand_picked=key):
                return True
        return False

    def _create_guided(self) -> bool:
        while self._unused_guides:
            guide = self._unused_guides.pop(0)
            suggestion = Suggestion(guide.config, f"like {guide.label}")
            if self._create_repeats(suggestion, hand_picked=guide.key):
                return True
        return False

    def _create_suggested(self, run: RunView, free_slots: int) -> bool:
        count = int(min(free_slots, self._plan.trials - len(self._state.trials)))
        space = self._space
        self._refused.clear()
        tries = 0
        while tries < self._most_tries():
            tries += 1
            suggestions = self.suggestions.ask(run, count)
            if not suggestions:
                return False
            created = []
            for suggestion in suggestions:
                if space.allows(suggestion.config):
                    created.append(self._create_repeats(suggestion))
                else:
                    self._refused.add(space.codec.key(space.conform(suggestion.config)))
            if any(created):
                return True
        return False

    def _most_tries(self) -> int:
        """A searcher that knows nothing of the conditions may need many tries to meet them.

        So it gets further tries for as long as it keeps giving different configurations.
        """
        earned = _TRIES_FOR_A_NEW_CONFIG * len(self._refused)
        return _TRIES_FOR_A_NEW_CONFIG + min(earned, self._space.draws_to_find_one - 1)

    def _create_repeats(self, suggestion: Suggestion, hand_picked: str | None = None) -> bool:
        """Queue `repeats` trials of a new configuration. Returns True if any trial was queued."""
        state = self._state
        key = self._space.codec.key(self._space.conform(suggestion.config))
        # From a donor's weights, a known configuration is another experiment.
        has_donor = isinstance(suggestion.start_from, TrialView)
        if not state.seen_configs.is_new(key) and not has_donor:
            return False
        first_id = len(state.trials)
        count = int(min(self._plan.repeats, self._plan.trials - first_id))
        for repeat in range(count):
            record = self._new_record(suggestion)
            record.hand_picked = hand_picked
            record.repeat_of = first_id if repeat > 0 else None
            self._inherit(record, suggestion)
            self._enqueue(record, key, suggestion.reason)
        return count > 0

    def _enqueue(self, record: TrialRecord, config_key: str, reason: str) -> TrialState:
        record.step = record.first_step
        record.furthest_step = record.first_step
        trial = self._state.add(record, config_key)
        self._retention.hold_origin(trial)
        self._state.outbox.log_decision(trial, "create", reason)
        return trial

    def _new_record(self, suggestion: Suggestion) -> TrialRecord:
        """Returns a draft of the next trial, which is no part of the run until it is queued."""
        plan = self._plan
        trial_id = len(self._state.trials)
        has_warm_start = plan.choose_donor is not None
        offers = has_warm_start if suggestion.offer is None else suggestion.offer
        return TrialRecord(
            trial_id,
            self._space.codec.dumps(self._space.conform(suggestion.config)),
            seed=self._own_seed(trial_id) if plan.origin_seed is None else plan.origin_seed,
            origin=plan.origin,
            first_step=plan.origin.step if plan.origin else 0,
            needs_score=suggestion.scored,
            offers=offers or suggestion.keep,
            keeps_offer=suggestion.keep,
            memo=suggestion.memo,
            revisions=(self._state.revision,),
        )

    def _own_seed(self, trial_id: int) -> int:
        return self._plan.derive_seed("trial", trial_id)

    def _inherit(self, draft: TrialRecord, suggestion: Suggestion) -> None:
        """Give the draft the donor that its suggestion names, or that the warm start chooses."""
        state = self._state
        plan = self._plan
        donor = suggestion.start_from
        what = suggestion.inherit
        if donor is None and plan.choose_donor is not None:
            # This is the slot that the trial will get after the trials that are ahead of it.
            draft.slot = state.free_slot(skip=len(state.queue))
            donor = plan.choose_donor(self._views.for_question("donor", draft.id), draft.slot)
            what = "weights"
        if donor is None or donor == "scratch":
            return

        parent = state.donors.get(donor.id) if isinstance(donor, TrialView) else None
        origin = parent.offered if parent else None
        if parent is None or origin is None:
            raise ValueError(
                f'a Suggestion\'s start_from must be "scratch" or one of run.donors, not {donor!r}'
                "; a trial becomes a donor by Suggestion(offer=True), once it has saved a result"
            )
        draft.parent = parent.id
        draft.origin = origin
        draft.seed = parent.seed
        draft.first_step = origin.step if what == "state" else 0
        carries_parent_on = what == "state" and parent.id == draft.replaces
        replayed = plan.heritages[draft.id] if draft.id < len(plan.heritages) else None
        seed = None if carries_parent_on else self._own_seed(draft.id)
        draft.heritage = replayed or Heritage(what, seed)
        if what == "state":
            draft.revisions = parent.revisions
            draft.suggested = tuple(self._inherit_suggested(parent, suggestion.config))
            draft.inexact = why_copy_is_inexact(parent, state.trials)

    def _inherit_suggested(
        self, parent: TrialRecord, config: dict[str, Any]
    ) -> Iterator[Suggested]:
        """What the parent asked of `bw.suggest` stays a parameter, with the child's value."""
        for asked in parent.suggested:
            if asked.name in config:
                value = self._space.codec.dumps(config[asked.name])
                if position_of(rebuild(asked.distribution), value) is not None:
                    yield Suggested(asked.name, asked.distribution, value)

    # Calls of `bw.suggest`.

    def answer(self, trial: TrialState, name: str, distribution: str) -> str:
        """Choose the value for a call of `bw.suggest`, and add it to the configuration."""
        state = self._state
        if not self._plan.has_budget and rebuild(distribution).size == math.inf:
            raise ValueError(
                f"bw.suggest({name!r}, {rebuild(distribution)!r}) has infinitely many values, "
                "so the run needs a budget: give trials=, total_steps= or seconds="
            )
        for suggested in trial.suggested:
            if suggested.name == name:
                return suggested.value

        # The repeats of a configuration share whatever the first of them to ask is given. The
        # first trial stands for them all among the seen configurations, even after it has ended.
        first_id = trial.first_repeat
        first_has_ended = state.trials[first_id].status in FINISHED
        if first_has_ended:
            state.seen_configs.add(first_id, state.config_key(trial), trial.suggested)
        suggested = self._choose(trial, first_id, name, distribution)
        state.seen_configs.descend(first_id, suggested)
        if first_has_ended:
            state.seen_configs.finish(first_id)

        for other in state.scoreboard.repeats_of(trial):
            if other.id == first_id or other.status not in FINISHED:
                state.trials[other.id].add_suggested(suggested)
        return suggested.value

    def _choose(self, trial: TrialState, first_id: int, name: str, distribution: str) -> Suggested:
        """Returns the first candidate that repeats no trial, or else the last candidate."""
        parameter = Parameter(name, rebuild(distribution))
        for position in self._candidates(trial, parameter):
            suggested = Suggested(name, distribution, text_at(parameter.distribution, position))
            if self._state.seen_configs.is_open(first_id, suggested):
                break
        return suggested

    def _candidates(self, trial: TrialState, parameter: Parameter) -> Iterator[Any]:
        """Yields a few choices of the searcher, and then all values of a finite distribution."""
        yield from self._guided_position(trial, parameter)
        run = self._views.for_question("choose", trial.id, parameter.name)
        for _ in range(_TRIES_FOR_A_NEW_VALUE):
            chosen = self._plan.searcher.choose(run, run.trials[trial.id], parameter)
            yield self._require_position(parameter, chosen)
        if parameter.distribution.size < math.inf:
            yield from parameter.distribution.positions()

    def _guided_position(self, trial: TrialState, parameter: Parameter) -> Iterator[Any]:
        """Yields the value of the related result that the trial follows, if it is possible."""
        guide = self._guides.get(trial.hand_picked or "")
        if guide is None:
            return
        text = guide.suggested_values.get(parameter.name)
        if text is None and guide is self._plan.guides[0]:
            warning = f"related_results: {guide.label} has no value for {parameter.name!r}"
            self._state.outbox.warn(trial, warning)
        if text is not None and (position := position_of(parameter.distribution, text)) is not None:
            yield position

    def _require_position(self, parameter: Parameter, chosen: Any) -> Any:
        distribution = parameter.distribution
        if isinstance(distribution, Numeric) and distribution.locate(chosen) is not None:
            return distribution.locate(chosen)
        if isinstance(distribution, Choice) and chosen in range(len(distribution.options)):
            return int(chosen)
        raise ValueError(
            f"{type(self._plan.searcher).__name__}.choose gave {chosen!r} for {parameter.name!r}, "
            "which is not a position in its distribution"
        )
