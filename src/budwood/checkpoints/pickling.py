"""Writing and reading the pickles of a checkpoint.

`dump` keeps tensors and large arrays outside the pickle, with the checkpoint's other tensors.
Torch cannot unpickle tensors of its newer types, such as float8. A pickle that held its tensors
would also need as much memory again, both to write and to read.

Every pickle on disk is read by `Unpickler`, which looks up moved classes in `old_names`.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import IO, Any, NamedTuple

from budwood.checkpoints.code_pickler import CodePickler
from budwood.checkpoints.old_names import current_name
from budwood.checkpoints.pickled_code import find_builtin_type, refuse_if_pythons_own
from budwood.checkpoints.tensor_set import LARGE_TENSOR

StoreBytes = Callable[[Any], str]
"""Takes an array or a tensor of bytes, stores it outside the pickle, and returns its key."""
ReadBytes = Callable[[str, str], Any]
"""Takes a key and a device, and returns the tensor of bytes that was stored under the key."""
StandIns = Mapping[tuple[str, str], Callable[..., Any]]
"""The replacement of each class or function that a pickle names, by its module and its name."""


_ONE_SHARD = (
    "it holds a sharded tensor (a DTensor), of which this rank has only a shard. Give the sharded "
    "model itself to bw.steps, or save what full_tensor() returns on every rank"
)


def is_whole(dtensor: Any) -> bool:
    """Tell whether this rank holds all of a `DTensor`."""
    mesh_sizes = dtensor.device_mesh.shape
    spread = zip(dtensor.placements, mesh_sizes, strict=True)
    return all(placement.is_replicate() or size == 1 for placement, size in spread)


class _StoredStorage(NamedTuple):
    """A torch storage whose bytes have been stored."""

    key: str
    storage: Any
    """The storage is kept alive, because a freed one could pass its address on to another."""


class _Pickler(CodePickler):
    """Stores the memory of large numpy arrays outside the pickle."""

    def __init__(self, file: IO[bytes], store: StoreBytes) -> None:
        self.buffer_keys: list[str] = []
        # A bound method would make a cycle, which would keep all that is pickled alive.
        callback = partial(_store_if_large, store, self.buffer_keys)
        super().__init__(file, protocol=5, buffer_callback=callback)


def _store_if_large(store: StoreBytes, keys: list[str], buffer: pickle.PickleBuffer) -> bool:
    """Serve as pickle's `buffer_callback`, which returns True to keep a buffer in the pickle."""
    if buffer.raw().nbytes < LARGE_TENSOR:
        return True
    import numpy

    keys.append(store(numpy.frombuffer(buffer.raw(), "uint8")))
    return False


class _TorchPickler(_Pickler):
    """Also stores each tensor's storage outside the pickle.

    Tensors that share a storage share one again after they have been loaded.
    """

    def __init__(self, file: IO[bytes], store: StoreBytes) -> None:
        super().__init__(file, store)
        self._store = store
        self._torch = sys.modules["torch"]
        self._storage_types = (self._torch.TypedStorage, self._torch.UntypedStorage)
        self._stored_by_address: dict[int, _StoredStorage] = {}

    def persistent_id(self, value: Any) -> tuple[str, str, str] | None:
        """Return the key, the type's name and the device of a storage, and None for other values.

        The id is a plain tuple, so that the pickle names no class of ours.
        """
        if type(value) not in self._storage_types:
            if type(value).__name__ == "DTensor" and not is_whole(value):
                raise TypeError(_ONE_SHARD)
            return None
        torch = self._torch
        if type(value) is torch.TypedStorage:
            storage = value._untyped_storage
            dtype = value.dtype
        else:
            storage = value
            dtype = torch.uint8
        address = storage._cdata
        if address not in self._stored_by_address:
            as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self._stored_by_address[address] = _StoredStorage(self._store(as_bytes), storage)
        key = self._stored_by_address[address].key
        return key, str(dtype).removeprefix("torch."), str(storage.device)


def dump(value: Any, file: IO[bytes], store: StoreBytes) -> list[str]:
    """Pickle `value`. Returns the keys of the arrays that `load` needs as its `buffers`."""
    pickler_class = _TorchPickler if "torch" in sys.modules else _Pickler
    pickler = pickler_class(file, store)
    pickler.dump(value)
    return pickler.buffer_keys


class Unpickler(pickle.Unpickler):
    """Reads the pickles of any release, by finding each class under its current name."""

    def __init__(self, file: IO[bytes], stand_ins: StandIns, buffers: Iterable[Any] = ()) -> None:
        super().__init__(file, buffers=buffers)
        self._stand_ins = stand_ins

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._stand_ins:
            return self._stand_ins[module, name]
        if name == "_builtin_type" and module.startswith("cloudpickle"):
            return find_builtin_type
        try:
            return super().find_class(*current_name(module, name))
        except (ImportError, AttributeError):
            refuse_if_pythons_own(module, name)
            raise


class _TorchUnpickler(Unpickler):
    """Also puts back the storages that `_TorchPickler` stored outside the pickle."""

    def __init__(self, file: IO[bytes], buffers: Iterable[Any], read: ReadBytes) -> None:
        stand_ins = {("torch.storage", "_load_from_bytes"): _load_embedded_storage}
        super().__init__(file, stand_ins, buffers)
        self._read = read
        self._storages: dict[str, Any] = {}

    def persistent_load(self, storage_id: tuple[str, str, str]) -> Any:
        import torch

        key, dtype, device = storage_id
        if key not in self._storages:
            self._storages[key] = self._read(key, device).untyped_storage()
        return torch.TypedStorage(
            wrap_storage=self._storages[key], dtype=getattr(torch, dtype), _internal=True
        )


def _load_embedded_storage(data: bytes) -> Any:
    """Load a storage from inside a pickle, which is where checkpoint format 1 kept storages.

    Torch writes the storage of its newer types as untyped, but can only read it as bytes.
    """
    import torch

    untyped = b"ctorch.storage\nUntypedStorage\n"
    if untyped in data[:512]:  # The type is named at the start, ahead of the storage's own bytes.
        data = data.replace(untyped, b"ctorch\nByteStorage\n", 1)
    return torch.load(io.BytesIO(data), weights_only=False)


def load(file: IO[bytes], buffers: Iterable[Any], read: ReadBytes) -> Any:
    """Unpickle what `dump` wrote. `buffers` are the arrays whose keys `dump` returned."""
    return _TorchUnpickler(file, buffers, read).load()


def dumps(value: Any) -> bytes:
    """Returns an ordinary pickle, which holds all its data itself."""
    file = io.BytesIO()
    CodePickler(file).dump(value)
    return file.getvalue()


def loads(data: bytes, stand_ins: StandIns | None = None) -> Any:
    """Unpickle an ordinary pickle, which holds all its data itself, from any release."""
    return Unpickler(io.BytesIO(data), stand_ins or {}).load()
