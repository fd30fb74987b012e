"""Turning Python values into files: structure as JSON, tensors as safetensors, the rest pickled.

In the JSON, a dict with the key "$" stands for a value that JSON has no form for.

Configurations are tagged with "$" too (`space/values.py`), but that is a separate format with
another job. A configuration only names its objects, so that the record is safe to read. A
checkpoint must restore the whole of each value, so its tags point into its other files.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from itertools import count
from pathlib import Path
from typing import Any

from budwood.checkpoints.streamed import as_streamed
from budwood.checkpoints.tensor_files import DTYPES, TensorSpec
from budwood.checkpoints.tensor_set import TensorSet, is_remote
from budwood.files import copy_path
from budwood.protocol.records import Part

_JSON_SCALARS = frozenset({type(None), bool, int, float, str})
_SAFETENSORS_NUMPY_CODES = frozenset("b1 f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8".split())


def _is_storable_numpy(value: Any) -> bool:
    """Tell whether `value` is a numpy array or scalar of a type that safetensors has."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        return False
    code = value.dtype.str[1:]  # The first character is the byte order.
    return code in _SAFETENSORS_NUMPY_CODES and value.dtype.isnative


def _is_storable_tensor(value: Any) -> bool:
    """Tell whether `value` is a dense torch tensor of a type that safetensors has."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_dense = value.layout == torch.strided and not (value.is_nested or value.is_meta)
    return is_dense and TensorSpec.of(value).dtype in DTYPES


class Encoder:
    """Turns the values of one checkpoint into JSON data, and gathers what JSON cannot hold."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file_numbers = count(1)
        self.tensors = TensorSet()
        self.streamed_parts: list[Part] = []
        """The files of streamed tensors, which are written as soon as they are encoded."""
        self.buffer_keys: dict[str, list[str]] = {}
        """The keys of the arrays that were taken out of each pickle file, by the file's name."""

        # Each call of `encode` sets these anew.
        self._copies_tensors = False
        self._stores_paths = False
        self._to_pickle: list[Any] = []
        self._pickle_file = ""

    def encode(self, name: str, value: Any, *, copy: bool, store_paths: bool) -> Any:
        """Return the JSON data that stands for `value`.

        With `copy`, tensors are copied, so that the value may change before they are written.
        With `store_paths`, the content of each `Path` is stored, and not only its text.
        """
        self._copies_tensors = copy
        self._stores_paths = store_paths
        self._to_pickle = []
        self._pickle_file = f"objects-{next(self._file_numbers)}.pickle"
        try:
            data = self._encode(value, name)
        except RecursionError:
            raise TypeError(f"{name!r} cannot be saved: it contains itself") from None
        if self._to_pickle:
            self._write_pickle(name)
        return data

    def _encode(self, value: Any, name: str) -> Any:
        # Types are compared exactly, because a subclass must be pickled to come back as itself.
        kind = type(value)
        if kind in _JSON_SCALARS:
            return value
        if kind is list:
            return self._encode_items(value, name)
        if kind is tuple:
            return {"$": "tuple", "items": self._encode_items(value, name)}
        if kind is dict:
            return self._encode_dict(value, name)
        if kind is OrderedDict:
            pairs = self._encode_pairs(value, name)
            # Torch keeps its modules' versions in an attribute of the state dict.
            return {"$": "ordered", "items": pairs, "attributes": self._encode(vars(value), name)}
        if isinstance(value, Path):
            return self._encode_path(value, name)
        if (streamed := as_streamed(value)) is not None:
            file = f"rows-{next(self._file_numbers)}.safetensors"
            self.streamed_parts.append(streamed.write(self._folder, file))
            return {"$": "streamed", "file": file}
        if _is_storable_numpy(value):
            return self._encode_numpy(value, name)
        if _is_storable_tensor(value) or is_remote(value):
            return self._encode_tensor(value, name)
        self._to_pickle.append(value)
        return {"$": "pickle", "file": self._pickle_file, "index": len(self._to_pickle) - 1}

    def _encode_items(self, items: list[Any] | tuple[Any, ...], name: str) -> list[Any]:
        # Scalars skip the call, which keeps long lists of numbers quick.
        return [
            item if type(item) in _JSON_SCALARS else self._encode(item, f"{name}.{index}")
            for index, item in enumerate(items)
        ]

    def _encode_dict(self, mapping: dict[Any, Any], name: str) -> dict[str, Any]:
        if "$" not in mapping and all(type(key) is str for key in mapping):
            return {key: self._encode(item, f"{name}.{key}") for key, item in mapping.items()}
        return {"$": "dict", "items": self._encode_pairs(mapping, name)}

    def _encode_pairs(self, mapping: dict[Any, Any], name: str) -> list[list[Any]]:
        return [
            [self._encode(key, name), self._encode(item, f"{name}.{key}")]
            for key, item in mapping.items()
        ]

    def _encode_numpy(self, value: Any, name: str) -> dict[str, Any]:
        if isinstance(value, sys.modules["numpy"].generic):
            return {"$": "scalar", "dtype": value.dtype.str, "value": value.item()}
        # The transpose of an array in Fortran order can be written without a copy.
        is_fortran = value.flags.f_contiguous and not value.flags.c_contiguous
        stored = value.T if is_fortran else value
        key = self.tensors.add(name, stored, copy=self._copies_tensors)
        return {"$": "array", "key": key, "transposed": is_fortran}

    def _encode_tensor(self, value: Any, name: str) -> dict[str, Any]:
        key = self.tensors.add(name, value.detach(), copy=self._copies_tensors)
        data = {"$": "tensor", "key": key, "device": str(value.device), "grad": value.requires_grad}
        if isinstance(value, sys.modules["torch"].nn.Parameter):
            data["parameter"] = True
        return data

    def _encode_path(self, source: Path, name: str) -> dict[str, Any]:
        if not self._stores_paths:
            return {"$": "path", "path": str(source)}
        if not source.exists():
            raise FileNotFoundError(f"{name!r} in the checkpoint is {source}, which does not exist")
        if self._folder.resolve().is_relative_to(source.resolve()):
            raise ValueError(
                f"{name!r} is {source}, which holds the run's own checkpoints; "
                "save into a folder under bw.context().dir"
            )
        relative = f"files/{next(self._file_numbers)}/{source.resolve().name}"
        copy_path(source, self._folder / relative)
        return {"$": "file", "path": relative}

    def _write_pickle(self, name: str) -> None:
        """Write the objects in the value `name` that have no other form to one pickle file."""
        from budwood.checkpoints import pickling  # cloudpickle is slow to import.

        numbers = count()

        def store_bytes(array: Any) -> str:
            key = f"{name}#pickled-{next(numbers)}"
            return self.tensors.add(key, array, copy=self._copies_tensors)

        with open(self._folder / self._pickle_file, "xb") as file:
            try:
                buffer_keys = pickling.dump(self._to_pickle, file, store_bytes)
            except OSError:
                raise  # This is the disk's fault, and says nothing about the value.
            except Exception as error:
                raise TypeError(f"{name!r} cannot be saved in a checkpoint: {error}") from None
        self.buffer_keys[self._pickle_file] = buffer_keys
