"""Training and evaluating torch models over a trial's workers, or in plain Python."""

from budwood.errors import needs

with needs("torch", "budwood.torch"):
    from budwood.torch.embedding import Embedding
    from budwood.torch.evaluation import evaluate, monitor
    from budwood.torch.gradients import backward
    from budwood.torch.outputs import export, predict
    from budwood.torch.prepared.loader import prepare

__all__ = ["Embedding", "backward", "evaluate", "export", "monitor", "predict", "prepare"]
