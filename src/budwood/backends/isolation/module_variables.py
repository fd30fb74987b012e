"""Giving the user's modules, once imported anew, the variables that they have in the driver.

A *variable* is a global of a module, or an attribute of a class that the module defines.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Collection, Iterator
from functools import cache, reduce
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from budwood.backends.cluster import user_modules
from budwood.backends.isolation.script_names import globals_used
from budwood.backends.isolation.script_pickling import dumps_if_small
from budwood.backends.isolation.switch import refill
from budwood.identity.comparison import ValueDigest, digest_of
from budwood.identity.places import is_users_module
from budwood.wording import abridged

_LARGEST_VALUE_BYTES = 64 << 20
_MOST_BYTES_IN_ALL = 256 << 20
_MOST_NAMES_SHOWN = 5
_NEVER_CHANGED = (str, bytes, tuple, frozenset, type, FunctionType, ModuleType)
_MISSING = object()


class _Variable(NamedTuple):
    """A variable as the driver has it."""

    module: str
    path: tuple[str, ...]
    """The global's name, or the names of the class and of its attribute."""
    identity: int
    """Variables that hold the same object in the driver have the same identity."""
    digest: ValueDigest

    @property
    def holder(self) -> Any:
        """The module or the class that has the variable in this process."""
        return reduce(getattr, self.path[:-1], sys.modules[self.module])


class ModuleVariables:
    """The variables of the user's modules. This is made in the driver, and applied elsewhere."""

    def __init__(self, script: str, sent_ids: Collection[int], is_local: bool) -> None:
        """`sent_ids` are the ids of the objects in the job's pickle.

        Another host gets no further values, because its imports may rightly give other ones, such
        as its own device. There, a difference is only pointed out.
        """
        self._is_local = is_local
        self._variables: dict[str, list[_Variable]] = {}
        self._objects: dict[int, Any] = {}
        """The object that stands for each identity. At first, these are the job's objects."""
        self._pickles: dict[int, bytes | None] = {}
        digests: dict[int, ValueDigest] = {}
        bytes_left = _MOST_BYTES_IN_ALL
        for module, path, value in list(_all_variables(script)):
            identity = id(value)
            if identity not in digests:
                digests[identity] = digest_of(value)
                if identity in sent_ids and _can_change(value):
                    self._objects[identity] = value
                elif is_local:
                    pickled = dumps_if_small(value, min(bytes_left, _LARGEST_VALUE_BYTES), script)
                    self._pickles[identity] = pickled
                    bytes_left -= len(pickled or b"")
            variable = _Variable(module, path, identity, digests[identity])
            self._variables.setdefault(module, []).append(variable)

    def apply(self) -> list[str]:
        """Update the modules that have been imported since the last call. Returns any warnings."""
        differing: list[_Variable] = []
        # Loading a value may import further modules.
        while modules := [name for name in self._variables if name in sys.modules]:
            variables = [each for name in modules for each in self._variables.pop(name)]
            for variable in self._changed_among(variables):
                if not self._update(variable):
                    differing.append(variable)
        return [self._describe(differing)] if differing else []

    def _changed_among(self, variables: list[_Variable]) -> list[_Variable]:
        """Returns the variables that need the driver's value. The others keep their objects."""
        changed = []
        for variable in variables:
            value = _present_value(variable)
            known = self._objects.get(variable.identity, value)
            is_in_doubt = not variable.digest.is_whole and self._pickles.get(variable.identity)
            if value is _MISSING or is_in_doubt or digest_of(value) != variable.digest:
                if not _guards_set_up(variable, value):
                    changed.append(variable)
            elif _can_change(value) and known is not value:
                changed.append(variable)
            elif self._is_local:
                self._objects[variable.identity] = known
        return changed

    def _update(self, variable: _Variable) -> bool:
        """Returns False if the variable could not be given the driver's value."""
        old = _present_value(variable)
        try:
            if variable.identity in self._objects:
                new = self._objects[variable.identity]
                self._change_in_place(old, new)
            else:
                new = pickle.loads(self._pickles.pop(variable.identity, None) or b"")
                new = old if self._change_in_place(old, new) else new
                self._objects[variable.identity] = new
            setattr(variable.holder, variable.path[-1], new)
        except Exception:
            return False
        return True

    def _change_in_place(self, old: Any, new: Any) -> bool:
        """Make `old` equal to `new` if it can, for what else the import has given `old` to."""
        if any(old is taken for taken in self._objects.values()):
            return False
        return _fill(old, new)

    def _describe(self, variables: list[_Variable]) -> str:
        names = sorted(".".join((each.module, *each.path)) for each in variables)
        listed = abridged(names, _MOST_NAMES_SHOWN)
        cause = "each host imports your modules anew"
        if self._is_local:
            cause = (
                "the driver could not be forked, and a value that is over 64 MB or cannot be "
                "pickled is not sent"
            )
        return (
            f"trials do not see the driver's value of {listed}, but what an import gives: {cause}. "
            "If that matters, give the value in args=, or set it inside the function"
        )


