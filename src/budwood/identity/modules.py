"""The code of the user's modules, read from their files with no import."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name

from budwood.identity.bytecode import summarize
from budwood.identity.places import is_installed, may_name_users_module


def source_digests(names: Iterable[str], package: str | None) -> list[str]:
    """Returns a digest for each of the user's modules among these, and among all that they import.

    The result does not depend on which of the modules this process has imported so far.
    """
    digests = []
    seen: set[str] = set()
    waiting = _absolute(names, package)
    while waiting:
        name = waiting.pop()
        spec = None if name in seen else _find_users_module(name)
        seen.add(name)
        if spec is None or not str(spec.origin).endswith(".py"):
            continue
        try:
            with open(str(spec.origin), "rb") as file, warnings.catch_warnings(action="ignore"):
                summary = summarize(compile(file.read(), name, "exec", dont_inherit=True))
        except (OSError, SyntaxError, ValueError):
            continue  # The trial that imports the module will show the error.
        digests.append(summary.digest)
        waiting += _absolute(summary.imports, spec.parent)
    return digests


def _absolute(names: Iterable[str], package: str | None) -> list[str]:
    absolute_names = []
    for name in names:
        try:
            absolute_names.append(resolve_name(name, package))
        except ImportError:
            continue
    return absolute_names


def _find_users_module(name: str) -> ModuleSpec | None:
    parent_name, _, last_name = name.rpartition(".")
    folders = sys.path
    if parent_name:
        parent = _find_users_module(parent_name)
        if parent is None or parent.submodule_search_locations is None:
            return None
        folders = list(parent.submodule_search_locations)
    elif not may_name_users_module(name):
        return None
    # Under its full name, a package with no `__init__.py` would need its parent to be imported.
    spec = PathFinder.find_spec(last_name, folders)
    if spec is None or is_installed(str(spec.origin)):
        return None
    spec.name = name
    return spec
