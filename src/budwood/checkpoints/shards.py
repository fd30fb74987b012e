"""Sharded tensors in a checkpoint: each rank has one safetensors file with its own shards.

The state has None in the place of such a tensor, and a note says where its shards are. From the
notes, the planner of `torch.distributed.checkpoint` works out which blocks of which shards make up
a rank's shard in a group of any size, or the whole tensor. Only those blocks are read.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from budwood.checkpoints.manifest import SHARDS_PREFIX, check_parts
from budwood.checkpoints.tensor_files import TensorFile
from budwood.protocol.records import Part

_READ_BYTES = 1 << 24
"""A block that cannot be read straight into its place is read in pieces of about this size."""

KeyPath = tuple[Any, ...]
"""The keys and indexes that lead to a tensor, through dicts, lists and tuples."""


class StoredShard(TypedDict):
    """One rank's block of a sharded tensor. The keys are the format on disk."""

    file: str
    key: str
    offsets: list[int]
    sizes: list[int]


class ShardedNote(TypedDict):
    """Where a checkpoint has a sharded tensor, and how. The keys are the format on disk."""

    paths: list[KeyPath]
    """The places at which the state has held this one tensor."""
    shape: list[int]
    dtype: str
    mesh: list[str | None]
    """The name of each dimension of the device mesh."""
    split: list[int | None]
    """For each dimension of the mesh, the tensor's dimension that is split along it, if any."""
    requires_grad: bool
    shards: list[StoredShard]


class ShardFile(NamedTuple):
    """The file of another rank's shards, which waits to become a part of a checkpoint."""

    path: Path
    part: Part


Allocate = Callable[[ShardedNote], Any]
"""Returns the empty tensor or `DTensor` that is to be filled from the shards in the note."""


def file_name(rank: int) -> str:
    return f"{SHARDS_PREFIX}{rank}.safetensors"


def allocate_whole(note: ShardedNote) -> Any:
    import torch

    return torch.empty(note["shape"], dtype=getattr(torch, note["dtype"]), device="cpu")


class LoadedTensors:
    """The tensors of some notes, read from a checkpoint. Without `allocate`, they are whole."""

    def __init__(
        self,
        folder: Path,
        parts: Sequence[Part],
        notes: Sequence[ShardedNote],
        allocate: Allocate | None,
    ) -> None:
        tensors = list(map(allocate or allocate_whole, notes))
        _fill(tensors, notes, folder, parts)
        self._by_path: dict[KeyPath, Any] = {}
        for note, tensor in zip(notes, tensors, strict=True):
            tensor.requires_grad_(note["requires_grad"])
            self._by_path |= {tuple(path): tensor for path in note["paths"]}

    def put_into(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns the values with each tensor at those of its paths that the values have."""
        tensors = {path: tensor for path, tensor in self._by_path.items() if path[0] in values}
        completed: dict[str, Any] = replaced(values, tensors)
        return completed


def is_needed(note: ShardedNote, names: Container[str], private_names: Container[str]) -> bool:
    """A tensor that a private value holds first belongs to that value."""
    owners = [path[0] for path in note["paths"]]
    return owners[0] not in private_names and any(name in names for name in owners)


def replaced(value: Any, replacements: dict[KeyPath, Any]) -> Any:
    """Returns the value with others at these paths. The containers on the way are copied."""
    if not replacements:
        return value
    if () in replacements:
        return replacements[()]
    by_key: dict[Any, dict[KeyPath, Any]] = {}
    for (key, *rest), replacement in replacements.items():
        by_key.setdefault(key, {})[tuple(rest)] = replacement
    container = list(value) if type(value) is tuple else copy.copy(value)
    for key, inner in by_key.items():
        container[key] = replaced(container[key], inner)
    return tuple(container) if type(value) is tuple else container


def _fill(
    tensors: list[Any], notes: Sequence[ShardedNote], folder: Path, parts: Sequence[Part]
) -> None:
    """Fill each tensor from its note's shards. A file is checked before its first block is read."""
    from torch.distributed.checkpoint import DefaultLoadPlanner

    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(
        {str(index): each for index, each in enumerate(tensors)}, _metadata(notes)
    )
    files: dict[str, TensorFile] = {}
    for item in planner.create_local_plan().items:
        shard = notes[int(item.storage_index.fqn)]["shards"][item.storage_index.index]
        name = shard["file"]
        if name not in files:
            check_parts(folder, [part for part in parts if part.name == name])
            files[name] = TensorFile(folder / name)
        block = planner.resolve_tensor(item).detach()
        _read_block(files[name], shard, item.storage_offsets, block)
        planner.commit_tensor(item, block)


def _metadata(notes: Sequence[ShardedNote]) -> Any:
    """Returns the notes in torch's form, in which each tensor is named by its index."""
    import torch
    from torch.distributed.checkpoint import metadata

    described = {}
    for index, note in enumerate(notes):
        chunks = [
            metadata.ChunkStorageMetadata(torch.Size(shard["offsets"]), torch.Size(shard["sizes"]))
            for shard in note["shards"]
        ]
        properties = metadata.TensorProperties(getattr(torch, note["dtype"]))
        shape = torch.Size(note["shape"])
        described[str(index)] = metadata.TensorStorageMetadata(properties, shape, chunks)
    return metadata.Metadata(described)


def _read_block(file: TensorFile, shard: StoredShard, offsets: Sequence[int], block: Any) -> None:
    """Fill `block` with the elements of a stored shard that begin at these offsets."""
    import torch

    if block.numel() == 0:
        return
    if block.ndim == 0:
        block = block.view(1)
        offsets = [0]
    row_shape = tuple(shard["sizes"][1:])
    row_bytes = math.prod(row_shape) * block.element_size()
    if block.is_cpu and block.is_contiguous() and block.shape[1:] == row_shape:
        file.read_into(shard["key"], block, skipped_bytes=offsets[0] * row_bytes)
        return
    columns = [
        slice(start, start + size) for start, size in zip(offsets[1:], block.shape[1:], strict=True)
    ]
    first_row = offsets[0]
    for piece in block.split(max(_READ_BYTES // row_bytes, 1)):
        rows = torch.empty((len(piece), *row_shape), dtype=block.dtype, device="cpu")
        file.read_into(shard["key"], rows, skipped_bytes=first_row * row_bytes)
        piece.copy_(rows[(slice(None), *columns)])
        first_row += len(piece)
