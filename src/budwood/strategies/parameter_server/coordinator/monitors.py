"""The evaluations that go on beside the training, each of a version that is held for it."""

from __future__ import annotations

from typing import Any

from budwood.strategies.parameter_server.coordinator.scoring_work import ScoringWork
from budwood.strategies.parameter_server.coordinator.versioned_model import VersionedModel
from budwood.strategies.parameter_server.messages import EvaluateCall
from budwood.trial.scorer import Cadence

_MOST_HELD_VERSIONS = 4


class Monitors:
    """Begins each monitor's evaluations when they are due, and holds the versions that they score.

    Attributes:
        calls: For each monitor, the data that it scores.
        pending: The evaluations that have begun and are not finished, the oldest first.
    """

    def __init__(self, monitors: list[tuple[Cadence, EvaluateCall]], model: VersionedModel) -> None:
        self.calls = [call for _, call in monitors]
        self.pending: list[ScoringWork] = []
        self._cadences = [cadence for cadence, _ in monitors]
        self._model = model
        for cadence in self._cadences:
            cadence.restart_timer()

    @property
    def _held_versions(self) -> set[int]:
        return {scoring.version for scoring in self.pending}

    @property
    def is_behind(self) -> bool:
        """So many versions are held that the training must wait for the monitors."""
        if len(self.pending) < _MOST_HELD_VERSIONS:
            return False
        return len(self._held_versions) >= _MOST_HELD_VERSIONS

    def on_new_version(self) -> None:
        version = self._model.version
        for monitor in range(len(self._cadences)):
            if self._is_due(monitor, version):
                if version not in self._held_versions:
                    self._model.hold()
                self._begin(monitor, version)

    def _is_due(self, monitor: int, version: int) -> bool:
        cadence = self._cadences[monitor]
        # A monitor's timer starts again only at the end of its evaluation.
        if cadence.seconds is not None and any(each.monitor == monitor for each in self.pending):
            return False
        return cadence.is_due(version)

    def _begin(self, monitor: int, version: int) -> None:
        self.pending.append(ScoringWork(self.calls[monitor].batches, version, monitor))

    def finish(self, scoring: ScoringWork) -> None:
        assert scoring.monitor is not None
        self.pending.remove(scoring)
        self._cadences[scoring.monitor].restart_timer()
        if scoring.version not in self._held_versions:
            self._model.release(scoring.version)

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint stores. The keys are the format on disk."""
        return {
            "pending": [(scoring.monitor, scoring.version) for scoring in self.pending],
            "held": {version: self._model.save_held(version) for version in self._held_versions},
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Each pending evaluation begins anew, unless the function no longer has its monitor."""
        for monitor, version in state["pending"]:
            if monitor < len(self.calls):
                self._begin(monitor, version)
        for version in self._held_versions:
            self._model.restore_held(version, state["held"][version])
