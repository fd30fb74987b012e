"""A space: constants and distributions, nested in dicts, lists and tuples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from budwood import limits
from budwood.errors import did_you_mean
from budwood.space.distributions import Choice, Distribution, Numeric
from budwood.space.values import ConfigCodec

Positions = dict[str, Any]


@dataclass(frozen=True)
class Parameter:
    """One distribution of a space. It is active if `branch`, a choice and an option, is taken."""

    name: str
    distribution: Distribution
    branch: tuple[str, int] | None = None


Pick = Callable[[Parameter], Any]


class _Node:
    size: float = 1

    def build(self, pick: Pick) -> Any:
        raise NotImplementedError

    def match(self, value: Any, found: Positions, partial: bool) -> str | None:
        """Add the positions that give `value` to `found`. Returns what does not fit, if any."""
        raise NotImplementedError

    def nth(self, index: int) -> Any:
        raise NotImplementedError


class _Constant(_Node):
    def __init__(self, name: str, value: Any, names: ConfigCodec) -> None:
        self.name, self.value, self.names = name, value, names
        names.dumps(value, learn=True)
        self.key = names.key(value)

    def build(self, pick: Pick) -> Any:
        return self.value

    def nth(self, index: int) -> Any:
        return self.value

    def match(self, value: Any, found: Positions, partial: bool) -> str | None:
        if _key(self.names, value) == self.key or (partial and _same_number(value, self.value)):
            return None
        return f"{self.name} is {value!r}, but the space fixes it at {self.value!r}"


class _Number(_Node):
    def __init__(self, parameter: Parameter, distribution: Numeric) -> None:
        self.parameter, self.distribution, self.size = parameter, distribution, distribution.size

    def build(self, pick: Pick) -> Any:
        return pick(self.parameter)

    def nth(self, index: int) -> Any:
        return self.distribution.nth(index)

    def match(self, value: Any, found: Positions, partial: bool) -> str | None:
        position = self.distribution.locate(value)
        if position is None:
            return f"{self.parameter.name} is {value!r}, which is not in {self.distribution!r}"
        found[self.parameter.name] = position
        return None


class _Options(_Node):
    def __init__(self, parameter: Parameter, options: list[_Node], names: ConfigCodec) -> None:
        self.parameter, self.options, self.names = parameter, options, names
        self.size = sum(option.size for option in options)
        self.by_key: dict[str | None, int] = {}
        for index, option in enumerate(options):
            if isinstance(option, _Constant):
                self.by_key.setdefault(option.key, index)

    def build(self, pick: Pick) -> Any:
        return self.options[pick(self.parameter)].build(pick)

    def nth(self, index: int) -> Any:
        if self.size == len(self.options):
            return self.options[index].nth(0)
        for option in self.options:
            if index < option.size:
                return option.nth(index)
            index -= int(option.size)
        raise IndexError(index)

    def match(self, value: Any, found: Positions, partial: bool) -> str | None:
        name = self.parameter.name
        if (known := self.by_key.get(_key(self.names, value))) is not None:
            found[name] = known
            return None
        for index, option in enumerate(self.options):
            inner: Positions = {}
            if option.match(value, inner, partial) is None:
                found.update(inner, **{name: index})
                return None
        return f"{name} is {value!r}, which is not in {self.parameter.distribution!r}"


class _Container(_Node):
    def __init__(self, name: str, kind: type, children: dict[Any, _Node]) -> None:
        self.name, self.kind, self.children = name, kind, children
        sizes = [child.size for child in children.values()]
        self.size = math.inf if math.inf in sizes else math.prod(sizes)

    def _wrap(self, items: dict[Any, Any]) -> Any:
        return items if self.kind is dict else self.kind(items.values())

    def build(self, pick: Pick) -> Any:
        return self._wrap({key: child.build(pick) for key, child in self.children.items()})

    def nth(self, index: int) -> Any:
        items = dict.fromkeys(self.children)
        for key, child in reversed(self.children.items()):
            index, own = divmod(index, int(child.size))
            items[key] = child.nth(own)
        return self._wrap(items)

    def match(self, value: Any, found: Positions, partial: bool) -> str | None:
        if not isinstance(value, self.kind):
            return f"{self.name} is {value!r}, but the space has a {self.kind.__name__} there"
        given: dict[Any, Any] = value if isinstance(value, dict) else dict(enumerate(value))  # type: ignore[arg-type]
        problem = None
        for key, item in given.items():
            if key in self.children:
                problem = self.children[key].match(item, found, partial) or problem
            else:
                hint = did_you_mean(str(key), map(str, self.children))
                problem = f"the space has no {_join(self.name, key, self.kind)!r}.{hint}"
        if len(given) < len(self.children) and not (partial and self.kind is dict):
            return problem or f"{self.name or 'the configuration'} lacks some values"
        return problem


def _key(names: ConfigCodec, value: Any) -> str | None:
    try:
        return names.key(value)
    except ValueError:
        return None


def _same_number(one: Any, other: Any) -> bool:
    numeric = all(isinstance(v, int | float) and not isinstance(v, bool) for v in (one, other))
    return numeric and bool(one == other)


def _join(parent: str, key: Any, kind: type) -> str:
    if kind is not dict:
        return f"{parent}[{key}]"
    return f"{parent}.{key}" if parent else str(key)


class Space:
    """The configurations that a run may try.

    >>> from budwood import choice, integer
    >>> space = Space({"depth": integer(1, 3), "act": choice(["relu", "tanh"]), "epochs": 9})
    >>> space.size, [parameter.name for parameter in space.parameters]
    (6, ['depth', 'act'])
    >>> space.locate({"depth": 2, "act": "tanh", "epochs": 9})
    {'depth': 2, 'act': 1}
    """

    def __init__(self, tree: Mapping[Any, Any] | None = None) -> None:
        if not isinstance(tree, Mapping | None):
            raise TypeError(
                f"a space or configuration must be a dict, not {type(tree).__name__}; "
                'for example {"lr": bw.loguniform(1e-4, 1)}'
            )
        self.codec = ConfigCodec()
        self.parameters: list[Parameter] = []
        """Every distribution, each after the choice that it depends on."""
        self._taken: set[str] = set()
        self._visited = 0
        self._tree = dict(tree or {})
        self._root = self._compile(self._tree, "", None, 0)
        self.size = self._root.size
        """The number of configurations; `math.inf` if there is a continuum."""
        self.codec.dumps(self.sample(Random(0)))

    def __bool__(self) -> bool:
        return bool(self._tree)

    def build(self, pick: Pick) -> dict[str, Any]:
        """A configuration, from the position that `pick` gives for each active parameter."""
        config: dict[str, Any] = self._root.build(pick)
        return config

    def sample(self, rng: Random, fixed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """A random configuration, with the `fixed` positions if their parameters are active."""
        given = fixed or {}
        return self.build(
            lambda p: given[p.name] if p.name in given else p.distribution.sample(rng)
        )

    def nth(self, index: int) -> dict[str, Any]:
        """One configuration of a finite space, counted with the last parameter varying fastest."""
        config: dict[str, Any] = self._root.nth(index)
        return config

    def locate(self, config: Mapping[str, Any]) -> Positions:
        """The position of each parameter in `config`, less those outside today's space."""
        found: Positions = {}
        self._root.match(dict(config), found, False)
        return found

    def require(self, part: Mapping[str, Any]) -> Positions:
        """Like `locate`, for part of a configuration, all of which must be in the space."""
        found: Positions = {}
        if problem := self._root.match(dict(part), found, True):
            raise ValueError(problem)
        return found

    def describe(self) -> dict[str, str]:
        """Each entry as text that is the same in every process."""
        return dict(self._describe(self._tree, ""))

    def _describe(self, value: Any, name: str) -> Iterator[tuple[str, str]]:
        if type(value) is dict and (value or not name):
            for key, item in value.items():
                yield from self._describe(item, _join(name, key, dict))
        else:
            yield name, self._text(value)

    def _text(self, value: Any) -> str:
        if isinstance(value, Choice):
            return f"{'grid' if value.grid else 'choice'}({self._text(list(value.options))})"
        if type(value) is dict:
            pairs = (f"{self._text(key)}: {self._text(item)}" for key, item in value.items())
            return "{" + ", ".join(pairs) + "}"
        if type(value) in (list, tuple):
            items = ", ".join(map(self._text, value))
            return f"[{items}]" if type(value) is list else f"({items})"
        if isinstance(value, Distribution):
            return repr(value)
        encoded = self.codec.encode(value)
        return str(encoded["name"]) if isinstance(encoded, dict) else repr(encoded)

    def _compile(self, value: Any, name: str, branch: tuple[str, int] | None, depth: int) -> _Node:
        self._visited += 1
        if depth > limits.NESTING:
            raise ValueError(f"a space may be nested {limits.NESTING} levels deep at most")
        if self._visited > limits.CONFIG_VALUES:
            raise ValueError(
                f"a space may hold {limits.CONFIG_VALUES:,} values at most; pass data through "
                "args=, and use bw.integer for a long row of numbers"
            )
        if isinstance(value, Distribution):
            return self._compile_parameter(Parameter(name, value, branch), depth)
        kind = type(value)
        if kind not in (dict, list, tuple):
            _refuse_hidden_distributions(value, name)
            return _Constant(name, value, self.codec)
        if kind is dict:
            self.codec.encode(list(value), learn=True)
        before = len(self.parameters)
        children = {
            key: self._compile(item, _join(name, key, kind), branch, depth + 1)
            for key, item in (value.items() if kind is dict else enumerate(value))
        }
        if depth and kind is not dict and len(self.parameters) == before:
            return _Constant(name, value, self.codec)
        return _Container(name, kind, children)

    def _compile_parameter(self, parameter: Parameter, depth: int) -> _Node:
        name, distribution = parameter.name, parameter.distribution
        if name in self._taken:
            raise ValueError(f"two parameters of the space are both called {name!r}; rename one")
        self._taken.add(name)
        self.parameters.append(parameter)
        if isinstance(distribution, Numeric):
            return _Number(parameter, distribution)
        assert isinstance(distribution, Choice)
        options = [
            self._compile(option, f"{name}[{index}]", (name, index), depth + 1)
            for index, option in enumerate(distribution.options)
        ]
        return _Options(parameter, options, self.codec)


def _refuse_hidden_distributions(value: Any, name: str) -> None:
    """Any other object is a constant, so a distribution inside it would never be drawn from."""
    if isinstance(value, Mapping):
        inside = list(value.values())
    else:
        inside = list(value if isinstance(value, tuple | list) else [])
    if not isinstance(value, type):
        inside += getattr(value, "__dict__", {}).values()
    if any(isinstance(item, Distribution) for item in inside):
        raise TypeError(
            f"{name} is a {type(value).__name__} that holds a distribution; "
            "distributions can be nested only in plain dicts, lists and tuples"
        )
    if type(value).__module__.startswith(("scipy.stats", "optuna.distrib", "ray.tune.search")):
        raise TypeError(
            f"{name} is another library's distribution ({type(value).__name__}); "
            "use bw.uniform, bw.loguniform, bw.integer, bw.normal or bw.choice"
        )
