"""Turning the JSON data and the files that `Encoder` made back into values."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from budwood.checkpoints import streamed
from budwood.checkpoints.tensor_files import ARRAYS, TENSORS, TensorFile, TensorSpec
from budwood.checkpoints.tensor_set import LARGE_TENSOR
from budwood.files import copy_path


def _target_of(targets: Any, key: Any) -> Any:
    return targets.get(key) if type(targets) is dict else None


def _fits(target: Any, spec: TensorSpec) -> bool:
    """Whether a stored tensor should be read into `target`, rather than into new memory."""
    if target is None or type(target) is dict:
        return False
    return spec.nbytes >= LARGE_TENSOR and TensorSpec.of(target) == spec


class Decoder:
    """Reads the values of one checkpoint, one tensor at a time.

    Stored files are copied to `files` if that is given. Tensors are on the CPU, or with `devices`
    where they were, if there is such a device.
    """

    def __init__(
        self, folder: Path, state: Mapping[str, Any], *, files: Path | None, devices: bool
    ) -> None:
        self._folder = folder
        self._files = files
        self._devices = devices
        self._own_files: Mapping[str, str] = state.get("own_files", {})
        self._buffers: Mapping[str, list[str]] = state.get("buffers", {})
        self._tensor_files: dict[str, TensorFile] = {}
        self._pickles: dict[str, list[Any]] = {}

    def decode(self, data: Any, targets: Any = None) -> Any:
        """The value that `data` stands for.

        `targets` has the nesting of the value, as dicts by key or index, and live tensors and
        arrays as its leaves. A large tensor is read into its target, and so needs no new memory.
        """
        if type(data) is list:
            return [self.decode(item, _target_of(targets, n)) for n, item in enumerate(data)]
        if type(data) is not dict:
            return data
        match data.get("$"):
            case None:
                return self._mapping(data.items(), targets)
            case "tuple":
                return tuple(self.decode(data["items"]))
            case "dict":
                return self._mapping(data["items"], targets)
            case "ordered":
                ordered = OrderedDict(self._mapping(data["items"], targets))
                vars(ordered).update(self.decode(data["attributes"]))
                return ordered
            case "path":
                return Path(data["path"])
            case "file":
                return self._file(data["path"])
            case "scalar":
                import numpy

                return numpy.dtype(data["dtype"]).type(data["value"])
            case "array":
                return self._array(data["key"], data["transposed"], targets)
            case "tensor":
                return self._tensor(data, targets)
            case "streamed":
                from safetensors.torch import load_file

                # The rows stay mapped, and are read as they are used.
                return load_file(self._folder / data["file"])[streamed.KEY]
            case _:
                return self._pickled(data["file"])[data["index"]]

    def _mapping(self, pairs: Any, targets: Any) -> dict[Any, Any]:
        mapping = {}
        for encoded_key, item in pairs:
            key = self.decode(encoded_key)
            mapping[key] = self.decode(item, _target_of(targets, key))
        return mapping

    def _file(self, relative: str) -> Path:
        if self._files is None:
            return self._folder / relative
        copy_path(self._folder / relative, self._files / relative)
        return self._files / relative

    def _file_with(self, key: str, shared_file: str) -> TensorFile:
        name = self._own_files.get(key, shared_file)
        if name not in self._tensor_files:
            self._tensor_files[name] = TensorFile(self._folder / name)
        return self._tensor_files[name]

    def _array(self, key: str, is_transposed: bool = False, target: Any = None) -> Any:
        import numpy

        file = self._file_with(key, ARRAYS)
        spec = file.spec(key)
        rows = None
        if type(target) is numpy.ndarray:
            rows = target.T if is_transposed else target
        if rows is None or not (_fits(rows, spec) and rows.flags.c_contiguous):
            rows = numpy.empty(spec.shape, spec.dtype)
        file.read_into(key, rows)
        return rows.T if is_transposed else rows

    def _tensor(self, data: dict[str, Any], target: Any) -> Any:
        import torch

        is_dense = type(target) in (torch.Tensor, torch.nn.Parameter) and not (
            target.layout != torch.strided or target.is_nested or target.is_meta or target.is_neg()
        )
        tensor = self._read_tensor(data["key"], data["device"], target if is_dense else None)
        if data.get("parameter"):
            return torch.nn.Parameter(tensor, requires_grad=data["grad"])
        return tensor.requires_grad_(data["grad"])

    def _read_tensor(self, key: str, device: str, target: Any = None) -> Any:
        import torch

        file = self._file_with(key, TENSORS)
        spec = file.spec(key)
        fits = _fits(target, spec)
        if fits and target.is_cpu and target.is_contiguous():
            file.read_into(key, target)
            return target.detach()
        tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="cpu")
        file.read_into(key, tensor)
        if fits:
            return target.detach().copy_(tensor)
        on_gpu = self._devices and device.startswith("cuda") and torch.cuda.is_available()
        return tensor.to(device) if on_gpu else tensor

    def _pickled(self, name: str) -> list[Any]:
        from budwood.checkpoints import pickling

        if name not in self._pickles:
            buffers = map(self._array, self._buffers.get(name, ()))
            with open(self._folder / name, "rb") as file:
                self._pickles[name] = pickling.load(file, buffers, self._read_tensor)
        return self._pickles[name]
