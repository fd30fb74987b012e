"""What the core is told. Workers and back ends send these very objects."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from budwood.protocol.causes import Cause
from budwood.protocol.hosts import Host
from budwood.protocol.records import CheckpointRecord, ProcessRecord, Report, Scalar

Outcome = Literal[
    "returned",  # The function came to its end.
    "obeyed",  # It was told to end, and did.
    "gave up",  # It called bw.stop.
    "error",  # It raised, exited or crashed by its own fault.
    "lost",  # Its process was killed from outside.
    "damaged checkpoint",  # A part of its checkpoint is missing or fails its checksum.
    "unreadable checkpoint",  # Reading its checkpoint gave an I/O error.
    "unusable checkpoint",  # The function raised, and might not have from an earlier checkpoint.
    "misfit",  # It failed at once with a warm start's weights, or in joining midway.
    "storage",  # The run folder cannot be written.
    "stateless",  # The run passes state from trial to trial, and the function has none.
]
TimeSpent = tuple[float, float, float]
"""Seconds of training, saving and restoring since the attempt's last event."""


class Event(Struct, tag=True, array_like=True, gc=False):
    pass


class Tick(Event):
    """Time has passed. This is also the first event of a run."""


class DriverStalled(Event):
    """The driver itself was held up, as by Ctrl-Z. No trial is to blame for that time."""

    seconds: float


class Interrupted(Event):
    reason: str
    by_storage: bool = False


class CapacityChanged(Event):
    """What the run may now use of these hosts."""

    hosts: tuple[Host, ...]


class HostLost(Event):
    """An `AttemptEnded` follows for each process that it had."""

    host: str


class Resized(Event):
    """The user wants the job to have this many workers."""

    workers: int


class AttemptEvent(Event):
    """Dropped unless it is from a process of the current attempt, and new by its `sequence`."""

    trial: int
    attempt: int
    process_number: int
    """A group numbers its processes, and never uses a number again."""
    sequence: int


class AttemptStarted(AttemptEvent):
    members: tuple[ProcessRecord, ...]


class SuggestRequest(AttemptEvent):
    """A call of `bw.suggest`. The worker waits for an `SuggestReply`."""

    name: str
    distribution: str


class StepReported(AttemptEvent):
    """A step has ended."""

    report: Report
    checkpoint: CheckpointRecord | None = None
    can_save: bool = False
    """The state of this step is saved, or still could be."""
    resumable: bool = False
    max_steps: int | None = None
    """Where the `bw.steps` loop ends, if there is one."""
    spent: TimeSpent = (0, 0, 0)
    waits: bool = True
    """For a `StepReply`. It need not, if the last one covers this step too."""
    is_left_unsaved: bool = False
    """The step may be the best, but saving it would have held training up for too long."""


class CheckpointSaved(AttemptEvent):
    """A checkpoint that a verdict asked for, that was pending, or that was taken in mid-step."""

    checkpoint: CheckpointRecord


class WeightsInherited(AttemptEvent):
    """The trial has taken up another's checkpoint."""

    taken: tuple[str, ...]


class WarningIssued(AttemptEvent):
    """Something for the user, who is told each text once."""

    text: str


class TransferDelayed(AttemptEvent):
    """A process has been waiting for files to come or go. It is not to blame for that time."""

    seconds: float


class MonitorReported(AttemptEvent):
    """The result of a monitor. The report's step is the version that was scored."""

    report: Report


class WorkersChanged(AttemptEvent):
    """From the sequencer: the workers that it has, in order of rank, and those that hang."""

    members: tuple[int, ...]
    hung: tuple[int, ...] = ()


class RankReported(AttemptEvent):
    """A step's metrics from a rank other than 0. Nothing waits for it."""

    rank: int
    report: Report


class Heartbeat(AttemptEvent):
    """Sent now and then between two batches, by rank 0. It waits for a `HeartbeatReply`."""

    elastic: bool
    samples: int
    """How many this process has seen go by, in all."""
    seconds: float
    """The time that those took."""
    in_step: bool = True
    """As opposed to between two steps."""


class MembershipRequest(AttemptEvent):
    """A process has no working connections to its peers. It waits for a `Membership`."""

    operations: int | None
    """The collective operations that it has completed; None from a newcomer, which has no state."""
    elastic: bool = False
    """It could go on with other peers."""
    at_gap: bool = False
    """It stands between two batches, where its state can be handed to a newcomer."""
    waited: float = 0
    prologue: bytes = b""
    """What was broadcast above the loop, which a newcomer needs before it can join."""


class AttemptEnded(AttemptEvent):
    """The attempt is over, and its resources are free. It may bring one last report."""

    outcome: Outcome
    reason: str | None = None
    error: str | None = None
    report: Report | None = None
    checkpoint: CheckpointRecord | None = None
    returned_score: bool = False
    resumable: bool = False
    spent: TimeSpent = (0, 0, 0)
    value: dict[str, Scalar] | None = None
    """What the function returned."""
    by_network: bool = False
    """A fault of the network lost the process, which uses up none of the trial's `restarts`."""
    cause: Cause | None = None
    """`Cause.REACHED_MAX_STEPS` if the function returned because the run's `max_steps` ended its
    loop. The core makes the text, so `reason` is then None."""


UNORDERED = -1
"""The `sequence` of an event from another thread."""
FROM_OUTSIDE = 2**62
"""The `sequence` of an `AttemptEnded` that speaks for a dead worker."""
