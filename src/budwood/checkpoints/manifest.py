"""A checkpoint's list of files, and telling damage from a failure to read.

Only a failed checksum or a missing part is damage. Any other error says nothing about the
checkpoint, which may be read well a moment later.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from budwood.errors import StorageError
from budwood.protocol.records import CheckpointRecord, Part

FORMAT = 2
MANIFEST = "checkpoint.json"
STATE = "state.json"
SHARDS_PREFIX = "shards-"
"""Begins the name of a file that holds one rank's shards of the sharded tensors."""


class DamagedCheckpoint(StorageError):
    """A part of the checkpoint is missing, or does not match its checksum."""


class UnreadableCheckpoint(StorageError):
    """The system gave an error while the checkpoint was read. The checkpoint may be whole."""


class CodeOfAnotherPython(StorageError):
    """The checkpoint is whole, but holds code that only another version of Python can run."""


class Manifest(msgspec.Struct):
    """Describes a checkpoint, so that the checkpoint can be used with no run around it."""

    format: int
    record: CheckpointRecord
    seed: int
    """The seed of the first ancestor of the trial that wrote the checkpoint."""


class _FormatOnly(msgspec.Struct):
    """The one field that the manifest of any format has, even of a format that is too new."""

    format: int


def measure(folder: Path, name: str) -> Part:
    """Read a file of a checkpoint, to find its size and its checksum."""
    checksum = 0
    with open(folder / name, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            checksum = zlib.crc32(block, checksum)
        return Part(name, file.tell(), checksum)


def _is_intact(folder: Path, part: Part, checksums: bool) -> bool:
    if checksums:
        return measure(folder, part.name) == part
    return (folder / part.name).stat().st_size == part.size


def read_manifest(folder: Path, *, checksums: bool = True) -> Manifest:
    """Read a checkpoint's manifest, and check every part against it.

    Without `checksums`, only the size of each part is checked.
    """
    with _telling_damage_from_failure(folder):
        if not folder.exists():
            raise DamagedCheckpoint(
                f"there is no checkpoint at {folder}: it was moved, or its run no longer keeps it"
            )
        text = (folder / MANIFEST).read_bytes()
        version = msgspec.json.decode(text, type=_FormatOnly).format
        if version > FORMAT:
            raise StorageError(
                f"the checkpoint {folder} has format {version}, and this Budwood reads up to "
                f"{FORMAT}: upgrade Budwood"
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    check_parts(folder, manifest.record.parts, checksums=checksums)
    return manifest


def check_parts(folder: Path, parts: Iterable[Part], *, checksums: bool = True) -> None:
    with _telling_damage_from_failure(folder):
        for part in parts:
            if not _is_intact(folder, part, checksums):
                raise DamagedCheckpoint(
                    f"the checkpoint {folder} is damaged: {part.name} does not match its checksum"
                )


@contextmanager
def _telling_damage_from_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeError) as error:
        raise DamagedCheckpoint(f"the checkpoint {folder} is damaged: {error}") from None
    except OSError as error:
        raise UnreadableCheckpoint(f"cannot read the checkpoint {folder}: {error}") from error
