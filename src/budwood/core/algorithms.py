"""The interfaces of searchers and schedulers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from budwood.core.view import RunView, TrialView
    from budwood.space.nodes import Parameter
    from budwood.space.tree import Space


@dataclass(frozen=True)
class Suggestion:
    """A configuration that a searcher or a scheduler wants to try.

    Args:
        config: The configuration.
        reason: Why the configuration was chosen. The reason is recorded with the trial.
        start_from: One of `run.donors`, from whose checkpoint the trial starts, or `"scratch"`.
            With None, the run's `warm_start` decides.
        inherit: With `"weights"`, the trial begins at step 0 with those of the donor's tensors that
            fit. With `"state"`, the trial takes everything and resumes at the donor's step.
        scored: If False, a trial that never reports the objective is completed rather than failed.
        offer: Whether the trial joins `run.donors`, so that later trials can start from it. By
            default, the trial joins if the run has a `warm_start`.
        keep: If True, the trial joins `run.donors`, and its checkpoint is never removed.
        memo: Text that is recorded with the trial, and comes back as `trial.memo`. A searcher can
            use memos to recover its own state when a run is continued.
    """

    config: dict[str, Any]
    reason: str = ""
    _: KW_ONLY
    start_from: TrialView | Literal["scratch"] | None = None
    inherit: Literal["weights", "state"] = "weights"
    scored: bool = True
    offer: bool | None = None
    keep: bool = False
    memo: str | None = None

    def __post_init__(self) -> None:
        if self.inherit not in ("weights", "state"):
            raise ValueError(f'inherit must be "weights" or "state", not {self.inherit!r}')
        if not isinstance(self.memo, str | None):
            raise TypeError(f"memo must be text, not {self.memo!r}")
        if self.keep and self.offer is False:
            raise ValueError("keep=True offers the trial's weights, so leave out offer=False")


@dataclass(frozen=True)
class DeferredSuggestions:
    """The answer of a built-in searcher that first has something slow to compute.

    Attributes:
        compute: This may be called on another thread while the run goes on, so it reads no view.
        finish: Makes the suggestions from the run as it is by then, and the result of `compute`.
    """

    compute: Callable[[], Any]
    finish: Callable[[RunView, Any], Sequence[Suggestion]]


@dataclass(frozen=True)
class Decision:
    """A scheduler's answer: what to do with a trial, and why.

    Make a decision with one of the class methods. Each decision is recorded with its reason.

    >>> import budwood as bw
    >>> bw.Decision.stop("the loss went up").action
    'stop'
    """

    action: Literal["pause", "stop", "resume", "start", "wait"]
    reason: str
    trial: int | None = None
    suggestion: Suggestion | None = None

    @classmethod
    def pause(cls, reason: str) -> Decision:
        """Pause the trial for this `reason`, so that it may resume later.

        The trial is stopped instead if it has no state, or cannot save all of its state.
        """
        return cls("pause", reason)

    @classmethod
    def stop(cls, reason: str) -> Decision:
        """End the trial for good, for this `reason`."""
        return cls("stop", reason)

    @classmethod
    def resume(cls, trial: TrialView, reason: str) -> Decision:
        """Resume `trial`, which is one of `run.paused`, for this `reason`."""
        return cls("resume", reason, trial.id)

    @classmethod
    def start(cls, suggestion: Suggestion, *, replaces: TrialView | None = None) -> Decision:
        """Start a new trial from `suggestion`.

        In a population, `replaces` is the member whose place the new trial takes. That member must
        be paused or have ended.
        """
        return cls("start", suggestion.reason, replaces.id if replaces else None, suggestion)

    @classmethod
    def wait(cls, reason: str) -> Decision:
        """Leave the worker idle. If no trial is running, the run ends with this `reason`."""
        return cls("wait", reason)


class Searcher:
    """The base class of the algorithms that choose configurations.

    A subclass must define `suggest`, and may define the other methods. The methods see the run as a
    `bw.RunView`. If a searcher works from that view and `run.rng` alone, its runs are repeatable
    and safe to continue.
    """

    def check(self, space: Space) -> None:
        """Raise an error if `space` cannot be searched. This is called before any writing."""

    def start(self, run: RunView) -> None:
        """Prepare for `run`, for example by clearing a cache.

        This is called once in each call of `bw.tune`, before any trial starts.
        """

    def suggest(self, run: RunView, count: int) -> Sequence[Suggestion] | DeferredSuggestions:
        """Return a list of `bw.Suggestion` objects for `run`.

        There is room for `count` new trials, but the list may have any length. An empty list means
        that there is nothing to try for now, and ends the run if no trial is running.
        """
        raise NotImplementedError(f"{type(self).__name__} must define suggest(run, count)")

    def choose(self, run: RunView, trial: TrialView, parameter: Parameter) -> Any:
        """Answer a call of `bw.suggest`, in which `trial` asks for a value of `parameter`.

        Return a number, or for a choice the index of an option. By default, the answer is a random
        draw from the generator of `run`.
        """
        return parameter.distribution.sample(run.rng)

    def favourites(self, run: RunView) -> Sequence[int]:
        """Return the ids of the trials of `run` that `confirm` should run again, best first.

        A searcher that has a model can name the trials that the model takes for the best. If the
        list is empty, as it is by default, the trials with the best scores are run again.
        """
        return ()


class Scheduler:
    """The base class of the algorithms that pause, stop and resume trials.

    A subclass may define any of the methods. The methods see the run as a `bw.RunView`, and a trial
    as a `bw.TrialView`. If a scheduler works from these views and `run.rng` alone, its runs are
    repeatable and safe to continue.
    """

    population: int | None = None
    """Set this number to keep a population of that size in `run.members`.

    Whenever a member pauses, it offers its checkpoint for other trials to start from.
    """
    interval: int | None = None
    """If this is set, members also offer their checkpoints after every `interval` steps."""
    needs_score: bool = True
    """If this is False, `after_step` is also called after steps that lack the objective."""

    def check(self, space: Space) -> None:
        """Raise an error if `space` is unsuitable. This is called before any writing."""

    def start(self, run: RunView) -> None:
        """Prepare for `run`.

        This is called once in each call of `bw.tune`, before any trial starts.
        """

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        """Decide what happens to `trial` of `run`, which has just reported the objective.

        Return `bw.Decision.pause(reason)`, `bw.Decision.stop(reason)`, or None to let the trial go
        on. This is not called after the trial's last step.
        """
        return None

    def next_look(self, run: RunView, trial: TrialView) -> float:
        """Return the first step at which `after_step` may decide anything about `trial`.

        Until that step, the trial does not wait for `run` to answer its reports, which saves time.
        """
        return 0

    def on_room(self, run: RunView) -> Decision | None:
        """Decide what a free worker of `run` does next.

        Return `bw.Decision.resume(trial, reason)`, `bw.Decision.start(suggestion)`,
        `bw.Decision.wait(reason)`, or None to ask the searcher for a new trial.
        """
        return None

    def end_reason(self, run: RunView) -> str | None:
        """Return the reason why the whole `run` should end now, or None if it should go on."""
        return None


class SchedulerByRank(Scheduler):
    """A built-in scheduler that may act at any step, by the trial's rank at that step."""

    def next_look_by_rank(self, run: RunView, trial: TrialView, rivals: int, reach: int) -> float:
        """Returns a step before which `after_step` decides nothing, whatever is reported.

        Args:
            rivals: How many other trials may report meanwhile.
            reach: How many steps ahead it is worth looking.
        """
        raise NotImplementedError
