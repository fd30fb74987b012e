"""Getting the user's function to the workers, and explaining when it cannot go."""

from __future__ import annotations

import functools
import io
import marshal
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import cloudpickle

from budwood.strategies.settings import ParameterServer
from budwood.trial.job import Job

_HEAVY = ("numpy", "scipy", "pandas", "sklearn", "torch")
_BULK = (("torch", "Tensor"), ("numpy", "ndarray"))
_OURS = ("budwood", "cloudpickle")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, *, rehearsal: bool) -> None:
        super().__init__(file, protocol=5)
        self._rehearsal = rehearsal
        self.libraries: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        # cloudpickle would quietly turn a file that is open for reading into a copy of its text.
        if kind is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            raise TypeError("an open file cannot be shared between processes")
        if kind is types.CodeType:  # cloudpickle would drop its file, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if self._rehearsal:
            self.libraries.update(_mentioned(value))
            if (kind.__module__, kind.__name__) in _BULK and str(value.dtype) != "object":
                return tuple, ()  # Known to work, and too large to copy for nothing.
        return super().reducer_override(value)


def code_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_names(constant)


def _mentioned(value: Any) -> Iterator[str]:
    """The top-level packages that `value` is likely to use."""
    names = [type(value).__module__]
    if isinstance(value, types.ModuleType):
        names.append(value.__name__)
    elif isinstance(value, type):
        names += [base.__module__ for base in value.__mro__]
    elif isinstance(value, types.FunctionType) and not str(value.__module__).startswith(_OURS):
        for name in code_names(value.__code__):
            used = value.__globals__.get(name)
            if isinstance(used, types.ModuleType):
                names.append(used.__name__)
            elif isinstance(used, type | types.FunctionType):
                names += [used.__module__, *(b.__module__ for b in getattr(used, "__mro__", ()))]
            else:
                names.append(name)
    return (str(name).partition(".")[0] for name in names)


class _Sink:
    def write(self, data: Any) -> None:
        pass


def rehearse(job: Job) -> list[str]:
    """Make sure that the job can be sent. Returns the modules worth importing in the template."""
    pickler = _Pickler(_Sink(), rehearsal=True)
    try:
        pickler.dump(job)
    except Exception as error:
        roots = {"the function": job.fn, "wrap": job.wrap}
        roots |= {f"args[{name!r}]": value for name, value in job.args.items()}
        roots |= {f"the space's value {name}": value for name, value in job.objects.items()}
        where, culprit = _find_culprit(list(roots.items()), "the function", job.fn, set())
        raise TypeError(
            f"{where} is a {type(culprit).__name__}, which cannot be sent to a worker process "
            f'({error}). Create it inside the function, or use backend="inline"'
        ) from None
    if isinstance(job.strategy, ParameterServer):
        return [
            *(n for n in _HEAVY if n in pickler.libraries),
            "torch._dynamo",
            "budwood.strategies.parameter_server",
        ]
    modules = [name for name in _HEAVY if name in pickler.libraries]
    # The first optimizer would import this in every worker, which takes seconds.
    return [*modules, "torch._dynamo"] if "torch" in modules else modules


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        code, owner = value.__code__, value.__name__
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has not been assigned yet.
                yield f"the variable {variable!r} that {owner} uses", cell.cell_contents
        for variable in code_names(code):
            yield f"the variable {variable!r} that {owner} uses", value.__globals__.get(variable)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(value.__defaults__ or ()), strict=False))
        for variable, default in (defaults | (value.__kwdefaults__ or {})).items():
            yield f"the default of {owner}'s argument {variable!r}", default
    elif isinstance(value, functools.partial):
        yield name, value.func
        for key, item in (*enumerate(value.args), *value.keywords.items()):
            yield f"the partial's argument {key!r}", item
    elif isinstance(value, types.MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield f"item {key!r} of {name}", item
    elif not isinstance(value, io.IOBase):
        for key, item in getattr(value, "__dict__", {}).items():
            if not isinstance(item, types.GetSetDescriptorType):
                yield f"the attribute {key!r} of {name}", item
        yield name, type(value)


def _find_culprit(
    parts: list[tuple[str, Any]], name: str, value: Any, seen: set[int]
) -> tuple[str, Any]:
    """The innermost part that cannot be pickled."""
    for part_name, part in parts:
        if id(part) not in seen:
            seen.add(id(part))
            try:
                _Pickler(_Sink(), rehearsal=True).dump(part)
            except Exception:
                return _find_culprit(list(_parts(part_name, part)), part_name, part, seen)
    return name, value


def _cannot_be_imported(name: str) -> bool:
    top = name.partition(".")[0]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return top != "__main__" and not any(finder.find_spec(top, None) for finder in finders)


def pack(job: Job, file: IO[bytes]) -> None:
    """A function whose module was loaded from a path, and has no importable name, goes whole."""
    module = sys.modules.get(getattr(getattr(job.fn, "func", job.fn), "__module__", ""))
    whole = module is not None and _cannot_be_imported(module.__name__)
    if whole:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file, rehearsal=False).dump(job)
        file.flush()
    finally:
        if whole:
            cloudpickle.unregister_pickle_by_value(module)
