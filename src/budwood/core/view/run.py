"""What searchers and schedulers see of the run as a whole."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, Literal, overload

from budwood.core.budgets import share_spent
from budwood.core.ranking.curves import Ranking
from budwood.core.settings import RunSettings
from budwood.core.state import RunState
from budwood.core.view.list_view import ListView
from budwood.core.view.trial import TrialView
from budwood.core.view.trial_list import TrialList
from budwood.protocol.records import TrialRecord
from budwood.space.tree import Space

if TYPE_CHECKING:
    from budwood.core.ranking.pareto import ParetoRanking  # Importing numpy is slow.


class Standings(Sequence[tuple[float, int]]):
    """Pairs of a loss and a trial's id, best first.

    If there are several objectives, the number of trials that dominate a trial stands in for its
    loss.
    """

    def __init__(self, ranking: Ranking | ParetoRanking) -> None:
        self._ranking = ranking

    def __len__(self) -> int:
        return len(self._ranking)

    def __iter__(self) -> Iterator[tuple[float, int]]:
        return iter(self._ranking.entries)

    @overload
    def __getitem__(self, index: int) -> tuple[float, int]: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[tuple[float, int]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._ranking.entries[index]

    def place(self, trial: TrialView) -> int:
        """Returns how many trials are strictly better than this trial."""
        return self._ranking.place(trial.id)


class Question:
    """The question that the core is putting to the algorithms, with its own random draws."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._purpose: tuple[object, ...] = ()
        self._rng: Random | None = None
        self.searcher_has_nothing = False
        """The searcher has just been asked for a configuration in vain."""

    def begin(self, purpose: tuple[object, ...], searcher_has_nothing: bool) -> None:
        self._purpose = purpose
        self._rng = None
        self.searcher_has_nothing = searcher_has_nothing

    @property
    def rng(self) -> Random:
        """The stream is seeded only when it is first used, because seeding is slow."""
        if self._rng is None:
            self._rng = Random(self._settings.derive_seed(*self._purpose))
        return self._rng


