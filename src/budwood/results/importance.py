"""Which parameters a result depends on.

A Gaussian process is fitted to the trials. A parameter's importance is how much the forecasts
change when it is drawn anew from all over its range, so it includes what it does along with others.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from budwood.protocol.goal import Goal
from budwood.results.table import flatten
from budwood.results.trial import Trial
from budwood.surrogates.gaussian_process import GaussianProcess, single_blas_thread

_LEAST_TRIALS, _MOST_TRIALS = 5, 400
_MOST_OPTIONS = 32
_DRAWS = 8
_LACKING = object()


def _leaves(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in flatten(config):
        if isinstance(value, list | tuple) and value:
            yield from _leaves({f"{name}[{index}]": item for index, item in enumerate(value)})
        else:
            yield name, value


def _columns(values: list[Any]) -> np.ndarray | None:
    """Numbers from 0 to 1, on the scale that spreads them best; other values one to a column."""
    present = np.array([value is not _LACKING for value in values])
    given = [value for value in values if value is not _LACKING]
    counts = Counter(map(repr, given))
    if len(counts) < 2:
        return None
    if all(isinstance(value, Real) and abs(float(value)) < np.inf for value in given):
        numbers = np.array(given, float)[:, None]
        scales = [numbers, np.log(numbers)] if numbers.min() > 0 else [numbers]
        units = [(scale - scale.min()) / (np.ptp(scale) or 1) for scale in scales]
        columns = max(units, key=lambda unit: len(np.unique(unit.round(1))))
    else:
        options = [option for option, _ in counts.most_common(_MOST_OPTIONS)]
        columns = np.equal.outer([repr(value) for value in given], options) / 2**0.5
    filled = np.tile(columns.mean(0), (len(values), 1))
    filled[present] = columns
    return filled


def _tame(losses: np.ndarray) -> np.ndarray:
    """A few diverged trials must not make all the others look alike."""
    above = losses - losses.min()
    return np.asarray(
        np.arcsinh(np.minimum(above / (np.quantile(above, 0.8) or above.max() or 1), 5))
    )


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
    with single_blas_thread():
        model = GaussianProcess(points, _tame(np.array(losses)[chosen]), groups.tolist())
        forecasts = model.mean(points)
        for group, name in enumerate(varied):
            having = np.flatnonzero([name in row for row in rows])
            own = np.flatnonzero(groups == group)
            values = np.unique(varied[name][having].round(1), axis=0)  # However often tried.
            for _ in range(_DRAWS):
                changed = points.copy()
                changed[np.ix_(having, own)] = rng.choice(values, len(having))
                effects[group] += ((model.mean(changed) - forecasts) ** 2).sum()
    effects += 1e-12  # If nothing makes a difference, all have an equal share.
    result = zip(varied, (effects / effects.sum()).tolist(), strict=True)
    return dict(sorted(result, key=lambda pair: -pair[1]))


def importance_in(trials: Iterable[Trial], goal: Goal, metric: str | None) -> dict[str, float]:
    names = goal.metrics
    if not names or metric not in (None, *names):
        raise ValueError(f"importance is for what the run is judged by ({names}), not {metric!r}")
    metric = metric or names[0]
    objective = next((o for o in goal.objectives if o.metric == metric), None)
    scored = [t for t in trials if t.score is not None and t.status != "failed"]
    values = [trial.scores[metric] for trial in scored]
    losses = list(map(objective.loss, values)) if objective else values
    return importance([trial.config for trial in scored], losses)
