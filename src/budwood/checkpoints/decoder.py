"""Turning the JSON data and the files that `Encoder` made back into values."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from budwood.checkpoints import streamed
from budwood.checkpoints.tensor_files import ARRAYS, TENSORS, TensorFile, TensorSpec
from budwood.checkpoints.tensor_set import LARGE_TENSOR
from budwood.files import copy_path
from budwood.system.torch_devices import device_for


def _targets_under(targets: Any, key: Any) -> Any:
    """Return the part of the nested `targets` that belongs to one key or index, or None."""
    return targets.get(key) if type(targets) is dict else None


def _should_read_into(target: Any, spec: TensorSpec) -> bool:
    """Tell whether a stored tensor should be read into `target`, rather than into new memory."""
    return target is not None and spec.nbytes >= LARGE_TENSOR and TensorSpec.of(target) == spec


def _is_plain_tensor(value: Any) -> bool:
    """Tell whether `value` is a tensor whose memory holds its elements just as they read."""
    import torch

    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return False
    return not (value.is_nested or value.is_meta or value.is_neg())


class Decoder:
    """Reads the values of one checkpoint, one tensor at a time.

    Stored files are copied to the folder `files`, if that is given. Tensors are put on the CPU,
    unless `devices` is true and they were on a GPU. With `maps`, a tensor that has a file to itself
    and no target is mapped from that file, and so is read only as it is used.
    """

    def __init__(
        self,
        folder: Path,
        state: Mapping[str, Any],
        *,
        files: Path | None,
        devices: bool,
        maps: bool = False,
    ) -> None:
        self._folder = folder
        self._copies_folder = files
        self._restores_devices = devices
        self._maps = maps
        self._own_files: Mapping[str, str] = state.get("own_files", {})
        self._buffer_keys: Mapping[str, list[str]] = state.get("buffers", {})
        self._tensor_files: dict[str, TensorFile] = {}
        self._unpickled: dict[str, list[Any]] = {}

    def decode(self, data: Any, targets: Any = None) -> Any:
        """Return the value that `data` stands for.

        `targets` has the nesting of the value, as dicts by key or index, and live tensors and
        arrays as its leaves. A large tensor is read into its target, and so needs no new memory.
        """
        if type(data) is list:
            return [
                self.decode(item, _targets_under(targets, index)) for index, item in enumerate(data)
            ]
        if type(data) is not dict:
            return data
        match data.get("$"):
            case None:
                return self._decode_pairs(data.items(), targets)
            case "tuple":
                return tuple(self.decode(data["items"]))
            case "dict":
                return self._decode_pairs(data["items"], targets)
            case "ordered":
                ordered = OrderedDict(self._decode_pairs(data["items"], targets))
                vars(ordered).update(self.decode(data["attributes"]))
                return ordered
            case "path":
                return Path(data["path"])
            case "file":
                return self._restore_file(data["path"])
            case "scalar":
                import numpy

                return numpy.dtype(data["dtype"]).type(data["value"])
            case "array":
                return self._read_array(data["key"], data["transposed"], targets)
            case "tensor":
                return self._decode_tensor(data, targets)
            case "streamed":
                return self._map_tensor(data["file"], streamed.KEY)
            case _:
                return self._read_pickle(data["file"])[data["index"]]

    def read_bytes(self, key: str) -> Any:
        """Return the bytes of the tensor or the array under a key, as a new flat array."""
        import numpy

        has_arrays = (self._folder / ARRAYS).exists()
        is_an_array = has_arrays and key in self._file_holding(key, ARRAYS)
        file = self._file_holding(key, ARRAYS if is_an_array else TENSORS)
        content = numpy.empty(file.spec(key).nbytes, "uint8")
        file.read_into(key, content)
        return content

    def _decode_pairs(self, pairs: Iterable[Any], targets: Any) -> dict[Any, Any]:
        mapping = {}
        for encoded_key, item in pairs:
            key = self.decode(encoded_key)
            mapping[key] = self.decode(item, _targets_under(targets, key))
        return mapping

    def _restore_file(self, relative: str) -> Path:
        stored = self._folder / relative
        if self._copies_folder is None:
            return stored
        copy = self._copies_folder / relative
        copy_path(stored, copy)
        return copy

    def _file_holding(self, key: str, shared_file: str) -> TensorFile:
        """Open the file that a tensor has to itself, or else the file that it shares."""
        name = self._own_files.get(key, shared_file)
        if name not in self._tensor_files:
            self._tensor_files[name] = TensorFile(self._folder / name)
        return self._tensor_files[name]

    def _read_array(self, key: str, is_transposed: bool = False, target: Any = None) -> Any:
        """Read a numpy array. An array in Fortran order was stored as its transpose."""
        import numpy

        file = self._file_holding(key, ARRAYS)
        spec = file.spec(key)
        stored: Any = None
        if type(target) is numpy.ndarray:
            stored = target.T if is_transposed else target
        if not (_should_read_into(stored, spec) and stored.flags.c_contiguous):
            stored = numpy.empty(spec.shape, spec.dtype)
        file.read_into(key, stored)
        return stored.T if is_transposed else stored

    def _decode_tensor(self, data: dict[str, Any], target: Any) -> Any:
        import torch

        usable_target = target if _is_plain_tensor(target) else None
        key = data["key"]
        if self._maps and usable_target is None and key in self._own_files:
            tensor = self._map_tensor(self._own_files[key], key)
        else:
            tensor = self._read_tensor(key, data["device"], usable_target)
        if data.get("parameter"):
            return torch.nn.Parameter(tensor, requires_grad=data["grad"])
        return tensor.requires_grad_(data["grad"])

    def _map_tensor(self, file: str, key: str) -> Any:
        """The tensor is read as it is used. A change of the tensor does not reach the file."""
        from safetensors.torch import load_file

        return load_file(self._folder / file)[key]

    def _read_tensor(self, key: str, device: str, target: Any = None) -> Any:
        import torch

        file = self._file_holding(key, TENSORS)
        spec = file.spec(key)
        uses_target = _should_read_into(target, spec)
        if uses_target and target.is_cpu and target.is_contiguous():
            file.read_into(key, target)
            return target.detach()
        tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="cpu")
        file.read_into(key, tensor)
        if uses_target:
            return target.detach().copy_(tensor)
        if self._restores_devices and device != "cpu":
            return tensor.to(device_for(torch, device))
        return tensor

    def _read_pickle(self, name: str) -> list[Any]:
        """Return the objects in a pickle file, which is read only once."""
        from budwood.checkpoints import pickling  # cloudpickle is slow to import.

        if name not in self._unpickled:
            buffers = map(self._read_array, self._buffer_keys.get(name, ()))
            with open(self._folder / name, "rb") as file:
                self._unpickled[name] = pickling.load(file, buffers, self._read_tensor)
        return self._unpickled[name]
