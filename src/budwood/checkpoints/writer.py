"""Writing one checkpoint."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from budwood.checkpoints.encoder import Encoder
from budwood.checkpoints.manifest import FORMAT, MANIFEST, STATE, Manifest, measure
from budwood.checkpoints.tensor_files import write_part
from budwood.checkpoints.tensor_set import PreviousCheckpoint
from budwood.files import StagedPath, walk
from budwood.protocol.records import CheckpointRecord, Part

ARRAY_NOTE_PREFIX = "$budwood."
"""Begins the name of a note that holds arrays. JSON cannot hold it, so it is stored as a value."""


class CheckpointWriter:
    """Writes a checkpoint into a temporary folder, and renames that folder once it is whole.

    A kill at any moment therefore leaves either a whole checkpoint or none. Nothing is synced
    here, so that no trial waits for the disk: the driver's `Syncer` does that afterwards.
    """

    def __init__(self, folder: Path) -> None:
        self.id = folder.name
        self._final_folder = folder
        self._staged = StagedPath.beside(folder)
        self._staged.path.mkdir(parents=True)
        self._encoder = Encoder(self._staged.path)
        self.tensors = self._encoder.tensors
        self._encoded_values: dict[str, Any] = {}
        self._added_parts: dict[str, Part] = {}

    def add(self, values: Mapping[str, Any], *, copy: bool = False, store_paths: bool) -> None:
        """Add values to the checkpoint. Their tensors are written by `commit`.

        Without `copy`, the tensors must not change until then. A value that is a `Path` is always
        stored as a file; with `store_paths`, so is a `Path` inside another value.
        """
        for name, value in values.items():
            self._encoded_values[name] = self._encoder.encode(
                name, value, copy=copy, store_paths=store_paths or isinstance(value, Path)
            )

    def write_file(self, name: str, content: Iterable[Any]) -> None:
        """Write flat buffers of bytes to a part, in place of one from a save that was given up."""
        (self._staged.path / name).unlink(missing_ok=True)
        self._added_parts[name] = write_part(self._staged.path, name, content)

    def link_file(self, source: Path, part: Part) -> None:
        """Take in a file whose checksum is known. The source stays, and must never change."""
        target = self._staged.path / part.name
        target.unlink(missing_ok=True)
        try:
            os.link(source, target)
        except OSError:  # The file system has no hard links.
            shutil.copyfile(source, target)
        self._added_parts[part.name] = part

    def commit(
        self,
        pending: CheckpointRecord,
        seed: int,
        notes: dict[str, Any],
        previous: PreviousCheckpoint | None,
    ) -> CheckpointRecord:
        """Write the remaining files, give the folder its name, and return the completed record.

        Args:
            pending: The checkpoint's record, which has no parts yet.
            seed: The seed for the manifest.
            notes: What a trial needs to continue, as JSON data. Users never see them.
            previous: The checkpoint whose files are shared wherever a tensor has not changed.
        """
        folder = self._staged.path
        state = {
            "values": list(self._encoded_values.items()),
            "own_files": self.tensors.own_files(),
            "buffers": self._encoder.buffer_keys,
            "runtime": notes,
        }
        (folder / STATE).write_text(json.dumps(state))
        tensor_parts = [*self._encoder.streamed_parts, *self.tensors.write(folder, previous)]
        parts = self._list_parts([*tensor_parts, *self._added_parts.values()])
        record = msgspec.structs.replace(pending, committed=True, parts=parts)
        manifest = Manifest(FORMAT, record, seed)
        (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
        self._staged.publish(self._final_folder)
        return record

    def abandon(self) -> None:
        """Remove what has been written of a checkpoint that will not be committed."""
        self._staged.discard()

    def _list_parts(self, tensor_parts: list[Part]) -> tuple[Part, ...]:
        """List every file by name. Tensor files got their checksums as they were written."""
        folder = self._staged.path
        measured = {part.name: part for part in tensor_parts}
        parts = []
        for parent, names in walk(folder):
            for name in names:
                relative = os.path.relpath(parent / name, folder).replace(os.sep, "/")
                parts.append(measured.get(relative) or measure(folder, relative))
        return tuple(sorted(parts, key=lambda part: part.name))
