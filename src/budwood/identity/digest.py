"""Digests of any value: a function with all that it uses, an instance, or data.

A digest is the same in every process. Comments, docstrings, line numbers, addresses and the place
of the user's project do not count. Run folders store digests, so what goes into them must stay.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import os
import sys
import types
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

from budwood.identity import data
from budwood.identity.bytecode import Use, summarize
from budwood.identity.places import PortablePaths, may_name_users_module
from budwood.space.values import label_of
from budwood.system import objects

_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_MAX_DEPTH = 100
_RUNTIME_MODULES = frozenset(
    {"_io", "_thread", "asyncio", "concurrent", "io", "logging", "multiprocessing", "os", "queue"}
    | {"socket", "sqlite3", "subprocess", "tempfile", "threading", "tqdm", "weakref"}
)
"""The objects of these modules belong to one process, so only their class counts."""
_SETTINGS_MODULES = ("argparse", "builtins", "decimal", "fractions", "re", "types")
_SIGNS_OF_DATA_OR_MODEL = ("__getitem__", "__len__", "__call__", "get_params", "state_dict")
_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


class Detail(enum.IntEnum):
    """How much of a value goes into its digest."""

    OUTLINE = enum.auto()
    """Like `STATE`, without what is often drawn anew: a model's weights, a generator's state."""
    STATE = enum.auto()
    """What the value holds. A function or a class that has a name counts by that name."""
    ALL = enum.auto()
    """The user's code counts too, with the global variables that it reads."""


class Digest(NamedTuple):
    value: bytes
    has_code: bool = False
    """Bytecode has gone into the digest, so it holds for one version of Python."""
    has_gaps: bool = False
    """Some part could not be looked into, so different values may have this digest."""
    has_cycle: bool = False
    """The value leads back to an object that was being read, so the starting point matters."""

    def __str__(self) -> str:
        return f"{_PYTHON}:{self.value.hex()}" if self.has_code else self.value.hex()


def are_comparable(one: str, other: str) -> bool:
    """Returns False for digests of code that different versions of Python have compiled."""
    pythons = {text.partition(":")[0] for text in (one, other) if ":" in text}
    return len(pythons) < 2


def combine(parts: Iterable[Digest | str]) -> Digest:
    hasher = blake2b(digest_size=8)
    has_code = False
    has_gaps = False
    has_cycle = False
    for part in parts:
        if isinstance(part, Digest):
            hasher.update(part.value)
            has_code |= part.has_code
            has_gaps |= part.has_gaps
            has_cycle |= part.has_cycle
        else:
            hasher.update(part.encode(errors="backslashreplace") + b"\0")
    return Digest(hasher.digest(), has_code, has_gaps, has_cycle)


