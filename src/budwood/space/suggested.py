"""The distribution and the value of a call of `bw.suggest`, as JSON text.

The text travels between the worker and the driver, and is kept in the record. The driver never has
the objects that a choice's options may be, so it handles each option as its text.

The rarer distributions are imported on use, since every run imports this module.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from budwood.space.distributions import Choice, Distribution, Normal, Numeric, Range
from budwood.space.structures import is_from_scipy
from budwood.space.values import ConfigCodec, require_within_size_limit


def require_distribution(name: str, value: Any) -> Distribution:
    """Return the distribution that the second argument of `bw.suggest(name, value)` stands for."""
    from budwood.space.scipy_distributions import ScipyDistribution, from_scipy

    call = f"bw.suggest({name!r}, ...)"
    if is_from_scipy(value):
        value = from_scipy(value, f"the distribution of {call}")
    if not isinstance(value, Distribution):
        raise TypeError(f"{call} needs a distribution such as bw.uniform(0, 1), not {value!r}")
    if isinstance(value, ScipyDistribution) and value.functions is not None:
        raise TypeError(
            f"{call} takes only those of scipy's distributions that have a name, such as "
            f"scipy.stats.gamma(2): put this {value.name} in the space"
        )
    return value


def describe(distribution: Distribution, codec: ConfigCodec | None = None) -> str:
    """Return the distribution as JSON text. `codec` has the names of a choice's objects."""
    from budwood.space.scipy_distributions import ScipyDistribution
    from budwood.space.wandb_distributions import Weighted

    if isinstance(distribution, Range):
        return json.dumps({"kind": "range", **asdict(distribution)})
    if isinstance(distribution, Normal):
        return json.dumps({"kind": "normal", **asdict(distribution)})
    if isinstance(distribution, ScipyDistribution):
        return json.dumps({"kind": "scipy", **asdict(distribution)})

    assert isinstance(distribution, Choice)
    codec = codec or ConfigCodec()
    options = [codec.dumps(option, learn=True) for option in distribution.options]
    if any(isinstance(value, Distribution) for value in codec.objects.values()):
        raise TypeError("bw.suggest takes no branches: use an `if`, and call bw.suggest inside it")
    fields = {"options": options, "grid": distribution.grid, "mutable": distribution.mutable}
    if isinstance(distribution, Weighted):
        fields["weights"] = distribution.weights
    return require_within_size_limit(json.dumps({"kind": "choice", **fields}))


@lru_cache(maxsize=4096)
def rebuild(description: str) -> Distribution:
    """Return the distribution that `describe` wrote. The options of a choice stay as JSON text."""
    from budwood.space.scipy_distributions import ScipyDistribution
    from budwood.space.wandb_distributions import Weighted

    fields = json.loads(description)
    kind = fields.pop("kind")
    if kind == "choice":
        fields["options"] = tuple(fields["options"])
        return Weighted(**fields) if "weights" in fields else Choice(**fields)
    if kind == "scipy":
        fields["arguments"] = tuple(map(tuple, fields["arguments"]))
        return ScipyDistribution(**fields)
    return Range(**fields) if kind == "range" else Normal(**fields)


def text_at(rebuilt: Distribution, position: Any) -> str:
    """Return the JSON text of the value at a position of a distribution from `rebuild`."""
    if isinstance(rebuilt, Choice):
        return str(rebuilt.options[position])
    return json.dumps(position)


def position_of(rebuilt: Distribution, text: str) -> Any:
    """Return the position of a value from `text_at`, or None if the distribution lacks it."""
    if isinstance(rebuilt, Numeric):
        return rebuilt.locate(_parse_number(text))
    assert isinstance(rebuilt, Choice)
    return rebuilt.options.index(text) if text in rebuilt.options else None


def _parse_number(text: str) -> float | None:
    try:
        # A large integer would lose digits as a float.
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        return None
