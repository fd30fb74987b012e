"""Pickling the functions and classes of the script for a process that has not run the script.

There they are put into a module of the script's name, where the standard `pickle` finds them.
"""

from __future__ import annotations

import io
import marshal
import pickle
import sys
import warnings
from collections.abc import Collection
from types import CodeType, FunctionType, ModuleType
from typing import Any

from budwood.checkpoints.code_pickler import CodePickler

_ARRAY_CLASSES = (("torch", "Tensor"), ("numpy", "ndarray"))


class ScriptPickler(CodePickler):
    """Pickles as cloudpickle does, but refuses open files and keeps the file names of code."""

    def __init__(self, file: Any, script: str = "__main__", known: Collection[str] = ()) -> None:
        """`script` names a module that cannot be imported. The receiver has its `known` globals."""
        super().__init__(file, protocol=5)
        self._namespace = vars(sys.modules[script])
        self._known = known
        self.script_code: list[CodeType] = []
        """The code of the script's functions that have been pickled."""
        for name in {script, "__main__"}:
            self.globals_ref[id(vars(sys.modules[name]))] = _NamespaceOf(name)

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle would quietly turn a file that is open for reading into a copy of its text.
        if type(value) is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            raise TypeError("an open file cannot be shared between processes")
        # cloudpickle would drop the name of the code's file, which tracebacks need.
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        is_scripts = type(value) is FunctionType and value.__globals__ is self._namespace
        if is_scripts and reduced is not NotImplemented:
            self.script_code.append(value.__code__)
            _, slots = reduced[2]
            for name in slots["__globals__"].keys() & self._known:
                del slots["__globals__"][name]
        return reduced


class _NamespaceOf:
    """Stands for the globals of a module, in place of the loose dict that cloudpickle makes."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __reduce__(self) -> tuple[Any, ...]:
        return namespace_of, (self._module_name,)


def namespace_of(module_name: str) -> dict[str, Any]:
    """Returns the globals of the module, which is made if this process lacks it."""
    return vars(sys.modules.setdefault(module_name, ModuleType(module_name)))


def empty_main_module() -> None:
    """Remove the names of the command that has started this interpreter."""
    namespace = namespace_of("__main__")
    for name in [name for name in namespace if not name.startswith("__")]:
        del namespace[name]


def load_into(namespace: dict[str, Any], name: str, pickled: bytes) -> Any:
    """Load one global of the script. The globals that are there already keep their values."""
    existing = dict(namespace)
    try:
        namespace[name] = pickle.loads(pickled)
    finally:
        namespace.update(existing)
    return namespace[name]


def is_array(value: Any) -> bool:
    cls = type(value)
    return (cls.__module__, cls.__name__) in _ARRAY_CLASSES


class _LimitedFile(io.BytesIO):
    """A file that raises once it would hold more than `most_bytes`."""

    most_bytes = 0

    def require_room(self, size: int) -> None:
        if self.tell() + size > self.most_bytes:
            raise OverflowError("the value is too large")

    def write(self, data: Any, /) -> int:
        self.require_room(memoryview(data).nbytes)
        return super().write(data)


class _LimitedPickler(ScriptPickler):
    """Gives up on a large tensor before torch has copied it."""

    file: _LimitedFile

    def reducer_override(self, value: Any) -> Any:
        if is_array(value) and not getattr(value, "is_sparse", False):
            self.file.require_room(value.nbytes)
        return super().reducer_override(value)


def dumps_if_small(
    value: Any, most_bytes: int, script: str = "__main__", known: Collection[str] = ()
) -> bytes | None:
    """Returns None for a value that cannot be pickled, or not in `most_bytes`."""
    file = _LimitedFile()
    file.most_bytes = most_bytes
    pickler = _LimitedPickler(file, script, known)
    pickler.file = file
    try:
        # Python 3.12 and 3.13 warn of `itertools`, in a value that the job may never use.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pickler.dump(value)
    except Exception:
        return None
    return file.getvalue()
