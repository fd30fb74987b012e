"""Looking at a few elements of an array, to notice a change without reading all of it."""

from __future__ import annotations

import math
from typing import Any

_SAMPLE_SIZE = 256


def sample_of(array: Any) -> Any:
    """Returns evenly spaced elements of a tensor or a numpy array. They may share its memory.

    >>> import numpy as np
    >>> sample_of(np.arange(600))[:4].tolist()
    [0, 3, 6, 9]
    """
    stride = math.prod(array.shape) // _SAMPLE_SIZE + 1
    if hasattr(array, "detach"):
        return array.detach().reshape(-1)[::stride]
    return array.flat[::stride]
