"""A checkpoint's list of files, and telling damage from a failure to read.

Only a failed checksum or a missing part is damage. Any other error says nothing about the
checkpoint, which may be read well a moment later.
"""

from __future__ import annotations

import zlib
from pathlib import Path

import msgspec

from budwood.errors import StorageError
from budwood.protocol.records import CheckpointRecord, Part

FORMAT = 2
MANIFEST = "checkpoint.json"
STATE = "state.json"


class DamagedCheckpoint(StorageError):
    """A part of the checkpoint is missing, or does not match its checksum."""


class UnreadableCheckpoint(StorageError):
    """The system gave an error while the checkpoint was read. The checkpoint may be whole."""


class Manifest(msgspec.Struct):
    """Lets a checkpoint be used with no run around it."""

    format: int
    record: CheckpointRecord
    seed: int
    """The seed of the first ancestor of the trial that wrote it."""


class _Version(msgspec.Struct):
    format: int


def measure(folder: Path, name: str) -> Part:
    checksum = 0
    with open(folder / name, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            checksum = zlib.crc32(block, checksum)
        return Part(name, file.tell(), checksum)


def _matches(folder: Path, part: Part, checksums: bool) -> bool:
    if checksums:
        return measure(folder, part.name) == part
    return (folder / part.name).stat().st_size == part.size


def read_manifest(folder: Path, *, checksums: bool = True) -> Manifest:
    """The manifest, once every part has been checked against it; or else only each part's size."""
    try:
        if not folder.exists():
            raise DamagedCheckpoint(
                f"there is no checkpoint at {folder}: it was moved, or its run no longer keeps it"
            )
        text = (folder / MANIFEST).read_bytes()
        if (version := msgspec.json.decode(text, type=_Version).format) > FORMAT:
            raise StorageError(
                f"the checkpoint {folder} has format {version}, and this Budwood reads up to "
                f"{FORMAT}: upgrade Budwood"
            )
        manifest = msgspec.json.decode(text, type=Manifest)
        for part in manifest.record.parts:
            if not _matches(folder, part, checksums):
                raise DamagedCheckpoint(
                    f"the checkpoint {folder} is damaged: {part.name} does not match its checksum"
                )
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeError) as error:
        raise DamagedCheckpoint(f"the checkpoint {folder} is damaged: {error}") from None
    except OSError as error:
        raise UnreadableCheckpoint(f"cannot read the checkpoint {folder}: {error}") from error
    return manifest
