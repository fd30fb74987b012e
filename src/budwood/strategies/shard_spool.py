"""The folder in which the followers' files of shards wait until the leader commits them.

A follower on the leader's host writes its file there by itself. Any other follower sends the file
in small pieces, and the leader writes each piece as it comes. So no process holds more than its
own shards, and the hosts need no shared disk.
"""

from __future__ import annotations

import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from budwood.checkpoints.tensor_files import chunks, write_part
from budwood.layout import Layout
from budwood.protocol.records import Part


class SpooledFile(NamedTuple):
    """What a follower tells the leader of the file that it has written or sent."""

    part: Part
    error: str | None = None
    """Why the file could not be written, if it could not."""


def send_file(name: str, content: Iterable[Any], send: Callable[[bytes], None]) -> SpooledFile:
    """The checksum is taken here, so it covers the way to the leader too."""
    size = 0
    checksum = 0
    for chunk in chunks(content):
        size += len(chunk)
        checksum = zlib.crc32(chunk, checksum)
        send(chunk.tobytes())
    return SpooledFile(Part(name, size, checksum))


class ShardSpool:
    """One trial's folder of waiting files. It is made when the first file comes."""

    def __init__(self, layout: Layout, trial: int) -> None:
        self._folder = layout.scratch / f"shards-{trial}"
        self._errors: dict[str, str] = {}

    def path(self, file: SpooledFile) -> Path:
        return self._folder / file.part.name

    def write(self, name: str, content: Iterable[Any]) -> SpooledFile:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            return SpooledFile(write_part(self._folder, name, content))
        except OSError as error:
            return SpooledFile(Part(name, 0, 0), str(error))

    def append(self, name: str, piece: bytes) -> None:
        """An error is kept for `error_of`, as it matters only if the leader needs the file."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(self._folder / name, "ab") as file:
                file.write(piece)
        except OSError as error:
            self._errors[name] = str(error)

    def error_of(self, file: SpooledFile) -> str | None:
        return file.error or self._errors.get(file.part.name)

    def remove(self, file: SpooledFile) -> None:
        with suppress(OSError):
            self.path(file).unlink()

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
