"""Finding the most promising candidates: random draws, and then gradient descent."""

from __future__ import annotations

import numpy as np

from budwood.search.config_matrix import Array, ConfigMatrix
from budwood.search.gp_acquisition import Acquisition, Region
from budwood.search.gp_features import FeatureMap
from budwood.space.nodes import Positions
from budwood.surrogates.rprop import Rprop

_ANYWHERE = 40
_NEIGHBOURS = 70
_NEIGHBOUR_RADIUS = 0.15
_MOVE_PROBABILITY = 0.6
"""The chance that a neighbour differs from its centre in a given numeric parameter."""
_SINGLE_CHANGES = 50
_INSET = 0.05
"""Candidates keep this share of a range away from its ends, unless the best trial is near."""
_NEARBY = 30
_NEARBY_RADIUS = 0.2

_DESCENTS = 4
"""How many of the best candidates are improved by gradient descent."""
_DESCENT_STEPS = 10
_FIRST_STEP = 0.04


class CandidateSearch:
    """Makes and ranks candidates. Each is a row of the matrix that has the `fixed` positions."""

    def __init__(
        self, matrix: ConfigMatrix, features: FeatureMap, fixed: Positions, rng: np.random.Generator
    ) -> None:
        self._matrix = matrix
        self._features = features
        self._fixed = fixed
        self._rng = rng
        self._numbers = matrix.numeric_columns

    def everywhere(self, acquisition: Acquisition, best_rows: Array) -> Array:
        """Return candidates from the whole space, best first. Many are near the `best_rows`."""
        draws = [
            self._random_rows(_ANYWHERE),
            self._neighbours(best_rows),
            self._single_changes(best_rows[0]),
        ]
        return self._improve_and_rank(
            acquisition, np.vstack(draws), self._limits(acquisition, best_rows[0])
        )

    def nearby(self, acquisition: Acquisition, centre: Array) -> Array:
        """Return candidates in the models' region, with the choices of `centre`, best first."""
        limits = self._limits(acquisition, centre)
        rows = np.tile(centre, (_NEARBY, 1))
        radii = (
            _NEARBY_RADIUS
            * np.exp(self._rng.standard_normal((_NEARBY, 1)))
            * (limits.high - limits.low)
        )
        rows[:, self._numbers] += radii * self._rng.standard_normal(radii.shape)
        return self._improve_and_rank(acquisition, rows, limits)

    def _limits(self, acquisition: Acquisition, best_row: Array) -> Region:
        """Return the range that each number of a candidate must lie in.

        A model is least certain on the edges of the ranges, so its candidates gather there, though
        a trial a little further in teaches it more. So an edge is open only if the best is near it.
        """
        best = best_row[self._numbers]
        low = np.where(best < 2 * _INSET, 0, _INSET)
        high = np.where(best > 1 - 2 * _INSET, 1, 1 - _INSET)
        region = acquisition.models.region
        count = len(self._numbers)
        return Region(np.maximum(low, region.low[:count]), np.minimum(high, region.high[:count]))

    def _improve_and_rank(self, acquisition: Acquisition, rows: Array, limits: Region) -> Array:
        """Return the rows and what descent makes of them, with their numbers within `limits`."""
        rows[:, self._numbers] = np.clip(rows[:, self._numbers], *limits)
        values = self._evaluate(acquisition, rows)
        if self._numbers:
            improved = self._descend(acquisition, rows[np.argsort(values)[:_DESCENTS]], limits)
            values = np.append(values, self._evaluate(acquisition, improved))
            rows = np.vstack([rows, improved])
        return rows[np.argsort(values, kind="stable")]

    def _evaluate(self, acquisition: Acquisition, rows: Array) -> Array:
        """Make the rows valid configurations, in place, and return each one's value."""
        self._features.snap(rows)
        self._matrix.constrain(rows, self._fixed)
        return acquisition.values(self._features.of(rows))

    def _descend(self, acquisition: Acquisition, starts: Array, limits: Region) -> Array:
        """Move the numbers of each start downhill. Return the later half of the rows passed."""
        low, high = limits
        features = self._features.of(starts)
        numbers = features[:, : len(self._numbers)]
        is_active = ~np.isnan(starts[:, self._numbers])
        rprop = Rprop(_FIRST_STEP * (high - low) * is_active)
        path = np.tile(starts, (_DESCENT_STEPS, 1, 1))
        for rows in path:
            slopes = acquisition.slopes(features)[:, : len(self._numbers)]
            numbers[:] = np.clip(numbers - rprop.step(slopes), low, high)
            rows[:, self._numbers] = numbers
        return path[_DESCENT_STEPS // 2 :].reshape(-1, starts.shape[1])

    def _random_rows(self, count: int) -> Array:
        choices = self._matrix.choice_columns
        rows = self._rng.random((count, len(self._matrix.parameters)))
        rows[:, choices] = np.floor(rows[:, choices] * self._matrix.option_counts)
        return rows

    def _neighbours(self, centres: Array) -> Array:
        """Return rows that are each near one of the `centres`.

        Most numbers take a Gaussian step, and a few choices are drawn again. So is every parameter
        that the centre lacks, since the neighbour may take another branch.
        """
        rng = self._rng
        numbers = self._numbers
        choices = self._matrix.choice_columns
        rows = centres[rng.integers(len(centres), size=_NEIGHBOURS)]
        chance = rng.random(rows.shape)

        # Each row has its own log-normal radius, so that steps of many sizes are tried. The floor
        # lets a discrete parameter reach its next value.
        radii = _NEIGHBOUR_RADIUS * np.exp(0.7 * rng.standard_normal((_NEIGHBOURS, 1)))
        radii = np.maximum(radii, self._matrix.half_steps)
        steps = radii * rng.standard_normal(radii.shape)
        steps = np.where(chance[:, numbers] < _MOVE_PROBABILITY, steps, 0)
        rows[:, numbers] += steps

        is_redrawn = np.isnan(rows)
        is_redrawn[:, choices] |= chance[:, choices] < 1 / (len(choices) + 3)
        return np.where(is_redrawn, self._random_rows(_NEIGHBOURS), rows)

    def _single_changes(self, centre: Array) -> Array:
        """Return rows that each differ from `centre` in one parameter, which is drawn again."""
        changed = self._rng.integers(len(centre), size=(_SINGLE_CHANGES, 1))
        is_redrawn = np.isnan(centre) | (np.arange(len(centre)) == changed)
        return np.where(is_redrawn, self._random_rows(_SINGLE_CHANGES), centre)