class RunView:
    """The run, as it is now."""

    def __init__(self, state: RunState, question: Question) -> None:
        self._state = state
        self._settings = state.settings
        self._question = question
        self._running = TrialList(state, state.allocated, state.queue)
        self._paused = TrialList(state, state.paused)
        self._members = TrialList(state, state.members)

    @property
    def rng(self) -> Random:
        """A stream seeded by the run and the question at hand. A continued run draws the same."""
        return self._question.rng

    @property
    def space(self) -> Space:
        return self._settings.space

    @property
    def max_steps(self) -> int | None:
        """The length of a whole trial, if that is known."""
        return self._state.last_step(self._state.max_steps)

    @property
    def interval(self) -> int | None:
        """If the run has a population: the steps of a round."""
        return self._state.interval(self._state.max_steps)

    @property
    def steps_done(self) -> int:
        return self._state.steps_done

    @property
    def total_steps(self) -> float:
        """The run's budget of steps, which is infinite if the run has none.

        This and the other budgets of the view leave out the share of `confirm`, until the search
        has spent its own steps.
        """
        state = self._state
        settings = self._settings
        if not settings.confirm or settings.total_steps == math.inf:
            return settings.total_steps
        # The search gets a share that is too small for one repeat, and whatever the race leaves.
        share = settings.total_steps - settings.search_steps
        if share < (self.max_steps or 0) or state.steps_done >= settings.search_steps:
            return settings.total_steps
        return settings.search_steps

    @property
    def repeats(self) -> int:
        return self._settings.repeats

    @property
    def trials_left(self) -> float:
        """How many more trials the budget allows; 0 if the searcher has just had nothing new."""
        if self._question.searcher_has_nothing:
            return 0
        return max(self._settings.search_trials - len(self._state.trials), 0)

    @property
    def steps_left(self) -> float:
        """How many more steps `total_steps` allows, or `seconds` allows at the pace so far.

        An ordered run disregards `seconds`.
        """
        state = self._state
        settings = self._settings
        if settings.total_steps == settings.seconds == math.inf:
            return math.inf
        steps_left = self.total_steps - state.steps_done
        if settings.seconds < math.inf and not settings.ordered:
            steps_per_second = max(state.steps_done, 1) / max(state.seconds, 1e-9)
            steps_left = min(
                steps_left, steps_per_second * (settings.search_seconds - state.seconds)
            )
        return max(steps_left, 0)

    @property
    def seconds_left(self) -> float:
        """How much longer `seconds` lets the run last. An ordered run disregards `seconds`."""
        if self._settings.ordered:
            return math.inf
        return max(self._settings.search_seconds - self._state.seconds, 0)

    @property
    def directions(self) -> list[Literal["minimize", "maximize"]]:
        """The direction of each objective."""
        return [objective.direction for objective in self._settings.goal.objectives]

    @property
    def share_spent(self) -> float:
        """The share, from 0 to 1, that is spent of the budget that is nearest its end.

        An ordered run disregards `seconds`.
        """
        return share_spent(self._state, counts_time=not self._settings.ordered)

    @property
    def configurations(self) -> int:
        """How many configurations the searcher has given: trials, less repeats and hand-picks."""
        return self._state.configurations

    @property
    def guides(self) -> list[int]:
        """The ids of the trials whose configurations come from `related_results`."""
        keys = {guide.key for guide in self._settings.guides}
        if not keys:
            return []
        return [trial.id for trial in self._state.hand_picked if trial.hand_picked in keys]

    @property
    def trials(self) -> Sequence[TrialView]:
        """Every trial, by id."""
        return ListView(self._state.trials, self._view_of)

    @property
    def running(self) -> list[TrialView]:
        """The trials that are running or about to, by id."""
        return self._running.read()

    def count_running(self, step: int | None = None) -> int:
        """Returns the length of `running`, or how many of those have a score from `step` on."""
        if step is None:
            return len(self._state.allocated) + len(self._state.queue)
        return self._state.progress.count_scored_from(step)

    def configurations_past(self, step: int, next_step: int) -> Collection[int]:
        """Returns the ids of the first trials of the configurations that have gone on from `step`.

        Such a configuration is in `mean_ranking(next_step)`, or has a repeat in `running` whose
        last score is from `step` or later, and from before `next_step`.
        """
        return self._state.progress.configurations_past(step, next_step)

    @property
    def paused(self) -> list[TrialView]:
        """The trials that a scheduler may resume, by id."""
        return self._paused.read()

    @property
    def members(self) -> list[TrialView]:
        """If the run has a population: the trials that no other trial has replaced, by id."""
        return self._members.read()

    @property
    def donors(self) -> list[TrialView]:
        """The trials that have an `offer`, with the most recent offer last."""
        donors = self._state.donors.values()
        by_number = {donor.offer.number: donor for donor in donors if donor.offer}
        return [self._view_of(by_number[number]) for number in sorted(by_number)]

    @property
    def scoreless(self) -> Sequence[int]:
        """The ids of the trials that failed, or ended with no finite score."""
        return ListView(self._state.rankings.scoreless)

    def ranking(self, step: int | None = None) -> Standings:
        """Returns the trials by their score; or with `step`, by their first loss from that step.

        Repeats have the mean of their scores. Partial trials are left out, unless
        `steps_give_scores`. With `step`, only reports count, and no returned score.
        """
        if step is not None:
            return Standings(self._state.by_step.at(step))
        return Standings(self._state.scoreboard.alike())

    def mean_ranking(self, step: int) -> Standings:
        """Returns each configuration's first trial, by its repeats' mean in `ranking(step)`."""
        return Standings(self._state.by_step.means_at(step))

    def estimates(self) -> Standings:
        """Returns `ranking()` with no trial left out: a partial trial has its `estimate`."""
        return Standings(self._state.scoreboard.estimated())

    def reported_ranking(self) -> Standings:
        """Returns the trials by the score that each one's own reports come to.

        A scheduler compares a running trial with these, as they hold no returned score.
        """
        return Standings(self._state.scoreboard.reported())

    @property
    def steps_give_scores(self) -> bool:
        """True if the loss of a step is on the scale of the scores that can win.

        It is not if a score is a mean, or once a trial has returned another score than that of its
        last or its best step.
        """
        return self._state.scoreboard.steps_give_scores

    @property
    def scores_are_means(self) -> bool:
        """True if a trial's score is the mean of its steps."""
        return self._settings.goal.score == "mean"

    @property
    def needs_the_end(self) -> bool:
        """True if only a trial that gets to its end can win: scores are means, or are returned."""
        return self._state.scoreboard.terms.needs_the_end

    def loss(self, score: float) -> float:
        return self._settings.goal.loss((score,))

    def is_new(self, config: Mapping[str, Any]) -> bool:
        """Returns True if the configuration repeats no trial and breaks no condition."""
        space = self.space
        conformed = space.conform(config)
        return self._state.seen_configs.is_new(space.codec.key(conformed)) and space.allows(
            conformed
        )

    def untried(self) -> dict[str, Any] | None:
        """Returns a new configuration, or None if the space is used up.

        If the space is finite, this is the first new configuration in the space's order.
        """
        return self._state.seen_configs.untried(self.rng)

    def _view_of(self, record: TrialRecord) -> TrialView:
        return TrialView(self._state, record)


class ViewProvider:
    """Gives the core the run's one `RunView`, each time set up for a new question."""

    def __init__(self, state: RunState) -> None:
        self._question = Question(state.settings)
        self._view = RunView(state, self._question)

    def for_question(self, *purpose: object, searcher_has_nothing: bool = False) -> RunView:
        """`purpose` seeds the view's generator, so it must be the same in a continued run."""
        self._question.begin(purpose, searcher_has_nothing)
        return self._view
