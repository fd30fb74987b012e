"""Starting new trials from the weights of earlier ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from budwood.core.view import RunView, TrialView
from budwood.validate import require_fraction, require_one_of


@dataclass(frozen=True)
class WarmStart:
    """Lets a new trial begin with an earlier one's weights, at step 0 and with a fresh optimizer.

    Args:
        donor: The "best" result so far, or the most "recent" one.
        among: The results of "all" workers, or only those of the trial's "own".
        cold: The chance of starting from scratch: a number, or a function of the share of the
            budget that is spent. By default it is exp(-4 * share).

    >>> WarmStart("recent", among="own")
    WarmStart(donor='recent', among='own', cold=None)
    """

    donor: Literal["best", "recent"] = "best"
    _: KW_ONLY
    among: Literal["all", "own"] = "all"
    cold: float | Callable[[float], float] | None = None

    def __post_init__(self) -> None:
        require_one_of("donor", self.donor, ("best", "recent"))
        require_one_of("among", self.among, ("all", "own"))
        self._chance_of_cold(0)

    def _chance_of_cold(self, spent: float) -> float:
        if self.cold is None:
            return math.exp(-4 * spent)
        return require_fraction("cold", self.cold(spent) if callable(self.cold) else self.cold)

    def choose(self, run: RunView, worker: int) -> TrialView | None:
        """The donor for a new trial on this worker, or None for a cold start."""
        if run.rng.random() < self._chance_of_cold(run.share_spent):
            return None
        offers = [
            (offer.loss, trial)
            for trial in run.donors
            if (offer := trial.offer) and (self.among == "all" or offer.worker == worker)
        ]
        if self.donor == "best":
            offers = sorted((o for o in offers if o[0] < math.inf), key=lambda o: -o[0])
        return offers[-1][1] if offers else None
