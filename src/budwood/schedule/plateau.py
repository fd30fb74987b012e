"""Early stopping of a trial whose score has stopped improving."""

from __future__ import annotations

from dataclasses import dataclass

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.validate import require_float, require_int


@dataclass(frozen=True)
class Plateau(Scheduler):
    """Stops a trial whose score is no longer improving.

    Args:
        patience: A trial is stopped after this many scores in a row with no improvement.
        min_delta: The amount by which a score must beat the earlier scores to be an improvement.

    >>> import budwood as bw
    >>> bw.Plateau(patience=3, min_delta=0.001)
    Plateau(patience=3, min_delta=0.001)
    """

    patience: int = 5
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        require_int("patience", self.patience, least=1)
        require_float("min_delta", self.min_delta, least=0)

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        earlier_count = len(trial.losses) - self.patience
        if earlier_count < 1 or self._has_improved(trial, earlier_count):
            return None
        return Decision.stop(f"no gain since step {trial.steps[earlier_count - 1]}")

    def next_look(self, run: RunView, trial: TrialView) -> float:
        """The trial is safe until `patience` scores have followed its last real gain."""
        losses = trial.losses
        if run.scores_are_means or not losses:
            return 0
        last_gain = trial.best_index
        if self.min_delta:
            best_loss = losses[last_gain]
            last_gain = next(
                index for index, loss in enumerate(losses) if best_loss >= loss - self.min_delta
            )
        scores_since = len(losses) - 1 - last_gain
        return trial.steps[-1] + self.patience - scores_since

    def _has_improved(self, trial: TrialView, earlier_count: int) -> bool:
        """Return whether a later loss beats the first `earlier_count` losses by `min_delta`."""
        best_index = trial.best_index
        if best_index < earlier_count:
            return False
        if not self.min_delta:
            return True  # Any gain will do, so the earlier losses need not be read.
        losses = trial.losses
        return losses[best_index] < min(losses[:earlier_count]) - self.min_delta
