"""What the callbacks that copy a run to another tool have in common."""

from __future__ import annotations

from typing import Any

from budwood.driver.callbacks import Callback
from budwood.driver.progress import Progress
from budwood.results.run import Run
from budwood.results.table import flatten
from budwood.results.trial import Trial
from budwood.trial.metrics import OWN_FIELDS


class Tracker(Callback):
    """A tool that is out of reach costs a warning, and not the run."""

    def __init__(self) -> None:
        self._has_warned, self._running = False, set[int]()

    def _write(self, trial: Trial, numbers: dict[str, float], step: int, time: float) -> None:
        raise NotImplementedError

    def _note(self, trial: Trial, config: dict[str, Any]) -> None:
        """The trial has started, or has a new status."""
        raise NotImplementedError

    def _try(self, action: Any, *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            if not self._has_warned:
                Progress().warn(f"{type(self).__name__} will lack some of this run: {error}")
            self._has_warned = True

    def on_report(self, trial: Trial, metrics: dict[str, Any]) -> None:
        own = {k: v for k, v in metrics.items() if k not in OWN_FIELDS}
        numbers = {name: float(v) for name, v in own.items() if isinstance(v, int | float)}
        self._try(self._write, trial, numbers, metrics["step"], metrics["timestamp"])

    def on_trial_start(self, trial: Trial) -> None:
        self._running.discard(trial.id)
        if trial.status == "running":
            self._running.add(trial.id)
        self._try(self._note, trial, dict(flatten(trial.config)))

    on_trial_pause = on_trial_finish = on_trial_fail = on_trial_start

    def on_run_end(self, run: Run) -> None:
        for number in sorted(self._running):
            self.on_trial_start(run.trials[number])
