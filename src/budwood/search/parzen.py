"""The Parzen estimators (kernel densities) of TPE, and its acquisition function."""

from __future__ import annotations

import math
from collections.abc import Iterator
from random import Random

import numpy as np

from budwood.search.config_matrix import Array, ConfigMatrix
from budwood.space.nodes import Positions

_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
_MAX_BANDWIDTH = 0.35
_NEGLIGIBLE_LOG = -60


class Densities:
    """The density l(x) of the good rows of a matrix, and the density g(x) of its bad rows.

    `good` and `bad` are row numbers, and `good` begins with the best.
    """

    def __init__(self, matrix: ConfigMatrix, good: list[int], bad: list[int]) -> None:
        self._matrix = matrix
        weights_by_rank = np.arange(len(good), 0, -1.0)
        self._good = _ParzenEstimator(matrix, matrix.rows[good], weights_by_rank)
        self._bad = _ParzenEstimator(matrix, matrix.rows[bad], np.ones(len(bad)))

    def propose(
        self, fixed: Positions, count: int, rng: Random, trials: int = 1
    ) -> list[Iterator[Positions]]:
        """Return `count` candidates for each of the trials, with the most promising first.

        The candidates are drawn from l(x), get the `fixed` positions, and are ordered by the ratio
        of l(x) to g(x). Each trial has draws of its own, which keeps the trials apart.
        """
        candidates = self._good.sample(trials * count, np.random.default_rng(rng.getrandbits(64)))
        self._matrix.constrain(candidates, fixed)
        log_ratios = self._good.log_density(candidates) - self._bad.log_density(candidates)
        orders = np.argsort(-log_ratios.reshape(trials, count), kind="stable")
        by_trial = zip(candidates.reshape(trials, count, -1), orders, strict=True)
        return [map(self._matrix.decode, rows[order]) for rows, order in by_trial]


