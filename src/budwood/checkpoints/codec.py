"""Python values as files: structure in JSON, tensors in safetensors, and the rest pickled.

In the JSON, a dict with the key "$" stands for a value that JSON has no form for.
"""

from __future__ import annotations

import errno
import pickle
import shutil
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from budwood.checkpoints.streamed import KEY, Streamed

_PLAIN = frozenset({type(None), bool, int, float, str})
_ARRAY_TYPES = frozenset({"b1", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"})
_TENSOR_TYPES = frozenset(
    f"torch.{name}"
    for name in "bool bfloat16 float16 float32 float64 int8 int16 int32 int64 uint8".split()
)
ARRAYS = "arrays.safetensors"
TENSORS = "tensors.safetensors"


class Encoder:
    """Gathers values for one checkpoint folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._arrays: dict[str, Any] = {}
        self._tensors: dict[str, Any] = {}
        self._storages: set[int] = set()
        self._files = 0

    def encode(self, name: str, value: Any, *, copy: bool, store_paths: bool) -> Any:
        """JSON data for `value`. With `copy`, it may be changed before `finish` is called."""
        self._copy, self._store_paths = copy, store_paths
        self._leftovers: list[Any] = []
        self._pickle_file = f"objects-{self._next_file()}.pickle"
        try:
            data = self._encode(value, name)
        except RecursionError:
            raise TypeError(f"{name!r} cannot be saved: it contains itself") from None
        if self._leftovers:
            import cloudpickle

            try:
                pickled = cloudpickle.dumps(self._leftovers)
            except Exception as error:
                raise TypeError(f"{name!r} cannot be saved in a checkpoint: {error}") from None
            (self._folder / self._pickle_file).write_bytes(pickled)
        return data

    @property
    def size(self) -> int:
        """The bytes that `finish` will write."""
        return sum(value.nbytes for value in (*self._arrays.values(), *self._tensors.values()))

    def detach(self, buffers: dict[str, Any]) -> None:
        """Copy the tensors and arrays, so that training may go on.

        `buffers` serves again and again, as fresh memory takes several times as long to fill.
        """
        old = dict(buffers)
        buffers.clear()
        for file, values in ((ARRAYS, self._arrays), (TENSORS, self._tensors)):
            for key, value in values.items():
                buffer = old.pop(f"{file}/{key}", None)
                if buffer is None or (buffer.shape, buffer.dtype) != (value.shape, value.dtype):
                    buffer = value.copy() if file is ARRAYS else value.clone()
                else:
                    buffer[...] = value
                buffers[f"{file}/{key}"] = values[key] = buffer

    def finish(self) -> None:
        if self._arrays:
            from safetensors.numpy import save_file as save_arrays

            _saving(save_arrays, self._arrays, self._folder / ARRAYS)
        if self._tensors:
            from safetensors.torch import save_file as save_tensors

            _saving(save_tensors, self._tensors, self._folder / TENSORS)

    def _next_file(self) -> int:
        self._files += 1
        return self._files

    def _encode(self, value: Any, name: str) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is list or kind is tuple:
            items = [
                item if type(item) in _PLAIN else self._encode(item, f"{name}.{index}")
                for index, item in enumerate(value)
            ]
            return items if kind is list else {"$": "tuple", "items": items}
        if kind is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: self._encode(item, f"{name}.{key}") for key, item in value.items()}
        if kind is dict or kind is OrderedDict:
            pairs = [
                [self._encode(k, name), self._encode(v, f"{name}.{k}")] for k, v in value.items()
            ]
            if kind is dict:
                return {"$": "dict", "items": pairs}
            # Torch keeps its modules' versions in an attribute of the state dict.
            return {"$": "ordered", "items": pairs, "attributes": self._encode(vars(value), name)}
        if isinstance(value, Path):
            return (
                self._file(value, name) if self._store_paths else {"$": "path", "path": str(value)}
            )
        if kind is Streamed:
            value.write(self._folder / (file := f"rows-{self._next_file()}.safetensors"))
            return {"$": "streamed", "file": file}
        return self._array(value, name) or self._tensor(value, name) or self._leftover(value)

    def _array(self, value: Any, name: str) -> dict[str, Any] | None:
        numpy = sys.modules.get("numpy")
        if numpy is None or not (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
            return None
        if value.dtype.str[1:] not in _ARRAY_TYPES or not value.dtype.isnative:
            return None
        if isinstance(value, numpy.generic):
            return {"$": "scalar", "dtype": value.dtype.str, "value": value.item()}
        fortran = value.flags.f_contiguous and not value.flags.c_contiguous
        rows = value.T if fortran else value
        key = _unused(name, self._arrays)
        self._arrays[key] = rows.copy() if self._copy or not rows.flags.c_contiguous else rows
        return {"$": "array", "key": key, "transposed": bool(fortran)}

    def _tensor(self, value: Any, name: str) -> dict[str, Any] | None:
        torch = sys.modules.get("torch")
        if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        if (
            value.layout != torch.strided
            or str(value.dtype) not in _TENSOR_TYPES
            or value.is_nested
        ):
            return None
        tensor = value.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        # safetensors refuses tensors that share memory, as tied weights and slices do.
        if self._copy or storage.data_ptr() in self._storages or storage.nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        self._storages.add(storage.data_ptr())
        key = _unused(name, self._tensors)
        self._tensors[key] = tensor
        data = {"$": "tensor", "key": key, "device": str(value.device), "grad": value.requires_grad}
        return {**data, "parameter": True} if type(value) is torch.nn.Parameter else data

    def _file(self, source: Path, name: str) -> dict[str, Any]:
        if not source.exists():
            raise FileNotFoundError(f"{name!r} in the checkpoint is {source}, which does not exist")
        if self._folder.resolve().is_relative_to(source.resolve()):
            raise ValueError(
                f"{name!r} is {source}, which holds the run's own checkpoints; "
                "save into a folder under bw.context().dir"
            )
        relative = f"files/{self._next_file()}/{source.resolve().name}"
        copy_path(source, self._folder / relative)
        return {"$": "file", "path": relative}

    def _leftover(self, value: Any) -> dict[str, Any]:
        self._leftovers.append(value)
        return {"$": "pickle", "file": self._pickle_file, "index": len(self._leftovers) - 1}


def _unused(name: str, taken: dict[str, Any]) -> str:
    name = name.encode(errors="replace").decode()
    return name if name not in taken and name != "__metadata__" else f"{name}#{len(taken)}"


def _saving(save: Callable[[Any, Any], None], tensors: dict[str, Any], path: Path) -> None:
    from safetensors import SafetensorError

    try:
        save(tensors, path)
    except SafetensorError as error:  # The tensors were checked, so this is about the disk.
        raise OSError(errno.EIO, str(error)) from None


def copy_path(source: Path, target: Path) -> None:
    """Copy a file, or a folder over whatever `target` already holds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copy2(source, target)


def decode(data: Any, folder: Path, *, files: Path | None = None, devices: bool = False) -> Any:
    """The values again.

    Stored files are copied to `files` if that is given. Tensors are on the CPU, or with `devices`
    where they were, if there is such a device.
    """

    @cache
    def read(name: str) -> Any:
        if name == ARRAYS:
            from safetensors.numpy import load_file as load_arrays

            return load_arrays(folder / name)
        if name.endswith(".safetensors"):
            from safetensors.torch import load_file as load_tensors

            return load_tensors(folder / name)
        return pickle.loads((folder / name).read_bytes())

    def walk(data: Any) -> Any:
        if type(data) is list:
            return [walk(item) for item in data]
        if type(data) is not dict:
            return data
        match data.get("$"):
            case None:
                return {key: walk(item) for key, item in data.items()}
            case "tuple":
                return tuple(walk(data["items"]))
            case "dict":
                return dict(walk(data["items"]))
            case "ordered":
                ordered = OrderedDict(walk(data["items"]))
                vars(ordered).update(walk(data["attributes"]))
                return ordered
            case "path":
                return Path(data["path"])
            case "file":
                if files is not None:
                    copy_path(folder / data["path"], files / data["path"])
                return (files or folder) / data["path"]
            case "scalar":
                import numpy

                return numpy.dtype(data["dtype"]).type(data["value"])
            case "array":
                array = read(ARRAYS)[data["key"]]
                return array.T if data["transposed"] else array
            case "tensor":
                return _as_it_was(read(TENSORS)[data["key"]], data, devices)
            case "streamed":  # It stays mapped, and is read as it is used.
                return read(data["file"])[KEY]
            case _:
                return read(data["file"])[data["index"]]

    try:
        return walk(data)
    finally:
        read.cache_clear()  # `walk` refers to itself, which would keep the tensors alive.


def _as_it_was(tensor: Any, data: dict[str, Any], devices: bool) -> Any:
    import torch

    on_gpu = devices and data["device"].startswith("cuda") and torch.cuda.is_available()
    tensor = tensor.to(data["device"]) if on_gpu else tensor.clone()  # Cloned off the mapped file.
    if data.get("parameter"):
        return torch.nn.Parameter(tensor, requires_grad=data["grad"])
    return tensor.requires_grad_(data["grad"])
