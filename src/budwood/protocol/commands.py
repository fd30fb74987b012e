"""The commands that the core gives: messages to workers, changes to the record, and news.

The driver carries commands out in an order that keeps the record ahead of the world: each `Write`
is committed before any `Launch`, `Discard` or `Announce` that came with it.
"""

import math
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from budwood.protocol.records import (
    CheckpointRecord,
    Heritage,
    Report,
    Resources,
    Suggested,
    TrialRecord,
)


class Command(Struct, tag=True, array_like=True, gc=False):
    """The base of all commands."""


class _ToProcess(Command, kw_only=True):
    """This base makes `process_number` a keyword, so that subclasses may add required fields."""

    process_number: int = 0


class ToAttempt(_ToProcess):
    """The base of the commands that the backend delivers to one process of an attempt."""

    trial: int
    attempt: int


class Place(Struct, array_like=True):
    """Where in its group a process starts."""

    rank: int
    size: int
    fixed: bool
    """The group's size never changes."""
    joining: bool = False
    """The process takes its state from a peer, and not from a checkpoint."""
    prologue: bytes = b""
    """What the group broadcast above its training loop, for a process that is joining."""
    device: int | None = None
    """The index of the process's own GPU, if it can also see the GPUs of other ranks."""
    hosts: tuple[str, ...] = ()
    """The hosts of the group's first ranks; or under a parameter server, of its servers."""
    local_rank: int = 0
    """The process's rank among the workers on its host."""
    master: tuple[str, int] = ("", 0)
    """An address of rank 0, and a port there. The backend fills this in."""
    is_server: bool = False
    """The process is a server. Its `rank` is then its shard, and shard 0 is the coordinator."""


class Launch(ToAttempt):
    """Start a process that runs this configuration from this checkpoint."""

    config: str
    """JSON text."""
    suggested: tuple[Suggested, ...]
    """The answers that `bw.suggest` has given to the trial so far."""
    seed: int
    resources: Resources
    gpus: tuple[int, ...]
    """The indexes of the host's GPUs that the process may see."""
    slot: int
    """The backend prefers the worker that ran the last attempt of the same slot."""
    checkpoint: CheckpointRecord | None
    inherited: bool
    """The trial began from another trial's checkpoint, or from `start_from`."""
    own_checkpoint: bool
    """An earlier attempt of this trial wrote `checkpoint`."""
    heritage: Heritage | None
    """What to take from `checkpoint`, if that is the donor's."""
    offers: bool
    """The trial becomes a donor, so the state of its best step must be saved."""
    save_threshold: float
    """A step whose loss is below this might be among the best, so its state must be saved."""
    offer_from: float
    """The first score at or after this step is saved too, for other trials to start from."""
    host: str
    place: Place | None = None
    """The process's place in its group. It is None unless the run's trials are groups."""
    is_retraining: bool = False
    """The attempt only trains for a missing checkpoint, and must leave the trial's files alone."""
    steps_are_epochs: bool = False
    """The first release began the run, so a Lightning validation is not a step of its own."""
    unchecked_names: tuple[str, ...] = ()
    """The names that `first=` gave this trial, if the run has no space to check them against."""

    @property
    def continues_from(self) -> CheckpointRecord | None:
        """The checkpoint whose step the attempt goes on from. Inherited weights begin at step 0."""
        if self.heritage is not None and self.heritage.what == "weights":
            return None
        return self.checkpoint


class Permit(Struct, array_like=True, frozen=True):
    """The later steps that need no reply, for as long as no `Recall` comes.

    A step that brings a checkpoint always waits, as the reply says that the record has it.
    """

    until: float = 0
    """The reports of the steps before this step need no reply."""
    unscored_until: float = 0
    """The same for the reports that have none of the goal's metrics."""


NO_PERMIT = Permit()
MOST_UNANSWERED_STEPS = 100
"""The next report waits whatever its permit says, so that a quick trial cannot flood the driver."""


class StepReply(ToAttempt):
    """The answer to a `StepReported`, or to a `CheckpointSaved` that waits."""

    go_on: bool
    save: bool = False
    """Save the state of the reported step, unless it is saved already."""
    save_threshold: float = math.inf
    """The new value of `Launch.save_threshold`."""
    offer_from: float = math.inf
    """The new value of `Launch.offer_from`."""
    permit: Permit = NO_PERMIT
    needs_whole_state: bool = False
    """This order to end stands only if the save leaves no variable out. Otherwise, ask again."""


class SuggestReply(ToAttempt):
    """The answer to a `SuggestRequest`."""

    value: str | None
    """JSON text. None tells the attempt to end."""


class HeartbeatReply(ToAttempt):
    """The answer to a `Heartbeat`."""

    halt: bool
    """Save a mid-step checkpoint now, and end."""
    regroup: bool = False
    """A newcomer is waiting, so all ranks should ask for a new membership."""
    again: bool = False
    """Send another heartbeat soon. Otherwise the next is due only after a `Recall`."""


class Recall(ToAttempt):
    """Give up any permit, and ask at the next step or batch. This is the reply to no event.

    A recall does no harm if it reaches a worker that has gone on to another attempt.
    """


class Membership(ToAttempt):
    """The answer to a `MembershipRequest`: who is in the group from now on."""

    number: int = 0
    """The memberships of an attempt are numbered from 1."""
    members: tuple[int, ...] = ()
    """The process numbers, in order of rank. If there are none, the attempt is over."""
    hosts: tuple[str, ...] = ()
    """The host of each rank."""
    operations: int = 0
    """How many collective operations `source` has completed."""
    source: int = 0
    """The process that gives its last result to `behind`, and its state to `newcomers`."""
    behind: tuple[int, ...] = ()
    """The processes that missed the result of the last operation."""
    newcomers: tuple[int, ...] = ()
    """The processes that have no state yet."""


class Abort(ToAttempt):
    """End the process in mid-step: ask it to dump its stack and end, or with `kill` use force."""

    kill: bool


class Write(Command):
    """The base of the commands that change the record."""


class WriteTrial(Write):
    """Store the trial's row as it is at the time of the commit."""

    trial: TrialRecord


class WriteReport(Write):
    """Add a report to the trial's history."""

    trial: int
    attempt: int
    sequence: int
    """The reports of one attempt are ordered by this number."""
    report: Report
    rank: int = 0


class WriteDecision(Write):
    """Add a line to the log of what was decided, about a trial or about the whole run."""

    trial: int | None
    step: int | None
    action: str
    reason: str


class Supersede(Write):
    """Take the trial's reports from this step on out of its history."""

    trial: int
    from_step: int
    evaluations: bool = False
    """The command is about the results of monitors, whose steps are versions."""
    before_attempt: int | None = None
    """If this is given, the reports of this attempt and of later attempts stay."""


class SupersedeLastReport(Write):
    """Take the trial's last report out of its history, but no other report of that step."""

    trial: int


class Discard(Command):
    """Remove a checkpoint that no trial needs any more."""

    checkpoint: str
    """The checkpoint's id."""


class Compute(Command):
    """Call a function away from the driver's loop, and answer with the event `Computed`."""

    function: Callable[[], object]


class Announce(Command):
    """Tell the progress display and the user's callbacks what has happened to a trial."""

    what: Literal["start", "report", "pause", "finish", "fail", "warning"]
    trial: TrialRecord
    report: Report | None = None
    attempt: int = 0
    """The attempt that made `report`."""
    text: str = ""
    """The text of a warning."""
