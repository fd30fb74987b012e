"""A tensor that is written piece by piece, and so is never whole in memory."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KEY = "rows"
_TYPES = {"float32": ("F32", 4), "float64": ("F64", 8), "int64": ("I64", 8)}


@dataclass(frozen=True)
class Streamed:
    size: tuple[int, ...]
    kind: str
    pieces: Callable[[], Iterable[Any]]
    """Gives contiguous arrays, each with some of its rows."""

    def write(self, path: Path) -> None:
        """As a safetensors file, which that library can write only all at once."""
        name, each = _TYPES[self.kind]
        entry = {
            "dtype": name,
            "shape": self.size,
            "data_offsets": (0, math.prod(self.size) * each),
        }
        header = json.dumps({KEY: entry}).encode()
        header += b" " * (-len(header) % 8)
        with open(path, "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for piece in self.pieces():
                file.write(piece.tobytes())
