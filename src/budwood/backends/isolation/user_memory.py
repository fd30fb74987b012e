"""Noticing that the user's code remembers having run, and so may skip its set-up next time."""

from __future__ import annotations

import functools
import gc
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import is_
from typing import Any, NamedTuple

from budwood.backends.isolation import user_code
from budwood.identity.places import is_users_class, is_users_file
from budwood.trial.job import Job

_MOST_OBJECTS = 50_000
_MOST_ITEMS = 200
"""Of a longer collection, only the length is noted."""
_SCALARS = frozenset({types.NoneType, bool, int, float, complex, str, bytes})
_COLLECTIONS = (dict, list, tuple, set, deque)
_WRAPPERS = (
    types.CellType,
    types.MethodType,
    functools.partial,
    staticmethod,
    classmethod,
    property,
)
_CACHED_FUNCTION = type(functools.cache(print))
_PLAIN_HOLDERS = frozenset({"SimpleNamespace", "Namespace", "Event", "_local", "cached_property"})
"""The names of Python's classes in whose attributes the user's code may keep something."""


class _Note(NamedTuple):
    """What one object held at some time."""

    holder: Any
    number: int
    """The length of a collection, or how often a cached function has really run."""
    parts: list[Any]

    def is_outdated(self) -> bool:
        now = _note_of(self.holder)
        if now is None or (now.number, len(now.parts)) != (self.number, len(self.parts)):
            return True
        return not all(map(is_, now.parts, self.parts))


class UserMemory:
    """Notes of the user's globals, classes, closures and caches, and of the objects in those.

    Only references are noted. No data is read, and the objects of libraries are not entered.
    """

    def __init__(self, job: Job) -> None:
        self._notes: dict[int, _Note] = {}
        self._add([job.fn, job.wrap, *job.args.values(), *job.objects.values()])
        self.add_new_modules()

    def add_new_modules(self) -> None:
        self._add(user_code.namespaces().values())

    def may_have_changed(self) -> bool:
        """Returns True too if some part of the user's code has no note to be compared with."""
        if len(self._notes) >= _MOST_OBJECTS:
            return True
        if any(id(each) not in self._notes for each in user_code.namespaces().values()):
            return True
        return any(note.is_outdated() for note in self._notes.values())

    @contextmanager
    def accepting_changes(self) -> Iterator[None]:
        """What this block changes does not count. An object that had changed before still does."""
        unchanged = [note for note in self._notes.values() if not note.is_outdated()]
        try:
            yield
        finally:
            self._renew(unchanged)

    def accept(self) -> None:
        """Take the present contents of all objects as unchanged."""
        self._renew(self._notes.values())
        self.add_new_modules()

    def _renew(self, notes: Iterable[_Note]) -> None:
        changed = [note.holder for note in notes if note.is_outdated()]
        for holder in changed:
            del self._notes[id(holder)]
        self._add(changed)

    def _add(self, values: Iterable[Any]) -> None:
        waiting = list(values)
        while waiting and len(self._notes) < _MOST_OBJECTS:
            value = waiting.pop()
            if type(value) in _SCALARS or id(value) in self._notes:
                continue
            if (note := _note_of(value)) is not None:
                self._notes[id(value)] = note
                waiting += note.parts


def _note_of(value: Any) -> _Note | None:
    """Returns None for an object in which the user's code keeps nothing."""
    cls = type(value)
    if cls is types.FunctionType:
        parts = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        parts += _entries_of(vars(value))
        if is_users_file(value.__code__.co_filename):
            parts.append(value.__globals__)
        return _Note(value, 0, parts)
    if cls is _CACHED_FUNCTION:
        return _Note(value, value.cache_info().misses, _entries_of(vars(value)))
    if cls is dict and "__name__" in value:
        return _Note(value, 0, _entries_of(value))
    if issubclass(cls, type):
        if not is_users_class(value):
            return None
        return _Note(value, 0, [cls, *value.__bases__, *_entries_of(vars(value))])
    if issubclass(cls, _COLLECTIONS):
        length = next(base for base in _COLLECTIONS if issubclass(cls, base)).__len__(value)
        return _Note(value, length, gc.get_referents(value) if length <= _MOST_ITEMS else [])
    if cls in _WRAPPERS:
        return _Note(value, 0, gc.get_referents(value))
    if cls.__name__ in _PLAIN_HOLDERS or is_users_class(cls):
        attributes = None
        # Python makes an object's dict on first use, which must not look like a change later.
        with suppress(Exception):
            attributes = value.__dict__
        return _Note(value, 0, [attributes, *gc.get_referents(value)])
    return None


def _entries_of(namespace: Mapping[str, Any]) -> list[Any]:
    """Returns the names and values, without those that Python itself adds as a program runs."""
    entries: list[Any] = []
    for name, value in list(namespace.items()):
        is_pythons = name in (
            "__builtins__",
            "__warningregistry__",
            "__slotnames__",
            "__annotations__",
            "__annotations_cache__",
        )
        if not is_pythons and not issubclass(type(value), types.ModuleType):
            entries += (name, value)
    return entries
