"""Copying a run to MLflow."""

from __future__ import annotations

import re
from concurrent.futures import Future
from itertools import zip_longest
from threading import Thread
from typing import Any

from budwood.errors import BudwoodError, needs
from budwood.integrations._tracker import Tracker
from budwood.results.table import NOTE_PREFIX
from budwood.results.trial import Trial

with needs("mlflow", "budwood.integrations.mlflow"):
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag

__all__ = ["MLflow"]

_MLFLOW_STATUSES = {
    "completed": "FINISHED",
    "stopped": "KILLED",
    "failed": "FAILED",
    "running": "RUNNING",
    "paused": "SCHEDULED",
    "pending": "SCHEDULED",
}
_MAX_KEY_LENGTH = 250
_MAX_VALUE_LENGTH = 500
_MAX_BATCH_SIZE = 100
_SECONDS_TO_ANSWER = 15
_FORBIDDEN_IN_A_KEY = re.compile(r"[^\w./ -]|^[./]|[./](?=[./]|$)")


def _as_key(name: str) -> str:
    """Return a name that MLflow takes, which is one that is fit for a relative path."""
    return _FORBIDDEN_IN_A_KEY.sub("_", name)[:_MAX_KEY_LENGTH]


def _as_value(value: Any) -> str:
    return str(value)[:_MAX_VALUE_LENGTH]


def _in_batches(items: list[Any]) -> list[list[Any]]:
    starts = range(0, len(items), _MAX_BATCH_SIZE)
    return [items[start : start + _MAX_BATCH_SIZE] for start in starts]


class MLflow(Tracker):
    """A callback that logs each trial as an MLflow run, with its parameters, metrics and status.

    Args:
        experiment: The name of the MLflow experiment, which is created if it does not exist.
        tracking_uri: The address of the MLflow server or database. By default, MLflow's own setting
            is used.
    """

    def __init__(self, experiment: str, *, tracking_uri: str | None = None) -> None:
        super().__init__()
        self._client = MlflowClient(tracking_uri)
        if self._client.tracking_uri.startswith(("http:", "https:")):
            self._experiment_id = self._open_experiment_with_timeout(experiment)
        else:
            self._experiment_id = self._open_experiment(experiment)
        self._run_ids: dict[str, str] = {}
        """The id of each trial's MLflow run, by the trial's key."""

    def _open_experiment(self, name: str) -> str:
        """Find or make the experiment, and return its id."""
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            return str(self._client.create_experiment(name))
        if experiment.lifecycle_stage != "active":
            raise ValueError(f"MLflow's experiment {name!r} is deleted: name another")
        return str(experiment.experiment_id)

    def _open_experiment_with_timeout(self, name: str) -> str:
        """Open the experiment in a thread, as MLflow would retry a dead server for minutes."""
        experiment_id: Future[str] = Future()

        def open_experiment() -> None:
            try:
                experiment_id.set_result(self._open_experiment(name))
            except Exception as error:
                experiment_id.set_exception(error)

        thread = Thread(target=open_experiment, name="budwood-tracker", daemon=True)
        thread.start()
        thread.join(_SECONDS_TO_ANSWER)
        if not experiment_id.done():
            raise BudwoodError(
                f"the MLflow server has not answered for {_SECONDS_TO_ANSWER} s. Start it, "
                "correct the tracking URI, or leave this callback out"
            )
        return experiment_id.result()

    def _run_id_of(self, trial: Trial) -> str:
        # The key holds no path, so a continued trial finds its MLflow run even if its folder moved.
        key = f"{trial._created!r}-{trial.id}"
        if key not in self._run_ids:
            self._run_ids[key] = self._find_or_create_run(trial, key).info.run_id
        return self._run_ids[key]

    def _find_or_create_run(self, trial: Trial, key: str) -> Any:
        query = f"tags.`budwood.key` = '{key}'"
        earlier_runs = self._client.search_runs([self._experiment_id], query, max_results=1)
        if earlier_runs:
            return earlier_runs[0]
        tags = {"budwood.key": key, "budwood.path": str(trial._layout.root)}
        return self._client.create_run(self._experiment_id, tags=tags, run_name=f"trial-{trial.id}")

    def _write_metrics(
        self, trial: Trial, metrics: dict[str, float], step: int, timestamp: float
    ) -> None:
        milliseconds = int(1000 * timestamp)
        entries = [
            Metric(_as_key(name), value, milliseconds, step) for name, value in metrics.items()
        ]
        for batch in _in_batches(entries):
            self._client.log_batch(self._run_id_of(trial), batch)

    def _write_status(self, trial: Trial, config: dict[str, Any]) -> None:
        run_id = self._run_id_of(trial)
        tags = [
            RunTag("budwood.status", trial.status),
            RunTag("budwood.reason", _as_value(trial.reason or "")),
        ]
        params = [Param(_as_key(name), _as_value(value)) for name, value in config.items()]
        if trial.status != "running":  # A running trial may still give up some of its notes.
            notes = trial.notes.items()
            tags += [RunTag(_as_key(NOTE_PREFIX + name), _as_value(each)) for name, each in notes]
        for batch_of_params, batch_of_tags in zip_longest(
            _in_batches(params), _in_batches(tags), fillvalue=()
        ):
            self._client.log_batch(run_id, params=batch_of_params, tags=batch_of_tags)
        status = _MLFLOW_STATUSES[trial.status]
        if status in ("RUNNING", "SCHEDULED"):
            self._client.update_run(run_id, status)
        else:
            self._client.set_terminated(run_id, status)
