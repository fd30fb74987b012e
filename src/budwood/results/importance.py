"""Which parameters a result depends on.

A Gaussian process is fitted to the trials. A parameter's importance is how much the forecasts
change when its values are shuffled among them, so it includes what it does together with others.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np

from budwood.results.table import flatten
from budwood.surrogates.gaussian import GaussianProcess, one_thread
from budwood.surrogates.warp import shares, warp

_LEAST_TRIALS, _MOST_TRIALS = 5, 400
_MOST_OPTIONS = 32
_SHUFFLES = 8
_LACKING = object()


def _leaves(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in flatten(config):
        if isinstance(value, list | tuple) and value:
            yield from _leaves({f"{name}[{index}]": item for index, item in enumerate(value)})
        else:
            yield name, value


def _columns(values: list[Any]) -> np.ndarray | None:
    """Numbers by their rank, which suits any scale; other values one to a column."""
    present = np.array([value is not _LACKING for value in values])
    given = [value for value in values if value is not _LACKING]
    counts = Counter(map(repr, given))
    if len(counts) < 2:
        return None
    if all(isinstance(value, Real) and value == value for value in given):
        columns = shares(np.array(given, float))[:, None]
    else:
        options = [option for option, _ in counts.most_common(_MOST_OPTIONS)]
        columns = np.equal.outer([repr(value) for value in given], options) / 2**0.5
    filled = np.tile(columns.mean(0), (len(values), 1))
    filled[present] = columns
    return filled


def importance(configs: list[dict[str, Any]], losses: list[float]) -> dict[str, float]:
    if len(configs) < _LEAST_TRIALS:
        raise ValueError(
            f"importance needs at least {_LEAST_TRIALS} trials with a score, not {len(configs)}"
        )
    rng = np.random.default_rng(0)
    chosen = rng.permutation(len(configs))[:_MOST_TRIALS]
    rows = [dict(_leaves(configs[index])) for index in chosen]
    names = dict.fromkeys(name for row in rows for name in row)
    found = {name: _columns([row.get(name, _LACKING) for row in rows]) for name in names}
    varied = {name: columns for name, columns in found.items() if columns is not None}
    if not varied:
        return {}
    groups = np.repeat(range(len(varied)), [columns.shape[1] for columns in varied.values()])
    points = np.column_stack([*varied.values(), np.zeros(len(rows))])
    effects = np.zeros(len(varied))
    with one_thread():
        model = GaussianProcess(points, warp(np.array(losses)[chosen]), groups.tolist())
        forecasts = model.mean(points)
        for group, name in enumerate(varied):
            having = np.flatnonzero([name in row for row in rows])
            own = np.flatnonzero(groups == group)
            for _ in range(_SHUFFLES):
                shuffled = points.copy()
                shuffled[np.ix_(having, own)] = points[np.ix_(rng.permutation(having), own)]
                effects[group] += ((model.mean(shuffled) - forecasts) ** 2).sum()
    effects += 1e-12  # If nothing makes a difference, all have an equal share.
    result = zip(varied, (effects / effects.sum()).tolist(), strict=True)
    return dict(sorted(result, key=lambda pair: -pair[1]))
