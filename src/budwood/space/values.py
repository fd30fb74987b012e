"""Configurations as JSON text, with every value's type kept.

Plain data is written out. Whatever JSON has no form for becomes a dict with the key "$":

    {"$": "tuple", "items": [...]}
    {"$": "dict", "items": [[key, value], ...]}     if a key is not a string, or is "$"
    {"$": "object", "name": "..."}                  a class, a function or any other object
    {"$": "fields", "class": "...", "form": "...", "items": [[key, value], ...]}     see `Fields`

An object is written only as a name, from which a codec's table leads back to the object. A name is
the object's *label*, as its repr gives it, with a number if other objects share the label. A reader
without the table gets the name, and so imports and unpickles nothing. A numpy scalar also has its
plain "value", which such a reader gets in place of the name.

Checkpoints tag their JSON with "$" too, but that is a separate format with another job. A
checkpoint must restore the whole of a value, so it points into files of tensors and pickles. The
text here must stand alone in the record, be safe to read, and identify a configuration from one run
to the next.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

from budwood import jsontext, limits
from budwood.space.fields import Fields, make_fields

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str})
_JSON_KEY_TYPES = frozenset({str})
_TAG = "$"
_CLASS_PREFIX = "class "
"""In the table of objects, this goes before the name of the class of a `Fields`."""
_MAX_LABEL_LENGTH = 300

FindOriginal = Callable[[Any, Mapping[str, Any]], str | None]
"""Takes an object and some candidates by name. Returns the name of the one that it is a copy of."""


class ObjectName(str):
    """Stands for an object that this process knows only by name."""

    __slots__ = ()


class _NamedObject(NamedTuple):
    """An object of the space, and the name that stands for it in JSON."""

    name: str
    value: Any
    """Holding the object keeps its id from being given to another object."""


class ConfigCodec:
    """Turns configurations into JSON and back, and holds the table of their objects.

    Attributes:
        objects: The objects by name. They are numbered in order, until they are `renamed`.
    """

    def __init__(self, objects: dict[str, Any] | None = None) -> None:
        self.objects: dict[str, Any] = objects or {}
        self._by_id: dict[int, _NamedObject] = {}
        self._by_label: dict[str, dict[str, Any]] = {}
        """The objects that this codec has learnt, by their label and then by their name."""
        self._find_original: FindOriginal | None = None
        self.has_fields = False
        """Whether the codec has met any `Fields`."""
        self._classes: dict[Any, str] = {}
        """The name of each class of a `Fields`. It stays the same when the class is edited."""

    @property
    def options(self) -> dict[str, Any]:
        """The objects that are values of a configuration, and not the classes of `Fields`."""
        classes = {_CLASS_PREFIX + name for name in self._classes.values()}
        return {name: value for name, value in self.objects.items() if name not in classes}

    def renamed(
        self, new_names: Mapping[str, str], find_original: FindOriginal | None = None
    ) -> ConfigCodec:
        """Return a codec for the same objects, each under the new name for its present name."""
        codec = ConfigCodec({new_names[name]: value for name, value in self.options.items()})
        for kind in self._classes:
            codec._name_of_class(kind, learn=True)
        for key, named in self._by_id.items():
            codec._by_id[key] = _NamedObject(new_names[named.name], named.value)
        for label, namesakes in self._by_label.items():
            codec._by_label[label] = {new_names[name]: value for name, value in namesakes.items()}
        codec._find_original = find_original
        codec.has_fields = self.has_fields
        return codec

    def dumps(self, value: Any, *, learn: bool = False) -> str:
        """Return `value` as JSON text. `learn` is as for `encode`."""
        return require_within_size_limit(jsontext.dumps(self.encode(value, learn=learn)))

    def loads(self, text: str) -> Any:
        data = jsontext.loads(text)
        # Most configurations are plain data, which need not be walked.
        return self.decode(data) if f'"{_TAG}"' in text else data

    def key(self, value: Any) -> str:
        """Return text that is equal for equal values, whatever the order of their dicts' keys."""
        return jsontext.dumps(
            self.encode(_comparable(value) if self.has_fields else value), sort=True
        )

    def encode(self, value: Any, *, learn: bool = False, depth: int = 0) -> Any:
        """Return `value` as JSON data.

        An object that the table lacks is added to it with `learn`, and is an error without.
        """
        kind = type(value)
        if kind in _PLAIN_TYPES:
            return value
        if depth > limits.NESTING:
            raise ValueError(f"a configuration may be nested {limits.NESTING} levels deep at most")
        if kind is list or kind is tuple:
            items = [self.encode(item, learn=learn, depth=depth + 1) for item in value]
            return items if kind is list else {_TAG: "tuple", "items": items}
        if kind is not dict:
            if isinstance(value, Fields):
                return self._encode_fields(value, learn, depth)
            return self._encode_object(value, learn)

        if _TAG in value or not _JSON_KEY_TYPES.issuperset(map(type, value)):
            pairs = [list(pair) for pair in value.items()]
            return {_TAG: "dict", "items": self.encode(pairs, learn=learn, depth=depth)}
        if _PLAIN_TYPES.issuperset(map(type, value.values())):
            return value
        return {key: self.encode(item, learn=learn, depth=depth + 1) for key, item in value.items()}

    def decode(self, data: Any) -> Any:
        """Return the value for JSON data from `encode`."""
        kind = type(data)
        if kind is list:
            return [self.decode(item) for item in data]
        if kind is not dict:
            return data
        tag = data.get(_TAG)
        if tag is None:
            return {key: self.decode(item) for key, item in data.items()}
        if tag == "object":
            return self._decode_object(data)
        items = self.decode(data["items"])
        if tag == "fields":
            self.has_fields = True
            name = data["class"]
            kind = self.objects.get(_CLASS_PREFIX + name, name)
            return make_fields(kind, data["form"], dict(items))
        return tuple(items) if tag == "tuple" else dict(items)

    def _encode_fields(self, fields: Fields, learn: bool, depth: int) -> Any:
        self.has_fields = True
        pairs = [list(pair) for pair in fields.items()]
        return {
            _TAG: "fields",
            "class": self._name_of_class(fields.__kind__, learn),
            "form": fields.__form__,
            "items": self.encode(pairs, learn=learn, depth=depth),
        }

    def _name_of_class(self, kind: Any, learn: bool) -> str:
        if isinstance(kind, str):
            return kind
        if kind in self._classes:
            return self._classes[kind]
        label = label_of(kind)
        if not learn:
            return label
        name = next(each for each in numbered(label) if _CLASS_PREFIX + each not in self.objects)
        self._classes[kind] = name
        self.objects[_CLASS_PREFIX + name] = kind
        return name

    def _encode_object(self, value: Any, learn: bool) -> Any:
        has_plain_value = is_plain_number(value)
        if isinstance(value, ObjectName):
            name = str(value)
        elif id(value) in self._by_id:
            name = self._by_id[id(value)].name
        elif learn:
            name = self._add_to_table(value)
        elif (original := self._name_of_original(value)) is not None:
            name = original
        elif has_plain_value:  # A searcher may have computed the number with numpy.
            return value.item()
        else:
            label = label_of(value)
            raise ValueError(f"{label} is neither plain data nor one of the space's values")

        encoded = {_TAG: "object", "name": name}
        if has_plain_value:
            encoded["value"] = value.item()
        return encoded

    def _add_to_table(self, value: Any) -> str:
        """Return the object's name. Unequal objects with one label, as lambdas, are numbered."""
        label = label_of(value)
        namesakes = self._by_label.setdefault(label, {})
        name = _find_equal(value, namesakes)
        if name is None:
            name = next(each for each in numbered(label) if each not in self.objects)
            self.objects[name] = value
            namesakes[name] = value
        self._by_id[id(value)] = _NamedObject(name, value)
        return name

    def _name_of_original(self, value: Any) -> str | None:
        """Return the name of the table's object of which `value` is a copy, if there is one."""
        namesakes = self._by_label.get(label_of(value), {})
        name = _find_equal(value, namesakes)
        if name is not None or not namesakes:
            return name
        if self._find_original is not None:
            return self._find_original(value, namesakes)
        return next(iter(namesakes)) if len(namesakes) == 1 else None

    def _decode_object(self, data: dict[str, Any]) -> Any:
        name = data["name"]
        if name in self.objects:
            return self.objects[name]
        return data.get("value", ObjectName(name))


