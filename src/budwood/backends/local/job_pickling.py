"""Pickling the job for the workers, and naming the value at fault if the job cannot be pickled."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from budwood.backends.isolation.script_pickling import ScriptPickler, empty_main_module, is_array
from budwood.trial.job import Job
from budwood.trial.state import functions, walk

if TYPE_CHECKING:
    from budwood.backends.isolation.script_effects import ScriptEffects

_SLOW_IMPORTS = ("numpy", "scipy", "pandas", "sklearn", "torch")
_RUNTIME_PACKAGES = ("budwood", "cloudpickle")


class _NullFile:
    """A file that discards whatever is written to it."""

    def write(self, data: Any) -> None:
        pass


class _DryRunPickler(ScriptPickler):
    """Finds out whether a value can be pickled, and which packages the value is likely to use."""

    def __init__(self) -> None:
        super().__init__(_NullFile())
        self.packages: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        self.packages.update(str(name).partition(".")[0] for name in _modules_used_by(value))
        if is_array(value) and str(value.dtype) != "object":
            # An array of numbers can always be pickled, and may be too large to copy for nothing.
            return tuple, ()
        return super().reducer_override(value)


def pack(job: Job, file: IO[bytes], *, is_local: bool) -> None:
    """Write the job to the file, with what else a fork of this process would have.

    `is_local` says that the job is loaded only on this host.
    """
    # A run that forks is spared these imports.
    from budwood.backends.isolation.script_effects import ScriptEffects
    from budwood.backends.isolation.script_names import ScriptNames

    function = getattr(job.fn, "func", job.fn)
    module = sys.modules.get(getattr(function, "__module__", ""))
    script = "__main__"
    with ExitStack() as cleanup:
        # A worker could not import a module that was loaded from a path, so its code is sent.
        if module is not None and _cannot_be_imported(module.__name__):
            cloudpickle.register_pickle_by_value(module)
            cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
            if module.__name__.isidentifier() and sys.modules.get(module.__name__) is module:
                script = module.__name__
        pickler = ScriptPickler(file, script)
        pickler.dump(job)
        sent_ids = pickler.memo.copy().keys()
        names = ScriptNames(script, sent_ids, pickler.script_code)
        effects = ScriptEffects(script, sent_ids, is_local)
        # This pickle refers to the objects of the first, as one pickler writes both.
        pickler.dump((names, effects))
        file.flush()


def unpack(file: Any) -> tuple[Job, ScriptEffects]:
    """Load what `pack` wrote, in a new interpreter. The caller applies the effects."""
    empty_main_module()
    unpickler = pickle.Unpickler(file)
    job = unpickler.load()
    names, effects = unpickler.load()
    names.install()
    return job, effects


def _cannot_be_imported(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package == "__main__":
        return False  # cloudpickle sends the code of the main script in any case.
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return not any(finder.find_spec(package, None) for finder in finders)


def rehearse(job: Job) -> list[str]:
    """Raise if the job cannot be pickled. Returns the modules for the fork server to import."""
    pickler = _DryRunPickler()
    try:
        pickler.dump(job)
    except Exception as error:
        culprit = _find_unpicklable(job)
        raise TypeError(
            f"{culprit.path[-1]} is a {type(culprit.value).__name__}, which cannot be sent to a "
            f'worker process ({error}). Create it inside the function, or use backend="inline"'
        ) from None
    modules = [name for name in _SLOW_IMPORTS if name in pickler.packages]
    if "torch" in modules:
        # The first optimizer would import this in every worker, which takes seconds.
        modules.append("torch._dynamo")
    return [*modules, *job.strategy.preloaded_modules]


def _modules_used_by(value: Any) -> Iterator[str]:
    """Yield the names of the modules that the value is likely to use, and some other names."""
    yield type(value).__module__
    if isinstance(value, types.ModuleType | type):
        yield from _modules_defining(value)
    elif isinstance(value, types.FunctionType):
        if str(value.__module__).startswith(_RUNTIME_PACKAGES):
            return
        global_values = dict(functions.global_variables(value))
        for name in functions.names_in(value.__code__):
            used = global_values.get(name)
            if isinstance(used, types.ModuleType | type | types.FunctionType):
                yield from _modules_defining(used)
            else:
                yield name  # The function may import a module of this name when it runs.


def _modules_defining(value: types.ModuleType | type | types.FunctionType) -> list[str]:
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return [base.__module__ for base in value.__mro__]
    return [value.__module__]


def _find_unpicklable(job: Job) -> walk.Node:
    """Returns the innermost value that cannot be pickled. The last key of its path describes it."""
    tried: set[int] = set()

    def first_unpicklable(parts: walk.Parts) -> walk.Parts:
        for description, part in parts:
            if id(part) not in tried:
                tried.add(id(part))
                if not _can_be_pickled(part):
                    return [(description, part)]
        return []

    roots = {"the function": job.fn, "wrap": job.wrap}
    roots |= {f"args[{name!r}]": value for name, value in job.args.items()}
    roots |= {f"the space's value {name}": value for name, value in job.objects.items()}
    outermost = first_unpicklable(roots.items())
    chain = list(walk.walk(outermost, lambda node: first_unpicklable(_described_parts(node))))
    return chain[-1] if chain else walk.Node(("the function",), job.fn)


def _can_be_pickled(value: Any) -> bool:
    try:
        _DryRunPickler().dump(value)
    except Exception:
        return False
    return True


def _described_parts(node: walk.Node) -> Iterator[tuple[str, Any]]:
    """Yield each value that is pickled with the node's value, after a description for the user."""
    value = node.value
    description = node.path[-1]
    if isinstance(value, types.FunctionType):
        for name, part in functions.closure_variables(value) + functions.global_variables(value):
            yield f"the variable {name!r} that {value.__name__} uses", part
        for name, part in functions.defaults(value):
            yield f"the default of {value.__name__}'s argument {name!r}", part
    elif isinstance(value, functools.partial):
        yield description, value.func
        for key, part in (*walk.items(value.args), *walk.items(value.keywords)):
            yield f"the partial's argument {key!r}", part
    elif isinstance(value, types.MethodType):
        yield description, value.__self__
        yield description, value.__func__
    elif isinstance(value, dict | list | tuple):
        for key, part in walk.items(value):
            yield f"item {key!r} of {description}", part
    elif not isinstance(value, io.IOBase):
        for name, part in list(walk.attributes(value)):
            if not isinstance(part, types.GetSetDescriptorType):
                yield f"the attribute {name!r} of {description}", part
        yield description, type(value)
