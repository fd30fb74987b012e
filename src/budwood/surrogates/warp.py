"""Turning losses into values that a Gaussian process can model, whatever their scale."""

from __future__ import annotations

import numpy as np

_LARGEST = 1e300
"""Sums of larger ones would overflow."""


def shares(values: np.ndarray) -> np.ndarray:
    """Each value's rank, between 0 and 1. Equal values share theirs."""
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")
    return np.asarray(ranks / (2 * len(values)))


def warp(losses: np.ndarray) -> np.ndarray:
    """Ranks, spread like a normal distribution, so that no diverged trial swamps the rest.

    The better half also keeps its distances, which tell a real gain from a tie.
    """
    share = shares(losses)
    normal = 4.91 * (share**0.14 - (1 - share) ** 0.14)  # Tukey's stand-in for the quantiles.
    finite = losses[np.isfinite(losses)].clip(-_LARGEST, _LARGEST)
    if not len(finite):
        return np.asarray(normal)
    middle = np.median(finite)
    ahead = np.minimum(losses.clip(-_LARGEST, _LARGEST) - middle, 0) / (middle - finite.min() or 1)
    return np.asarray(normal + np.where(losses <= middle, 2 * ahead, normal / 2))
