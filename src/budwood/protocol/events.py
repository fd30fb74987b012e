"""The events that the core is told of. Workers and backends send these very objects.

Each kind of event needs a handler in the core, which raises an error for an event that has none.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from budwood.protocol.causes import Cause
from budwood.protocol.hosts import Host
from budwood.protocol.records import CheckpointRecord, ProcessRecord, Report, Scalar

Outcome = Literal[
    "returned",  # The function came to its end.
    "obeyed",  # The attempt was told to end, and did.
    "gave up",  # The function called bw.stop.
    "error",  # The function raised, exited or crashed by its own fault.
    "lost",  # The process was killed from outside.
    "damaged checkpoint",  # A part of the checkpoint is missing or fails its checksum.
    "unreadable checkpoint",  # Reading the checkpoint gave an I/O error.
    "unusable checkpoint",  # The function raised, and might not have from an earlier checkpoint.
    "misfit",  # The function failed at once with a warm start's weights, or in joining mid-step.
    "storage",  # The run folder cannot be written.
    "stateless",  # The run passes state from trial to trial, and the function has none.
]
"""How an attempt, or one of its processes, ended. These values are the format on disk."""

TimeSpent = tuple[float, float, float]
"""The seconds of training, of saving and of restoring since the attempt's last event."""

UNORDERED = -1
"""The `sequence` of an event that a worker sends from another thread than its main thread."""
FROM_OUTSIDE = 2**62
"""The `sequence` of an `AttemptEnded` that a backend sends on behalf of a dead worker."""


class Event(Struct, tag=True, array_like=True, gc=False):
    """The base of all events."""


class Tick(Event):
    """Time has passed. This is also the first event of a run."""


class DriverStalled(Event):
    """The driver itself was held up, as by Ctrl-Z. That time counts against no trial's limits."""

    seconds: float


class Interrupted(Event):
    """The run is to wind down, so that a later call can continue it."""

    reason: str
    by_storage: bool = False
    """The run folder or the checkpoints' URL cannot be used."""
    by_request: bool = False
    """The user asked the run to stop, so the call returns its results rather than raise."""


class CapacityChanged(Event):
    """These are the amounts of these hosts that the run may use from now on."""

    hosts: tuple[Host, ...]


class HostLost(Event):
    """A host is gone. An `AttemptEnded` follows for each process that the host had."""

    host: str


class Resized(Event):
    """The user wants the job to have this many workers."""

    workers: int


class RevisionChanged(Event):
    """Files that the trials read have changed while the run goes on."""

    revision: int


class CallbackNoted(Event):
    """A callback has called `bw.note` while it was told of this trial."""

    trial: int
    notes: dict[str, str]
    """The values as JSON text."""


class Computed(Event):
    """The function of the command `Compute` has ended."""

    result: Callable[[], object]
    """Returns what the function returned, or raises what it raised."""


class AttemptEvent(Event):
    """The base of the events that come from one process of an attempt.

    The core drops such an event unless it is from the trial's current attempt, and is newer by its
    `sequence` than the process's earlier events.
    """

    trial: int
    attempt: int
    process_number: int
    """A group numbers its processes, and never uses a number again. A lone process is 0."""
    sequence: int


class AttemptStarted(AttemptEvent):
    """A process has begun to work on the attempt."""

    members: tuple[ProcessRecord, ...]
    """The process, as the record is to have it."""


class SuggestRequest(AttemptEvent):
    """The function has called `bw.suggest`. The worker waits for a `SuggestReply`."""

    name: str
    distribution: str
    """JSON text."""


class StepReported(AttemptEvent):
    """A step has ended."""

    report: Report
    checkpoint: CheckpointRecord | None = None
    can_save: bool = False
    """The state of this step is saved, or still could be."""
    resumable: bool = False
    """The function can go on from a checkpoint."""
    max_steps: int | None = None
    """Where the `bw.steps` loop ends, if there is one."""
    spent: TimeSpent = (0, 0, 0)
    waits: bool = True
    """The worker waits for a `StepReply`. It need not if its `Permit` covers the step."""
    is_left_unsaved: bool = False
    """The step may be the best, but saving it would have held training up for too long."""
    outlasts_max_steps: bool = False
    """The function's framework has said that it has more steps than the run's `max_steps`."""


