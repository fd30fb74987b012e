"""The state of one rank of a group, as a part of the group's checkpoint.

A *rank part* is a pickle whose tensors and large arrays lie outside it, in *blocks* of bytes. A
block is known by its digest, so bytes that several ranks hold are sent and stored only once.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import numpy
from xxhash import xxh3_128_hexdigest

from budwood.checkpoints import pickling
from budwood.checkpoints.tensor_files import raw_bytes
from budwood.checkpoints.tensor_set import TensorSet
from budwood.system.torch_devices import device_for

Blocks = dict[str, Any]
"""Flat arrays of bytes, by their digests."""


class RankPart(NamedTuple):
    """A pickled value, as the digests of its blocks. Equal parts stand for equal values."""

    pickle: str
    blocks: list[str]
    """The pickle names each of its blocks by an index in this list."""
    buffers: list[str]
    """The indexes of the blocks that are the pickle's out-of-band buffers."""


class StoredPart(TypedDict):
    """A `RankPart` with the checkpoint's keys for digests. The keys are the format on disk."""

    pickle: str
    blocks: list[str]
    buffers: list[str]


def pack(value: Any) -> tuple[RankPart, Blocks]:
    """The blocks may share memory with the value, so use them before training goes on."""
    blocks: Blocks = {}
    digests: list[str] = []

    def add(array: Any) -> str:
        block = raw_bytes(array)
        digest = xxh3_128_hexdigest(block)
        blocks[digest] = block
        return digest

    def store(array: Any) -> str:
        digests.append(add(array))
        return str(len(digests) - 1)

    file = io.BytesIO()
    buffers = pickling.dump(value, file, store)
    pickled = add(numpy.frombuffer(file.getvalue(), "uint8"))
    return RankPart(pickled, digests, buffers), blocks


def store(
    parts: Mapping[int, RankPart], blocks: Blocks, tensors: TensorSet
) -> dict[str, StoredPart]:
    """Add the blocks that `tensors` lacks. Returns the parts as JSON data, by rank."""
    sizes = {blocks[digest].nbytes for part in parts.values() for digest in part.blocks}
    keys = {xxh3_128_hexdigest(content): key for key, content in tensors.contents_of_size(sizes)}

    def key_of(digest: str, name: str) -> str:
        if digest not in keys:
            keys[digest] = tensors.add(name, blocks[digest], copy=False)
        return keys[digest]

    stored = {}
    for rank, part in parts.items():
        name = f"$budwood.rank-{rank}"
        stored[str(rank)] = StoredPart(
            pickle=key_of(part.pickle, name),
            blocks=[key_of(digest, f"{name}.{index}") for index, digest in enumerate(part.blocks)],
            buffers=part.buffers,
        )
    return stored


def load(part: StoredPart, read_bytes: Callable[[str], Any]) -> Any:
    """Returns the value of a part. `read_bytes` gives a new array of the bytes under a key."""

    def read_block(index: str) -> Any:
        return read_bytes(part["blocks"][int(index)])

    def read_storage(index: str, device: str) -> Any:
        import torch

        # The copy gives the tensor memory of torch's own, which can be resized.
        return torch.from_numpy(read_block(index)).to(device_for(torch, device), copy=True)

    file = io.BytesIO(read_bytes(part["pickle"]))
    return pickling.load(file, map(read_block, part["buffers"]), read_storage)
