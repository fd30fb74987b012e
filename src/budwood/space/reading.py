"""Turning a space as the user wrote it into plain containers and Budwood's own distributions."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from typing import Any

from budwood import limits
from budwood.space.distributions import Choice, Distribution
from budwood.space.fields import Fields, form_of, make_fields
from budwood.space.structures import distributions_in, is_from_scipy, taken_apart
from budwood.space.values import imported_as

_FOREIGN_DISTRIBUTION_MODULES = ("optuna.distrib", "ray.tune.search")


class SpaceReader:
    """Reads one space, and refuses what could not be drawn or recorded.

    Args:
        is_job: The values are one configuration, in whose objects scipy's distributions are data.

    Attributes:
        has_scipy: Whether the space has a distribution of scipy's.
        has_structures: Whether the space has any `Fields`.
    """

    def __init__(self, is_job: bool = False) -> None:
        self.has_scipy = False
        self.has_structures = False
        self._is_job = is_job
        self._value_count = 0

    def read(self, space: Any) -> dict[Any, Any]:
        if isinstance(space, type) and is_dataclass(space):
            name = space.__name__
            raise TypeError(f"{name} is a class: give an instance of it, as in {name}(...)")
        if space is not None and not is_config(space):
            raise TypeError(
                "a space or configuration must be a dict, a dataclass or a namespace, not "
                f'{type(space).__name__}; for example {{"lr": bw.loguniform(1e-4, 1)}}'
            )
        _refuse_omegaconf(space, "the space")
        tree: dict[Any, Any] = self._read(as_config(space), name="", depth=0)
        return tree

    def _read(self, value: Any, name: str, depth: int) -> Any:
        self._count_value(depth)
        if is_from_scipy(value):
            from budwood.space.scipy_distributions import from_scipy  # Few spaces need it.

            self.has_scipy = True
            return from_scipy(value, name)
        if isinstance(value, Choice):
            return replace(value, options=self._read_items(tuple(value.options), name, depth))
        if isinstance(value, Distribution):
            return value
        if type(value) in (dict, list, tuple):
            return self._read_items(value, name, depth)
        if isinstance(value, Fields):
            return self._read_fields(value, name, depth)
        _refuse_omegaconf(value, name)
        if form_of(value) is not None and self._holds_parameters(value):
            return self._read_fields(taken_apart(value, name), name, depth)
        _refuse_hidden_distributions(value, name)
        return value

    def _holds_parameters(self, structure: Any) -> bool:
        found = distributions_in(structure)
        return any(isinstance(each, Distribution) or not self._is_job for each in found)

    def _read_fields(self, fields: Fields, name: str, depth: int) -> Fields:
        self.has_structures = True
        kind = fields.__kind__
        if isinstance(kind, str):  # The configuration is from `bw.load`.
            found = imported_as(kind)
            kind = found if isinstance(found, type) else kind
        return make_fields(kind, fields.__form__, self._read_items(fields, name, depth))

    def _read_items(self, container: Any, name: str, depth: int) -> Any:
        kind = type(container)
        items = {
            key: self._read(item, child_name(name, key, kind), depth + 1)
            for key, item in as_dict(container).items()
        }
        return items if issubclass(kind, dict) else kind(items.values())

    def _count_value(self, depth: int) -> None:
        self._value_count += 1
        if depth > limits.NESTING:
            raise ValueError(f"a space may be nested {limits.NESTING} levels deep at most")
        if self._value_count > limits.CONFIG_VALUES:
            raise ValueError(
                f"a space may hold {limits.CONFIG_VALUES:,} values at most; pass data through "
                "args=, and use bw.integer for a long row of numbers"
            )


def is_config(value: Any) -> bool:
    """Return whether the value can be a whole space or configuration."""
    is_distribution = isinstance(value, Distribution)  # Each is a dataclass.
    return type(value) is dict or (form_of(value) is not None and not is_distribution)


def as_config(whole: Any) -> dict[Any, Any]:
    """Return a whole space or configuration as a dict, or as `Fields` if it keeps its class.

    A function may rely on a mapping's being a dict, so only a subclass of dict keeps its class.
    """
    if isinstance(whole, Fields):
        return whole.copy()
    if whole is None:
        return {}
    if not isinstance(whole, Mapping):
        return taken_apart(whole, "the configuration")
    if isinstance(whole, dict) and type(whole) is not dict and any(distributions_in(whole)):
        with suppress(TypeError):
            return taken_apart(whole, "the space")
    return dict(whole)


def _refuse_omegaconf(value: Any, name: str) -> None:
    """OmegaConf turns a distribution into a node of constants, as it does with any dataclass."""
    if not str(type(value).__module__).startswith("omegaconf"):
        return
    from omegaconf import OmegaConf

    pending = [value]
    while pending:
        node = pending.pop()
        if not OmegaConf.is_config(node):
            continue
        made_from = OmegaConf.get_type(node)
        if isinstance(made_from, type) and issubclass(made_from, Distribution):
            raise TypeError(
                f"{name} is an OmegaConf, which cannot hold a distribution: use a dict in the "
                "space, and call OmegaConf.create(config) inside the function"
            )
        keys = list(node) if OmegaConf.is_dict(node) else range(len(node))
        for key in keys:
            if not (OmegaConf.is_interpolation(node, key) or OmegaConf.is_missing(node, key)):
                pending.append(node[key])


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
            "distributions can be nested only in dicts, lists, tuples, dataclasses and namespaces"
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
