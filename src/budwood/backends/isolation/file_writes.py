"""Hearing of each file that a trial is about to write.

The functions that open files are wrapped. An audit hook would miss `torch.save`, which writes
natively, and would slow down every call of `id`.
"""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

from budwood.trial.state.import_hooks import with_module

OnWrite = Callable[[str, bool], None]
"""Takes a path, and whether the file loses its old content."""

_MODE_FOLLOWS = True
_ALWAYS_OVERWRITES = False
_WRITERS = {
    "builtins": [("open", 0, "file", _MODE_FOLLOWS)],
    "__main__": [("open", 0, "file", _MODE_FOLLOWS)],  # IPython gives a notebook its own `open`.
    "os": [("replace", 1, "dst", _ALWAYS_OVERWRITES), ("rename", 1, "dst", _ALWAYS_OVERWRITES)],
    "pathlib": [("Path.open", 0, "self", _MODE_FOLLOWS)],
    "zipfile": [("ZipFile.__init__", 1, "file", _MODE_FOLLOWS)],
    "torch.serialization": [("_open_zipfile_writer", 0, "name_or_buffer", _ALWAYS_OVERWRITES)],
    "safetensors.torch": [("serialize_file", 1, "filename", _ALWAYS_OVERWRITES)],
    "lightgbm.basic": [("Booster.save_model", 1, "filename", _ALWAYS_OVERWRITES)],
}
"""For each module: a function, the position and the name of its path, and how it writes."""


def watch(on_write: OnWrite) -> None:
    """Call `on_write` before each write of this process, also in modules yet to be imported."""
    for module_name in _WRITERS:
        with_module(module_name, functools.partial(_wrap_writers, module_name, on_write, set()))


def _wrap_writers(module_name: str, on_write: OnWrite, wrapped: set[str], module: Any) -> None:
    """`wrapped` holds the names that are done, as `bw.once` may repeat the action of an import."""
    for name, position, keyword, has_mode in _WRITERS[module_name]:
        class_name, _, function_name = name.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        original = getattr(owner, function_name, None)
        if callable(original) and name not in wrapped:
            wrapped.add(name)
            wrapper = _wrap(original, position, keyword, has_mode, on_write)
            setattr(owner, function_name, wrapper if class_name else _LikeBuiltin(wrapper))


def _wrap(original: Any, position: int, keyword: str, has_mode: bool, on_write: OnWrite) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        mode = "w"
        if has_mode:
            mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode", "r")
        if type(mode) is str and ("w" in mode or "a" in mode or "+" in mode):
            path = args[position] if len(args) > position else kwargs.get(keyword)
            if isinstance(path, str | bytes | os.PathLike) and "dst_dir_fd" not in kwargs:
                on_write(os.fsdecode(path), "w" in mode)
        return original(*args, **kwargs)

    return wrapper


class _LikeBuiltin:
    """A wrapper that does not become a method inside a class, and is pickled as what it wraps."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        functools.update_wrapper(self, wrapper.__wrapped__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._wrapper.__wrapped__,)  # The copy of a function is that function.