class _ParzenEstimator:
    """A weighted mixture with one kernel for each row, and one uniform kernel as the prior.

    A kernel is a product over the parameters. For a number, its factor is a Gaussian that is
    truncated to [0, 1]. For a choice, the factor gives the row's own option, or with a small
    probability any option. For a parameter that the row lacks, the factor is uniform.
    """

    def __init__(self, matrix: ConfigMatrix, rows: Array, weights: Array) -> None:
        self._matrix = matrix
        # The prior is a row that lacks every parameter, and has the average weight.
        rows = np.vstack([rows, np.full(rows.shape[1], np.nan)])
        weights = np.append(weights, weights.mean() if len(weights) else 1.0)
        self._weights = weights / weights.sum()

        numbers = rows[:, matrix.numeric_columns]
        self._has_number = ~np.isnan(numbers)
        self._centres = np.where(self._has_number, numbers, 0.5)
        self._bandwidths = self._choose_bandwidths()
        self._kernel_terms = self._terms_of_kernels()

        self._options = rows[:, matrix.choice_columns]
        rows_with_option = (~np.isnan(self._options)).sum(0)
        self._smoothing = 0.7 / (1 + rows_with_option) ** 0.5
        """For each choice, the chance that a kernel gives a random option in place of its own."""

    def _choose_bandwidths(self) -> Array:
        """Return the standard deviation of the kernels, for each numeric parameter."""
        # The mask leaves the rows that lack a parameter out of that parameter's sums.
        mask = self._has_number
        count = np.maximum(mask.sum(0), 1)
        mean = (self._centres * mask).sum(0) / count
        std = np.sqrt((((self._centres - mean) * mask) ** 2).sum(0) / count)
        scotts_rule = std * count ** (-1 / (len(self._matrix.parameters) + 4))
        # Scott's rule suits a density with one mode, and half of it resolves several. The floor
        # keeps the kernels from closing in on a point faster than trials accumulate there.
        floor = np.maximum(0.5 / (count + 1), self._matrix.half_steps)
        return np.asarray(np.clip(0.5 * scotts_rule, floor, np.maximum(floor, _MAX_BANDWIDTH)))

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Draw `count` rows from the mixture."""
        numbers = self._matrix.numeric_columns
        choices = self._matrix.choice_columns
        kernels = np.searchsorted(np.cumsum(self._weights)[:-1], rng.random(count))
        # Every cell begins as a uniform draw, which remains wherever the kernel is uniform.
        rows = rng.random((count, len(self._matrix.parameters)))

        noise = self._bandwidths * rng.standard_normal((count, len(numbers)))
        gaussian = _reflect_into_unit_interval(self._centres[kernels] + noise)
        rows[:, numbers] = np.where(self._has_number[kernels], gaussian, rows[:, numbers])

        if choices:
            own_options = self._options[kernels]
            is_random = np.isnan(own_options) | (rng.random(own_options.shape) < self._smoothing)
            random_options = np.floor(rows[:, choices] * self._matrix.option_counts)
            rows[:, choices] = np.where(is_random, random_options, own_options)
        return rows

    def log_density(self, points: Array) -> Array:
        """Return the log density at each point, relative to the uniform density."""
        # These logarithms have a row for each point and a column for each kernel.
        logs = self._log_gaussians(points[:, self._matrix.numeric_columns])
        logs += np.log(self._weights)

        for index, column in enumerate(self._matrix.choice_columns):
            # Many points have the same option, and so the same factors.
            options, option_of_point = np.unique(points[:, column], return_inverse=True)
            logs += self._log_choice_factors(index, options[:, None])[option_of_point]
        return _log_sum_exp(logs)

    def _log_choice_factors(self, index: int, options: Array) -> Array:
        """Return the log of one choice's factor, for each of the `options` and each kernel."""
        kernel_options = self._options[:, index]
        smoothing = self._smoothing[index]
        log_same = math.log(smoothing + (1 - smoothing) * self._matrix.option_counts[index])
        log_factors = np.where(options == kernel_options, log_same, math.log(smoothing))
        return np.where(np.isnan(options) | np.isnan(kernel_options), 0.0, log_factors)

    def _log_gaussians(self, numbers: Array) -> Array:
        """Return the log of the product of the Gaussian factors, for each point and each kernel.

        In units of the bandwidth h, a factor's log is -(x - mu)^2 / 2 - log(mass * h * sqrt(2 pi)),
        where `mass` is the Gaussian's share within [0, 1]. The square is multiplied out, so that
        one matrix product sums the terms for every pair of a point and a kernel.
        """
        is_present = ~np.isnan(numbers)
        x = np.where(is_present, numbers, 0.0) / self._bandwidths
        # A parameter that the point or the kernel lacks has terms of zero.
        point_terms = np.hstack([x, -0.5 * x * x, -1.0 * is_present])
        return np.asarray(point_terms @ self._kernel_terms.T)

    def _terms_of_kernels(self) -> Array:
        """Return the kernels' side of the product in `_log_gaussians`."""
        mu = self._centres / self._bandwidths
        mass = _normal_cdf(1 / self._bandwidths - mu) - _normal_cdf(-mu)
        constant = 0.5 * mu * mu + np.log(mass * self._bandwidths) + _LOG_SQRT_TWO_PI
        return np.asarray(
            np.hstack([mu, np.ones_like(mu), constant]) * np.tile(self._has_number, 3)
        )


def _normal_cdf(z: Array) -> Array:
    """Approximate the normal distribution function within 0.0002, to spare an import of scipy."""
    return 0.5 + 0.5 * np.tanh(0.7978845608 * z * (1 + 0.044715 * z * z))


def _reflect_into_unit_interval(values: Array) -> Array:
    return np.asarray(1 - np.abs(1 - np.abs(values) % 2))


def _log_sum_exp(logs: Array) -> Array:
    """Return log(sum(exp(row))) for each row, without overflow."""
    largest = logs.max(1)
    terms = (logs - largest[:, None]).astype(
        np.float32
    )  # That is exact enough, and twice as quick.
    # An exponential that underflows is many times slower, and adds nothing to the sum.
    np.maximum(terms, _NEGLIGIBLE_LOG, out=terms)
    return np.asarray(largest + np.log(np.exp(terms, out=terms).sum(1)))
