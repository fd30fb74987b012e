"""Putting messages and folders into one stream, so that a large folder holds up no message."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import msgspec

from budwood.backends.cluster.messages import FolderMessage
from budwood.backends.cluster.relay import CHUNK_BYTES
from budwood.backends.local.channel import frame_message


class StreamQueue:
    """The messages and folders that wait for their turn on a connection.

    Messages go at the next `take`. Folders go one after another, a part at each `take`, and are
    read from the disk only then.
    """

    def __init__(self) -> None:
        self._frames: list[bytes] = []
        self._folders: deque[Iterator[FolderMessage]] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._frames and not self._folders

    @property
    def message_bytes(self) -> int:
        """The size of the waiting messages. Folders do not count, as they are not in memory."""
        return sum(map(len, self._frames))

    def put(self, message: msgspec.Struct) -> None:
        self._frames.append(frame_message(message))

    def put_folder(self, messages: Iterator[FolderMessage]) -> None:
        self._folders.append(messages)

    def take(self) -> bytes:
        """Returns the next bytes to send: all the waiting messages, and a part of the folders."""
        folder_bytes = 0
        while self._folders and folder_bytes < CHUNK_BYTES // 2:
            message = next(self._folders[0], None)
            if message is None:
                self._folders.popleft()
            else:
                frame = frame_message(message)
                self._frames.append(frame)
                folder_bytes += len(frame)
        data = b"".join(self._frames)
        self._frames = []
        return data
