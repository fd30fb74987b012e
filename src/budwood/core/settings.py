"""The settings of a run that are plain values. `Plan` adds the algorithms."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from hashlib import blake2b
from typing import Any

from budwood.core.elsewhere import Guide, KnownResult
from budwood.protocol.goal import Goal
from budwood.protocol.hosts import Host
from budwood.protocol.records import CheckpointRecord, Heritage, Resources
from budwood.space.tree import Space


@dataclass(frozen=True, eq=False, repr=False)
class RunSettings:
    """The checked arguments of a call, in the form that the core needs.

    A field with no docstring is the argument of `bw.tune` that has the same name.
    """

    space: Space
    goal: Goal
    _: KW_ONLY
    seed: int = 0
    ordered: bool = False
    code_changed: bool = False
    """The function's code or data has changed since the call that this call continues."""
    revision: int = 1
    """The number of the code and data with which this call begins."""
    rerun_outdated: bool = False
    computes_in_background: bool = False
    """The driver has a thread for the searcher, and workers to answer meanwhile."""
    announce_reports: bool = False
    """A callback or the progress display wants to hear of each report."""
    steps_are_epochs: bool = False
    """The first release began the run, so a Lightning validation is not a step of its own."""

    # Where trials come from.
    first: tuple[dict[str, Any], ...] = ()
    known_results: tuple[KnownResult, ...] = ()
    guides: tuple[Guide, ...] = ()
    """The configurations that `related_results` has given."""
    repeats: int = 1
    confirm: float = 0
    origin: CheckpointRecord | None = None
    """The checkpoint of `start_from`."""
    origin_seed: int | None = None
    """The seed for all trials, if they carry on a trial of another run."""
    population: int | None = None
    """The number of population members, if a scheduler keeps a population."""
    interval: int | None = None
    """Population members offer their state every so many steps."""
    heritages: tuple[Heritage | None, ...] = ()
    """In a replay: what each trial inherits from the trial before it."""

    # Budgets.
    trials: float = math.inf
    total_steps: float = math.inf
    seconds: float = math.inf
    seconds_spent: float = 0
    """The part of `seconds` that earlier drivers have used."""
    max_steps: int | None = None

    # Resources.
    parallel: float = math.inf
    workers: tuple[int, int] | None = None
    """The least and the most workers of a trial, if trials are groups."""
    measures_growth: bool = False
    """A group gets more than the least number of workers only if that proves to be quicker."""
    patience: float = 300
    """The seconds for which a worker may keep the rest of its group waiting (`hang_timeout`)."""
    servers: int = 0
    """The servers that each trial has beside its workers. They take cores, but no GPU."""
    hosts: tuple[Host, ...] = ()
    """All the hosts that the run will ever have. It is empty if an engine grants them on demand."""
    resources: Resources | Callable[[dict[str, Any]], Resources] = field(default_factory=Resources)
    """What each worker needs, or a function that tells that from the configuration."""

    # Checkpoints.
    keep_checkpoints: int = 3
    keep_versions: tuple[int, int] | None = None
    """The pair (every, count): keep the last `count` versions that are multiples of `every`."""
    max_paused: int = 32
    allows_inexact_pauses: bool = False
    """A trial is paused even if its checkpoint lacks variables, so that `bw.verify` can try it."""

    # Limits and failures.
    timeout: float = math.inf
    step_timeout: float = math.inf
    watches_pace: bool = False
    """A step may take only so much longer than the steps of other trials did."""
    grace: float = 10
    restarts: int = 3
    retries: int = 0
    retry_failed: bool = False
    first_failures: float = 10
    """The run ends if so many of its first trials all fail."""
    failures_in_a_row: float = 50
    """The run ends if so many trials fail in a row."""

    @property
    def has_budget(self) -> bool:
        """True if something other than the size of the space will end the run."""
        limits = (self.trials, self.total_steps, self.seconds, self.population or math.inf)
        return min(limits) < math.inf

    @property
    def search_trials(self) -> float:
        """The part of `trials` that `confirm` leaves to the search."""
        if not self.confirm or self.trials == math.inf:
            return self.trials
        return max(self.trials - math.ceil(self.confirm * self.trials), 1)

    @property
    def search_steps(self) -> float:
        """The same part of `total_steps`."""
        if not self.confirm or self.total_steps == math.inf:
            return self.total_steps
        return max(self.total_steps - math.ceil(self.confirm * self.total_steps), 1)

    @property
    def search_seconds(self) -> float:
        """The same part of `seconds`."""
        return (1 - self.confirm) * self.seconds

    @property
    def is_a_job(self) -> bool:
        """True if the run is one trial, or one chain of trials that follows a schedule."""
        return self.trials == 1 or self.population == 1

    @property
    def least_workers(self) -> int:
        return self.workers[0] if self.workers else 1

    @property
    def most_workers(self) -> int:
        return self.workers[1] if self.workers else 1

    def derive_seed(self, *purpose: object) -> int:
        """Returns a 32-bit seed that depends on nothing but the run's seed and `purpose`."""
        digest = blake2b(repr((self.seed, *purpose)).encode(), digest_size=4).digest()
        return int.from_bytes(digest, "little")
