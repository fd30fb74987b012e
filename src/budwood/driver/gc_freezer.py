"""Keeping the driver's garbage collections short, however large its run grows."""

from __future__ import annotations

import gc

_TRIALS_AT_A_TIME = 1000


class GcFreezer:
    """A full collection walks every trial, so those that are there already get frozen.

    Garbage in a cycle is not freed while it is frozen. So a small run freezes nothing, and neither
    does one whose trials train in this process.
    """

    def __init__(self, *, inline: bool) -> None:
        self._inline, self._frozen_trials = inline, 0

    def settle(self, trials: int) -> None:
        if not self._inline and trials >= self._frozen_trials + _TRIALS_AT_A_TIME:
            gc.collect()
            gc.freeze()
            self._frozen_trials = trials

    def close(self) -> None:
        if self._frozen_trials:
            gc.unfreeze()
