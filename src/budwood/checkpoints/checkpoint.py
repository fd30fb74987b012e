"""Reading a checkpoint."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from budwood.checkpoints.codec import decode
from budwood.checkpoints.writer import BULKY, FORMAT, MANIFEST, STATE, Manifest, measure
from budwood.errors import StorageError


class DamagedCheckpoint(StorageError):
    pass


class _Version(msgspec.Struct):
    format: int


def read_manifest(folder: Path) -> Manifest:
    """The manifest, once every part has been checked against it."""
    if not folder.exists():
        raise DamagedCheckpoint(
            f"there is no checkpoint at {folder}: it was moved, or its run no longer keeps it"
        )
    try:
        text = (folder / MANIFEST).read_bytes()
        if (version := msgspec.json.decode(text, type=_Version).format) > FORMAT:
            raise StorageError(
                f"the checkpoint {folder} has format {version}, and this Budwood reads up to "
                f"{FORMAT}: upgrade Budwood"
            )
        manifest = msgspec.json.decode(text, type=Manifest)
        for part in manifest.record.parts:
            if measure(folder, part.name) != part:
                raise DamagedCheckpoint(
                    f"the checkpoint {folder} is damaged: {part.name} does not match its checksum"
                )
    except (OSError, msgspec.DecodeError) as error:
        raise DamagedCheckpoint(f"the checkpoint {folder} is damaged: {error}") from None
    return manifest


def read_state(
    folder: Path, *, files: Path | None = None, devices: bool = False, private: bool = True
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The saved values, and the runtime's own notes."""
    read_manifest(folder)
    state = json.loads((folder / STATE).read_text())
    notes = state["runtime"]
    left_out = () if private else notes.get("private", ())
    pairs = [pair for pair in state["values"] if pair[0] not in left_out]
    values = dict(decode(pairs, folder, files=files, devices=devices))
    notes |= {name: values.pop(name) for name in list(values) if name.startswith(BULKY)}
    return values, notes


@dataclass(frozen=True)
class Checkpoint:
    """A trial's state after `step` steps. Give it, or its `path`, to `start_from`."""

    path: Path
    step: int
    version: int = 0
    """The updates that its model has had, counted by `bw.batches`."""

    def load(self) -> dict[str, Any]:
        """The state, by the names given to `bw.steps` or `bw.report`, with tensors on the CPU.

        This may unpickle, so load only checkpoints that you trust.
        """
        return read_state(self.path)[0]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step}, path={str(self.path)!r})"