class CheckpointSaved(AttemptEvent):
    """A checkpoint is written that came with no report.

    A step reply asked for the checkpoint, or it was pending, or it was taken in mid-step.
    """

    checkpoint: CheckpointRecord
    waits: bool = False
    """The checkpoint of a pause lacks variables, so the worker waits for another `StepReply`."""


class FunctionNoted(AttemptEvent):
    """The function has called `bw.note`, or has returned values that cannot be metrics."""

    notes: dict[str, str]
    """The values as JSON text."""
    steps_done: int
    is_repeated: bool = False
    """The code above the loop has run again, and must not undo what the trial has noted since."""


class WeightsInherited(AttemptEvent):
    """The trial has loaded weights from its donor's checkpoint."""

    taken: tuple[str, ...]
    """The names of the weights that fitted."""


class WentOnInexactly(AttemptEvent):
    """The process has gone on without some of the state that an unbroken trial would have."""

    reason: str


class WarningIssued(AttemptEvent):
    """A warning for the user, who is shown each text only once."""

    text: str


class RecordsOpened(AttemptEvent):
    """The function has called `bw.records`. This event is for the driver, and not for the core."""

    paths: tuple[str, ...]
    """The files and folders, as the function has named them."""
    checksum: str


class TransferDelayed(AttemptEvent):
    """A process has been waiting for files to come or go, or rebuilding its checkpoint's state.

    That time counts against no limit.
    """

    seconds: float


class MonitorReported(AttemptEvent):
    """A monitor has a result. The report's step is the version that was scored."""

    report: Report


class WorkersChanged(AttemptEvent):
    """The coordinator of a parameter server tells which workers it has."""

    members: tuple[int, ...]
    """The workers' process numbers, in order of rank."""
    hung: tuple[int, ...] = ()
    """The process numbers of the workers that hang, and are to be ended."""


class RankReported(AttemptEvent):
    """A rank other than the leader has a step's metrics. The worker waits for no reply."""

    rank: int
    report: Report


class WeightsSampled(AttemptEvent):
    """A rank has stepped an optimizer on its slice of a batch, with no call of `backward`."""

    moment: str
    """Ranks that share their gradients have equal weights at the same moment."""
    checksum_at_start: int
    """The checksum of the weights before the attempt's first update."""
    checksum: int
    checksum_of_slice: int | None
    """The data of all updates so far. This is None if the ranks may have exchanged anything."""


class Heartbeat(AttemptEvent):
    """The leader sends this between two batches, and waits for a `HeartbeatReply`.

    It does so early in the attempt, when its group has changed, and when the core asks for it.
    """

    elastic: bool
    """The group could go on with other workers."""
    samples: int
    """How many samples this process has seen its group train on, in all."""
    seconds: float
    """The time that those samples took."""
    in_step: bool = True
    """True in the middle of a step, and False between two steps."""


class MembershipRequest(AttemptEvent):
    """A process has no working connections to its peers, and waits for a `Membership`."""

    operations: int | None
    """How many collective operations the process has completed.

    A newcomer sends None, because it has no state yet.
    """
    elastic: bool = False
    """The process could go on with other peers."""
    at_gap: bool = False
    """The process stands between two batches, where its state can be handed to a newcomer."""
    waited: float = 0
    """The seconds for which the process has already waited for its peers."""
    prologue: bytes = b""
    """What was broadcast above the training loop, which a newcomer needs before it can join."""


class AttemptEnded(AttemptEvent):
    """The attempt is over, and its resources are free. The event may bring one last report.

    In a group, each process sends this event, and the group makes one event out of them all.
    """

    outcome: Outcome
    reason: str | None = None
    """One line for the user."""
    error: str | None = None
    """A traceback, or the stack of a process that was aborted."""
    report: Report | None = None
    checkpoint: CheckpointRecord | None = None
    returned_score: bool = False
    """The function returned the objective."""
    resumable: bool = False
    """The function can go on from a checkpoint."""
    spent: TimeSpent = (0, 0, 0)
    value: dict[str, Scalar] | None = None
    """What the function returned, if the process is part of a group."""
    by_network: bool = False
    """A fault of the network lost the process, which uses up none of the trial's `restarts`."""
    cause: Cause | None = None
    """`Cause.REACHED_MAX_STEPS` if the run's `max_steps` ended the function's loop.

    The core makes the text from the cause, so `reason` is then None.
    """
