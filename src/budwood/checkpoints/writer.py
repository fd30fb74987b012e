"""Writing one checkpoint."""

from __future__ import annotations

import json
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from budwood.checkpoints.codec import Encoder
from budwood.core.model import CheckpointRecord, Part

FORMAT = 1
MANIFEST = "checkpoint.json"
STATE = "state.json"
BULKY = "$budwood."
"""Begins the name of a note of the runtime that holds arrays, and so is stored as a value."""


class Manifest(msgspec.Struct):
    """Lets a checkpoint be used with no run around it."""

    format: int
    record: CheckpointRecord
    seed: int
    """The seed of the first ancestor of the trial that wrote it."""


def measure(folder: Path, name: str) -> Part:
    checksum = size = 0
    with open(folder / name, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            checksum, size = zlib.crc32(block, checksum), size + len(block)
    return Part(name, size, checksum)


class CheckpointWriter:
    """Fills a folder beside the final one, which nothing ever reads, and renames it when whole."""

    def __init__(self, folder: Path) -> None:
        self._final, self.id = folder, folder.name
        self._aside = folder.with_name(f"{folder.name}.partial")
        self._aside.mkdir(parents=True)
        self.encoder = Encoder(self._aside)
        self._values: dict[str, Any] = {}

    def add(self, values: Mapping[str, Any], *, copy: bool = False, store_paths: bool) -> None:
        """A `Path` among `values` is stored as a file; with `store_paths`, nested ones are too."""
        for name, value in values.items():
            self._values[name] = self.encoder.encode(
                name, value, copy=copy, store_paths=store_paths or isinstance(value, Path)
            )

    def commit(
        self, pending: CheckpointRecord, seed: int, runtime: dict[str, Any]
    ) -> CheckpointRecord:
        """`runtime` is JSON data that a trial needs to continue, and that users never see."""
        self.encoder.finish()
        state = {"values": list(self._values.items()), "runtime": runtime}
        (self._aside / STATE).write_text(json.dumps(state))
        files = (path for path in self._aside.rglob("*") if path.is_file())
        names = sorted(path.relative_to(self._aside).as_posix() for path in files)
        parts = tuple(measure(self._aside, name) for name in names)
        record = msgspec.structs.replace(pending, committed=True, parts=parts)
        (self._aside / MANIFEST).write_bytes(msgspec.json.encode(Manifest(FORMAT, record, seed)))
        self._aside.rename(self._final)
        return record

    def abandon(self) -> None:
        shutil.rmtree(self._aside, ignore_errors=True)
