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
    """A configuration to try, and why.

    Attributes:
        start_from: One of `run.donors`, or "scratch". With None, `warm_start` decides.
        inherit: With "weights" the trial begins at step 0, with the donor's tensors that fit.
            With "state" it takes everything, and goes on from the donor's step.
        scored: With False, a trial that never reports the objective is completed, not failed.
        offer: Whether the trial joins `run.donors`. By default it does under `warm_start`.
        keep: Offer the trial's checkpoint, and never remove that checkpoint.
        memo: Text to record with the trial, for a searcher that has state to recover.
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
    """What a scheduler wants done with a trial, and why.

    >>> Decision.stop("the loss went up").action
    'stop'
    """

    action: Literal["pause", "stop", "resume", "start", "wait"]
    reason: str
    trial: int | None = None
    suggestion: Suggestion | None = None

    @classmethod
    def pause(cls, reason: str) -> Decision:
        """Set the trial aside. It is stopped instead if it has no state, or cannot save it all."""
        return cls("pause", reason)

    @classmethod
    def stop(cls, reason: str) -> Decision:
        """End the trial for good."""
        return cls("stop", reason)

    @classmethod
    def resume(cls, trial: TrialView, reason: str) -> Decision:
        """Continue one of `run.paused`."""
        return cls("resume", reason, trial.id)

    @classmethod
    def start(cls, suggestion: Suggestion, *, replaces: TrialView | None = None) -> Decision:
        """Start a new trial. It may replace a population member that is paused or has ended."""
        return cls("start", suggestion.reason, replaces.id if replaces else None, suggestion)

    @classmethod
    def wait(cls, reason: str) -> Decision:
        """Leave the worker idle. If no trial is running, the run ends for this reason."""
        return cls("wait", reason)


class Searcher:
    """Chooses configurations.

    Work from the view and `run.rng` alone, and the searcher is safe to resume and repeatable.
    """

    def check(self, space: Space) -> None:
        """Raise if the space cannot be searched. This is called before anything is written."""

    def start(self, run: RunView) -> None:
        """Prepare for a run, as by clearing a cache. This is called once, before any trial."""

    def suggest(self, run: RunView, count: int) -> Sequence[Suggestion] | DeferredSuggestions:
        """Returns new configurations. There is room for `count`, but any number will do.

        An empty list means that there is nothing for now. The run ends if no trial is running.
        """
        raise NotImplementedError(f"{type(self).__name__} must define suggest(run, count)")

    def choose(self, run: RunView, trial: TrialView, parameter: Parameter) -> Any:
        """Returns the answer to a call of `bw.suggest`: a number, or the index of an option."""
        return parameter.distribution.sample(run.rng)

    def favourites(self, run: RunView) -> Sequence[int]:
        """Returns the ids of the trials that a model takes for the best, for `confirm` to race.

        The best trial comes first. If there are none, the trials with the best scores race.
        """
        return ()


class Scheduler:
    """Decides which trials go on. Define any of the methods.

    Work from the view and `run.rng` alone, and the scheduler is safe to resume and repeatable.
    """

    population: int | None = None
    """Set this to keep so many `run.members`, which offer their state whenever they pause."""
    interval: int | None = None
    """The members also offer their state every so many steps."""
    needs_score: bool = True
    """If this is False, `after_step` is also asked after steps that lack the objective."""

    def check(self, space: Space) -> None:
        """Raise if the space will not do. This is called before anything is written."""

    def start(self, run: RunView) -> None:
        """Prepare for a run. This is called once, before any trial."""

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        """`trial` has reported the objective: pause it, stop it, or with None let it go on."""
        return None

    def next_look(self, run: RunView, trial: TrialView) -> float:
        """Returns the first step at which `after_step` may decide anything.

        Until then, the trial does not wait for the answers to its reports.
        """
        return 0

    def on_room(self, run: RunView) -> Decision | None:
        """A worker is free: resume a trial, start one, wait, or with None ask the searcher."""
        return None

    def end_reason(self, run: RunView) -> str | None:
        """Returns why the whole run should end now, or None if it should go on."""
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
