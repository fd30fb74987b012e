"""Telling what an object consists of: which facets it has, and what kind of content.

To teach Budwood about the objects of another library, add them to a list at the top of this file.
"""

from __future__ import annotations

import enum
import io
import numbers
import random
import struct
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

from budwood.identity.places import BUDWOOD_FOLDER, is_users_class, is_users_file
from budwood.trial.found import contents, facets, memory
from budwood.trial.found.contents import Content
from budwood.trial.found.facets import Facet
from budwood.trial.state import kinds

SCALARS = frozenset({types.NoneType, bool, int, float, complex, str, bytes})
_IMMUTABLE_BASES = (
    *(str, bytes, numbers.Number, range, slice, frozenset, enum.Enum, PurePath, weakref.ref),
    *(types.CodeType, types.EllipsisType, types.GenericAlias, types.UnionType, property),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType),
    types.GetSetDescriptorType,
)

# An entry in these lists is the start of the module and name of a class, or of one of its bases.
_IMMUTABLE = (
    *("datetime.", "re.Pattern", "typing.TypeVar", "uuid.", "numpy.dtype", "numpy.ufunc"),
    *("numpy.bool", "numpy.datetime64", "numpy._ArrayFunctionDispatcher", "torch.Size"),
    *("torch.device", "torch.dtype", "torch.layout", "torch.memory_format"),
)
_OUTPUT = (
    *("_csv.writer", "csv.DictWriter", "logging.", "loguru.", "rich.", "progressbar."),
    *("torch.utils.tensorboard.", "tensorboard.", "tensorboardX.", "wandb.", "mlflow."),
    *("comet_ml.", "neptune.", "clearml.", "aim.", "matplotlib.", "IPython.", "ipywidgets."),
    *("torch.profiler.", "cProfile.", "codecs.StreamWriter"),
)
_MACHINERY = (
    *("_thread.", "threading.", "concurrent.", "asyncio.", "socket."),
    *("multiprocessing.pool.", "multiprocessing.synchronize.", "joblib.", "tempfile.", "os._Env"),
    *("_contextvars.", "functools._lru_cache", "weakref.finalize", "weakref.Proxy"),
    *("weakref.CallableProxy",),
    *("argparse.ArgumentParser", "unittest.mock.", "_pytest.", "requests.", "httpx.", "botocore."),
    *("builtins.traceback", "builtins.frame", "builtins.PyCapsule", "builtins.BaseException"),
    *("torch._C._distributed_c10d.", "torch.distributed.distributed_c10d.", "torch._ops."),
    *("torch.distributed.device_mesh.", "torch.cuda.streams.", "torch.Stream", "torch.Event"),
    "torch.mps.event.",
    *("torch._dynamo.eval_frame._TorchDynamoContext", "torch._TorchCompile", "torch._inductor."),
    *("torch.jit.ScriptFunction", "torch.ScriptMethod", "mpi4py."),
    *("torch.autograd.graph.", "numba."),
    *("torch.distributed.fsdp._fully_shard._fsdp_", "torch.distributed._composable.contract."),
)
_READ_ONLY_DATA = (
    *("mmap.", "h5py.", "zarr.", "pyarrow.", "sqlite3.", "lmdb."),
    *("datasets.arrow_dataset.", "tokenizers.", "sentencepiece.", "tiktoken.", "PIL."),
    *("numpy.lib.npyio.NpzFile", "numpy.lib._npyio_impl.NpzFile", "zipfile.", "tarfile."),
    *("lightgbm.basic.Dataset", "xgboost.core.DMatrix", "catboost.core.Pool"),
)
_OWN_PICKLE = ("pandas.", "polars.")
"""These fill caches as they are read, so their attributes would show changes that are none."""
_LOSSY_PICKLE = ("lightgbm.basic.Booster",)
_BUDWOOD_WITH_STATE = ("budwood.torch.embedding.Embedding",)
_DEFERRED_LOSS = "budwood.torch.deferred_loss.DeferredLoss"
_MACHINERY_BUT_NOT_SUBCLASSES = ("budwood.", "contextlib.")

_CONTAINERS = (
    (dict, (facets.ITEMS, facets.KEYS)),
    (list, (facets.LIST,)),
    (tuple, (facets.TUPLE,)),
    (deque, (facets.DEQUE,)),
    (set, (facets.MEMBERS,)),
)
_POINTER_BYTES = struct.calcsize("P")


class Layout(NamedTuple):
    """What an object consists of. An object with neither facets nor content is left alone."""

    facets: tuple[Facet, ...] = ()
    content: Content | None = None
    is_left_alone: bool = False
    """The object only writes output or runs work, so a variable that holds it is not state."""


LEFT_ALONE = Layout(is_left_alone=True)
_Rule = Layout | Callable[[Any], Layout | None] | None
"""The layout of all objects of a class, or a function that gives the layout of one of them."""


