"""Training and evaluating torch models over a trial's workers, or in plain Python."""

from budwood.torch.evaluation import evaluate
from budwood.torch.gradients import backward

__all__ = ["backward", "evaluate"]
