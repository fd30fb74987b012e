"""The order of the samples in a pass: a function of the seed and the epoch."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


@lru_cache(maxsize=8)
def _permutation(length: int, *seed: int) -> np.ndarray:
    import numpy as np

    return np.random.default_rng(seed).permutation(length)


@dataclass(frozen=True, eq=False)
class Order:
    """Data on disk is shuffled block by block, so that each block is read once in a pass."""

    edges: tuple[int, ...]
    """Where its blocks begin, and its length. Data in memory is one block."""
    seed: int | None
    """None for the data's own order."""

    @property
    def length(self) -> int:
        return self.edges[-1]

    @lru_cache(maxsize=8)  # noqa: B019
    def blocks(self, epoch: int) -> tuple[list[range], list[int]]:
        """The ids in each block, in this epoch's order, and the positions where they begin."""
        blocks = [range(*pair) for pair in pairwise(self.edges)]
        if self.seed is not None and len(blocks) > 1:
            blocks = [blocks[n] for n in _permutation(len(blocks), self.seed, epoch).tolist()]
        return blocks, [0, *accumulate(map(len, blocks))]

    def ids(self, epoch: int, *positions: range) -> np.ndarray:
        import numpy as np

        (blocks, starts), found = self.blocks(epoch), []
        for own in positions:
            at, stop = own.start, min(own.stop, self.length)
            while at < stop:
                block = blocks[n := bisect_right(starts, at) - 1]
                first, at = at - starts[n], min(stop, starts[n + 1])
                if self.seed is None:
                    found.append(np.arange(first, at - starts[n]) + block.start)
                else:
                    salt = (n + 1,) if len(blocks) > 1 else ()
                    inside = _permutation(len(block), self.seed, epoch, *salt)
                    found.append(inside[first : at - starts[n]] + block.start)
        return found[0] if len(found) == 1 else np.concatenate(found)
