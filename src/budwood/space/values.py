"""Configurations as JSON text, with every value's type kept.

Plain data is written out. Any other object (a class, a function, an instance) is written as a
name, and a `ConfigCodec` table leads back to it. A reader without the table gets the name, and so
imports and unpickles nothing.
"""

from __future__ import annotations

import copy
import re
import sys
from typing import Any

from budwood import jsontext, limits

_PLAIN = frozenset({type(None), bool, int, float, str})
_TEXT = frozenset({str})
_TAG = "$"


class ObjectName(str):
    """Stands for an object that this process knows only by name."""

    __slots__ = ()


def _is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()


def _name_of(value: Any) -> str:
    if isinstance(getattr(value, "__qualname__", None), str):
        module = getattr(value, "__module__", None)
        local = module in (None, "builtins", "__main__")
        return str(value.__qualname__ if local else f"{module}.{value.__qualname__}")
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(repr, value))) + "}"
    text = str(value) if hasattr(value, "__fspath__") else repr(value)
    return " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", text).split())[:300]


def _alike(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    try:
        return bool(one == other)
    except Exception:  # Arrays, and other types with no single answer.
        return False


class ConfigCodec:
    """The objects of a space, under names that stay the same from one process to the next."""

    def __init__(self, objects: dict[str, Any] | None = None) -> None:
        self.objects: dict[str, Any] = objects or {}
        self._by_id: dict[int, tuple[str, Any]] = {}

    def encode(self, value: Any, *, learn: bool = False, depth: int = 0) -> Any:
        """`value` as JSON data. Objects that are new to the table need `learn`."""
        kind = type(value)
        if kind in _PLAIN:
            return value
        if depth > limits.NESTING:
            raise ValueError(f"a configuration may be nested {limits.NESTING} levels deep at most")
        if kind is list or kind is tuple:
            items = [self.encode(item, learn=learn, depth=depth + 1) for item in value]
            return items if kind is list else {_TAG: "tuple", "items": items}
        if kind is not dict:
            return self._encode_object(value, learn)
        if _TAG not in value and _TEXT.issuperset(map(type, value)):
            if _PLAIN.issuperset(map(type, value.values())):
                return value
            return {k: self.encode(v, learn=learn, depth=depth + 1) for k, v in value.items()}
        pairs = [list(pair) for pair in value.items()]
        return {_TAG: "dict", "items": self.encode(pairs, learn=learn, depth=depth)}

    def _encode_object(self, value: Any, learn: bool) -> Any:
        plain = value.item() if _is_numpy_scalar(value) else self
        if isinstance(value, ObjectName):
            name = str(value)
        elif id(value) in self._by_id:
            name = self._by_id[id(value)][0]
        elif learn:
            name = self._learn(value)
        elif (name := _name_of(value)) not in self.objects:
            if type(plain) in _PLAIN:
                return plain
            raise ValueError(f"{name} is neither plain data nor one of the space's values")
        described = {_TAG: "object", "name": name}
        return {**described, "value": plain} if type(plain) in _PLAIN else described

    def _learn(self, value: Any) -> str:
        name = stem = _name_of(value)
        count = 1
        while name in self.objects and not _alike(self.objects[name], value):
            count += 1
            name = f"{stem} #{count}"
        self.objects.setdefault(name, value)
        self._by_id[id(value)] = name, value  # Holding the object keeps its id from being reused.
        return name

    def decode(self, data: Any) -> Any:
        kind = type(data)
        if kind is list:
            return [self.decode(item) for item in data]
        if kind is not dict:
            return data
        tag = data.get(_TAG)
        if tag is None:
            return {key: self.decode(item) for key, item in data.items()}
        if tag == "object":
            return self._object(data)
        items = self.decode(data["items"])
        return tuple(items) if tag == "tuple" else dict(items)

    def _object(self, data: dict[str, Any]) -> Any:
        return self.objects.get(data["name"], data.get("value", ObjectName(data["name"])))

    def dumps(self, value: Any, *, learn: bool = False) -> str:
        return bounded(jsontext.dumps(self.encode(value, learn=learn)))

    def loads(self, text: str) -> Any:
        data = jsontext.loads(text)
        return self.decode(data) if f'"{_TAG}"' in text else data

    def key(self, value: Any) -> str:
        """Text that is equal for equal values, whatever the order of their keys."""
        return jsontext.dumps(self.encode(value), sort=True)


class WorkerConfigCodec(ConfigCodec):
    """For a worker: each trial gets its own copy of an instance, so none sees another's changes."""

    def _object(self, data: dict[str, Any]) -> Any:
        value = super()._object(data)
        if isinstance(value, ObjectName) or type(value) is object:
            return value
        try:
            return copy.deepcopy(value)
        except Exception:  # Modules, and other things of which there can be only one.
            return value


class ResultConfigCodec(ConfigCodec):
    """For results. With `objects`, names also lead to what this process has already imported."""

    def __init__(self, objects: dict[str, Any] | None = None) -> None:
        super().__init__(objects)
        self._resolves = objects is not None

    def _object(self, data: dict[str, Any]) -> Any:
        value = super()._object(data)
        if not isinstance(value, ObjectName):
            return value
        module, _, attribute = value.rpartition(".")
        found = getattr(sys.modules.get(module or "__main__"), "__dict__", {}).get(attribute)
        return found if self._resolves and callable(found) else str(value)


def bounded(text: str) -> str:
    if len(text) > limits.CONFIG_BYTES:
        raise ValueError(
            f"a configuration of {len(text):,} bytes is over the limit of "
            f"{limits.CONFIG_BYTES:,}; pass data through args="
        )
    return text


def with_value(config: str, name: str, value: str) -> str:
    """The text of a configuration with one more entry."""
    data = jsontext.loads(config)
    if _TAG in data:
        data["items"].append([name, jsontext.loads(value)])
    else:
        data[name] = jsontext.loads(value)
    return jsontext.dumps(data)
