"""Tensors that are spread over the ranks of a group: torch's `DTensor`, as FSDP2 makes them.

A checkpoint holds each such tensor whole. So it loads without a group, and any number of ranks can
cut their own shards out of it.
"""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypedDict

from budwood import limits
from budwood.checkpoints.tensor_files import raw_bytes
from budwood.trial.state import walk

Path = tuple[Any, ...]
"""The keys and indexes that lead to a tensor, through dicts, lists and tuples."""


class ShardedNote(TypedDict):
    """Where a checkpoint has a sharded tensor, and how. The keys are the format on disk."""

    paths: list[Path]
    """The whole tensor is stored at the first path. The others held the same memory."""
    mesh: list[str | None]
    """The name of each dimension of the device mesh."""
    split: list[int | None]
    """For each dimension of the mesh, the tensor's dimension that is split along it, if any."""
    requires_grad: bool


class Shard(NamedTuple):
    """The block of a sharded tensor that one rank holds."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    content: Any
    """The elements, as a flat array of bytes."""


Shards = dict[tuple[Path, ...], Shard]
"""One rank's shard of each tensor, by the paths at which the state holds the tensor."""


class ShardedTensors:
    """The sharded tensors of one rank's state.

    Attributes:
        rest: The state with None in the place of each sharded tensor.
        notes: A note for each tensor.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self.notes: list[ShardedNote] = []
        self._tensors: list[Any] = []
        notes_by_memory: dict[Any, ShardedNote] = {}
        found = list(find(state))
        for path, tensor in found:
            memory = _memory_of(tensor)
            if memory not in notes_by_memory:
                notes_by_memory[memory] = _note_of(tensor, path)
                self.notes.append(notes_by_memory[memory])
                self._tensors.append(tensor)
            notes_by_memory[memory]["paths"].append(path)
        self.rest = replaced(state, {path: None for path, _ in found})

    def shards(self) -> Shards:
        shards = {}
        for note, tensor in zip(self.notes, self._tensors, strict=True):
            [chunk] = tensor.__create_chunk_list__()
            content = raw_bytes(tensor.detach().to_local())
            shards[tuple(note["paths"])] = Shard(tuple(chunk.offsets), tuple(chunk.sizes), content)
        return shards

    def with_whole_tensors(self, others: list[Shards]) -> dict[str, Any]:
        """Returns the state with each tensor put together from the shards of all ranks."""
        own = self.shards()
        for paths in {paths for shards in others for paths in shards.keys() ^ own.keys()}:
            raise TypeError(
                f"{_name(paths[0])} is a sharded tensor on only some ranks, so it cannot be saved. "
                "Every rank must hold the same sharded tensors"
            )
        whole = {
            paths[0]: _put_together(paths[0], tensor, [each[paths] for each in (own, *others)])
            for paths, tensor in zip(own, self._tensors, strict=True)
        }
        state: dict[str, Any] = replaced(self.rest, whole)
        return state


def is_in_use() -> bool:
    return "torch.distributed.tensor" in sys.modules


def is_sharded(value: Any) -> bool:
    return type(value).__name__ == "DTensor" and is_in_use()


def find(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the sharded tensors inside the containers that a checkpoint stores as JSON."""
    if is_sharded(value):
        yield path, value
    elif (
        type(value).__name__ in ("dict", "OrderedDict", "list", "tuple")
        and len(path) < limits.NESTING
    ):
        for key, part in walk.items(value):
            if type(key) in (str, int) and type(part) not in (int, float, str):
                yield from find(part, (*path, key))


def replaced(value: Any, replacements: dict[Path, Any]) -> Any:
    """Returns the value with others at these paths. The containers on the way are copied."""
    if not replacements:
        return value
    if () in replacements:
        return replacements[()]
    by_key: dict[Any, dict[Path, Any]] = {}
    for (key, *rest), replacement in replacements.items():
        by_key.setdefault(key, {})[tuple(rest)] = replacement
    container = list(value) if type(value) is tuple else copy.copy(value)
    for key, inner in by_key.items():
        container[key] = replaced(container[key], inner)
    return tuple(container) if type(value) is tuple else container