class WorkerConfigCodec(ConfigCodec):
    """Gives each trial its own copy of an instance, so that no trial sees another's changes."""

    def _decode_object(self, data: dict[str, Any]) -> Any:
        value = super()._decode_object(data)
        # A bare `object()` is a sentinel, which is of use only for its identity.
        if isinstance(value, ObjectName) or type(value) is object:
            return value
        try:
            return copy.deepcopy(value)
        except Exception:  # Modules, locks and the like cannot be copied, and so are shared.
            return value


class ResultConfigCodec(ConfigCodec):
    """Decodes configurations for the results, where an unknown object becomes a plain string.

    If the table `objects` is given, as it is in the process that ran the search, a name that it
    lacks is also looked up among the classes and functions that the process has already imported.
    """

    def __init__(self, objects: dict[str, Any] | None = None) -> None:
        super().__init__(objects)
        self._resolves = objects is not None

    def _decode_object(self, data: dict[str, Any]) -> Any:
        value = super()._decode_object(data)
        if not isinstance(value, ObjectName):
            return value
        found = imported_as(value) if self._resolves else None
        return str(value) if found is None else found


def imported_as(name: str) -> Any:
    """Return the class or function with this label, or None unless it is imported already."""
    module_name, _, attribute = name.rpartition(".")
    module = sys.modules.get(module_name or "__main__")
    # Reading `__dict__` runs no module's `__getattr__`, which could import something.
    found = getattr(module, "__dict__", {}).get(attribute)
    return found if callable(found) else None


