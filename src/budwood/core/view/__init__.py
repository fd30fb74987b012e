"""What searchers and schedulers see of a run. Nothing can be changed through a view.

A *loss* is a score turned so that lower is better; NaN and infinity become `math.inf`.
"""

from budwood.core.view.run import RunView, Standings, ViewProvider
from budwood.core.view.trial import OfferView, TrialView

__all__ = ["OfferView", "RunView", "Standings", "TrialView", "ViewProvider"]