class Layouts:
    """Gives the layout of any object. It remembers classes, and so must not outlive a trial."""

    def __init__(self) -> None:
        self._rules: dict[type, _Rule] = dict.fromkeys(SCALARS)

    def of(self, value: Any) -> Layout | None:
        """Returns None for a value that cannot change and holds nothing that can."""
        cls = type(value)
        if cls not in self._rules:
            self._rules[cls] = _rule_for(cls)
        rule = self._rules[cls]
        return rule(value) if callable(rule) else rule

    def is_left_alone(self, value: Any) -> bool:
        layout = self.of(value)
        return layout is not None and layout.is_left_alone


def _rule_for(cls: type) -> _Rule:
    names = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]

    def is_among(*prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in names)

    if cls in _RULES_OF_BUILTINS:
        return _RULES_OF_BUILTINS[cls]
    if issubclass(cls, type):
        return _layout_of_class
    if issubclass(cls, types.ModuleType):
        return None
    if issubclass(cls, _IMMUTABLE_BASES) or is_among(*_IMMUTABLE):
        return None
    if is_among("tqdm."):
        return _layout_of_progress_bar
    if is_among(*_BUDWOOD_WITH_STATE):
        return Layout(content=contents.MUST_BE_NAMED)
    if is_among(_DEFERRED_LOSS):
        return _layout_of_deferred_loss
    if is_among("multiprocessing.process.BaseProcess"):
        return Layout(content=contents.PROCESS)
    if is_among("threading.Event"):
        return Layout((facets.ATTRIBUTES,))
    if is_among(*_OUTPUT, *_MACHINERY) or issubclass(cls, random.SystemRandom):
        return LEFT_ALONE
    if is_among(*_READ_ONLY_DATA) and not issubclass(cls, io.IOBase):
        is_a_cursor = hasattr(cls, "__next__") or hasattr(cls, "read_next_batch")
        return Layout(content=contents.NATIVE if is_a_cursor else None)
    if names[0].startswith(_MACHINERY_BUT_NOT_SUBCLASSES):
        return LEFT_ALONE
    if issubclass(cls, io.IOBase) and not issubclass(cls, io.StringIO | io.BytesIO):
        return _layout_of_file
    if is_among(*_LOSSY_PICKLE):
        return Layout(content=contents.LOSSY)
    if cls.__name__ == "DTensor" and is_among("torch.Tensor"):
        return Layout((facets.TENSOR,), contents.SHARDED)
    if is_among("torch.Tensor"):
        return _layout_of_tensor
    if is_among("numpy.memmap"):
        return _layout_of_memory_map
    if names[0] == "numpy.ndarray":
        return _layout_of_array
    if is_among("torch.jit._script.RecursiveScriptModule", "torch.jit._trace.TracedModule"):
        return Layout((facets.SCRIPT_MODULE,))
    if issubclass(cls, random.Random):
        return Layout(content=contents.PYTHON_RNG)
    if is_among("numpy.random.mtrand.RandomState", "torch._C.Generator"):
        return Layout(content=contents.RNG_WITH_GET_STATE)
    if is_among("numpy.random._generator.Generator"):
        return Layout((facets.BIT_GENERATOR,))
    if is_among("numpy.random.bit_generator.BitGenerator"):
        return Layout((facets.BIT_GENERATOR,), contents.BIT_GENERATOR)
    if names[0].startswith(_OWN_PICKLE):
        return Layout(content=contents.NATIVE)
    return _rule_for_ordinary(cls, can_change_class=is_among("torch.nn.modules.module.Module"))


def _rule_for_ordinary(cls: type, can_change_class: bool) -> _Rule:
    own_facets = _facets_of_instances(cls)
    if can_change_class or is_users_class(cls):
        own_facets += (facets.CLASS,)
    for base, container_facets in _CONTAINERS:
        if issubclass(cls, base):
            factory = (facets.FACTORY,) if issubclass(cls, defaultdict) else ()
            return Layout(container_facets + factory + own_facets)
    if not holds_only_attributes(cls):
        return Layout(content=contents.NATIVE)
    if not kinds.overrides(cls, "__getstate__"):
        return Layout(own_facets)
    return partial(_layout_of_handle_holder, Layout(own_facets))


def _facets_of_instances(cls: type) -> tuple[Facet, ...]:
    found: tuple[Facet, ...] = ()
    if cls.__dictoffset__ != 0:
        found += (facets.ATTRIBUTES,)
    if facets.slot_names(cls):
        found += (facets.SLOTS,)
    return found


