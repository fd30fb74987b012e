"""Python values as files: structure in JSON, tensors in safetensors, and the rest pickled.

In the JSON, a dict with the key "$" stands for a value that JSON has no form for.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from itertools import count
from pathlib import Path
from typing import Any

from budwood.checkpoints.streamed import StreamedTensor
from budwood.checkpoints.tensor_files import DTYPES, TensorSpec
from budwood.checkpoints.tensor_set import TensorSet
from budwood.files import copy_path
from budwood.protocol.records import Part

_PLAIN = frozenset({type(None), bool, int, float, str})
_ARRAY_TYPES = frozenset({"b1", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"})


class Encoder:
    """Turns the values of one checkpoint into JSON data, and gathers what JSON cannot hold."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = 0
        self.tensors = TensorSet()
        self.written: list[Part] = []
        """The files of streamed tensors, which are written at once."""
        self.buffers: dict[str, list[str]] = {}
        """For each pickle file, the keys of the arrays that were taken out of it."""

    def encode(self, name: str, value: Any, *, copy: bool, store_paths: bool) -> Any:
        """JSON data for `value`. With `copy`, the value may change before the tensors are saved."""
        self._copy = copy
        self._store_paths = store_paths
        self._leftovers: list[Any] = []
        self._pickle_file = f"objects-{self._next_file()}.pickle"
        try:
            data = self._encode(value, name)
        except RecursionError:
            raise TypeError(f"{name!r} cannot be saved: it contains itself") from None
        if self._leftovers:
            self._pickle_leftovers(name)
        return data

    def _pickle_leftovers(self, name: str) -> None:
        from budwood.checkpoints import pickling

        numbers = count()

        def store(value: Any) -> str:
            return self.tensors.add(f"{name}#pickled-{next(numbers)}", value, copy=self._copy)

        with open(self._folder / self._pickle_file, "xb") as file:
            try:
                self.buffers[self._pickle_file] = pickling.dump(self._leftovers, file, store)
            except OSError:
                raise
            except Exception as error:
                raise TypeError(f"{name!r} cannot be saved in a checkpoint: {error}") from None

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
        if kind is StreamedTensor:
            file = f"rows-{self._next_file()}.safetensors"
            self.written.append(value.write(self._folder, file))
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
        key = self.tensors.add(name, value.T if fortran else value, copy=self._copy)
        return {"$": "array", "key": key, "transposed": bool(fortran)}

    def _tensor(self, value: Any, name: str) -> dict[str, Any] | None:
        torch = sys.modules.get("torch")
        if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_meta)
        if not is_dense or TensorSpec.of(value).dtype not in DTYPES:
            return None
        key = self.tensors.add(name, value.detach(), copy=self._copy)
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