class Digester:
    """Makes digests, and reads each object only once. The objects must not change meanwhile.

    A value is *captured* if code merely finds it in a variable outside. Beside settings and data,
    such variables hold connections, trackers and newly drawn weights, which do not count there.
    """

    def __init__(self, detail: Detail) -> None:
        self._detail = detail
        self._paths = PortablePaths()
        self._known: dict[tuple[int, bool], tuple[Any, Digest]] = {}
        """Each object's digest, by its id and whether it is captured. Holding it keeps its id."""
        self._in_cycles: list[tuple[int, bool]] = []
        self._depth = 0
        self._own_functions: list[Any] = []
        """These functions count as the user's, even if they come from an installed package."""
        self._variables: dict[str, list[Digest]] | None = None

    def of_trial_function(self, fn: Any) -> tuple[Digest, dict[str, Digest]]:
        """Returns the digest of the code, and that of each captured variable that holds data."""
        self._own_functions = [fn, getattr(fn, "func", None), getattr(fn, "__func__", None)]
        variables: dict[str, list[Digest]] = {}
        self._variables = variables
        code = self.of(fn, is_captured=True)
        self._variables = None
        return code, {name: combine(sorted(set(each))) for name, each in variables.items()}

    def of(self, value: Any, is_captured: bool = False) -> Digest:
        if type(value) is str:
            return combine(["text", self._shorten(value)])
        key = (id(value), is_captured)
        if key in self._known:
            return self._known[key][1]
        unknown = combine([type(value).__name__])._replace(has_gaps=True)
        if self._depth > _MAX_DEPTH:
            return unknown
        self._known[key] = (value, Digest(b"a cycle", has_cycle=True))
        self._depth += 1
        try:
            digest = combine(self.parts_of(value, is_captured))
        except Exception:  # Any object may refuse to be read, and in any way.
            digest = unknown
        finally:
            self._depth -= 1
        self._known[key] = (value, digest)
        if digest.has_cycle:
            self._in_cycles.append(key)
        # What holds for one starting point must not be used for the next.
        while self._depth == 0 and self._in_cycles:
            del self._known[self._in_cycles.pop()]
        return digest

    def parts_of(self, value: Any, is_captured: bool = False) -> list[Digest | str]:
        """Returns what the value's digest is made of. This raises if the value cannot be read."""
        kind = type(value)
        if kind in data.PLAIN_TYPES:
            return [repr(value)]
        if kind in (bytes, bytearray):
            return [f"{len(value)} bytes {zlib.crc32(value)}"]
        if kind in (list, tuple, set, frozenset, dict):
            return [f"{kind.__name__} {len(value)}", *self._items(value, is_captured)]
        if kind is types.FunctionType:
            return list(self._function(value, is_captured))
        if isinstance(value, type):
            return list(self._class(value))
        if isinstance(value, types.ModuleType):
            return [value.__name__, *self._modules([value.__name__], package=None)]
        if (is_captured or self._detail is Detail.OUTLINE) and _is_often_drawn_anew(value):
            return [kind.__name__, str(getattr(value, "shape", ""))]
        if data.is_array(value):
            return self._each(data.parts_of_array(value), is_captured)
        if kind in _WRAPPER_ATTRIBUTES:
            wrapped = [getattr(value, name) for name in _WRAPPER_ATTRIBUTES[kind]]
            return self._each(wrapped, is_captured)
        return list(self._instance(value, is_captured))

    def _shorten(self, text: str) -> str:
        return self._paths.shorten(text)

    def _each(self, values: Iterable[Any], is_captured: bool) -> list[Digest | str]:
        return [self.of(value, is_captured) for value in values]

    def _items(self, container: Any, is_captured: bool) -> list[Digest | str]:
        is_set = isinstance(container, set | frozenset)
        items: Collection[Any] = container.items() if type(container) is dict else container
        if is_set:  # The order of a set differs between processes, so no sample can be taken.
            if data.PLAIN_TYPES.issuperset(map(type, items)):
                return [self._shorten(repr(sorted(map(repr, items))))]
            return sorted(self._each(items, is_captured))
        plain_items = data.plain_sample(items)
        if plain_items is None:
            return self._each(data.other_sample(items), is_captured)
        if type(container) is dict:
            plain_items = sorted(map(repr, plain_items))
        return [self._shorten(repr(plain_items))]

    # Code.

    def _function(self, function: types.FunctionType, is_captured: bool) -> Iterator[Digest | str]:
        is_own = any(function is each for each in self._own_functions)
        if not is_own and self._counts_by_name(function):
            yield _full_name(function)
            return
        # A decorator's wrapper has the `__module__` of the user's function, but not its globals.
        home = str(function.__globals__.get("__name__"))
        if home.startswith("budwood.") and hasattr(function, "__wrapped__"):
            yield self.of(function.__wrapped__, is_captured)
            return

        summary = summarize(function.__code__)
        is_read = self._detail is Detail.ALL and (is_own or may_name_users_module(home))
        if is_read or function.__name__ == "<lambda>":
            yield combine([summary.digest])._replace(has_code=True)
        if not is_read:
            yield f"{home} {function.__name__}"
        yield from self._each(function.__defaults__ or (), is_captured)
        yield from self._each((function.__kwdefaults__ or {}).values(), is_captured)

        closure = _closure_of(function)
        for use in summary.uses:
            variables = function.__globals__ if use.is_global else closure
            if use.name not in variables or (use.is_global and not is_read):
                continue
            value = objects.resolved(variables[use.name])
            is_code = callable(value) or isinstance(value, types.ModuleType)
            if use.name.startswith("__") or (use.name in summary.written and not is_code):
                continue
            if is_read:
                yield self._variable(use, value, is_captured or use.is_global)
            else:
                yield self.of(_follow_attributes(use, value).value, is_captured)
        if is_read:
            yield from self._modules(summary.imports, function.__globals__.get("__package__"))

    def _variable(self, use: Use, value: Any, is_captured: bool) -> Digest | str:
        """A variable that holds data is kept apart, so that a change of it can be named."""
        name, value = _follow_attributes(use, value)
        digest = self.of(value, is_captured)
        is_code = isinstance(value, types.FunctionType | types.ModuleType | type) or _wraps(value)
        if self._variables is None or is_code or type(value) in data.PLAIN_TYPES:
            return digest
        self._variables.setdefault(name, []).append(digest)
        return name

    def _class(self, cls: type) -> Iterator[Digest | str]:
        if self._counts_by_name(cls) or not may_name_users_module(cls.__module__):
            yield _full_name(cls)
            return
        yield cls.__name__
        yield from self._each(cls.__bases__, is_captured=True)
        for name, member in sorted(vars(cls).items()):
            if name == "_generate_next_value_":  # An enum has it as a static method from 3.12 on.
                member = getattr(cls, name)
            is_method = type(member) is types.FunctionType or type(member) in _WRAPPER_ATTRIBUTES
            if is_method or not name.startswith("_"):
                yield combine([name, self.of(member, is_captured=True)])

    def _counts_by_name(self, definition: Any) -> bool:
        """A name is enough if it leads to the definition, unless the user's code is to be read."""
        if self._detail is Detail.ALL and may_name_users_module(definition.__module__):
            return False
        found: Any = sys.modules.get(definition.__module__)
        for name in definition.__qualname__.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        return getattr(found, "__func__", found) is definition

    def _modules(self, names: Collection[str], package: str | None) -> list[Digest]:
        if self._detail is not Detail.ALL or not names:
            return []
        from budwood.identity.modules import source_digests  # Few functions import anything.

        return [combine([each])._replace(has_code=True) for each in source_digests(names, package)]

    # Instances.

    def _instance(self, value: Any, is_captured: bool) -> Iterator[Digest | str]:
        kind = type(value)
        if isinstance(value, os.PathLike):
            yield from ("a path", self.of(os.fspath(value)))
            return
        yield self.of(kind)
        if isinstance(value, enum.Enum):
            yield from self._each([value.name, value.value], is_captured)
        elif kind.__module__.startswith("budwood.") and hasattr(kind, "contents"):
            yield self.of(value.contents())
        elif isinstance(value, types.BuiltinFunctionType):
            yield from (value.__qualname__, self.of(value.__self__, is_captured))
        elif _wraps(value):
            yield self.of(value.__wrapped__, is_captured)
        elif self._can_look_into(kind, is_captured):
            yield from self._state(value, is_captured)
        else:
            yield Digest(b"", has_gaps=True)

    def _can_look_into(self, kind: type, is_captured: bool) -> bool:
        module = kind.__module__
        package = module.partition(".")[0]
        if kind is object or package in _RUNTIME_MODULES:
            return False
        if not is_captured or may_name_users_module(module):
            return True
        if package in _SETTINGS_MODULES or module.startswith("budwood.space"):
            return True
        defined_names = {name for base in kind.__mro__ for name in vars(base)}
        return not defined_names.isdisjoint(_SIGNS_OF_DATA_OR_MODEL)

    def _state(self, value: Any, is_captured: bool) -> Iterator[Digest | str]:
        """Yields what a pickle of the value would hold, or else the value's attributes."""
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            reduced: Any = objects.reduced(value, 4) if reduce is None else reduce(value)
        except Exception:
            reduced = (None, (), dict(_attributes_of(value)))
            yield combine([label_of(value)])._replace(has_gaps=True)
        if isinstance(reduced, str):
            yield reduced
            return
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        yield from self._each(arguments or (), is_captured)
        if type(state) is dict:
            for name in sorted(state, key=str):
                yield combine([str(name), self.of(state[name], is_captured)])
        else:
            yield self.of(state, is_captured)
        yield from self._each([list(items or ()), list(pairs or ())], is_captured)


