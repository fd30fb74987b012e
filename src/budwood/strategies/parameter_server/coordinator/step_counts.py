"""The metrics that the coordinator adds to each step."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from budwood.protocol.records import Scalar


@dataclass(slots=True)
class StepCounts:
    """What has happened in the current step. The names are part of a mid-step checkpoint."""

    samples: int = 0
    gradients: int = 0
    staleness: int = 0
    """The sum, over the gradients, of the versions that each was behind."""
    refused: int = 0
    """The gradients that came too late to be used."""
    skipped: int = 0
    """The records that were left out, because their batch kept failing."""

    def to_json_data(self) -> dict[str, int]:
        """The samples are left out, as the speed is measured over one attempt's time."""
        return asdict(self) | {"samples": 0}

    def metrics(self, version: int, seconds: float, *, may_skip: bool) -> dict[str, Scalar]:
        metrics: dict[str, Scalar] = {
            "version": version,
            "samples_per_second": self.samples / seconds,
            "staleness": self.staleness / (self.gradients or 1),
            "refused": self.refused,
        }
        if may_skip:
            metrics["skipped"] = self.skipped
        return metrics
