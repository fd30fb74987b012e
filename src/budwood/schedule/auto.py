"""What `scheduler="auto"` does."""

from __future__ import annotations

import math

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.schedule.asha import ASHA

_RUNGS_SPAN = 27


class AutoScheduler(Scheduler):
    """ASHA, wherever the length of a trial is known, with its first rung at 1/27 of that.

    With no length there is no telling how early a step is, and nothing is stopped.
    """

    def __init__(self) -> None:
        self._by_first_rung: dict[int, ASHA] = {}

    def _asha(self, run: RunView) -> ASHA | None:
        if run.max_steps is None:
            return None
        first = max(run.max_steps // _RUNGS_SPAN, 1)
        if first not in self._by_first_rung:
            self._by_first_rung[first] = ASHA(min_steps=first, min_trials=5)
        return self._by_first_rung[first]

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        asha = self._asha(run)
        return asha.after_step(run, trial) if asha else None

    def next_look(self, run: RunView, trial: TrialView) -> float:
        asha = self._asha(run)
        return asha.next_look(run, trial) if asha else math.inf

    def on_room(self, run: RunView) -> Decision | None:
        asha = self._asha(run)
        return asha.on_room(run) if asha else None
