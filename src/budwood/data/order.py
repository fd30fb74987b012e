"""The order of the samples in a pass, which follows from the seed and the epoch alone.

A sample's *id* is its index in the data set, and its *position* is its index in the pass.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np


@lru_cache(maxsize=8)
def _permutation(length: int, *seed: int) -> np.ndarray:
    import numpy as np

    return np.random.default_rng(seed).permutation(length)


class BlockOrder(NamedTuple):
    """The blocks of a data set, in the order of one epoch."""

    ids: list[range]
    """The ids in each block."""
    starts: list[int]
    """The position at which each block begins, followed by the length of the data set."""


@dataclass(frozen=True, eq=False, repr=False)
class Order:
    """Maps positions to ids. Data on disk is shuffled by blocks, so a pass reads each block once.

    Checkpoints pickle this class.
    """

    edges: tuple[int, ...]
    """The id at which each block begins, followed by the length. Data in memory is one block."""
    seed: int | None
    """The seed of the shuffling, or None to keep the data's own order."""

    @property
    def length(self) -> int:
        return self.edges[-1]

    @lru_cache(maxsize=8)  # noqa: B019
    def blocks(self, epoch: int) -> BlockOrder:
        blocks = [range(start, stop) for start, stop in pairwise(self.edges)]
        if self.seed is not None and len(blocks) > 1:
            shuffled = _permutation(len(blocks), self.seed, epoch).tolist()
            blocks = [blocks[number] for number in shuffled]
        return BlockOrder(blocks, starts=[0, *accumulate(map(len, blocks))])

    def ids(self, epoch: int, *ranges: range) -> np.ndarray:
        """Returns the ids at these ranges of positions. A range may reach beyond the data's end."""
        import numpy as np

        blocks = self.blocks(epoch)
        found = []
        for positions in ranges:
            start = positions.start
            stop = min(positions.stop, self.length)
            while start < stop:
                number = bisect_right(blocks.starts, start) - 1
                block_start = blocks.starts[number]
                stop_in_block = min(stop, blocks.starts[number + 1])
                offsets = slice(start - block_start, stop_in_block - block_start)
                found.append(self._ids_in_block(epoch, number, blocks.ids[number], offsets))
                start = stop_in_block
        return found[0] if len(found) == 1 else np.concatenate(found)

    def _ids_in_block(self, epoch: int, number: int, block: range, offsets: slice) -> np.ndarray:
        import numpy as np

        if self.seed is None:
            return np.arange(offsets.start, offsets.stop) + block.start
        is_only_block = len(self.edges) == 2
        if is_only_block:
            shuffled = _permutation(len(block), self.seed, epoch)
        else:
            shuffled = _permutation(len(block), self.seed, epoch, number + 1)
        ids: np.ndarray = shuffled[offsets] + block.start
        return ids
