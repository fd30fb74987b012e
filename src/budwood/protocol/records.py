"""The rows of the record.

The names of the fields are the format on disk. A new field needs a default, and a renamed field
keeps its old name on disk through `field(name=...)`.
"""

from typing import Literal

from msgspec import Struct, field

from budwood.protocol.causes import Cause, cause_of_old_reason

Status = Literal["pending", "running", "paused", "completed", "stopped", "failed"]
Scalar = bool | int | float | str | None
Scores = tuple[float, ...]
"""One value for each objective, and then one for each constraint."""

DRIVER_KILLED = "its driver was killed"
"""The reason shown for a trial that the record has as running although the run has no driver."""
EVALUATIONS = -1
"""The rank under which the results of monitors are recorded."""
COPIED_IN = "start-"
"""The prefix of the id of a checkpoint that `start_from` has brought into the run."""
FINISHED = frozenset({"completed", "stopped", "failed"})
MOVES: dict[Status, frozenset[str]] = {
    "pending": frozenset({"running", "paused"}) | FINISHED,
    "running": frozenset({"pending", "paused"}) | FINISHED,
    "paused": frozenset({"pending", "running"}) | FINISHED,
    "completed": frozenset({"pending"}),  # A later call may raise max_steps.
    "failed": frozenset({"pending"}),  # A later call may run the trial again after a fix.
    "stopped": frozenset({"pending"}),  # A later call may run an outdated trial again.
}
"""The statuses that a trial may change to from each status."""


class Row(Struct, omit_defaults=True, gc=False):
    """The base of all that is stored as JSON. Fields that have their default are left out."""


class Resources(Row):
    """What each process of a trial needs."""

    cpus: float = 1
    gpus: float = 0


class Position(Row, order=True):
    """Where in a trial a checkpoint was taken."""

    step: int
    """The number of steps done."""
    call: int = 0
    """Which of the next step's Budwood calls was under way, from 1. It is 0 at a step's end."""
    batch: int = 0
    """How many batches of that call were done."""

    @property
    def is_mid_step(self) -> bool:
        return self.call > 0


class Part(Row):
    """One file of a checkpoint."""

    name: str
    size: int
    checksum: int


class CheckpointRecord(Row):
    """What the record knows of one checkpoint."""

    id: str
    """The trial, the attempt and a count, joined by hyphens. It names the checkpoint's folder."""
    position: Position
    host: str
    seconds: float
    """The trial's total time when the checkpoint was taken."""
    committed: bool
    """False while the worker is still writing the checkpoint, which is then called pending."""
    parts: tuple[Part, ...] = ()
    version: int = 0
    """Under a parameter server, the version of the model that the checkpoint holds."""
    caveat: str | None = None
    """Why this is not quite the state that gave its step's score, if it is not."""
    unsaved: tuple[str, ...] = ()
    """The variables that the loop has changed, and that could not be saved."""

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def size(self) -> int:
        """The number of bytes in the checkpoint's files."""
        return sum(part.size for part in self.parts)


def author_of(checkpoint_id: str) -> int:
    """Returns the id of the trial that wrote a checkpoint."""
    return int(checkpoint_id.partition("-")[0])


def attempt_of(checkpoint_id: str) -> int:
    """Returns the number of the attempt that wrote a checkpoint."""
    return int(checkpoint_id.split("-")[1])


class ProcessRecord(Row):
    """One process of an attempt."""

    host: str
    pid: int
    number: int = 0
    """The process's number within its attempt."""
    left: float | None = None
    """When the process ended, if it was part of a group."""
    is_server: bool = False
    joined: float | None = None
    """When the process started, if its group was there before it."""
    outcome: str | None = None


class Attempt(Row):
    """One start of a trial's function, in one process or in a group of processes."""

    number: int
    membership: int = 1
    """The generation of the group. It goes up whenever a worker joins or leaves."""
    members: tuple[ProcessRecord, ...] = ()
    """All the processes that the attempt has ever had."""
    from_step: int = 0
    """How many steps of the history come from earlier attempts."""
    began: float | None = None
    ended: float | None = None
    outcome: str | None = None
    is_retraining: bool = False
    """The attempt only trained for a missing checkpoint, and added nothing to the history."""


class Report(Row):
    """The metrics of one step. Reports of the same step merge."""

    step: int
    metrics: dict[str, Scalar]
    step_seconds: float
    total_seconds: float
    timestamp: float


class PendingDecision(Row):
    """A decision to pause or end a trial. The record keeps it until it has been carried out."""

    status: Literal["paused", "stopped", "completed"]
    """The status that the trial is to get. Only `max_steps` leads to "completed"."""
    reason: str
    cause: Cause = Cause.OTHER


