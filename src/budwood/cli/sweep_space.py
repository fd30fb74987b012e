"""The `parameters` of a sweep file, as a space."""

from __future__ import annotations

import math
from typing import Any

from budwood.cli.document import Entry
from budwood.space.distributions import Normal, choice, integer, loguniform, normal, uniform
from budwood.space.wandb_distributions import Beta, LogNormal, Rounded, Weighted
from budwood.validate import require_float

_BOUNDS, _BELL = {"min": None, "max": None}, {"mu": 0, "sigma": 1}
_NUMERIC: dict[str, tuple[Any, dict[str, Any]]] = {
    "int_uniform": (lambda *ends: integer(*(int(x) if x % 1 == 0 else x for x in ends)), _BOUNDS),
    "uniform": (uniform, _BOUNDS),
    "log_uniform_values": (loguniform, _BOUNDS),
    "inv_log_uniform_values": (loguniform, _BOUNDS),
    "log_uniform": (lambda low, high: loguniform(math.exp(low), math.exp(high)), _BOUNDS),
    "inv_log_uniform": (lambda low, high: loguniform(math.exp(-high), math.exp(-low)), _BOUNDS),
    "normal": (normal, _BELL),
    "log_normal": (
        lambda m, s: LogNormal(Normal(m, require_float("sigma", s, above=0), None, True)),
        _BELL,
    ),
    "beta": (
        lambda a, b: Beta(require_float("a", a, above=0), require_float("b", b, above=0)),
        {"a": 1, "b": 1},
    ),
}
"""How each is made, and its keys with their defaults."""
_ROUNDED = [f"q_{name}" for name in _NUMERIC if not name.startswith(("int", "inv"))]
_KINDS = ("constant", "categorical", "categorical_w_probabilities", *_NUMERIC, *_ROUNDED)
_KEYS = ("distribution", "value", "values", "probabilities", "parameters", *_BOUNDS, *_BELL)


def _implied(entry: Entry, fields: dict[str, Entry]) -> str:
    if "value" in fields or "values" in fields:
        return "constant" if "value" in fields else "categorical"
    if not fields.keys() >= _BOUNDS.keys():
        entry.refuse("a parameter needs value, values, min and max, or a distribution")
    is_whole = all(type(fields[key].number) is int for key in _BOUNDS)
    return "int_uniform" if is_whole else "uniform"


def _take(entry: Entry, fields: dict[str, Entry], kind: str, key: str) -> Entry:
    if key not in fields:
        entry.refuse(f"{kind} needs {key}")
    return fields.pop(key)


def _options(values: Entry, probabilities: Entry | None) -> Any:
    if not isinstance(values.value, list):
        values.refuse(f"values must be a list, as in [{values.plain}]")
    if probabilities is None:
        return choice(values.plain)
    weights = [weight.number for weight in probabilities.listed]
    if len(weights) != len(values.value) or min(weights) < 0 or abs(sum(weights) - 1) > 0.011:
        probabilities.refuse("probabilities needs one for each value, and they must add up to 1")
    kept = [pair for pair in zip(values.plain, weights, strict=True) if pair[1]]
    return Weighted(tuple(pair[0] for pair in kept), False, True, tuple(pair[1] for pair in kept))


def _numeric(entry: Entry, fields: dict[str, Entry], kind: str) -> Any:
    make, defaults = _NUMERIC[kind.removeprefix("q_")]
    numbers = [
        _take(entry, fields, kind, key).number if default is None or key in fields else default
        for key, default in defaults.items()
    ]
    if defaults is _BOUNDS and numbers[0] > numbers[1]:
        entry.refuse(f"min ({numbers[0]}) is above max ({numbers[1]})")
    if kind.endswith("log_uniform") and max(map(abs, numbers)) > 700:
        entry.refuse(f"the bounds of {kind} are exponents. Did you mean {kind}_values?")
    if kind not in _ROUNDED:
        return make(*numbers)
    step = fields.pop("q").number if "q" in fields else 1.0
    require_float("q", step, above=0)
    return Rounded(make(*numbers), step)


def _parameter(entry: Entry, is_grid: bool) -> Any:
    if not isinstance(entry.value, dict):
        key = "values" if isinstance(entry.value, list) else "value"
        entry.refuse(f"in a sweep file, write {{{key}: {entry.plain}}}")
    fields = entry.fields((*_KEYS, "q", "a", "b"))
    if "parameters" in fields:
        kind, made = "a group", to_group(fields.pop("parameters"), is_grid)
    else:
        named = fields.pop("distribution", None)
        kind = named.word("distribution", _KINDS) if named else _implied(entry, fields)
        with entry.blamed():
            if kind == "constant":
                made = _take(entry, fields, kind, "value").plain
            elif kind.startswith("categorical"):
                values = _take(entry, fields, kind, "values")
                made = _options(values, fields.pop("probabilities", None))
            else:
                made = _numeric(entry, fields, kind)
    for key, unused in fields.items():
        unused.refuse(f"{key} has no meaning for {kind}")
    if is_grid and getattr(made, "size", 0) == math.inf:
        entry.refuse(f"method: grid cannot list every value of {kind}; give values")
    return made


def to_group(parameters: Entry, is_grid: bool) -> dict[str, Any]:
    return {name: _parameter(entry, is_grid) for name, entry in parameters.named.items()}
