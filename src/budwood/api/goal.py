"""Checking the arguments that say which trial is better."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from budwood.protocol.goal import Constraint, Goal, Objective
from budwood.trial.metrics import OWN_FIELDS

_CONSTRAINT = re.compile(r"\s*([^<>=]*?[^<>=\s])\s*([<>]=?)\s*([^<>=\s]+)\s*")


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _metric(argument: str, name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise TypeError(f'{argument} must be the name of a metric, such as "loss", not {name!r}')
    if name in OWN_FIELDS:
        raise ValueError(f"{name!r} is Budwood's own field; report the value under another name")
    return name


def _constraint(text: Any) -> Constraint:
    wanted = 'a metric, then <=, >=, < or >, then a number, as in "latency <= 20"'
    if not isinstance(text, str):
        raise TypeError(f"a constraint is text: {wanted}; not {text!r}")
    parts: Any = _CONSTRAINT.fullmatch(text)
    try:
        bound = float(parts[3]) if parts else math.nan
    except ValueError:
        bound = math.nan
    if not math.isfinite(bound):
        raise ValueError(f"a constraint is {wanted}; not {text!r}")
    return Constraint(_metric("constraints", parts[1]), parts[2], bound)


def goal_for(kind: str, given: Mapping[str, Any]) -> Goal:
    objectives = [
        Objective(_metric(direction, name), direction)
        for direction in ("maximize", "minimize")
        for name in listed(given[direction])
    ]
    names = [objective.metric for objective in objectives]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]!r} is given as an objective twice")
    if not objectives and kind != "train" and given.get("needs_objective", True):
        raise ValueError(
            'a search needs an objective, such as minimize="loss" or maximize="accuracy"'
        )
    if given["score"] not in ("best", "last"):
        raise ValueError(f'score must be "best" or "last", not {given["score"]!r}')
    constraints = tuple(map(_constraint, listed(given["constraints"])))
    if constraints and not objectives:
        raise ValueError("constraints need an objective: give minimize= or maximize=")
    return Goal(tuple(objectives), given["score"], constraints)