class _Variable(NamedTuple):
    name: str
    value: Any


def _follow_attributes(use: Use, value: Any) -> _Variable:
    """Of `options.rate`, only that attribute counts: `options.trials` may well change."""
    name = use.name
    for attribute in use.attributes:
        if isinstance(value, types.ModuleType) and not may_name_users_module(value.__name__):
            return _Variable(name, value.__name__)  # A library may load its attributes late.
        attributes = {} if isinstance(value, type) else _attributes_of(value)
        if attribute not in attributes:
            break
        value = objects.resolved(attributes[attribute])
        name += f".{attribute}"
    return _Variable(name, value)


def _full_name(definition: Any) -> str:
    name = f"{definition.__module__}.{definition.__qualname__}"
    return name.replace("pathlib._local.", "pathlib.")  # Only Python 3.13 has that module.


def _wraps(value: Any) -> bool:
    """Returns True for an object that a decorator has made, such as a cached function."""
    return "__wrapped__" in _attributes_of(value)


def _attributes_of(value: Any) -> Mapping[str, Any]:
    """Returns the value's own attributes, without asking a `__getattr__` that might raise."""
    try:
        attributes: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _closure_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    empty_cell = types.CellType()
    return {name: cell.cell_contents for name, cell in cells if cell != empty_cell}


def _is_often_drawn_anew(value: Any) -> bool:
    return (
        data.is_instance_of(value, "torch.nn", "Parameter")
        or data.is_instance_of(value, "torch", "Generator")
        or data.is_instance_of(value, "numpy.random", "Generator", "RandomState")
        or data.is_instance_of(value, "random", "Random")
    )
