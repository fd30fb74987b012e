"""Pickling the objects that a loop has made, with references to the objects that it started with.

A reference is a persistent id: a tuple that begins with one of these words.

    "node"    an object of the graph, by its row in a table of addresses
    "named"   a large array that the named values hold already, by its path in them
    "array"   any other large array, by its index in a list that is stored beside the pickle
    "sharded" a `DTensor`, by its index in a second such list
    "mark"    the start of a change, by its number
    "helper"  a function of `unpickler.py`, so that the function is free to move
"""

from __future__ import annotations

import io
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import IO, Any, NamedTuple

from xxhash import xxh3_64

from budwood.checkpoints.code_pickler import CodePickler
from budwood.checkpoints.tensor_files import raw_bytes
from budwood.trial.found import contents, facets, memory, obstacles
from budwood.trial.found.graph import Graph, Node
from budwood.trial.found.layouts import SCALARS
from budwood.trial.found.obstacles import Unsaveable
from budwood.trial.frames import Frame
from budwood.trial.state.kinds import is_lazy, overrides
from budwood.trial.state.sharded import is_sharded

LARGE_ARRAY = 1 << 12
"""An array of fewer bytes goes into the pickle itself."""
_MODULES_OF_THE_STEPS = ("budwood.trial.steps", "budwood.trial.step_loop")
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}

Path = tuple[Any, ...]


class Elements(NamedTuple):
    """Stands for the values in an array, where the array itself would be a reference."""

    array: Any
    destination: Node | None = None
    """The node whose array the values will be copied into. Otherwise they become a new array."""


class Mark(NamedTuple):
    """Comes ahead of a change, so that the unpickler can tell which change lacks an object."""

    number: int


class NamedArray(NamedTuple):
    """Where the named values hold an array."""

    path: Path
    is_private: bool


