"""What the callbacks that copy a run to another tool have in common."""

from __future__ import annotations

import atexit
from functools import partial
from typing import Any

from budwood.driver.callbacks import Callback
from budwood.driver.progress import Progress
from budwood.integrations._call_queue import CallQueue
from budwood.results.run import Run
from budwood.results.table import flatten
from budwood.results.trial import Trial
from budwood.trial.metrics import OWN_FIELDS

_PATIENCE = 5
"""Seconds to wait at the end of a run for a tool that does not answer."""


class Tracker(Callback):
    """Copies a run in a thread. A tool that is out of reach costs a warning, and not the run."""

    def __init__(self) -> None:
        self._has_warned = False
        self._running: set[int] = set()
        self._calls = CallQueue()
        self._is_in_a_run = False

    def _write(self, trial: Trial, numbers: dict[str, float], step: int, time: float) -> None:
        raise NotImplementedError

    def _note(self, trial: Trial, config: dict[str, Any]) -> None:
        """The trial has started, or has a new status."""
        raise NotImplementedError

    def _try(self, action: Any, *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self._warn(str(error))
        else:
            self._calls.note_success()

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            Progress().warn(f"{type(self).__name__} will lack some of this run: {cause}")

    def _send(self, action: Any, *arguments: Any) -> None:
        if not self._is_in_a_run:
            self._is_in_a_run = True
            atexit.register(self._finish)  # A run that raises does not call `on_run_end`.
        if not self._calls.put(partial(self._try, action, *arguments)):
            self._warn("it has fallen too far behind")

    def _finish(self) -> None:
        self._is_in_a_run = False
        atexit.unregister(self._finish)
        if not self._calls.finish(_PATIENCE):
            self._warn(f"it has not answered for {_PATIENCE} s")

    def on_report(self, trial: Trial, metrics: dict[str, Any]) -> None:
        own = {k: v for k, v in metrics.items() if k not in OWN_FIELDS}
        numbers = {name: float(v) for name, v in own.items() if isinstance(v, int | float)}
        self._send(self._write, trial, numbers, metrics["step"], metrics["timestamp"])

    def on_trial_start(self, trial: Trial) -> None:
        self._running.discard(trial.id)
        if trial.status == "running":
            self._running.add(trial.id)
        self._send(self._note, trial, dict(flatten(trial.config)))

    on_trial_pause = on_trial_finish = on_trial_fail = on_trial_start

    def on_run_end(self, run: Run) -> None:
        for number in sorted(self._running):
            self.on_trial_start(run.trials[number])
        self._finish()
