"""The plateau rule."""

from __future__ import annotations

from dataclasses import dataclass

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.validate import require_float, require_int


@dataclass(frozen=True)
class Plateau(Scheduler):
    """Stops a trial whose last `patience` scores did not beat the earlier ones by `min_delta`.

    >>> Plateau(patience=3, min_delta=0.001)
    Plateau(patience=3, min_delta=0.001)
    """

    patience: int = 5
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        require_int("patience", self.patience, least=1)
        require_float("min_delta", self.min_delta, least=0)

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        losses = trial.losses
        window = len(losses) - self.patience
        if window < 1:
            return None
        best = trial.best_index
        if best >= window and (
            not self.min_delta or losses[best] < min(losses[:window]) - self.min_delta
        ):
            return None
        return Decision.stop(f"no gain since step {trial.steps[window - 1]}")
