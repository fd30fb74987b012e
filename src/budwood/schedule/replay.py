"""Training with a given schedule of configurations, as in `bw.train(schedule=...)`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from budwood.core.algorithms import Decision, Scheduler, Suggestion
from budwood.core.view import RunView, TrialView


class _Entry(NamedTuple):
    """One configuration of a schedule, and the step from which it holds."""

    from_step: int
    config: dict[str, Any]


class Replay(Scheduler):
    """Runs a population of one member, in which trial i has the schedule's entry i.

    Args:
        entries: Pairs of a step and the configuration that applies from that step on.
        cut_at: The step at which to stop, if the trial that is replayed ended early.
    """

    needs_score = False

    def __init__(self, entries: Sequence[tuple[int, dict[str, Any]]], cut_at: int | None) -> None:
        self._entries = [_Entry(from_step, config) for from_step, config in entries]
        self._cut_at = cut_at
        self.population = 1 if len(entries) > 1 else None

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        next_entry = self._entry_after(trial)
        if next_entry is not None and trial.step >= next_entry.from_step:
            return Decision.pause("its part of the schedule has ended")
        if self._cut_at is not None and trial.step >= self._cut_at:
            return Decision.stop("the trial that it replays ended here")
        return None

    def on_room(self, run: RunView) -> Decision | None:
        if not run.trials:
            return None
        trial = run.trials[-1]
        if trial.status == "completed" and (unused := self._entry_after(trial)) is not None:
            warnings.warn(
                f"the job ended at step {trial.step}, "
                f"before the schedule's step {unused.from_step}",
                stacklevel=1,
            )
        if trial.status != "paused":
            return Decision.wait("the job has ended")
        if trial.offer is None:
            return Decision.resume(trial, "its score is not finite, so it cannot be handed on")

        next_entry = self._entries[trial.id + 1]
        reason = f"the schedule changes at step {next_entry.from_step}"
        successor = Suggestion(next_entry.config, reason, start_from=trial, inherit="state")
        return Decision.start(successor, replaces=trial)

    def _entry_after(self, trial: TrialView) -> _Entry | None:
        index = trial.id + 1
        return self._entries[index] if index < len(self._entries) else None
