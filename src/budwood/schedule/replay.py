"""Training with a given schedule of configurations."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from budwood.core.algorithms import Decision, Scheduler, Suggestion
from budwood.core.view import RunView, TrialView


class Replay(Scheduler):
    """A population of one, in which trial i runs the schedule's entry i."""

    needs_score = False

    def __init__(self, entries: Sequence[tuple[int, dict[str, Any]]], cut_at: int | None) -> None:
        self._entries, self._cut_at = entries, cut_at
        self.population = 1 if len(entries) > 1 else None

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        coming = self._entries[trial.id + 1 : trial.id + 2]
        if coming and trial.step >= coming[0][0]:
            return Decision.pause("its part of the schedule has ended")
        if self._cut_at is not None and trial.step >= self._cut_at:
            return Decision.stop("the trial that it replays ended here")
        return None

    def on_room(self, run: RunView) -> Decision | None:
        if not run.trials:
            return None
        trial = run.trials[-1]
        if trial.status == "completed" and (unused := self._entries[trial.id + 1 :]):
            text = f"the job ended at step {trial.step}, before the schedule's step {unused[0][0]}"
            warnings.warn(text, stacklevel=1)
        if trial.status != "paused":
            return Decision.wait("the job has ended")
        if trial.offer is None:
            return Decision.resume(trial, "its score is not finite, so it cannot be handed on")
        step, config = self._entries[trial.id + 1]
        reason = f"the schedule changes at step {step}"
        return Decision.start(
            Suggestion(config, reason, start_from=trial, inherit="state"), replaces=trial
        )