def cut_shards(
    state: dict[str, Any], whole: dict[str, Any], notes: list[ShardedNote], live: Iterable[Any]
) -> dict[str, Any]:
    """Returns `state` with this rank's shards of the tensors in `whole`.

    The shards are put on the meshes of the `live` tensors. If no live tensor is sharded, the
    function trains without a group, and gets whole tensors.
    """
    meshes = list({tensor.device_mesh: None for tensor in live})
    replacements: dict[Path, Any] = {}
    for note in notes:
        first_path, *_ = paths = [tuple(path) for path in note["paths"]]
        if first_path[0] not in whole:
            continue  # The value is private.
        tensor: Any = whole
        for key in first_path:
            tensor = tensor[key]
        if meshes:
            tensor = _own_shard(tensor, _mesh_for(note, meshes), note["split"])
        tensor.requires_grad_(note["requires_grad"])
        replacements |= {path: tensor for path in paths if path[0] in state}
    restored: dict[str, Any] = replaced(state, replacements)
    return restored


def _name(path: Path) -> str:
    if path[0].startswith("$"):
        return "a tensor that the loop has changed"
    return repr(".".join(map(str, path)))


def _memory_of(tensor: Any) -> tuple[Any, ...]:
    """The storage is known by its handle, as an empty shard has no address."""
    local = tensor._local_tensor
    place = (local.untyped_storage()._cdata, local.storage_offset(), local.stride())
    return *place, tensor.shape, tensor.dtype, tensor.placements, tensor.requires_grad


def _dimensions_of(mesh: Any) -> list[str | None]:
    return list(mesh.mesh_dim_names or [None] * mesh.ndim)


def _note_of(tensor: Any, path: Path) -> ShardedNote:
    split = []
    for placement in tensor.placements:
        if type(placement).__name__ not in ("Shard", "Replicate"):
            raise TypeError(
                f"{_name(path)} has the placement {placement!r}, and Budwood saves only Shard and "
                "Replicate. Redistribute the tensor before the end of the step"
            )
        split.append(getattr(placement, "dim", None))
    return ShardedNote(
        paths=[],
        mesh=_dimensions_of(tensor.device_mesh),
        split=split,
        requires_grad=tensor.requires_grad,
    )


def _put_together(path: Path, tensor: Any, shards: list[Shard]) -> Any:
    import torch

    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    # Where ranks hold replicas of one block, the lowest rank's is taken.
    distinct = {shard.offsets: shard for shard in reversed(shards) if math.prod(shard.sizes)}
    if sum(math.prod(shard.sizes) for shard in distinct.values()) != whole.numel():
        raise TypeError(f"{_name(path)} cannot be saved, as the ranks do not hold all its shards")
    for offsets, sizes, content in distinct.values():
        block = torch.empty(sizes, dtype=tensor.dtype, device="cpu")
        raw_bytes(block)[:] = content
        places = zip(offsets, sizes, strict=True)
        whole[tuple(slice(offset, offset + size) for offset, size in places)] = block
    return whole


def _mesh_for(note: ShardedNote, meshes: list[Any]) -> Any:
    matching = [mesh for mesh in meshes if _dimensions_of(mesh) == note["mesh"]]
    if len(matching) != 1:
        raise ValueError(
            f"{_name(note['paths'][0])} was saved on a device mesh with the dimensions "
            f"{note['mesh']}, and the function has {len(matching)} such meshes. Build the mesh as "
            "before, and give different meshes different mesh_dim_names"
        )
    return matching[0]


def _own_shard(whole: Any, mesh: Any, split: list[int | None]) -> Any:
    from torch.distributed import tensor as dtensor

    placements = [dtensor.Replicate() if dim is None else dtensor.Shard(dim) for dim in split]
    # With no source rank, each rank cuts its shard out of its own copy, and nothing is sent.
    return dtensor.distribute_tensor(whole, mesh, placements, src_data_rank=None)