def _all_variables(script: str) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Yield the module, the path and the value of each variable."""
    holds_packages = cache(user_modules.holds_installed_packages)
    modules = [name for name, module in sys.modules.copy().items() if is_users_module(module)]
    for module in sorted(modules):
        namespace = vars(sys.modules[module])
        if not str(namespace.get("__file__")).endswith(".py"):
            continue
        if namespace.get("__name__") != module or module in ("__main__", script):
            continue
        depth = module.count(".") + ("__path__" in namespace)
        folders = Path(namespace["__file__"]).absolute().parents
        if depth >= len(folders) or holds_packages(folders[depth]):
            continue
        for path, value in _variables_in(namespace, module, ()):
            yield module, path, value


def _variables_in(
    namespace: Any, module: str, outer: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in list(namespace.items()):
        if not str(name).isidentifier() or (name.startswith("_") and name.endswith("_")):
            continue
        path = (*outer, name)
        cls = type(value)
        if issubclass(cls, ModuleType) and sys.modules.get(f"{module}.{name}") is value:
            continue
        if _is_defined_as(value, module, path):
            if issubclass(cls, type):
                yield from _variables_in(vars(value), module, path)
        elif not outer or cls is FunctionType or not hasattr(cls, "__get__"):
            yield path, value


def _is_defined_as(value: Any, module: str, path: tuple[str, ...]) -> bool:
    """Returns whether the value is what a `def` or a `class` of this name in the module made."""
    try:
        return callable(value) and (value.__module__, value.__qualname__) == (
            module,
            ".".join(path),
        )
    except Exception:
        return False


def _present_value(variable: _Variable) -> Any:
    try:
        return vars(variable.holder).get(variable.path[-1], _MISSING)
    except AttributeError:
        return _MISSING


def _can_change(value: Any) -> bool:
    """A bare `object()` is a marker, which its module must go on recognizing."""
    cls = type(value)
    return cls not in (object, int, float) and not issubclass(cls, _NEVER_CHANGED)


def _guards_set_up(variable: _Variable, value: Any) -> bool:
    """Returns whether this is a flag as in `if not done: ...; done = True`.

    What such a flag stands for has not been done in this process.
    """
    if value is not False or len(variable.path) > 1:
        return False
    return any(
        variable.path[0] in globals_used(function.__code__, "LOAD_GLOBAL")
        and variable.path[0] in globals_used(function.__code__, "STORE_GLOBAL")
        for function in vars(variable.holder).values()
        if type(function) is FunctionType and function.__module__ == variable.module
    )


def _fill(old: Any, new: Any) -> bool:
    """Give `old` the content of `new`, and keep its equal parts. Returns False if it cannot."""
    cls = type(old)
    if cls is not type(new):
        return False
    if cls is dict:
        refill(old, {key: _kept_if_equal(old.get(key, _MISSING), new[key]) for key in new})
    elif cls is list:
        old[:] = new
    elif cls is set:
        old.clear()
        old.update(new)
    elif _is_plain_object(old):
        _fill(vars(old), vars(new))
    else:
        return False
    return True


def _kept_if_equal(old: Any, new: Any) -> Any:
    digest = digest_of(new)
    return old if old is not _MISSING and digest.is_whole and digest_of(old) == digest else new


def _is_plain_object(value: Any) -> bool:
    """Returns whether all of the object's state is in its `__dict__`, and is meant to change."""
    cls: Any = type(value)
    return (
        hasattr(value, "__dict__")
        and cls.__new__ is object.__new__
        and cls.__reduce_ex__ is object.__reduce_ex__
        and cls.__reduce__ is object.__reduce__
        and cls.__setattr__ is object.__setattr__
        and not hasattr(cls, "__setstate__")
        and not getattr(cls, "__slots__", ())
    )
