"""The base of the callbacks that copy a run to a tracker."""

from __future__ import annotations

import atexit
from collections.abc import Callable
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
"""The seconds to wait at the end of a run for a tracker that does not answer."""


class Tracker(Callback):
    """A callback that copies a run to a tracker, such as MLflow, in a thread.

    A tracker that is out of reach costs a warning, and not the run. A subclass implements
    `_write_metrics` and `_write_status`, which are called in the thread.
    """

    def __init__(self) -> None:
        self._calls = CallQueue()
        self._running_ids: set[int] = set()
        self._has_warned = False
        self._has_exit_hook = False

    def _write_metrics(
        self, trial: Trial, metrics: dict[str, float], step: int, timestamp: float
    ) -> None:
        """Send the numeric metrics of one step."""
        raise NotImplementedError

    def _write_status(self, trial: Trial, config: dict[str, Any]) -> None:
        """Send the status and the flattened configuration, whenever the status has changed."""
        raise NotImplementedError

    def on_report(self, trial: Trial, metrics: dict[str, Any]) -> None:
        numbers = {
            name: float(value)
            for name, value in metrics.items()
            if name not in OWN_FIELDS and isinstance(value, int | float)
        }
        step = metrics["step"]
        self._send(partial(self._write_metrics, trial, numbers, step, metrics["timestamp"]))

    def _on_status_change(self, trial: Trial) -> None:
        if trial.status == "running":
            self._running_ids.add(trial.id)
        else:
            self._running_ids.discard(trial.id)
        self._send(partial(self._write_status, trial, dict(flatten(trial.config))))

    on_trial_start = _on_status_change
    on_trial_pause = _on_status_change
    on_trial_finish = _on_status_change
    on_trial_fail = _on_status_change

    def on_run_end(self, run: Run) -> None:
        # No callback is told of the trials that the run's end has interrupted.
        for trial_id in sorted(self._running_ids):
            self._on_status_change(run.trials[trial_id])
        self._finish()

    def _send(self, call: Callable[[], None]) -> None:
        if not self._has_exit_hook:
            self._has_exit_hook = True
            atexit.register(self._finish)  # A run that raises does not call `on_run_end`.
        if not self._calls.put(partial(self._call_or_warn, call)):
            self._warn_once("it has fallen too far behind")

    def _call_or_warn(self, call: Callable[[], None]) -> None:
        try:
            call()
        except Exception as error:
            self._warn_once(str(error))
        else:
            self._calls.note_success()

    def _finish(self) -> None:
        """Wait for the queued calls, for as long as the tracker keeps answering."""
        self._has_exit_hook = False
        atexit.unregister(self._finish)
        if not self._calls.finish(_PATIENCE):
            self._warn_once(f"it has not answered for {_PATIENCE} s")

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            Progress().warn(f"{type(self).__name__} will lack some of this run: {cause}")
