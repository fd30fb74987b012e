"""Turning a space as the user wrote it into plain containers and Budwood's own distributions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from budwood import limits
from budwood.space.distributions import Choice, Distribution
from budwood.space.scipy_distributions import from_scipy, is_from_scipy

_FOREIGN_DISTRIBUTION_MODULES = ("optuna.distrib", "ray.tune.search")


class SpaceReader:
    """Reads one space, and refuses what could not be drawn or recorded.

    Attributes:
        has_scipy: Whether the space has a distribution of scipy's.
    """

    def __init__(self) -> None:
        self.has_scipy = False
        self._value_count = 0

    def read(self, space: Any) -> dict[Any, Any]:
        if not isinstance(space, Mapping | None):
            raise TypeError(
                f"a space or configuration must be a dict, not {type(space).__name__}; "
                'for example {"lr": bw.loguniform(1e-4, 1)}'
            )
        tree: dict[Any, Any] = self._read(dict(space or {}), name="", depth=0)
        return tree

    def _read(self, value: Any, name: str, depth: int) -> Any:
        self._count_value(depth)
        if is_from_scipy(value):
            self.has_scipy = True
            return from_scipy(value, name)
        if isinstance(value, Choice):
            return replace(value, options=self._read_items(tuple(value.options), name, depth))
        if isinstance(value, Distribution):
            return value
        if type(value) in (dict, list, tuple):
            return self._read_items(value, name, depth)
        _refuse_hidden_distributions(value, name)
        return value

    def _read_items(self, container: Any, name: str, depth: int) -> Any:
        kind = type(container)
        items = {
            key: self._read(item, child_name(name, key, kind), depth + 1)
            for key, item in as_dict(container).items()
        }
        return items if kind is dict else kind(items.values())

    def _count_value(self, depth: int) -> None:
        self._value_count += 1
        if depth > limits.NESTING:
            raise ValueError(f"a space may be nested {limits.NESTING} levels deep at most")
        if self._value_count > limits.CONFIG_VALUES:
            raise ValueError(
                f"a space may hold {limits.CONFIG_VALUES:,} values at most; pass data through "
                "args=, and use bw.integer for a long row of numbers"
            )


def _refuse_hidden_distributions(constant: Any, name: str) -> None:
    """Raise if a constant holds a distribution, or is another library's: neither would be drawn."""
    contents: list[Any] = []
    if isinstance(constant, Mapping):
        contents += constant.values()
    elif isinstance(constant, tuple | list):
        contents += constant
    if not isinstance(constant, type):
        contents += getattr(constant, "__dict__", {}).values()

    if any(isinstance(item, Distribution) for item in contents):
        raise TypeError(
            f"{name} is a {type(constant).__name__} that holds a distribution; "
            "distributions can be nested only in plain dicts, lists and tuples"
        )
    if type(constant).__module__.startswith(_FOREIGN_DISTRIBUTION_MODULES):
        raise TypeError(
            f"{name} is another library's distribution ({type(constant).__name__}); "
            "use bw.uniform, bw.loguniform, bw.integer, bw.normal or bw.choice"
        )


def as_dict(container: Any) -> dict[Any, Any]:
    """Return a dict as it is, and a list or a tuple as a dict of its items by index."""
    return container if isinstance(container, dict) else dict(enumerate(container))


def child_name(parent: str, key: Any, kind: type) -> str:
    """Return the name of an item: `parent.key` in a dict, and `parent[key]` in a list or tuple."""
    if not issubclass(kind, dict):
        return f"{parent}[{key}]"
    return f"{parent}.{key}" if parent else str(key)
