"""The code of the user's modules, read from their files with no import."""

from __future__ import annotations

import sys
import warnings
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name

from budwood.identity.bytecode import summarize
from budwood.identity.places import is_installed, may_name_users_module

_MOST_SOURCE_BYTES = 1 << 20


def source_digests(names: Iterable[str], package: str | None) -> list[str]:
    """Returns a digest for each of the user's modules among these, and among all that they import.

    The result does not depend on which of the modules this process has imported so far. It covers
    the nearest modules first, and only so many, since a large library may be installed as editable.
    """
    digests = []
    source_bytes = 0
    seen: set[str] = set()
    waiting = deque(sorted(_absolute(names, package)))
    while waiting and source_bytes < _MOST_SOURCE_BYTES:
        name = waiting.popleft()
        spec = None if name in seen else _find_users_module(name)
        seen.add(name)
        if spec is None or not str(spec.origin).endswith(".py"):
            continue
        try:
            with open(str(spec.origin), "rb") as file:
                source = file.read()
            digest, imports = _read_source(source, name)
        except (OSError, SyntaxError, ValueError):
            continue  # The trial that imports the module will show the error.
        source_bytes += len(source)
        digests.append(digest)
        waiting += sorted(_absolute(imports, spec.parent))
    return digests


@lru_cache(maxsize=512)
def _read_source(source: bytes, name: str) -> tuple[str, Iterable[str]]:
    """Returns the digest of a module's code, and the modules that it imports."""
    with warnings.catch_warnings(action="ignore"):
        summary = summarize(compile(source, name, "exec", dont_inherit=True))
    return summary.digest, summary.imports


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
