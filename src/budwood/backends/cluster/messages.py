"""What the fleet and an outpost say to each other, beside the commands and events of trials."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import msgspec

from budwood.backends.base import WorkerNews
from budwood.backends.cluster.relay import CHUNK
from budwood.backends.cluster.timing import Timing
from budwood.backends.local.channel import Message, WorkerCommand, WorkerEvent, framed
from budwood.backends.local.setup import Setup
from budwood.protocol.commands import Abort, Discard
from budwood.protocol.events import AttemptStarted, TransferDelayed

JOB = "scratch/job"
"""The folder with the packed job, and the user's modules."""
PACKED = "job.pickle"


class HostConfig(Message):
    """The first that a host hears. `JOB` follows."""

    setup: Setup
    directory: str
    variables: dict[bytes, bytes]
    roots: list[str]
    """The folders that the user's modules are from."""
    cores: tuple[int, ...]
    address: str | None
    """For its gate, if it needs one."""
    secret: bytes
    remote: str | None
    timing: Timing
    driver_address: str


class Devices(Message):
    gpus: tuple[str, ...]
    withdrawn: tuple[int, ...]


class Neighbour(Message):
    """Where another host's gate is; or with no `port`, that the host is out of the run."""

    host: str
    address: str = ""
    port: int = 0


class Watch(Message):
    """The hosts whose gates this host is to keep calling, to see whether it can reach them."""

    hosts: tuple[str, ...]


class Links(Message):
    """What a host has found out about the hosts that it watches. It is sent when that changes."""

    working: tuple[str, ...] = ()
    delayed: tuple[str, ...] = ()
    """Messages to these hosts may be held up by an outage, or by its aftermath."""
    broken: dict[str, str] = msgspec.field(default_factory=dict)
    """The error for each host that has been out of reach for longer than an outage may last."""


class Ping(Message):
    """The driver's sign of life. The host sends it back."""

    sent: float


class Close(Message):
    pass


class Opened(Message):
    """The host has loaded the function."""

    port: int


class HostError(Message):
    """The host cannot go on, and starting it again would not help."""

    text: str
    of_storage: bool


class Alive(Message):
    pass


class Fetch(Message):
    folder: str


class Logged(Message):
    trial: int
    process_number: int
    text: bytes


class Piece(Message):
    """The next bytes of a file in the folder that is on its way. With none, it is a subfolder."""

    name: bytes
    mode: int
    data: bytes | None
    is_link: bool = False
    """Then `data` is where it leads."""


class Whole(Message):
    """The pieces since the last of these belong in `folder`."""

    folder: str
    removed: tuple[bytes, ...] = ()


TO_HOST = msgspec.msgpack.Decoder(
    WorkerCommand
    | Abort
    | Discard
    | HostConfig
    | Devices
    | Neighbour
    | Watch
    | Ping
    | Close
    | Piece
    | Whole
)
FROM_HOST = msgspec.msgpack.Decoder(
    WorkerEvent
    | AttemptStarted
    | TransferDelayed
    | WorkerNews
    | Opened
    | HostError
    | Alive
    | Ping
    | Links
    | Fetch
    | Logged
    | Piece
    | Whole
)


class Outbox:
    """Folders go one after another, and never hold up a message."""

    def __init__(self) -> None:
        self._frames: list[bytes] = []
        self._folders: deque[Iterator[Message]] = deque()

    def __bool__(self) -> bool:
        return bool(self._frames or self._folders)

    @property
    def backlog(self) -> int:
        return sum(map(len, self._frames))

    def put(self, message: msgspec.Struct) -> None:
        self._frames.append(framed(message))

    def put_folder(self, pieces: Iterator[Message]) -> None:
        self._folders.append(pieces)

    def take(self) -> bytes:
        size = 0
        while self._folders and size < CHUNK // 2:
            if (piece := next(self._folders[0], None)) is None:
                self._folders.popleft()
            else:
                self.put(piece)
                size += len(self._frames[-1])
        frames, self._frames = self._frames, []
        return b"".join(frames)
