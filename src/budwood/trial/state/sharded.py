"""Tensors that are spread over the ranks of a group: torch's `DTensor`, as FSDP2 makes them.

Each rank saves and restores only its own shards, in the form of `checkpoints/shards.py`. The
planners of `torch.distributed.checkpoint` are used without its collective calls, because only the
leader knows whether a step is saved, and the function may have ended its process group by then.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from budwood import limits
from budwood.checkpoints.tensor_files import DTYPES, TensorSpec, header_for, raw_bytes
from budwood.trial.state import walk

if TYPE_CHECKING:
    from budwood.checkpoints.shards import KeyPath, ShardedNote


class Shard(NamedTuple):
    """The block of a sharded tensor that one rank saves."""

    key: str
    """The block's name in the rank's file."""
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


Shards = dict[tuple["KeyPath", ...], Shard | None]
"""One rank's shard of each tensor, by the paths at which the state holds the tensor.

The shard is None if it is empty, or if it is a replica of one that another rank saves.
"""


class ShardedTensors:
    """The sharded tensors of one rank's state.

    Attributes:
        rest: The state with None in the place of each sharded tensor.
        shards: The blocks that this rank saves.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        from budwood.checkpoints.shards import replaced

        notes: dict[Any, ShardedNote] = {}
        tensors = []
        found = list(find(state))
        for path, tensor in found:
            memory = _memory_of(tensor)
            if memory not in notes:
                notes[memory] = _note_of(tensor, path)
                tensors.append(tensor)
            notes[memory]["paths"].append(path)
        self._notes = list(notes.values())
        self.rest: dict[str, Any] = replaced(state, {path: None for path, _ in found})
        self.shards: Shards = {tuple(note["paths"]): None for note in self._notes}
        self._blocks: dict[str, Any] = {}
        if tensors:
            self._plan(tensors)

    def _plan(self, tensors: list[Any]) -> None:
        from torch.distributed.checkpoint import DefaultSavePlanner

        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(
            {
                str(index): tensor.detach()
                for index, tensor in enumerate(tensors)
                if _is_the_first_replica(tensor)
            }
        )
        for item in planner.create_local_plan().items:
            chunk = item.tensor_data.chunk
            if math.prod(chunk.sizes) == 0:
                continue
            paths = self._notes[int(item.index.fqn)]["paths"]
            key = f"{'.'.join(map(str, paths[0]))}#{item.index.fqn}"
            self.shards[tuple(paths)] = Shard(key, tuple(chunk.offsets), tuple(chunk.sizes))
            self._blocks[key] = planner.resolve_data(item)

    def file_content(self) -> Iterator[Any]:
        """Yield the buffers of this rank's file. A GPU's blocks come to the CPU one at a time."""
        # With the widest types first, every tensor is aligned in the file.
        keys = sorted(self._blocks, key=lambda key: -self._blocks[key].element_size())
        yield header_for({key: _spec_of(self._blocks[key]) for key in keys})
        for key in keys:
            yield raw_bytes(self._blocks[key])

    def notes(self, others: dict[int, Shards]) -> list[ShardedNote]:
        """Returns the leader's notes, given the shards of each other rank."""
        from budwood.checkpoints.shards import StoredShard, file_name

        unmatched = [
            paths for each in others.values() for paths in each.keys() ^ self.shards.keys()
        ]
        if unmatched:
            raise TypeError(
                f"{_name(unmatched[0][0])} is a sharded tensor on only some ranks, so it cannot be "
                "saved. Every rank must hold the same sharded tensors"
            )
        by_rank = sorted({0: self.shards, **others}.items())
        for note in self._notes:
            # Ranks on separate meshes may hold the same block. The lowest rank's is taken.
            distinct: dict[tuple[int, ...], StoredShard] = {}
            for rank, shards in by_rank:
                shard = shards[tuple(note["paths"])]
                if shard is not None and shard.offsets not in distinct:
                    distinct[shard.offsets] = StoredShard(
                        file=file_name(rank),
                        key=shard.key,
                        offsets=list(shard.offsets),
                        sizes=list(shard.sizes),
                    )
            note["shards"] = list(distinct.values())
            elements = sum(math.prod(each["sizes"]) for each in note["shards"])
            if elements != math.prod(note["shape"]):
                raise TypeError(
                    f"{_name(note['paths'][0])} cannot be saved, as the ranks do not hold all its "
                    "shards"
                )
        return self._notes


def is_in_use() -> bool:
    return "torch.distributed.tensor" in sys.modules


def is_sharded(value: Any) -> bool:
    return type(value).__name__ == "DTensor" and is_in_use()


def find(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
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


def allocate_shard(note: ShardedNote, meshes: list[Any]) -> Any:
    """Returns an empty `DTensor` for a saved one, on the matching one of the function's meshes.

    A function with no mesh trains without a group, and gets a whole tensor.
    """
    import torch
    from torch.distributed import tensor as dtensor

    from budwood.checkpoints.shards import allocate_whole

    if not meshes:
        return allocate_whole(note)
    placements = [
        dtensor.Replicate() if dim is None else dtensor.Shard(dim) for dim in note["split"]
    ]
    return dtensor.empty(
        note["shape"],
        dtype=getattr(torch, note["dtype"]),
        device_mesh=_mesh_for(note, meshes),
        placements=placements,
    )


def _name(path: KeyPath) -> str:
    if path[0].startswith("$"):
        return "a tensor that the loop has changed"
    return repr(".".join(map(str, path)))


def _memory_of(tensor: Any) -> tuple[Any, ...]:
    """The storage is known by its handle, as an empty shard has no address."""
    local = tensor.to_local()
    place = (local.untyped_storage()._cdata, local.storage_offset(), local.stride())
    return *place, tensor.shape, tensor.dtype, tensor.placements, tensor.requires_grad


def _dimensions_of(mesh: Any) -> list[str | None]:
    return list(mesh.mesh_dim_names or [None] * mesh.ndim)


def _note_of(tensor: Any, path: KeyPath) -> ShardedNote:
    split = []
    for placement in tensor.placements:
        if type(placement).__name__ not in ("Shard", "Replicate"):
            raise TypeError(
                f"{_name(path)} has the placement {placement!r}, and Budwood saves only Shard and "
                "Replicate. Redistribute the tensor before the end of the step"
            )
        split.append(getattr(placement, "dim", None))
    return {
        "paths": [],
        "shape": list(tensor.shape),
        "dtype": TensorSpec.of(tensor).dtype,
        "mesh": _dimensions_of(tensor.device_mesh),
        "split": split,
        "requires_grad": tensor.requires_grad,
        "shards": [],
    }


def _is_the_first_replica(tensor: Any) -> bool:
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return False  # This rank is not on the tensor's mesh.
    places = zip(tensor.placements, coordinate, strict=True)
    return all(index == 0 for placement, index in places if placement.is_replicate())


def _spec_of(block: Any) -> TensorSpec:
    """A type that safetensors lacks, such as a complex one, is stored as bytes."""
    spec = TensorSpec.of(block)
    return spec if spec.dtype in DTYPES else TensorSpec("uint8", (block.nbytes,))


def _mesh_for(note: ShardedNote, meshes: list[Any]) -> Any:
    matching = [mesh for mesh in meshes if _dimensions_of(mesh) == note["mesh"]]
    if len(matching) != 1:
        raise ValueError(
            f"{_name(note['paths'][0])} was saved on a device mesh with the dimensions "
            f"{note['mesh']}, and the function has {len(matching)} such meshes. Build the mesh as "
            "before, and give different meshes different mesh_dim_names"
        )
    return matching[0]
