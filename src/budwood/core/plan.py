"""The settings of a run, as the core needs them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from budwood.protocol.goal import Goal
from budwood.protocol.hosts import Host
from budwood.protocol.records import CheckpointRecord, Heritage, Resources
from budwood.space.tree import Space

if TYPE_CHECKING:
    from budwood.core.algorithms import Scheduler, Searcher
    from budwood.core.view import RunView, TrialView


@dataclass(frozen=True)
class Plan:
    space: Space
    goal: Goal
    searcher: Searcher
    schedulers: tuple[Scheduler, ...] = ()
    seed: int = 0
    ordered: bool = False
    code_changed: bool = False
    """Since the call that this one continues."""
    announce_reports: bool = False

    first: tuple[dict[str, Any], ...] = ()
    repeats: int = 1
    origin: CheckpointRecord | None = None
    origin_seed: int | None = None
    choose_donor: Callable[[RunView, int], TrialView | None] | None = None
    """For a warm start: whose weights a new trial in this seat begins with."""
    population: int | None = None
    interval: int | None = None
    heritages: tuple[Heritage | None, ...] = ()
    """For a replay: what each trial takes from the one before."""

    trials: float = math.inf
    total_steps: float = math.inf
    seconds: float = math.inf
    seconds_spent: float = 0
    """By earlier drivers."""
    max_steps: int | None = None

    parallel: float = math.inf
    workers: tuple[int, int] | None = None
    """The least and the most processes of a trial, if trials are groups."""
    measures_growth: bool = False
    """A group gets more than the least only if that proves to be quicker."""
    patience: float = 300
    servers: int = 0
    """Processes that each trial has beside its workers. They take cores, but no GPU."""
    hosts: tuple[Host, ...] = ()
    """All that the run will ever have; or none, if they come as an engine grants them."""
    resources: Resources | Callable[[dict[str, Any]], Resources] = field(default_factory=Resources)

    keep_checkpoints: int = 3
    keep_versions: tuple[int, int] | None = None
    """Of the versions that are multiples of the first number, the last so many are kept."""
    max_paused: int = 32

    timeout: float = math.inf
    step_timeout: float = math.inf
    watches_pace: bool = False
    """A step may take only so much longer than the same step of other trials."""
    grace: float = 10
    restarts: int = 3
    retries: int = 0
    retry_failed: bool = False
    first_failures: float = 10
    failures_in_a_row: float = 50

    @property
    def has_budget(self) -> bool:
        return (
            min(self.trials, self.total_steps, self.seconds, self.population or math.inf) < math.inf
        )

    def derive_seed(self, *purpose: object) -> int:
        """A 32-bit seed that depends on nothing but the run's seed and `purpose`."""
        digest = blake2b(repr((self.seed, *purpose)).encode(), digest_size=4).digest()
        return int.from_bytes(digest, "little")
