"""The evaluations that go on beside the training, each of a version that is held for it."""

from __future__ import annotations

from typing import Any

from budwood.strategies.parameter_server.coordinator.scoring import Scoring
from budwood.strategies.parameter_server.coordinator.versions import Versions
from budwood.strategies.parameter_server.messages import EvaluateCall
from budwood.trial.scorer import Cadence

_MOST_HELD = 4
"""Versions. With so many unscored, the training waits."""


class Monitors:
    def __init__(self, monitors: list[tuple[Cadence, EvaluateCall]], versions: Versions) -> None:
        self._cadences = [cadence for cadence, _ in monitors]
        self.data = [score for _, score in monitors]
        self._versions = versions
        self.pending: list[Scoring] = []
        for cadence in self._cadences:
            cadence.restart_timer()

    @property
    def _held(self) -> set[int]:
        return {scoring.version for scoring in self.pending}

    @property
    def is_behind(self) -> bool:
        return len(self.pending) >= _MOST_HELD and len(self._held) >= _MOST_HELD

    def on_version(self) -> None:
        version = self._versions.current
        for n, cadence in enumerate(self._cadences):
            is_busy = cadence.seconds is not None and any(s.monitor == n for s in self.pending)
            if cadence.is_due(version) and not is_busy:
                if version not in self._held:
                    self._versions.hold()
                self.pending.append(Scoring(self.data[n].batches, version, n))

    def finish(self, scoring: Scoring) -> None:
        self.pending.remove(scoring)
        self._cadences[scoring.monitor or 0].restart_timer()
        if scoring.version not in self._held:
            self._versions.release(scoring.version)

    def state(self) -> dict[str, Any]:
        """For a checkpoint. An evaluation that is restored begins again."""
        return {
            "pending": [(scoring.monitor, scoring.version) for scoring in self.pending],
            "held": {version: self._versions.held(version) for version in self._held},
        }

    def restore(self, state: dict[str, Any]) -> None:
        for n, version in state["pending"]:
            if n < len(self.data):
                self.pending.append(Scoring(self.data[n].batches, version, n))
        for version in self._held:
            self._versions.hold_again(version, state["held"][version])
