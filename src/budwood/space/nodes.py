"""The nodes into which a space is compiled. They turn positions into configurations and back."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from budwood.errors import did_you_mean
from budwood.space.distributions import Choice, Distribution, Numeric
from budwood.space.fields import Fields, values_of, with_items
from budwood.space.reading import as_dict, child_name
from budwood.space.values import ConfigCodec, class_name, label_of

Positions = dict[str, Any]
"""A position for each parameter, by the parameter's name: a number, or the index of an option."""


class Branch(NamedTuple):
    """One option of a choice, inside which there are further parameters."""

    choice: str
    """The name of the choice."""
    option: int


@dataclass(frozen=True)
class Parameter:
    """One distribution of a space.

    Attributes:
        name: The parameter's name, with dots between the levels of a nested space.
        distribution: The distribution from which the parameter's values are drawn.
        branch: None if the parameter is always active. Otherwise the parameter is inside an option
            of a choice, and this is a pair of the choice's name and the option's index.
    """

    name: str
    distribution: Distribution
    branch: Branch | None = None


PickPosition = Callable[[Parameter], Any]


class Compiler:
    """Turns nested values into nodes, and collects the parameters."""

    def __init__(self, codec: ConfigCodec) -> None:
        self.parameters: dict[str, Parameter] = {}
        self._codec = codec

    def compile(self, value: Any, name: str, branch: Branch | None) -> _Node:
        if isinstance(value, Distribution):
            return self._compile_parameter(Parameter(name, value, branch))
        if type(value) in (dict, list, tuple):
            return self._compile_container(value, name, branch)
        if isinstance(value, Fields):
            self._codec.encode(with_items(value, dict.fromkeys(value.keys())), learn=True)
            return _FieldsNode(name, value, self._compile_items(value, name, branch))
        return _ConstantNode(name, value, self._codec)

    def _compile_parameter(self, parameter: Parameter) -> _Node:
        name = parameter.name
        distribution = parameter.distribution
        if name in self.parameters:
            raise ValueError(f"two parameters of the space are both called {name!r}; rename one")
        self.parameters[name] = parameter
        if isinstance(distribution, Numeric):
            return _NumberNode(parameter, distribution)
        assert isinstance(distribution, Choice)
        options = [
            self.compile(option, f"{name}[{index}]", Branch(name, index))
            for index, option in enumerate(distribution.options)
        ]
        return _ChoiceNode(parameter, options, self._codec)

    def _compile_container(self, value: Any, name: str, branch: Branch | None) -> _Node:
        kind = type(value)
        if kind is dict:
            self._codec.encode(list(value), learn=True)  # The keys may be objects too.
        count_before = len(self.parameters)
        children = self._compile_items(value, name, branch)
        # A list or a tuple of constants is one constant. A dict stays a container, since a
        # configuration that is written by hand may give only some of its entries.
        if kind is not dict and len(self.parameters) == count_before:
            return _ConstantNode(name, value, self._codec)
        return _ContainerNode(name, kind, children)

    def _compile_items(self, value: Any, name: str, branch: Branch | None) -> dict[Any, _Node]:
        return {
            key: self.compile(item, child_name(name, key, type(value)), branch)
            for key, item in as_dict(value).items()
        }


class _Node:
    """A part of a space, which gives the same part of each configuration."""

    size: float = 1
    """The number of values that the node can give."""

    def build(self, pick: PickPosition) -> Any:
        """Return the node's value, from the position that `pick` gives for each parameter in it."""
        raise NotImplementedError

    def nth(self, index: int) -> Any:
        """Return a value of a finite node by its index."""
        raise NotImplementedError

    def match(self, value: Any, positions: Positions, by_hand: bool) -> str | None:
        """Add the positions that give `value` to `positions`.

        A value that was written `by_hand` may leave out entries of dicts, and may have 1 for 1.0.
        Returns a message if any of the value does not fit, and otherwise None.
        """
        raise NotImplementedError

    def conform(self, value: Any) -> Any:
        """Do what `Space.conform` does, for this part of a configuration."""
        return value


class _ConstantNode(_Node):
    """A value that is the same in every configuration."""

    def __init__(self, name: str, value: Any, codec: ConfigCodec) -> None:
        self._name = name
        self._value = value
        self._codec = codec
        codec.dumps(value, learn=True)
        self.key = codec.key(value)

    def build(self, pick: PickPosition) -> Any:
        return self._value

    def nth(self, index: int) -> Any:
        return self._value

    def match(self, value: Any, positions: Positions, by_hand: bool) -> str | None:
        if _key_or_none(self._codec, value) == self.key:
            return None
        if by_hand and _are_equal_numbers(value, self._value):
            return None
        return f"{self._name} is {value!r}, but the space fixes it at {self._value!r}"


class _NumberNode(_Node):
    """A numeric distribution, whose position is the value itself."""

    def __init__(self, parameter: Parameter, distribution: Numeric) -> None:
        self._parameter = parameter
        self._distribution = distribution
        self.size = distribution.size

    def build(self, pick: PickPosition) -> Any:
        return pick(self._parameter)

    def nth(self, index: int) -> Any:
        return self._distribution.nth(index)

    def match(self, value: Any, positions: Positions, by_hand: bool) -> str | None:
        position = self._distribution.locate(value)
        if position is None:
            return f"{self._parameter.name} is {value!r}, which is not in {self._distribution!r}"
        positions[self._parameter.name] = position
        return None


