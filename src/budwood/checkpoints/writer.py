"""Writing one checkpoint."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from budwood.checkpoints.encoder import Encoder
from budwood.checkpoints.manifest import FORMAT, MANIFEST, STATE, Manifest, measure
from budwood.checkpoints.tensor_set import PreviousCheckpoint
from budwood.files import StagedPath, walk
from budwood.protocol.records import CheckpointRecord, Part

ARRAY_NOTE_PREFIX = "$budwood."
"""Begins the name of a note of the runtime that holds arrays, and so is stored as a value."""


class CheckpointWriter:
    """Fills a folder beside the final one, which nothing ever reads, and renames it when whole."""

    def __init__(self, folder: Path) -> None:
        self.id = folder.name
        self._final = folder
        self._staged = StagedPath.beside(folder)
        self._staged.path.mkdir(parents=True)
        self._encoder = Encoder(self._staged.path)
        self.tensors = self._encoder.tensors
        self._values: dict[str, Any] = {}

    def add(self, values: Mapping[str, Any], *, copy: bool = False, store_paths: bool) -> None:
        """A `Path` among `values` is stored as a file; with `store_paths`, nested ones are too."""
        for name, value in values.items():
            self._values[name] = self._encoder.encode(
                name, value, copy=copy, store_paths=store_paths or isinstance(value, Path)
            )

    def commit(
        self,
        pending: CheckpointRecord,
        seed: int,
        runtime: dict[str, Any],
        previous: PreviousCheckpoint | None,
    ) -> CheckpointRecord:
        """`runtime` is JSON data that a trial needs to continue, and that users never see."""
        state = {
            "values": list(self._values.items()),
            "own_files": self.tensors.own_files(),
            "buffers": self._encoder.buffers,
            "runtime": runtime,
        }
        (self._staged.path / STATE).write_text(json.dumps(state))
        written = [*self._encoder.written, *self.tensors.write(self._staged.path, previous)]
        parts = sorted(self._all_parts(written), key=lambda part: part.name)
        record = msgspec.structs.replace(pending, committed=True, parts=tuple(parts))
        (self._staged.path / MANIFEST).write_bytes(
            msgspec.json.encode(Manifest(FORMAT, record, seed))
        )
        self._staged.publish(self._final)
        return record

    def _all_parts(self, written: list[Part]) -> Iterator[Part]:
        """Only the files whose checksums were not taken as they were written are read again."""
        known = {part.name: part for part in written}
        for parent, names in walk(self._staged.path):
            for name in names:
                relative = os.path.relpath(parent / name, self._staged.path).replace(os.sep, "/")
                yield known.get(relative) or measure(self._staged.path, relative)

    def abandon(self) -> None:
        self._staged.discard()
