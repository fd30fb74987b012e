"""Pointing from a keyword that `bw.tune` or `bw.train` lacks to the option that was meant."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from budwood.api.options import Options
from budwood.errors import did_you_mean

_OPTIONS_BY_FOREIGN_NAME = {
    "n_trials": "trials",
    "num_samples": "trials",
    "n_iter": "trials",
    "max_evals": "trials",
    "time_budget_s": "seconds",
    "n_jobs": "parallel",
    "max_concurrent_trials": "parallel",
    "sampler": "searcher",
    "search_alg": "searcher",
    "pruner": "scheduler",
    "config": "space",
    "param_space": "space",
    "search_space": "space",
    "random_state": "seed",
    "storage": "path",
    "storage_path": "path",
    "study_name": "path",
}
"""What Optuna, Ray Tune, Hyperopt and scikit-learn call Budwood's options."""
_FOREIGN_NAMES_OF_THE_OBJECTIVE = ("direction", "directions", "metric", "mode")


def require_known_keywords(
    function: Callable[..., Any], _: tuple[Any, ...], keywords: dict[str, Any]
) -> None:
    """Raise Python's own `TypeError` for an unknown keyword, with advice added."""
    known = list(inspect.signature(function).parameters)
    for name in keywords:
        if name not in known:
            raise TypeError(
                f"bw.{function.__name__}() got an unexpected keyword argument {name!r}."
                f"{_advice(name, known)}"
            )


def _advice(name: str, known: list[str]) -> str:
    if name in _FOREIGN_NAMES_OF_THE_OBJECTIVE:
        return ' Name the metric with its direction, as in minimize="loss" or maximize="accuracy"'
    meant = _OPTIONS_BY_FOREIGN_NAME.get(name, name)
    if meant in known:
        return f" Did you mean {meant}=?"
    if meant in (field.name for field in fields(Options)):
        return f" bw.train runs one configuration. To search, call bw.tune with {meant}="
    for_the_function = f" To pass a value to your function, write args={{{name!r}: ...}}"
    return did_you_mean(name, known, "{}=") + for_the_function