def _comparable(value: Any) -> Any:
    """Return the value with each `Fields` as a dict. A mapping equals a dict with its items."""
    if type(value) in (list, tuple):
        return type(value)(map(_comparable, value))
    if type(value) is not dict and not isinstance(value, Fields):
        return value
    items = {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, Fields) and value.__form__ != "mapping":
        return {_CLASS_PREFIX + class_name(value): items}
    return items


def class_name(fields: Fields) -> str:
    """Return the label of the class, whether or not this process has the class."""
    kind = fields.__kind__
    return kind if isinstance(kind, str) else label_of(kind)


def require_within_size_limit(text: str) -> str:
    """Return the text of a configuration, or raise if it is too large to record."""
    if len(text) > limits.CONFIG_BYTES:
        raise ValueError(
            f"a configuration of {len(text):,} bytes is over the limit of "
            f"{limits.CONFIG_BYTES:,}; pass data through args="
        )
    return text


def with_value(config: str, name: str, value: str) -> str:
    """Add an entry to a configuration. `config`, `value` and the result are all JSON text."""
    data = jsontext.loads(config)
    if _TAG in data:
        data["items"].append([name, jsontext.loads(value)])
    else:
        data[name] = jsontext.loads(value)
    return jsontext.dumps(data)


def unknown_objects_in(value: Any) -> Iterator[ObjectName]:
    """Yield the names in a decoded value for which the codec had no object."""
    if isinstance(value, ObjectName):
        yield value
    elif isinstance(value, dict):
        yield from unknown_objects_in(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from unknown_objects_in(item)


def object_names_in(config: str) -> list[str]:
    """Return the names of the objects in the JSON text of a configuration."""
    return [str(name) for name in unknown_objects_in(ConfigCodec().loads(config))]


def is_plain_number(value: Any) -> bool:
    """Return whether the value is a numpy scalar that JSON can hold."""
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return is_scalar and type(value.item()) in _PLAIN_TYPES


def numbered(label: str) -> Iterator[str]:
    """Yield the names for objects with this label."""
    yield label
    for number in count(2):
        yield f"{label} #{number}"


def is_cut_short(label: str) -> bool:
    return "..." in label or len(label) >= _MAX_LABEL_LENGTH


def label_of(value: Any) -> str:
    """Return text for an object that is the same in every process. Others may have it too."""
    if isinstance(getattr(value, "__qualname__", None), str):
        module = getattr(value, "__module__", None)
        if module in (None, "builtins", "__main__"):
            return str(value.__qualname__)
        return f"{module}.{value.__qualname__}"
    if isinstance(value, set | frozenset):
        # The order of a set differs between processes.
        return "{" + ", ".join(sorted(map(repr, value))) + "}"
    text = str(value) if hasattr(value, "__fspath__") else repr(value)
    without_addresses = re.sub(r" at 0x[0-9a-fA-F]+", "", text)
    on_one_line = " ".join(without_addresses.split())
    return on_one_line[:_MAX_LABEL_LENGTH]


def _find_equal(value: Any, candidates: Mapping[str, Any]) -> str | None:
    return next((name for name, each in candidates.items() if _are_equal(each, value)), None)


def _are_equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    try:
        return bool(one == other)
    except Exception:  # Comparing arrays, for example, gives no single answer.
        return False