class _Helper:
    """Stands for a function that the unpickler supplies. Pickle demands that it be callable."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self) -> None:
        raise NotImplementedError


class GraphPickler(CodePickler):
    """Writes one pickle, and collects the addresses and the arrays that it refers to."""

    def __init__(
        self,
        file: IO[bytes],
        graph: Graph,
        *,
        replaced: set[int],
        frames: Iterable[Frame] = (),
        named_arrays: Mapping[memory.Placement, NamedArray] | None = None,
    ) -> None:
        super().__init__(file, protocol=5)
        self._graph = graph
        self._replaced = replaced
        self._frames = list(frames)
        self._named_arrays = named_arrays or {}
        self.addresses: list[tuple[Any, ...]] = []
        """Each row has the index of its holder's row, followed by the fields of a `Step`."""
        self.arrays: list[Any] = []
        self.sharded: list[Any] = []
        self._rows: dict[Node, int] = {}
        self._array_indexes: dict[int, int] = {}
        self._kept_alive: list[Any] = []
        """No other object may be given one of the ids in `_array_indexes`."""
        self._new_buffers: dict[int, Elements] = {}
        self._frame_cells: dict[int, tuple[str, str]] = {}

    def row_of(self, node: Node) -> int:
        """Returns the index of the node's row in `addresses`."""
        unlisted = []
        for each in node.lineage():
            if each in self._rows:
                break
            unlisted.append(each)
        for each in reversed(unlisted):
            holder_row = None if each.holder is None else self._rows[each.holder]
            self._rows[each] = len(self.addresses)
            self.addresses.append((holder_row, *self._graph.last_step(each)))
        return self._rows[node]

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        cls = type(value)
        if cls in SCALARS:
            return None
        node = self._graph.node_of(value)
        if node is not None and id(value) not in self._replaced:
            return "node", self.row_of(node)
        if cls is Mark:
            return "mark", value.number
        if cls is _Helper:
            return "helper", value.name
        if is_sharded(value):
            self.sharded.append(value)
            return "sharded", len(self.sharded) - 1
        if cls is Elements and value.array.nbytes >= LARGE_ARRAY:
            return self._large_array(value, value.array, value.destination)
        if (
            cls.__name__ == "ndarray"
            and self._is_stored_whole(value)
            and value.nbytes >= LARGE_ARRAY
        ):
            return self._large_array(value, value, None)
        return None

    def _large_array(self, value: Any, array: Any, destination: Node | None) -> tuple[Any, ...]:
        named = self._named_arrays.get(memory.placement(array))
        # A copy in a population reads no private value, but may still need a new array.
        if named is not None and (destination is not None or not named.is_private):
            return "named", named.path, destination and self.row_of(destination)
        if id(value) not in self._array_indexes:
            self._array_indexes[id(value)] = len(self.arrays)
            self._kept_alive.append(value)
            self.arrays.append(array.detach() if memory.is_tensor(array) else array)
        return "array", self._array_indexes[id(value)]

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is Elements:
            return _reduce_small_elements(value.array)
        if memory.is_dense(value):
            return (
                self._reduce_tensor(value) if memory.is_tensor(value) else self._reduce_array(value)
            )
        if memory.is_tensor(value) and not (value.is_leaf or is_lazy(value)):
            return _Helper("same"), (value.detach(),)
        if cls is types.FunctionType and id(value.__globals__) in self._graph.nodes:
            return self._reduce_function(value)
        if cls is types.CellType:
            return self._reduce_cell(value)
        if cls is weakref.ref and value() is not None:
            return weakref.ref, (value(),)
        if cls in _LOCKS:
            return _Helper("lock"), (_LOCKS[cls] is threading.RLock,)
        if cls.__name__ == "_MultiProcessingDataLoaderIter":
            raise Unsaveable(obstacles.LOADER_WITH_WORKERS)
        if cls is types.GeneratorType:
            return _reduce_generator(value)
        if self._is_better_copied_by_attributes(value):
            state = dict(vars(value))
            return _Helper("empty"), (cls,), state, None, None, _Helper("set attributes")
        return super().reducer_override(value)

    # Arrays keep their places in the memory that they share with others.

    def _holder_of_buffer(self, array: Any) -> Any:
        """Returns an object of the graph that lies in the same block of memory, or None."""
        address = memory.buffer_address(array)
        node = self._graph.buffers.get(address)
        if node is None or id(node.value) in self._replaced:
            return None
        return node.value if memory.buffer_address(node.value) == address else None

    def _is_stored_whole(self, array: Any) -> bool:
        if not memory.is_dense(array):
            return False
        if not (array.nbytes and memory.has_plain_buffer(array)):
            return True
        return memory.owner_of(array) is array and self._holder_of_buffer(array) is None

    def _reduce_array(self, array: Any) -> Any:
        if self._is_stored_whole(array):
            return NotImplemented
        holder = self._holder_of_buffer(array)
        if holder is None:
            holder = memory.owner_of(array)
        address, shape, strides, dtype = memory.placement(array)
        offset = address - memory.buffer_address(array)
        return _Helper("array"), (holder, offset, shape, strides, dtype)

    def _reduce_tensor(self, tensor: Any) -> Any:
        holder = self._holder_of_buffer(tensor)
        if holder is None:
            address = memory.buffer_address(tensor)
            if address not in self._new_buffers or not address:
                is_whole = memory.fills_its_buffer(tensor)
                buffer = tensor.detach() if is_whole else memory.whole_buffer(tensor)
                self._new_buffers[address] = Elements(buffer)
            holder = self._new_buffers[address]
        _, shape, strides, dtype = memory.placement(tensor)
        place = (holder, tensor.storage_offset(), shape, strides, dtype)
        if not tensor.is_leaf:
            return _Helper("computed tensor"), place
        is_parameter = type(tensor) is sys.modules["torch"].nn.Parameter
        flags = facets.pairs(facets.TENSOR.read(tensor))
        state = {name: part for name, part in flags if part is not None} | vars(tensor)
        return _Helper("tensor"), (is_parameter, *place), state, None, None, _Helper("set tensor")

    # Functions keep the live globals, and the cells that they share with a running frame.

    def _reduce_function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        module = sys.modules.get(function.__module__)
        is_in_its_module = module and vars(module).get(function.__qualname__) is function
        if is_in_its_module and function.__module__ != "__main__":
            return NotImplemented
        for name, cell in facets.pairs(facets.CLOSURE.read(function)):
            self._note_if_in_a_frame(code, name, cell)
        arguments = (code, function.__globals__, function.__name__, None, function.__closure__)
        attributes = {
            name: getattr(function, name)
            for name in ("__defaults__", "__kwdefaults__", "__qualname__")
        }
        return _Helper("function"), arguments, (dict(vars(function)), attributes)

    def _note_if_in_a_frame(self, code: types.CodeType, name: str, cell: types.CellType) -> None:
        content = list(facets.values(facets.CELL.read(cell)))
        for frame in self._frames:
            is_its_variable = name in frame.code.co_cellvars and _is_nested(code, frame.code)
            if is_its_variable and content and frame.read().get(name) is content[0]:
                self._frame_cells[id(cell)] = (frame.key, name)

    def _reduce_cell(self, cell: types.CellType) -> Any:
        place = self._frame_cells.get(id(cell), ())
        return _Helper("cell"), place, (None, facets.CELL.read(cell))

    def _is_better_copied_by_attributes(self, value: Any) -> bool:
        """A class's own `__getstate__` often leaves things out, as an optimizer's does its hooks.

        It is used only where an attribute needs it.
        """
        cls = type(value)
        if isinstance(value, type) or not overrides(cls, "__getstate__"):
            return False
        if overrides(cls, "__reduce__", "__reduce_ex__"):
            return False
        layout = self._graph.layouts.of(value)
        if layout is None or set(layout.facets) - {facets.CLASS} != {facets.ATTRIBUTES}:
            return False
        if any(base.__name__ == "EzPickle" for base in cls.__mro__):
            return True  # Its pickle holds only the arguments of its constructor.
        return not any(self._resists_pickling(part) for part in vars(value).values())

    def _resists_pickling(self, value: Any) -> bool:
        layout = self._graph.layouts.of(value)
        if layout is None or id(value) in self._graph.nodes:
            return False
        return layout.is_left_alone or layout.content in (contents.NATIVE, contents.FILE_POSITION)

    def write(self, value: Any) -> None:
        """Raises `Unsaveable`, with the cause, if any part of the value cannot be pickled."""
        try:
            with warnings.catch_warnings(action="ignore"):
                self.dump(value)
        except Unsaveable:
            raise
        except Exception as error:
            raise Unsaveable(obstacles.cannot_be_pickled(error)) from None


