"""Choosing the configuration that a Gaussian process gives the best hope of a good end.

The process models a trial's loss from its configuration and from how far it has trained, so
trials that were cut short count for what they show, and no more.
"""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Real

import numpy as np

from budwood.core.view import RunView
from budwood.search.config_matrix import Array, Table
from budwood.search.gp_training_data import gather
from budwood.space.distributions import Choice, Distribution, Numeric
from budwood.space.tree import Positions
from budwood.surrogates.gaussian_process import GaussianProcess, single_blas_thread

_OPTIMISM = 1.7
"""How many deviations below its mean a candidate is hoped to lie."""
_HORIZON = 0.6
"""The time that is forecast, if most trials never get there: later ones are too uncertain."""
_PENALTY = 50
"""For each unit by which a candidate is expected to break a constraint."""
_MOST_PENDING = 32
_FEW_VALUES = 32


def _coordinates(distribution: Distribution) -> Array | None:
    """For a parameter with few values, a row for each. Numbers keep their order."""
    if isinstance(distribution, Choice):
        options = distribution.options
        if len(options) > 1 and all(isinstance(option, Real) for option in options):
            return np.argsort(np.argsort(options))[:, None] / (len(options) - 1)
        return np.eye(len(options)) / 2**0.5
    assert isinstance(distribution, Numeric)
    if distribution.size > _FEW_VALUES:
        return None
    return np.array([[distribution.to_unit(value)] for value in distribution.positions()])


class _Map:
    """From the table's rows to points between which distance has a meaning."""

    def __init__(self, table: Table) -> None:
        self._choices = set(table.choices)
        self._levels = [_coordinates(parameter.distribution) for parameter in table.parameters]
        widths = [1 if levels is None else levels.shape[1] for levels in self._levels]
        self.groups: list[int] = np.repeat(range(len(widths)), widths).tolist()

    def points(self, rows: Array, times: Array | float) -> Array:
        """A parameter that a row lacks stands in the middle of its values."""
        columns = []
        for column, (cells, levels) in enumerate(zip(rows.T, self._levels, strict=True)):
            lacking, known = np.isnan(cells)[:, None], np.nan_to_num(cells)[:, None]
            if levels is None:
                columns.append(np.where(lacking, 0.5, known))
                continue
            is_index = column in self._choices
            index = known[:, 0].astype(int) if is_index else abs(known - levels.T).argmin(1)
            columns.append(np.where(lacking, levels.mean(0), levels[index]))
        return np.column_stack([*columns, np.broadcast_to(times, len(rows))])


def _draw(table: Table, count: int, rng: np.random.Generator) -> Array:
    rows = rng.random((count, len(table.parameters)))
    rows[:, table.choices] = rows[:, table.choices] * table.sizes // 1
    return rows


def _vary(table: Table, rows: Array, count: int, width: float, rng: np.random.Generator) -> Array:
    """Rows near these: most numbers are moved, by steps of many sizes, and a few choices."""
    varied, fresh = rows[rng.integers(len(rows), size=count)], _draw(table, count, rng)
    chance, numbers = rng.random(varied.shape), table.numbers
    widths = np.maximum(width * np.exp(0.7 * rng.standard_normal((count, 1))), table.half_cells)
    moves = widths * rng.standard_normal((count, len(numbers))) * (chance[:, numbers] < 0.6)
    varied[:, numbers] = np.clip(varied[:, numbers] + moves, 0, 1)
    redrawn = np.isnan(varied)
    redrawn[:, table.choices] |= chance[:, table.choices] < 1 / (len(table.choices) + 3)
    return np.where(redrawn, fresh, varied)


def propose(run: RunView, table: Table, fixed: Positions) -> Iterator[Positions]:
    """Candidates with the `fixed` positions, the most promising first."""
    rng = np.random.default_rng(run.rng.getrandbits(64))
    seen, space = gather(run, rng), _Map(table)
    horizon = min(max(np.median(seen.times), _HORIZON), seen.times.max() + 0.3)
    pending = [trial.id for trial in run.running[-_MOST_PENDING:] if not trial.steps]
    known = table.rows[np.unique(seen.trials)]
    with single_blas_thread():
        points = space.points(table.rows[seen.trials], seen.times)
        model = GaussianProcess(points, seen.values, space.groups, seen.trials)
        model.expect(space.points(table.rows[pending], horizon))

        limit = None
        if seen.excesses is not None:
            limit = GaussianProcess(points, seen.excesses, space.groups, seen.trials)

        def hopes(rows: Array, optimism: float = _OPTIMISM) -> Array:
            table.settle(rows, fixed)
            candidates = space.points(rows, horizon)
            mean, deviation = model.predict(candidates)
            if limit is not None:
                excess, doubt = limit.predict(candidates)
                mean += _PENALTY * np.maximum(excess - optimism / 8 * doubt + 0.01, 0)
            return np.asarray(mean - optimism * deviation)

        leaders = known[np.argsort(hopes(known, 0))[:5]]
        rows = np.vstack([_draw(table, 100, rng), _vary(table, leaders, 150, 0.15, rng)])
        bounds = hopes(rows)
        for width in (0.1, 0.03):
            more = _vary(table, rows[np.argsort(bounds)[:4]], 60, width, rng)
            bounds = np.append(bounds, hopes(more))
            rows = np.vstack([rows, more])
    return map(table.positions, rows[np.argsort(bounds, kind="stable")])
