"""The messages between the driver and a host, other than the commands and events of trials."""

from __future__ import annotations

import msgspec

from budwood.backends.base import WorkerNews
from budwood.backends.cluster.timing import Timing
from budwood.backends.local.channel import Message, WorkerCommand, WorkerEvent
from budwood.backends.local.setup import Setup
from budwood.protocol.commands import Abort, Discard
from budwood.protocol.events import AttemptStarted

JOB_FOLDER = "scratch/job"
"""The folder, relative to a run folder, that holds the pickled job and the user's modules."""
JOB_FILE = "job.pickle"


# From the driver to a host


class HostConfig(Message):
    """The driver's answer to a host's greeting. The contents of `JOB_FOLDER` follow it."""

    setup: Setup
    working_directory: str
    variables: dict[bytes, bytes]
    """The environment variables that the driver's program has set."""
    module_roots: list[str]
    """The folders on the driver's host that the user's modules were copied from."""
    cores: tuple[int, ...]
    tunnel_address: str | None
    """The address for the host's tunnel server, or None if the run needs no tunnels."""
    secret: bytes
    """The key with which the tunnel servers of this run recognize each other."""
    checkpoint_url: str | None
    timing: Timing
    driver_address: str


class SetGpus(Message):
    """The GPUs of the host, as CUDA names them."""

    gpus: tuple[str, ...]
    withdrawn: tuple[int, ...]
    """The indexes of the GPUs that the run may not use at present."""


class AddPeer(Message):
    """Another host of the run has a tunnel server at this address."""

    host: str
    address: str
    port: int


class RemovePeer(Message):
    """The driver has given up another host, so all tunnels to that host must be cut."""

    host: str


class ProbePeers(Message):
    """The other hosts that this host must keep calling, to see whether it can reach them."""

    hosts: tuple[str, ...]


class Ping(Message):
    """The driver's sign of life. The host sends it back unchanged."""

    sent_at: float
    hold_seconds: float
    """How long the host is to hold a message that is not urgent, such as this one."""
    log_seconds: float
    """How long the host may wait before it sends what its running trials have logged."""


class ShutDown(Message):
    """The run has no more use for the host."""


# From a host to the driver


class HostReady(Message):
    """The host has loaded the job, and can take attempts."""

    tunnel_port: int | None


class HostError(Message):
    """The host cannot go on, and starting its agent again would not help."""

    text: str
    is_storage_error: bool = False


class KeepAlive(Message):
    """The host's sign of life, for when it has nothing else to send."""


class LinkReport(Message):
    """What a host has found out about the hosts that it probes. Each change is reported."""

    working: tuple[str, ...] = ()
    delayed: tuple[str, ...] = ()
    """Messages to these hosts may be held up by an outage, or by its aftermath."""
    broken: dict[str, str] = msgspec.field(default_factory=dict)
    """The error for each host that has been out of reach for longer than an outage may last."""


class FetchFolder(Message):
    """The host asks for a folder, by its path relative to the run folder."""

    folder: str


class LogChunk(Message):
    """The next bytes of the log of one process."""

    trial: int
    process_number: int
    text: bytes


# Folders, which go both ways. A name is in bytes, because it may not be valid text.


class FileChunk(Message):
    """The next bytes of a file in the folder that is being sent."""

    name: bytes
    mode: int
    data: bytes


class Subfolder(Message):
    """A subfolder of the folder that is being sent."""

    name: bytes


class Symlink(Message):
    """A symbolic link in the folder that is being sent."""

    name: bytes
    target: bytes


class FolderEnd(Message):
    """The entries that were sent since the last `FolderEnd` belong in `folder`."""

    folder: str
    removed: tuple[bytes, ...] = ()
    """The names that the receiver must remove from its copy of the folder."""


FolderEntry = FileChunk | Subfolder | Symlink
FolderMessage = FolderEntry | FolderEnd

TO_HOST = msgspec.msgpack.Decoder(
    WorkerCommand
    | Abort
    | Discard
    | HostConfig
    | SetGpus
    | AddPeer
    | RemovePeer
    | ProbePeers
    | Ping
    | ShutDown
    | FolderMessage
)
FROM_HOST = msgspec.msgpack.Decoder(
    WorkerEvent
    | AttemptStarted
    | WorkerNews
    | HostReady
    | HostError
    | KeepAlive
    | Ping
    | LinkReport
    | FetchFolder
    | LogChunk
    | FolderMessage
)