def holds_only_attributes(cls: type) -> bool:
    """Whether the instances have no room for anything but their attributes, as pickle checks."""
    pointers = len(facets.slot_names(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    largest_size = object.__basicsize__ + pointers * _POINTER_BYTES
    return cls.__itemsize__ == 0 and cls.__basicsize__ <= largest_size


def _layout_of_handle_holder(plain_layout: Layout, value: Any) -> Layout:
    """An object that has a pointer into a C library, and a pickle of its own, is native."""
    for attribute in getattr(value, "__dict__", {}).values():
        if type(attribute).__module__ == "ctypes":
            return Layout(content=contents.NATIVE)
    return plain_layout


def _layout_of_tensor(tensor: Any) -> Layout:
    tensor_facets = (facets.CLASS, facets.TENSOR, facets.ATTRIBUTES)
    if memory.is_dense(tensor):
        return Layout(tensor_facets, contents.ELEMENTS)
    if kinds.is_lazy(tensor):
        return Layout(tensor_facets, contents.DATA)
    return Layout(tensor_facets, contents.SPECIAL_TENSOR)


def _layout_of_deferred_loss(loss: Any) -> Layout:
    loss.item()  # Its first use makes it a plain tensor.
    return _layout_of_tensor(loss)


def _layout_of_array(array: Any) -> Layout:
    if array.dtype == object:
        return Layout((facets.OBJECT_ARRAY,))
    if array.dtype.hasobject:
        return Layout(content=contents.NATIVE)
    base = getattr(memory.owner_of(array), "base", None)
    is_in_a_file = kinds.is_instance(base, "numpy", "memmap")
    if is_in_a_file or not array.flags.writeable:
        return Layout()
    return Layout(content=contents.ELEMENTS)


def _layout_of_progress_bar(bar: Any) -> Layout:
    """A loop may read the count of a bar that it updates by itself."""
    is_updated_by_hand = getattr(bar, "iterable", None) is None
    return Layout((facets.BAR_COUNT if is_updated_by_hand else facets.PROGRESS_BAR,), None, True)


def _layout_of_memory_map(array: Any) -> Layout:
    """A file keeps its content by itself, unless the function empties it each time that it runs."""
    return Layout(content=contents.MEMORY_MAP) if array.mode == "w+" else LEFT_ALONE


def _layout_of_file(file: Any) -> Layout:
    if file.closed or not file.readable() or file.writable() or file is sys.stdin:
        return LEFT_ALONE
    return Layout(content=contents.FILE_POSITION)


def _layout_of_generator(generator: Any) -> Layout:
    """Budwood keeps the positions of its own loops, also behind a bare `yield from`."""
    code = generator.gi_code
    delegate = generator.gi_yieldfrom
    if isinstance(delegate, types.GeneratorType) and code.co_nlocals == code.co_argcount:
        code = delegate.gi_code
    if generator.gi_running or code.co_filename.startswith(BUDWOOD_FOLDER):
        return LEFT_ALONE
    return Layout(content=contents.GENERATOR)


def _layout_of_function(function: types.FunctionType) -> Layout | None:
    file = function.__code__.co_filename
    if is_users_file(file):
        return Layout((facets.CLOSURE, facets.DEFAULTS, facets.ATTRIBUTES))
    if "<locals>" not in function.__code__.co_qualname:
        return None
    if file.startswith(BUDWOOD_FOLDER) or "_dynamo" in file:
        return Layout()
    return Layout((facets.CLOSURE,))


def _layout_of_class(cls: type) -> Layout | None:
    return Layout((facets.CLASS_ATTRIBUTES,)) if is_users_class(cls) else None


def _layout_of_builtin_method(method: Any) -> Layout | None:
    is_function = isinstance(method.__self__, types.ModuleType | type | None)
    return None if is_function else Layout((facets.METHOD,))


def _layout_of_tuple(items: tuple[Any, ...]) -> Layout | None:
    return None if SCALARS.issuperset(map(type, items)) else _TUPLE


def _layout_of_dict(mapping: dict[Any, Any]) -> Layout:
    return _DICT if SCALARS.issuperset(map(type, mapping)) else _DICT_WITH_OBJECTS_AS_KEYS


_DICT = Layout((facets.ITEMS,))
_DICT_WITH_OBJECTS_AS_KEYS = Layout((facets.ITEMS, facets.KEYS))
_TUPLE = Layout((facets.TUPLE,))
_RULES_OF_BUILTINS: dict[type, _Rule] = {
    tuple: _layout_of_tuple,
    dict: _layout_of_dict,
    partial: Layout((facets.PARTIAL,)),
    staticmethod: Layout((facets.METHOD,)),
    classmethod: Layout((facets.METHOD,)),
    types.CellType: Layout((facets.CELL,)),
    types.MethodType: Layout((facets.METHOD,)),
    types.MethodWrapperType: _layout_of_builtin_method,
    types.BuiltinMethodType: _layout_of_builtin_method,
    types.FunctionType: _layout_of_function,
    types.GeneratorType: _layout_of_generator,
    types.MappingProxyType: Layout((facets.VIEWED,)),
    type({}.keys()): Layout((facets.VIEWED,)),
    type({}.values()): Layout((facets.VIEWED,)),
    type({}.items()): Layout((facets.VIEWED,)),
}
