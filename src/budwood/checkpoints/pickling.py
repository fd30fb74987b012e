"""Pickles whose tensors and large arrays are kept outside them, with a checkpoint's other tensors.

Torch cannot unpickle tensors of its newer types, such as float8. A pickle that held its tensors
would also need as much memory again, both to write and to read.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO, Any

import cloudpickle

from budwood.checkpoints.old_names import current_name
from budwood.checkpoints.tensor_set import LARGE_TENSOR

_StorageId = tuple[str, str, str]
"""The key of a torch storage's bytes, the name of its type, and its device."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Hands the memory of large numpy arrays to `store`, which returns a key for each."""

    def __init__(self, file: IO[bytes], store: Callable[[Any], str]) -> None:
        self.buffer_keys: list[str] = []
        # A bound method would make a cycle, which would keep all that is pickled alive.
        callback = partial(_stays_in_the_pickle, store, self.buffer_keys)
        super().__init__(file, protocol=5, buffer_callback=callback)


def _stays_in_the_pickle(
    store: Callable[[Any], str], keys: list[str], buffer: pickle.PickleBuffer
) -> bool:
    if buffer.raw().nbytes < LARGE_TENSOR:
        return True
    import numpy

    keys.append(store(numpy.frombuffer(buffer.raw(), "uint8")))
    return False


class _TorchPickler(_Pickler):
    """Also hands over the storage of each tensor. Tensors that share a storage still do later."""

    def __init__(self, file: IO[bytes], store: Callable[[Any], str]) -> None:
        super().__init__(file, store)
        self._store = store
        self._torch = torch = sys.modules["torch"]
        self._storage_types = (torch.TypedStorage, torch.UntypedStorage)
        self._stored: dict[int, tuple[str, Any]] = {}
        """Each key, with the storage: one that was freed could pass its address on to another."""

    def persistent_id(self, value: Any) -> _StorageId | None:
        if type(value) not in self._storage_types:
            return None
        torch = self._torch
        is_typed = type(value) is torch.TypedStorage
        storage = value._untyped_storage if is_typed else value
        address = storage._cdata
        if address not in self._stored:
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self._stored[address] = self._store(raw), storage
        dtype = str(value.dtype if is_typed else torch.uint8).removeprefix("torch.")
        return self._stored[address][0], dtype, str(storage.device)


def dump(value: Any, file: IO[bytes], store: Callable[[Any], str]) -> list[str]:
    """Pickle `value`. Returns the keys of the arrays that `load` needs as its `buffers`."""
    pickler = (_TorchPickler if "torch" in sys.modules else _Pickler)(file, store)
    pickler.dump(value)
    return pickler.buffer_keys


class _Unpickler(pickle.Unpickler):
    """Puts the storages back, and also reads the pickles of checkpoint format 1."""

    def __init__(
        self, file: IO[bytes], buffers: Iterable[Any], read: Callable[[str, str], Any]
    ) -> None:
        super().__init__(file, buffers=buffers)
        self._read = read
        self._storages: dict[str, Any] = {}

    def persistent_load(self, storage_id: _StorageId) -> Any:
        import torch

        key, dtype, device = storage_id
        if key not in self._storages:
            self._storages[key] = self._read(key, device).untyped_storage()
        return torch.TypedStorage(
            wrap_storage=self._storages[key], dtype=getattr(torch, dtype), _internal=True
        )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _load_embedded_storage
        return super().find_class(*current_name(module, name))


def _load_embedded_storage(data: bytes) -> Any:
    """Torch writes the storage of its newer types as untyped, but can only read it as bytes."""
    import torch

    untyped = b"ctorch.storage\nUntypedStorage\n"
    if untyped in data[:512]:  # The type is named at the start, ahead of the storage's own bytes.
        data = data.replace(untyped, b"ctorch\nByteStorage\n", 1)
    return torch.load(io.BytesIO(data), weights_only=False)


def load(file: IO[bytes], buffers: Iterable[Any], read: Callable[[str, str], Any]) -> Any:
    """`read` takes a key and a device, and returns the tensor of bytes that was stored."""
    return _Unpickler(file, buffers, read).load()
