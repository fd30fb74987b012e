"""Copying a run to MLflow."""

from __future__ import annotations

import re
from concurrent.futures import Future
from threading import Thread
from typing import Any

from budwood.errors import BudwoodError, needs
from budwood.integrations._tracker import Tracker
from budwood.results.trial import Trial

with needs("mlflow", "budwood.integrations.mlflow"):
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag

__all__ = ["MLflow"]

_STATUSES = {"completed": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_STATUSES |= {"running": "RUNNING", "paused": "SCHEDULED", "pending": "SCHEDULED"}
_LONGEST_VALUE, _MOST_AT_ONCE = 500, 100
_SECONDS_TO_ANSWER = 15


def _key(name: str) -> str:
    """MLflow takes only names that are fit for a relative path."""
    return re.sub(r"[^\w./ -]|^[./]|[./](?=[./]|$)", "_", name)[:250]


class MLflow(Tracker):
    """A callback that logs each trial as a run of the `experiment`, which is made if need be.

    With no `tracking_uri`, MLflow's own setting counts.
    """

    def __init__(self, experiment: str, *, tracking_uri: str | None = None) -> None:
        super().__init__()
        self._client = MlflowClient(tracking_uri)
        self._experiment = self._open_in_time(experiment)
        self._runs: dict[str, str] = {}

    def _open(self, experiment: str) -> str:
        found = self._client.get_experiment_by_name(experiment)
        if found and found.lifecycle_stage != "active":
            raise ValueError(f"MLflow's experiment {experiment!r} is deleted: name another")
        return str(found.experiment_id if found else self._client.create_experiment(experiment))

    def _open_in_time(self, experiment: str) -> str:
        """MLflow's client would go on trying a server that is down for minutes."""
        uri = self._client.tracking_uri
        if not uri.startswith(("http:", "https:")):
            return self._open(experiment)
        opened: Future[str] = Future()

        def work() -> None:
            try:
                opened.set_result(self._open(experiment))
            except Exception as error:
                opened.set_exception(error)

        thread = Thread(target=work, name="budwood-tracker", daemon=True)
        thread.start()
        thread.join(_SECONDS_TO_ANSWER)
        if not opened.done():
            raise BudwoodError(
                f"the MLflow server has not answered for {_SECONDS_TO_ANSWER} s. Start it, "
                "correct the tracking URI, or leave this callback out"
            )
        return opened.result()

    def _run_of(self, trial: Trial) -> str:
        """A trial that is continued finds its earlier run, even if its folder has moved."""
        if (mark := f"{trial._created!r}-{trial.id}") not in self._runs:
            query = f"tags.`budwood.key` = '{mark}'"
            found = self._client.search_runs([self._experiment], query, max_results=1)
            tags = {"budwood.key": mark, "budwood.path": str(trial._layout.root)}
            name = f"trial-{trial.id}"
            run = found[0] if found else self._client.create_run(self._experiment, None, tags, name)
            self._runs[mark] = run.info.run_id
        return self._runs[mark]

    def _write(self, trial: Trial, numbers: dict[str, float], step: int, time: float) -> None:
        metrics = [Metric(_key(k), v, int(1000 * time), step) for k, v in numbers.items()]
        for start in range(0, len(metrics), _MOST_AT_ONCE):
            self._client.log_batch(self._run_of(trial), metrics[start : start + _MOST_AT_ONCE])

    def _note(self, trial: Trial, config: dict[str, Any]) -> None:
        run, facts = self._run_of(trial), {"status": trial.status, "reason": trial.reason or ""}
        tags = [RunTag(f"budwood.{name}", text[:_LONGEST_VALUE]) for name, text in facts.items()]
        params = [Param(_key(name), str(value)[:_LONGEST_VALUE]) for name, value in config.items()]
        for start in range(0, len(params) or 1, _MOST_AT_ONCE):
            self._client.log_batch(run, params=params[start : start + _MOST_AT_ONCE], tags=tags)
        if (status := _STATUSES[trial.status]) in ("RUNNING", "SCHEDULED"):
            self._client.update_run(run, status)
        else:
            self._client.set_terminated(run, status)