class Suggested(Row):
    """One answered call of `bw.suggest`; `distribution` and `value` are JSON text."""

    name: str
    distribution: str
    value: str


class Note(Row):
    """One value that a name was given by `bw.note`."""

    name: str
    value: str
    """JSON text."""
    after: Position | None = None
    """The trial's newest checkpoint when the note was made, if it had one."""

    def is_before(self, position: Position) -> bool:
        """Returns True if the note was made before the trial's checkpoint at this position."""
        return self.after is None or self.after < position


class ObjectRecord(Row):
    """The digests by which a later call recognises an object of the space."""

    outline: str
    """This leaves out what is often drawn anew in each process, such as a model's weights."""
    state: str


class Heritage(Row):
    """What a trial inherits from its parent's checkpoint."""

    what: Literal["state", "weights"]
    seed: int | None
    """The seed of the trial's random number generators.

    With None the trial carries its parent on, with the parent's generators and private state.
    """
    taken: tuple[str, ...] = ()
    """The names of the weights that fitted."""


class Offer(Row):
    """One of a trial's checkpoints, from which other trials may start. The trial is a donor."""

    step: int
    scores: Scores | None
    number: int
    """Later offers have higher numbers."""
    slot: int = field(name="seat")
    """The slot that the donor held when it made the offer."""


