"""Bringing the user's own modules to other hosts. Installed packages must be there already."""

from __future__ import annotations

import filecmp
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import islice
from pathlib import Path

_LOOKED_AT = 2000
"""Entries of a folder that is no package. It may be a data set of a million files."""
_SHALLOW, _SMALL = 3, 50


def _entries(folder: Path, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, most))
    except OSError:
        return []


def _holds_installed_packages(folder: Path) -> bool:
    if any(folder.is_relative_to(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")):
        return True
    is_a_site = not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
    if is_a_site or folder in (Path.cwd(), Path(sys.path[0]).absolute()):
        return is_a_site
    return any(entry.name.endswith(".dist-info") for entry in _entries(folder))


def _imported() -> Iterator[tuple[Path, str]]:
    """The folder and name of each top-level module. Editable ones are not all on `sys.path`."""
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if "." not in name and spec is not None and spec.name == name:
            places = spec.submodule_search_locations or [spec.origin] * spec.has_location
            yield from ((Path(place).absolute().parent, Path(place).name) for place in places)


def _code(path: Path, is_wanted: bool, depth: int = 0) -> Iterator[Path]:
    """Its Python files. A large or deep folder with none directly in it is taken for data."""
    if path.name.endswith((".py", *EXTENSION_SUFFIXES)) and path.is_file():
        yield path
    elif path.name.isidentifier() and path.name != "__pycache__" and depth < 20:
        if (path / "pyvenv.cfg").exists():
            return
        is_package = (path / "__init__.py").exists()
        entries = _entries(path, None if is_package else _LOOKED_AT)
        is_wanted |= depth < _SHALLOW and len(entries) <= _SMALL
        if is_wanted or any(entry.name.endswith(".py") for entry in entries):
            for entry in entries:
                if entry.name.endswith((".py", *EXTENSION_SUFFIXES)) or entry.is_dir():
                    yield from _code(Path(entry), False, depth + 1)


def collect(into: Path) -> list[str]:
    """Copy the modules into numbered folders. Returns the folder that each was copied from."""
    is_installed, imported = cache(_holds_installed_packages), set(_imported())
    roots = (Path(entry).absolute() for entry in sys.path if isinstance(entry, str))
    names = {root: [e.name for e in _entries(root)] for root in roots if not is_installed(root)}
    for root, name in imported:
        if not is_installed(root) and name not in names.setdefault(root, []):
            names[root].append(name)
    sources: list[str] = []
    for root, own in names.items():
        files: list[Path] = []
        for name in set(own) - {"budwood"}:
            code = list(_code(root / name, (root, name) in imported))
            # What is compiled in part would be of no use without that part.
            files += code if all(file.suffix == ".py" for file in code) else []
        for file in filter(lambda file: os.access(file, os.R_OK), files):
            copy = into / str(len(sources)) / file.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        sources += [str(root)] * bool(files)
    return sources


def search_path(copies: Path, sources: list[str]) -> list[str]:
    """Where this host has the very same files, it uses those, and so finds the data beside them."""

    def choose(copy: Path, source: str) -> str:
        names = [str(file.relative_to(copy)) for file in copy.rglob("*.py")]
        same = filecmp.cmpfiles(copy, source, names, shallow=False)[0]
        return source if len(same) == len(names) else str(copy)

    return [choose(copies / str(number), source) for number, source in enumerate(sources)]
