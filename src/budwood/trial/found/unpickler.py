"""Reading what `pickler.py` wrote, with its references turned into the live objects."""

from __future__ import annotations

import io
import threading
import types
from collections.abc import Callable, Container, Mapping
from typing import Any

from budwood.checkpoints.manifest import CodeOfAnotherPython
from budwood.checkpoints.pickling import Unpickler
from budwood.system.torch_devices import device_for
from budwood.trial.found import facets, memory
from budwood.trial.found.graph import MISSING, Graph, Step
from budwood.trial.frames import Frame
from budwood.trial.state import walk

_LOST_GRAPH = (
    "backward() has reached a tensor that was computed before the trial was continued, and its "
    "autograd graph was not saved. Call backward() in the step that computes the loss"
)


class MissingObject(Exception):
    """The checkpoint refers to an object that the function has not built this time."""


def label_of_row(addresses: list[Any], row: int | None) -> str:
    """Returns the name of the variable with which a stored address begins."""
    name = ""
    while row is not None:
        row, facet, key, _, _ = addresses[row]
        if facet in (facets.VARIABLES.name, facets.GLOBALS.name):
            return str(key)
        name = key[1] if facet is None else name
    return name


class GraphUnpickler(Unpickler):
    """Rebuilds the objects that a loop has made.

    Attributes:
        objects: The live object at each stored address, or `MISSING`.
        lacking: For each change that refers to a missing object, that object's variable.
    """

    def __init__(
        self,
        stored: Mapping[str, Any],
        addresses: list[Any],
        graph: Graph,
        *,
        frames: Mapping[str, Frame],
        named_values: Mapping[str, Any],
        borrowed_names: Container[str],
        report_inexact: Callable[[str], None],
    ) -> None:
        super().__init__(io.BytesIO(stored["pickle"]), {})
        self._arrays = stored["arrays"]
        self._sharded = stored.get("sharded", ())
        self._addresses = addresses
        self._graph = graph
        self._named_values = named_values
        self._borrowed_names = borrowed_names
        self._new_arrays: dict[Any, Any] = {}
        self._helpers = _Helpers(frames, report_inexact).by_name()
        self._mark = 0
        self.lacking: dict[int, str] = {}
        self.objects: list[Any] = []
        for holder_row, *step in addresses:
            holder = None if holder_row is None else self.objects[holder_row]
            self.objects.append(graph.follow(holder, Step(*step)))

    def read(self) -> Any:
        try:
            return self.load()
        except CodeOfAnotherPython:
            raise
        except Exception as error:
            if self.lacking:
                raise MissingObject(min(self.lacking.values())) from error
            raise

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case "node", row:
                if self.objects[row] is not MISSING:
                    return self.objects[row]
                self.lacking[self._mark] = label_of_row(self._addresses, row)
                return None
            case "mark", number:
                self._mark = number
                return number
            case "array", index:
                return self._arrays[index]
            case "sharded", index:
                return self._sharded[index]
            case "named", path, None:
                if path not in self._new_arrays:
                    self._new_arrays[path] = self._named_array(path, None)
                return self._new_arrays[path]
            case "named", path, destination_row:
                return self._named_array(path, self.objects[destination_row])
            case _:
                return self._helpers[reference[1]]

    def _named_array(self, path: tuple[Any, ...], destination: Any) -> Any:
        """The named values may have been read straight into live arrays, which are then copied."""
        name, *keys = path
        if name not in self._named_values:
            return None  # The value is private, and so is the destination.
        array = self._named_values[name]
        for key in keys:
            array = array[key] if isinstance(array, walk.CONTAINERS) else vars(array)[key]
        if destination is None:
            is_taken = name in self._borrowed_names
        elif memory.is_dense(destination) and memory.placement(destination) == memory.placement(
            array
        ):
            return array
        else:
            is_taken = False
        if is_taken or memory.buffer_address(array) in self._graph.buffers:
            return memory.copy_of(array)
        return array


class _Helpers:
    """The functions that a pickle calls by name. Their names and arguments are a format on disk."""

    def __init__(self, frames: Mapping[str, Frame], report_inexact: Callable[[str], None]) -> None:
        self._frames = frames
        self._report_inexact = report_inexact

    def by_name(self) -> dict[str, Callable[..., Any]]:
        return {
            "same": lambda value: value,
            "empty": object.__new__,
            "set attributes": facets.ATTRIBUTES.write,
            "function": types.FunctionType,
            "cell": self._cell,
            "lock": lambda is_reentrant: threading.RLock() if is_reentrant else threading.Lock(),
            "array": memory.array_in,
            "small tensor": _small_tensor,
            "tensor": _tensor,
            "set tensor": _set_tensor,
            "computed tensor": self._computed_tensor,
        }

    def _cell(self, frame_key: str | None = None, name: str = "") -> types.CellType:
        frame = self._frames.get(frame_key or "")
        if frame is None or name not in frame.code.co_cellvars:
            return types.CellType()
        return frame.take_cell(name)

    def _computed_tensor(self, *place: Any) -> Any:
        """The tensor's value is restored, but not its history. Using that history is reported."""
        import torch

        report_inexact = self._report_inexact
        start = memory.tensor_in(*place).requires_grad_()
        start.register_hook(lambda gradient: report_inexact(_LOST_GRAPH))
        with torch.enable_grad():
            return start.clone()


def _small_tensor(data: bytes, shape: tuple[int, ...], dtype: Any, device: str) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if data:
        memory.whole_buffer(tensor).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    return tensor.to(device_for(torch, device))


def _tensor(is_parameter: bool, *place: Any) -> Any:
    import torch

    tensor = memory.tensor_in(*place)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def _set_tensor(tensor: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(tensor, name, value)
