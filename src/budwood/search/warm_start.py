"""Starting new trials from the weights of earlier trials."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from budwood.core.view import RunView, TrialView
from budwood.validate import require_fraction, require_one_of


@dataclass(frozen=True)
class WarmStart:
    """Lets each new trial of a search begin with the weights of an earlier trial, its donor.

    The new trial begins at step 0, with a fresh optimizer.

    Args:
        donor: Whether the donor is the `"best"` result so far, or the most `"recent"` result.
        among: Whether the donor is chosen from the results of `"all"` workers, or only from those
            of the new trial's `"own"` worker.
        cold: The probability that a trial starts from scratch. Give a number, or a function of the
            share of the budget that is spent. By default, it is `exp(-4 * share)`.

    >>> import budwood as bw
    >>> bw.WarmStart("recent", among="own")
    WarmStart(donor='recent', among='own', cold=None)
    """

    donor: Literal["best", "recent"] = "best"
    _: KW_ONLY
    among: Literal["all", "own"] = "all"
    cold: float | Callable[[float], float] | None = None

    def __post_init__(self) -> None:
        require_one_of("donor", self.donor, ("best", "recent"))
        require_one_of("among", self.among, ("all", "own"))
        self._chance_of_cold_start(0)  # A bad value of `cold` raises here, before the run begins.

    def choose(self, run: RunView, worker: int) -> TrialView | None:
        """Return the donor for a new trial on this worker, or None for a cold start."""
        if run.rng.random() < self._chance_of_cold_start(run.share_spent):
            return None
        chosen = None
        lowest_loss = math.inf
        # The most recent donor comes last, so it also wins a tie between the best donors.
        for trial in run.donors:
            offer = trial.offer
            if offer is None or (self.among == "own" and offer.worker != worker):
                continue
            if self.donor == "recent":
                chosen = trial
            elif trial.partial and not run.steps_give_scores:
                continue  # Its loss is on another scale than that of a whole trial.
            elif offer.loss < math.inf and offer.loss <= lowest_loss:
                chosen = trial
                lowest_loss = offer.loss
        return chosen

    def _chance_of_cold_start(self, share_spent: float) -> float:
        if self.cold is None:
            return math.exp(-4 * share_spent)
        chance = self.cold(share_spent) if callable(self.cold) else self.cold
        return require_fraction("cold", chance)
