"""Keeping the driver's garbage collections short, however large its run grows."""

from __future__ import annotations

import gc

_TRIALS_AT_A_TIME = 1000


class GcFreezer:
    """Hides the existing trials from the collector, whose full collections would walk them all.

    Garbage in a cycle is not freed while it is frozen. So a small run freezes nothing, and neither
    does a run whose trials train in this process.
    """

    def __init__(self, *, inline: bool) -> None:
        self._inline = inline
        self._frozen_trials = 0

    def freeze_if_grown(self, trials: int) -> None:
        """`trials` is the number of trials that the run has now."""
        if not self._inline and trials >= self._frozen_trials + _TRIALS_AT_A_TIME:
            gc.collect()
            gc.freeze()
            self._frozen_trials = trials

    def close(self) -> None:
        if self._frozen_trials:
            gc.unfreeze()