def _reduce_generator(generator: Any) -> Any:
    if generator.gi_frame is None:
        return iter, ((),)  # It has ended.
    if generator.gi_frame.f_globals.get("__name__") in _MODULES_OF_THE_STEPS:
        raise Unsaveable(obstacles.WRAPS_THE_STEPS)
    raise Unsaveable(obstacles.RUNNING_GENERATOR)


def _reduce_small_elements(array: Any) -> Any:
    if not memory.is_tensor(array):
        return _Helper("same"), (array.copy("K"),)
    data = raw_bytes(array).tobytes()
    return _Helper("small tensor"), (data, tuple(array.shape), array.dtype, str(array.device))


def _is_nested(inner: types.CodeType, outer: types.CodeType) -> bool:
    constants = [each for each in outer.co_consts if isinstance(each, types.CodeType)]
    return any(each == inner or _is_nested(inner, each) for each in constants)


class ValuePickler(GraphPickler):
    """Writes equal arrays alike, whether they own their memory or, as after a restore, view it."""

    def _is_stored_whole(self, array: Any) -> bool:
        return memory.is_dense(array)


def digest_of_pickle(
    graph: Graph, value: Any, pickler_class: type[GraphPickler] = GraphPickler
) -> int:
    """Returns a hash of the object's state, apart from that of the other objects of the graph."""
    file = io.BytesIO()
    pickler = pickler_class(file, graph, replaced={id(value)})
    pickler.write(value)
    hasher = xxh3_64(file.getbuffer())
    for array in pickler.arrays:
        hasher.update(memory.digest(array).to_bytes(8))
    return hasher.intdigest()
