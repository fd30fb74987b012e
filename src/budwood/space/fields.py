"""Dataclasses, namespaces, named tuples and mappings of any class, as parts of a configuration.

Such a *structure* is taken apart into `Fields`, which is a dict. So the record, the searchers and
the tables deal in dicts alone, and the structure is put together again only for the function.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Literal

Form = Literal["dataclass", "namespace", "tuple", "mapping"]


class Fields(dict[Any, Any]):
    """The values of a structure by name. They can also be read and set as attributes.

    Attributes:
        __kind__: The structure's class, or only its name if this process does not have the class.
        __form__: How the class makes a structure from the values.
    """

    __slots__ = ("__form__", "__kind__")
    __form__: Form
    __kind__: Any

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """This lets `vars` work as it does on a namespace."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name.startswith("_") or not callable(self.__kind__):
            raise AttributeError(f"the configuration has no {name!r}", name=name)
        return getattr(assembled(self), name)  # It is a method, or is computed from the values.

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __or__(self, other: Any) -> Fields:
        return with_items(self, {**self, **other})

    def copy(self) -> Fields:
        return with_items(self, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return make_fields, (self.__kind__, self.__form__, dict(self.items()))


class _TupleFields(Fields):
    """The fields of a named tuple. Unpacking them must give the values, and not the names."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return tuple(self.values())[key]


def make_fields(kind: Any, form: Form, items: Mapping[Any, Any]) -> Fields:
    made = (_TupleFields if form == "tuple" else Fields)(items.items())
    object.__setattr__(made, "__kind__", kind)
    object.__setattr__(made, "__form__", form)
    return made


def with_items(like: Fields, items: Mapping[Any, Any]) -> Fields:
    """Return other values for the same kind of structure."""
    return make_fields(like.__kind__, like.__form__, items)


def form_of(value: Any) -> Form | None:
    """Return None unless the value is a structure."""
    if type(value) is dict or isinstance(value, type):
        return None
    if is_dataclass(value):
        return "dataclass"
    if isinstance(value, Mapping):
        return "mapping"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "tuple"
    # Whoever has a namespace has imported its module.
    for module, name in (("types", "SimpleNamespace"), ("argparse", "Namespace")):
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return "namespace"
    return None


def values_of(structure: Any) -> dict[Any, Any]:
    """Return all that a structure or a dict holds, by name."""
    form = form_of(structure)
    if form == "tuple":
        return dict(zip(structure._fields, structure, strict=True))
    if form == "namespace":
        return dict(vars(structure))
    if form == "dataclass":
        names = [each.name for each in fields(structure) if hasattr(structure, each.name)]
        return {name: getattr(structure, name) for name in names} | getattr(
            structure, "__dict__", {}
        )
    return dict(structure.items())


def assembled(value: Any) -> Any:
    """Return the value with a structure in the place of each `Fields`."""
    if type(value) in (list, tuple):
        return type(value)(map(assembled, value))
    if type(value) is not dict and not isinstance(value, Fields):
        return value
    items = {key: assembled(item) for key, item in value.items()}
    if not isinstance(value, Fields):
        return items
    kind = value.__kind__
    if not callable(kind):
        return with_items(value, items)
    if value.__form__ == "mapping":
        return kind(items)
    if value.__form__ == "tuple":
        return kind._make(items[name] for name in kind._fields)
    if value.__form__ == "dataclass":
        return _new_dataclass(kind, items)
    namespace = kind.__new__(kind)
    vars(namespace).update(items)
    return namespace


def _new_dataclass(kind: Any, items: dict[str, Any]) -> Any:
    arguments = {each.name for each in fields(kind) if each.init}
    instance = kind.__new__(kind)
    # With slots, there is no place for a value that `bw.suggest` has added.
    others = {
        name: item
        for name, item in items.items()
        if name not in arguments and (hasattr(instance, "__dict__") or hasattr(kind, name))
    }

    def set_others() -> None:
        for name, item in others.items():
            object.__setattr__(instance, name, item)

    set_others()  # `__post_init__` may read them.
    instance.__init__(**{name: item for name, item in items.items() if name in arguments})
    set_others()  # `__init__` may have given them their defaults.
    return instance
