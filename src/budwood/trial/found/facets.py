"""The ways in which one object holds others, and how each is read and written.

A *facet* is one such way: an object's attributes, a dict's items, a closure's cells. Reading a
facet gives its *parts*, as a new dict or a new list. An object may have several facets.
"""

from __future__ import annotations

import copyreg
import gc
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

Parts = dict[Any, Any] | list[Any]


@dataclass(frozen=True, eq=False)
class Facet:
    """One way of holding objects. A facet with neither `put` nor `replace` is immutable."""

    name: str
    """Checkpoints store this name."""
    read: Callable[[Any], Parts]
    label: str = ".{}"
    """The format of a part's key, as it follows the name of its holder in a message."""
    put: Callable[[Any, Any, Any], object] | None = None
    """Takes an object, a key and a part."""
    remove: Callable[[Any, Any], object] | None = None
    """Takes an object and a key. A facet may have `put` and still be unable to remove a part."""
    replace: Callable[[Any, Any], object] | None = None
    """Takes an object and all of its parts. The facets in which order matters have this."""

    @property
    def is_mutable(self) -> bool:
        return self.put is not None or self.replace is not None

    def write(self, value: Any, parts: Parts) -> None:
        """Make the object hold exactly these parts."""
        if self.replace is not None:
            self.replace(value, parts)
            return
        assert self.put is not None and isinstance(parts, dict)
        present = dict(pairs(self.read(value)))
        for key, part in parts.items():
            if key not in present or present[key] is not part:
                self.put(value, key, part)
        if self.remove is not None:
            for key in present.keys() - parts.keys():
                self.remove(value, key)


def pairs(parts: Parts) -> Iterable[tuple[Any, Any]]:
    """Returns the parts with their keys. The keys of a list are its indexes."""
    return parts.items() if isinstance(parts, dict) else enumerate(parts)


def values(parts: Parts) -> Iterable[Any]:
    return parts.values() if isinstance(parts, dict) else parts


# The methods of the built-in classes are called, since a subclass may have changed their meaning.


def _read_items(mapping: Any) -> Parts:
    if type(mapping) is dict:
        return mapping.copy()
    return dict(_dict_class(mapping).items(mapping))


def _replace_items(mapping: Any, items: dict[Any, Any]) -> None:
    base = _dict_class(mapping)
    base.clear(mapping)
    for key, item in items.items():
        base.__setitem__(mapping, key, item)


def _dict_class(mapping: Any) -> Any:
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def _collection(name: str, base: Any, add_all: Callable[[Any, Any], object] | None) -> Facet:
    def replace(collection: Any, items: list[Any]) -> None:
        assert add_all is not None
        base.clear(collection)
        add_all(collection, items)

    def read(collection: Any) -> Parts:
        return list(base.__iter__(collection))

    return Facet(name, read, "[{}]", replace=replace if add_all else None)


def _replace_members(members: set[Any], new_members: list[Any]) -> None:
    """A set that keeps its table also keeps its order, on which a loop over the set depends."""
    for member in set.difference(members, new_members):
        set.discard(members, member)
    set.update(members, new_members)


def _named_attributes(names: Iterable[str], value: Any) -> Parts:
    """Returns those of the attributes that are set."""
    parts = {}
    for name in names:
        with suppress(AttributeError, ValueError):  # An empty cell raises ValueError.
            parts[name] = object.__getattribute__(value, name)
    return parts


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined, no-any-return]


def _without_dunders(namespace: Any) -> Parts:
    return {name: item for name, item in namespace.items() if not name.startswith("__")}


def _read_class(cls: type) -> Parts:
    return {
        name: item
        for name, item in vars(cls).items()
        if not name.startswith(("__", "_abc_")) or _is_a_special_method(name, item)
    }


def _is_a_special_method(name: str, item: Any) -> bool:
    """From Python 3.14 on, a class also has a function that computes its annotations."""
    return isinstance(item, types.FunctionType) and not name.startswith("__annotate")


def _read_closure(function: types.FunctionType) -> Parts:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _read_tensor(tensor: Any) -> Parts:
    if not tensor.is_leaf:
        return {}
    parts = {"requires_grad": tensor.requires_grad, "grad": tensor.grad}
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        hooks = getattr(tensor, name)
        # Budwood's own hooks are installed again when they are needed.
        parts[name] = hooks if hooks and not all(map(_is_budwoods, hooks.values())) else None
    return parts


def _is_budwoods(hook: Any) -> bool:
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__module__", "")).startswith("budwood.")


def _replace_cells(array: Any, items: list[Any]) -> None:
    for index, item in enumerate(items):
        array.flat[index] = item


def _fixed(name: str, *attributes: str) -> Facet:
    return Facet(name, partial(_named_attributes, attributes))


ATTRIBUTES = Facet(
    "attributes",
    lambda value: dict(vars(value)),
    put=lambda value, name, part: dict.__setitem__(vars(value), name, part),
    remove=lambda value, name: dict.__delitem__(vars(value), name),
)
SLOTS = Facet(
    "slots",
    lambda value: _named_attributes(slot_names(type(value)), value),
    put=object.__setattr__,
    remove=object.__delattr__,
)
CLASS = Facet("class", lambda value: {"__class__": type(value)}, put=object.__setattr__)
CLASS_ATTRIBUTES = Facet("class attributes", _read_class, put=setattr, remove=delattr)
ITEMS = Facet("items", _read_items, "[{!r}]", replace=_replace_items)
KEYS = Facet("keys", lambda mapping: list(dict.keys(mapping)), ".keys()[{}]")
"""The keys of a dict lead to objects too. A change to them shows in `ITEMS`."""
LIST = _collection("list", list, list.extend)
DEQUE = _collection("deque", deque, deque.extend)
MEMBERS = Facet("members", lambda members: list(set.__iter__(members)), replace=_replace_members)
TUPLE = _collection("tuple", tuple, None)
OBJECT_ARRAY = Facet("cells", lambda array: list(array.flat), ".flat[{}]", replace=_replace_cells)
TENSOR = Facet("tensor", _read_tensor, put=setattr)
DEFAULT_DTYPE = Facet(
    "default dtype",
    lambda torch: {"default_dtype": torch.get_default_dtype()},
    put=lambda torch, name, dtype: torch.set_default_dtype(dtype),
)
CELL = Facet("cell", partial(_named_attributes, ["cell_contents"]), "", put=setattr, remove=delattr)
CLOSURE = Facet("closure", _read_closure)
DEFAULTS = _fixed("defaults", "__defaults__", "__kwdefaults__")
METHOD = _fixed("method", "__self__", "__func__")
PARTIAL = _fixed("partial", "func", "args", "keywords")
VIEWED = Facet("viewed", gc.get_referents, "")
"""The dict behind a view such as `values()`, to which Python gives no other access."""
FACTORY = _fixed("factory", "default_factory")
BIT_GENERATOR = _fixed("bit generator", "bit_generator", "seed_seq")
PROGRESS_BAR = _fixed("progress bar", "iterable")
BAR_COUNT = Facet("bar count", partial(_named_attributes, ["n"]), put=setattr)
SCRIPT_MODULE = Facet(
    "script module", lambda module: dict([*module.named_parameters(), *module.named_buffers()])
)
GLOBALS = Facet("globals", _without_dunders, "{}", put=dict.__setitem__, remove=dict.__delitem__)
VARIABLES = Facet(
    "variables",
    lambda frame: frame.read(),
    "{}",
    put=lambda frame, name, part: frame.write(name, part),
)

BY_NAME = {facet.name: facet for facet in list(globals().values()) if isinstance(facet, Facet)}
