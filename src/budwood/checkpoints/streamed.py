"""A tensor that is written piece by piece, and so is never whole in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from budwood.checkpoints.tensor_files import TensorSpec, header_for, raw_bytes, write_part
from budwood.protocol.records import Part

KEY = "rows"


@dataclass(frozen=True)
class StreamedTensor:
    size: tuple[int, ...]
    kind: str
    pieces: Callable[[], Iterable[Any]]
    """Gives contiguous arrays, each with some of its rows."""

    def write(self, folder: Path, name: str) -> Part:
        header = header_for({KEY: TensorSpec(self.kind, self.size)})
        return write_part(folder, name, chain([header], map(raw_bytes, self.pieces())))