class _ChoiceNode(_Node):
    """A choice, each of whose options is a node in turn."""

    def __init__(self, parameter: Parameter, options: list[_Node], codec: ConfigCodec) -> None:
        self._parameter = parameter
        self._options = options
        self._codec = codec
        self.size = sum(option.size for option in options)
        self._index_by_key: dict[str | None, int] = {}
        """The options that are constants, which can be found without trying each in turn."""
        for index, option in enumerate(options):
            if isinstance(option, _ConstantNode):
                self._index_by_key.setdefault(option.key, index)

    def build(self, pick: PickPosition) -> Any:
        return self._options[pick(self._parameter)].build(pick)

    def nth(self, index: int) -> Any:
        has_one_value_per_option = self.size == len(self._options)
        if has_one_value_per_option:
            return self._options[index].nth(0)
        for option in self._options:
            if index < option.size:
                return option.nth(index)
            index -= int(option.size)
        raise IndexError(index)

    def match(self, value: Any, positions: Positions, by_hand: bool) -> str | None:
        name = self._parameter.name
        if (index := self._index_by_key.get(_key_or_none(self._codec, value))) is not None:
            positions[name] = index
            return None
        for index, option in enumerate(self._options):
            inside_option: Positions = {}
            if option.match(value, inside_option, by_hand) is None:
                positions.update(inside_option)
                positions[name] = index
                return None
        return f"{name} is {value!r}, which is not in {self._parameter.distribution!r}"

    def conform(self, value: Any) -> Any:
        positions: Positions = {}
        if self.match(value, positions, by_hand=True) is not None:
            return value
        return self._options[positions[self._parameter.name]].conform(value)


class _ContainerNode(_Node):
    """A dict, list or tuple. The children of a list or tuple are held by their indexes."""

    def __init__(self, name: str, kind: type, children: dict[Any, _Node]) -> None:
        self._name = name
        self._kind = kind
        self._children = children
        sizes = [child.size for child in children.values()]
        # Multiplying a huge int by infinity would overflow.
        self.size = math.inf if math.inf in sizes else math.prod(sizes)

    def build(self, pick: PickPosition) -> Any:
        return self._to_kind({key: child.build(pick) for key, child in self._children.items()})

    def nth(self, index: int) -> Any:
        # The index is a number in a mixed radix, whose last digit is that of the last child.
        items = dict.fromkeys(self._children)
        for key, child in reversed(self._children.items()):
            index, digit = divmod(index, int(child.size))
            items[key] = child.nth(digit)
        return self._to_kind(items)

    def match(self, value: Any, positions: Positions, by_hand: bool) -> str | None:
        if not isinstance(value, self._kind):
            return f"{self._name} is {value!r}, but the space has a {self._kind.__name__} there"
        items = as_dict(value)
        # Matching goes on after a mismatch, so that every value which fits gets its position.
        mismatch = None
        for key, item in items.items():
            if key in self._children:
                mismatch = self._children[key].match(item, positions, by_hand) or mismatch
            else:
                hint = did_you_mean(str(key), map(str, self._children))
                mismatch = f"the space has no {child_name(self._name, key, self._kind)!r}.{hint}"
        may_lack_items = by_hand and self._kind is dict
        if mismatch is None and len(items) < len(self._children) and not may_lack_items:
            return f"{self._name or 'the configuration'} lacks some values"
        return mismatch

    def conform(self, value: Any) -> Any:
        if not isinstance(value, self._kind):
            return value
        items = {
            key: self._children[key].conform(item) if key in self._children else item
            for key, item in as_dict(value).items()
        }
        return self._to_kind(items)

    def _to_kind(self, items: dict[Any, Any]) -> Any:
        return items if self._kind is dict else self._kind(items.values())


class _FieldsNode(_ContainerNode):
    """A structure, such as a dataclass. A plain dict of its values matches it too."""

    def __init__(self, name: str, template: Fields, children: dict[Any, _Node]) -> None:
        super().__init__(name, dict, children)
        self._template = template
        self._class_name = class_name(template)

    def match(self, value: Any, positions: Positions, by_hand: bool) -> str | None:
        items = self._items_of(value)
        if items is None:
            return f"{self._name} is {value!r}, but the space has a {self._class_name} there"
        return super().match(items, positions, by_hand)

    def conform(self, value: Any) -> Any:
        items = self._items_of(value)
        return value if items is None else super().conform(items)

    def _items_of(self, value: Any) -> dict[Any, Any] | None:
        """Return None if the value is of another class."""
        if isinstance(value, Fields) and class_name(value) != self._class_name:
            return None
        if isinstance(value, dict):
            return dict(value.items())
        if label_of(type(value)) != self._class_name:
            return None
        # The structure also holds what it has computed, which the space does not.
        return {key: item for key, item in values_of(value).items() if key in self._children}

    def _to_kind(self, items: dict[Any, Any]) -> Any:
        return with_items(self._template, items)


def _key_or_none(codec: ConfigCodec, value: Any) -> str | None:
    """Return the value's key, or None if the value holds an object that the space does not have."""
    try:
        return codec.key(value)
    except ValueError:
        return None


def _are_equal_numbers(one: Any, other: Any) -> bool:
    """Return whether both are ints or floats, and are equal. True and False are not numbers."""
    for value in (one, other):
        if not isinstance(value, int | float) or isinstance(value, bool):
            return False
    return bool(one == other)
