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
    """A ranking: a sequence of pairs of a loss and a trial's id, best first.

    With several objectives, a pair holds the number of trials that dominate the trial in place of
    the loss.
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
        """Return how many trials are strictly better than `trial`."""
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
    """What a searcher or a scheduler sees of the run. Nothing can be changed through a view.

    A *loss* is a score with the sign for which lower is better. NaN and infinity become `math.inf`,
    and a score that breaks a constraint becomes 1e100 or more. With several objectives, the loss is
    that of the first objective.
    """

    def __init__(self, state: RunState, question: Question) -> None:
        self._state = state
        self._settings = state.settings
        self._question = question
        self._running = TrialList(state, state.allocated, state.queue)
        self._paused = TrialList(state, state.paused)
        self._members = TrialList(state, state.members)

    @property
    def rng(self) -> Random:
        """A `random.Random` that is seeded by the run and by the question that is being asked.

        A continued run therefore draws the same numbers.
        """
        return self._question.rng

    @property
    def space(self) -> Space:
        """The run's `Space`, which draws configurations and lists the parameters."""
        return self._settings.space

    @property
    def max_steps(self) -> int | None:
        """The number of steps of a whole trial, or None if that number is not known."""
        return self._state.last_step(self._state.max_steps)

    @property
    def interval(self) -> int | None:
        """If the run has a population, the number of steps in a round."""
        return self._state.interval(self._state.max_steps)

    @property
    def steps_done(self) -> int:
        """The number of steps that all trials together have done."""
        return self._state.steps_done

    @property
    def total_steps(self) -> float:
        """The run's budget of steps, which is infinite if the run has none.

        This budget, and what the view says is left of any budget, exclude the share that is kept
        for `confirm`, until the search has spent its own steps.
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
        """The run's `repeats` argument: the number of trials for each configuration."""
        return self._settings.repeats

    @property
    def trials_left(self) -> float:
        """How many more trials the budget allows.

        This is 0 if the searcher has just been asked for a configuration and had none.
        """
        if self._question.searcher_has_nothing:
            return 0
        return max(self._settings.search_trials - len(self._state.trials), 0)

    @property
    def steps_left(self) -> float:
        """How many more steps `total_steps` allows, or `seconds` allows at the pace so far.

        A run with `ordered=True` must not go by the clock, so it disregards `seconds` here.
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
        """What is left of the budget `seconds`. This is infinite with `ordered=True`."""
        if self._settings.ordered:
            return math.inf
        return max(self._settings.search_seconds - self._state.seconds, 0)

    @property
    def directions(self) -> list[Literal["minimize", "maximize"]]:
        """A list with "minimize" or "maximize" for each objective."""
        return [objective.direction for objective in self._settings.goal.objectives]

    @property
    def share_spent(self) -> float:
        """The share, from 0 to 1, that is spent of whichever budget is nearest its end.

        A run with `ordered=True` disregards `seconds` here.
        """
        return share_spent(self._state, counts_time=not self._settings.ordered)

    @property
    def configurations(self) -> int:
        """The number of configurations that the searcher has suggested so far.

        Repeats and configurations that the user chose are not counted.
        """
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
        """A `bw.TrialView` of every trial, in order of id."""
        return ListView(self._state.trials, self._view_of)

    @property
    def running(self) -> list[TrialView]:
        """The trials that are running or are about to run, in order of id."""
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
        """The trials that a scheduler may resume, in order of id."""
        return self._paused.read()

    @property
    def members(self) -> list[TrialView]:
        """If the run has a population, the trials that have not been replaced, in order of id."""
        return self._members.read()

    @property
    def donors(self) -> list[TrialView]:
        """The trials that have an `offer` for others to start from, with the newest offer last."""
        donors = self._state.donors.values()
        by_number = {donor.offer.number: donor for donor in donors if donor.offer}
        return [self._view_of(by_number[number]) for number in sorted(by_number)]

    @property
    def scoreless(self) -> Sequence[int]:
        """The ids of the trials that failed, or ended with no finite score."""
        return ListView(self._state.rankings.scoreless)

    def ranking(self, step: int | None = None) -> Standings:
        """Return the `Standings` of the trials by their scores.

        Repeats are ranked by the mean of their scores. Partial trials are left out, unless
        `steps_give_scores` is true.

        With `step`, each trial is ranked by the first loss that it reported at or after that step,
        and a returned score does not count. If scores are means, each trial is ranked by its mean
        up to that step.
        """
        if step is not None:
            return Standings(self._state.by_step.at(step))
        return Standings(self._state.scoreboard.alike())

    def mean_ranking(self, step: int) -> Standings:
        """Return the `Standings` of the configurations at `step`.

        A configuration is represented by its first trial. It is ranked by the mean, in
        `ranking(step)`, of those of its repeats that have got that far.
        """
        return Standings(self._state.by_step.means_at(step))

    def estimates(self) -> Standings:
        """Return `ranking()` with no trial left out, which is the ranking for a searcher to use.

        A partial trial is ranked by its `estimate`.
        """
        return Standings(self._state.scoreboard.estimated())

    def reported_ranking(self) -> Standings:
        """Return the `Standings` of the trials by what they reported, whatever they returned.

        A scheduler can compare a running trial with this ranking, which holds no returned score.
        """
        return Standings(self._state.scoreboard.reported())

    @property
    def steps_give_scores(self) -> bool:
        """True if the loss of a step is on the same scale as the scores that can win.

        This is False if scores are means, or once a trial has returned a score that differs from
        those of its last and its best step.
        """
        return self._state.scoreboard.steps_give_scores

    @property
    def scores_are_means(self) -> bool:
        """True if the run has `score="mean"`."""
        return self._settings.goal.score == "mean"

    @property
    def needs_the_end(self) -> bool:
        """True if only a trial that gets to its end can win, as scores are means or returned."""
        return self._state.scoreboard.terms.needs_the_end

    def loss(self, score: float) -> float:
        """Return `score` as a loss."""
        return self._settings.goal.loss((score,))

    def is_new(self, config: Mapping[str, Any]) -> bool:
        """Return True if no trial has had `config`, and if it meets the run's conditions."""
        space = self.space
        conformed = space.conform(config)
        return self._state.seen_configs.is_new(space.codec.key(conformed)) and space.allows(
            conformed
        )

    def untried(self) -> dict[str, Any] | None:
        """Return a configuration for which `is_new` is true, or None if the space is used up.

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
