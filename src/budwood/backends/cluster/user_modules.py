"""Bringing the user's own modules to other hosts. Installed packages must be there already.

A *root* is a folder from which top-level modules are imported, such as an entry of `sys.path`.
"""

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

_CODE_SUFFIXES = (".py", *EXTENSION_SUFFIXES)
_MAX_DEPTH = 20
_MAX_ENTRIES_READ = 2000
"""A folder that is no package may be a data set of a million files, so only some are looked at."""
_SHALLOW_DEPTH = 3
_SMALL_FOLDER_ENTRIES = 50


def collect(destination: Path) -> list[str]:
    """Copy the user's modules into numbered folders, one for each root. Returns those roots."""
    imported = set(_imported_modules())
    roots: list[str] = []
    for root, names in _names_by_root(imported).items():
        files = _files_to_send(root, names, imported)
        if not files:
            continue
        for file in files:
            if os.access(file, os.R_OK):
                copy = destination / str(len(roots)) / file.relative_to(root)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        roots.append(str(root))
    return roots


def search_path(copies: Path, roots: list[str]) -> list[str]:
    """Returns the entries for a host's `sys.path`, given the results of `collect`.

    If the host has the very same files at a root, it uses those, and so finds the data beside them.
    """
    entries = []
    for number, root in enumerate(roots):
        copy = copies / str(number)
        names = [str(file.relative_to(copy)) for file in copy.rglob("*.py")]
        identical, _, _ = filecmp.cmpfiles(copy, root, names, shallow=False)
        entries.append(root if len(identical) == len(names) else str(copy))
    return entries


def _imported_modules() -> Iterator[Path]:
    """Yield the file or folder of each top-level module that has been imported."""
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute would import it.
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if "." in name or spec is None or spec.name != name:
            continue
        if spec.submodule_search_locations:
            for folder in spec.submodule_search_locations:
                yield Path(folder).absolute()
        elif spec.has_location:
            yield Path(spec.origin).absolute()


def _names_by_root(imported: set[Path]) -> dict[Path, set[str]]:
    """Returns the names of the files and folders to look into, for each of the user's roots."""
    holds_packages = cache(holds_installed_packages)
    names: dict[Path, set[str]] = {}
    for entry in sys.path:
        if isinstance(entry, str):
            root = Path(entry).absolute()
            if not holds_packages(root):
                names[root] = {child.name for child in _list(root)}
    # The root of a package that is installed as editable need not be on `sys.path`.
    for module in imported:
        if not holds_packages(module.parent):
            names.setdefault(module.parent, set()).add(module.name)
    return names


def holds_installed_packages(root: Path) -> bool:
    """Returns whether the modules at this root are a library's, rather than the user's."""
    if any(root.is_relative_to(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")):
        return True
    if "site-packages" in root.parts or "dist-packages" in root.parts:
        return True
    script_folder = Path(sys.path[0]).absolute()
    if root in (Path.cwd(), script_folder):
        return False
    return any(entry.name.endswith(".dist-info") for entry in _list(root))


def _files_to_send(root: Path, names: set[str], imported: set[Path]) -> list[Path]:
    files = []
    for name in names - {"budwood"}:
        path = root / name
        code_files = list(_code_files(path, is_imported=path in imported))
        # Compiled files are never sent, and the rest of a package is of no use without them.
        if all(file.suffix == ".py" for file in code_files):
            files += code_files
    return files


def _code_files(path: Path, is_imported: bool = False, depth: int = 0) -> Iterator[Path]:
    """Yield the Python files and compiled modules at or under `path`.

    A large or deep folder with no Python file directly in it is taken for data, and is skipped.
    """
    if path.name.endswith(_CODE_SUFFIXES) and path.is_file():
        yield path
        return
    can_be_imported = path.name.isidentifier() and path.name != "__pycache__"
    if not can_be_imported or depth >= _MAX_DEPTH:
        return
    is_virtual_environment = (path / "pyvenv.cfg").exists()
    if is_virtual_environment:
        return
    is_package = (path / "__init__.py").exists()
    entries = _list(path, None if is_package else _MAX_ENTRIES_READ)
    is_small_and_shallow = depth < _SHALLOW_DEPTH and len(entries) <= _SMALL_FOLDER_ENTRIES
    has_python_file = any(entry.name.endswith(".py") for entry in entries)
    if is_imported or is_small_and_shallow or has_python_file:
        for entry in entries:
            if entry.name.endswith(_CODE_SUFFIXES) or entry.is_dir():
                yield from _code_files(Path(entry), depth=depth + 1)


def _list(folder: Path, max_entries: int | None = None) -> list[os.DirEntry[str]]:
    """Returns the entries of a folder, or nothing if the path cannot be read as a folder."""
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, max_entries))
    except OSError:
        return []