class TrialRecord(Row):
    """All that is stored about one trial, apart from its reports and decisions.

    The core changes a trial only through the methods of the subclass `TrialState`.
    """

    id: int
    config: str
    """JSON text. It never changes, except that `bw.suggest` adds to it."""
    seed: int
    """The seed of the trial's first ancestor."""
    status: Status = "pending"
    reason: str | None = None
    """Why the trial has its status, as a text for the user. Code tests `cause` instead."""
    cause: Cause | None = None
    error: str | None = None

    # Where the trial comes from.
    parent: int | None = None
    """The donor whose checkpoint the trial inherits."""
    origin: CheckpointRecord | None = None
    """The checkpoint that the trial starts from. A parent's is released once it is not needed."""
    heritage: Heritage | None = None
    first_step: int = 0
    """The steps that the trial took over with the state in `origin`."""
    replaces: int | None = None
    """The population member whose place the trial took."""
    hand_picked: str | None = field(default=None, name="picked")
    """The key of the configuration in `first=` that the trial stands for."""
    imported: str | None = None
    """The key of the result in `known_results=` that the trial stands for."""
    repeat_of: int | None = None
    """The first trial of the same configuration, if this trial is one of its `repeats`."""
    confirms: bool = False
    """The trial is a repeat that was made to test its configuration's lead."""
    suggested: tuple[Suggested, ...] = ()
    needs_score: bool = True
    """The trial fails if it never reports the objective."""
    offers: bool = False
    """The trial becomes a donor when it pauses or ends."""
    keeps_offer: bool = field(default=False, name="keeps")
    """The trial's offer stands for as long as the run does."""
    memo: str | None = None
    """A text that the searcher wanted kept with the trial."""

    # How far the trial has got.
    revisions: tuple[int, ...] = (1,)
    """The revisions of the code and data that have made the trial's steps, in order of use."""
    scores: Scores | None = None
    score_step: int = 0
    measurements: int = 0
    """With `score="mean"`: the number of steps that have reported the objective."""
    returned: bool = False
    """The function returned the objective, which overrides the scores of the steps."""
    values: tuple[tuple[int, str], ...] = ()
    """In a group: each rank, paired with the metrics that it returned as JSON text."""
    step: int = 0
    """The last step of the history."""
    furthest_step: int = field(default=0, name="reached")
    """The furthest step that was ever decided on. After a crash it may be beyond `step`."""
    max_steps: int | None = None
    """Where the function's `bw.steps` loop ends, if it has one."""
    cap: int | None = None
    """The run's `max_steps` when the trial was last started."""
    reopened_at: int | None = None
    """The step at which the trial had been completed before `max_steps` was raised.

    If the trial fails without getting any further, it counts as completed again.
    """
    inexact: str | None = None
    """Why the trial's numbers may not be those of an unbroken trial, if they may not."""
    notes: tuple[Note, ...] = ()
    """The last note of each name counts. Any earlier one is what a roll-back would bring back."""

    # Its checkpoints.
    resumable: bool = False
    """The function can go on from a checkpoint."""
    could_not_pause: bool = False
    """A pause of the trial was called off, because the checkpoint lacked variables."""
    checkpoints: tuple[CheckpointRecord, ...] = ()
    skipped: tuple[CheckpointRecord, ...] = ()
    """The trial went back to a step before these. Each is kept until the trial gets as far."""
    may_lack_checkpoint: bool = False
    """A step that should have a checkpoint may have none: it was not saved, or was damaged."""
    offer: Offer | None = None

    # How it is run.
    attempts: tuple[Attempt, ...] = ()
    decision: PendingDecision | None = field(default=None, name="ruling")
    turn: int | None = None
    """The trial's place in line while it is due to run, lowest first.

    It is None once the trial has finished, and while only a scheduler can resume the trial.
    """
    has_slot: bool = field(default=False, name="seated")
    """The trial holds resources, although it may have no process right now."""
    slot: int = field(default=0, name="seat")
    """The slot that the trial holds or last held. The trials of a slot share a worker in turn."""
    has_reserved_step: bool = field(default=False, name="granted")
    """One step of `total_steps` is set aside for the trial."""
    restarts: int = 0
    """How often the trial's process was lost since its last checkpoint."""
    retries: int = 0
    """How often the trial was run again after an error."""

    def __post_init__(self) -> None:
        if self.cause is None and self.reason is not None:
            self.cause = cause_of_old_reason(self.reason)

    @property
    def first_repeat(self) -> int:
        """The id of the first trial of this configuration, which may be this trial."""
        return self.id if self.repeat_of is None else self.repeat_of

    @property
    def current_notes(self) -> dict[str, str]:
        """The value of each note as JSON text, by the note's name."""
        return {note.name: note.value for note in self.notes}

    @property
    def is_known_result(self) -> bool:
        """True if the trial's result comes from elsewhere, and the run has not run it again."""
        return self.imported is not None and len(self.attempts) == 1 and self.status != "pending"

    @property
    def own_checkpoints(self) -> tuple[CheckpointRecord, ...]:
        return self.checkpoints + self.skipped

    @property
    def named_checkpoints(self) -> tuple[CheckpointRecord, ...]:
        """The trial's own checkpoints, and the checkpoint that it starts from."""
        if self.origin is None:
            return self.own_checkpoints
        return (*self.own_checkpoints, self.origin)

    def checkpoint_before(self, position: Position) -> CheckpointRecord | None:
        """Returns the last checkpoint from the end of an earlier step, if the trial can use it."""
        if not self.resumable:
            return None
        for checkpoint in reversed(self.checkpoints):
            is_mid_step = checkpoint.position.is_mid_step
            if checkpoint.position < position and checkpoint.committed and not is_mid_step:
                return checkpoint
        return None

    def at_step(self, step: int) -> CheckpointRecord | None:
        """Returns the committed checkpoint from the end of this step, if there is one."""
        position = Position(step)
        for checkpoint in self.checkpoints:
            if checkpoint.position == position and checkpoint.committed:
                return checkpoint
        return None

    @property
    def latest(self) -> CheckpointRecord | None:
        """The last committed checkpoint."""
        for checkpoint in reversed(self.checkpoints):
            if checkpoint.committed:
                return checkpoint
        return None

    @property
    def at_last_step(self) -> CheckpointRecord | None:
        """The checkpoint from the end of the history's last step, even if it is still pending."""
        if self.checkpoints and self.checkpoints[-1].position == Position(self.step):
            return self.checkpoints[-1]
        return None

    @property
    def at_score(self) -> CheckpointRecord | None:
        """The checkpoint of the very step that gave the score."""
        return self.at_step(self.score_step)

    @property
    def offered(self) -> CheckpointRecord | None:
        """The checkpoint of the trial's offer."""
        return self.at_step(self.offer.step) if self.offer else None

    @property
    def by_version(self) -> dict[int, CheckpointRecord]:
        """The last checkpoint of each version, oldest first."""
        committed = (checkpoint for checkpoint in self.checkpoints if checkpoint.committed)
        return {checkpoint.version: checkpoint for checkpoint in committed}

    @property
    def pending(self) -> CheckpointRecord | None:
        """The checkpoint that the worker is still writing, or was writing when it died."""
        for checkpoint in self.checkpoints:
            if not checkpoint.committed:
                return checkpoint
        return None

    @property
    def restart_point(self) -> CheckpointRecord | None:
        """The trial's own checkpoint that its next attempt would start from."""
        return self.latest if self.resumable else None

    @property
    def idle_status(self) -> Status:
        """The status that the trial has while it is due to run but has no process."""
        return "paused" if self.resumable else "pending"
