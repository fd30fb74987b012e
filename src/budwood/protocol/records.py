"""What the record holds. These field names are the format on disk: add, but never rename."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from budwood.protocol.causes import Cause, cause_of_old_reason

Status = Literal["pending", "running", "paused", "completed", "stopped", "failed"]
Scalar = bool | int | float | str | None
Scores = tuple[float, ...]
"""One value for each objective, and then one for each constraint."""

NO_STEP_LEFT = "no step was left to run"
DRIVER_KILLED = "its driver was killed"
ASKED_TO_STOP = "it was asked to stop"
EVALUATIONS = -1
"""The rank under which the results of monitors are recorded."""
COPIED_IN = "start-"
"""Begins the id of a checkpoint that `start_from` has brought into the run."""
FINISHED = frozenset({"completed", "stopped", "failed"})
MOVES: dict[Status, frozenset[str]] = {
    "pending": frozenset({"running", "paused"}) | FINISHED,
    "running": frozenset({"pending", "paused"}) | FINISHED,
    "paused": frozenset({"pending", "running"}) | FINISHED,
    "completed": frozenset({"pending"}),  # max_steps was raised
    "failed": frozenset({"pending"}),  # run again after a fix
    "stopped": frozenset(),
}


class Row(Struct, omit_defaults=True, gc=False):
    pass


class Resources(Row):
    """What each process of a trial needs."""

    cpus: float = 1
    gpus: float = 0


class Position(Row, order=True):
    """Where in a trial a checkpoint was taken."""

    step: int
    """The steps done."""
    call: int = 0
    """In mid-step: which of the next step's Budwood calls was under way, counted from 1."""
    batch: int = 0


class Part(Row):
    """One file of a checkpoint."""

    name: str
    size: int
    checksum: int


class CheckpointRecord(Row):
    id: str
    position: Position
    host: str
    seconds: float
    """The trial's total time when it was taken."""
    committed: bool
    parts: tuple[Part, ...] = ()
    version: int = 0
    caveat: str | None = None
    """Why this is not quite the state that gave its step's score, if it is not."""

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def size(self) -> int:
        """The bytes of its files."""
        return sum(part.size for part in self.parts)


def author_of(checkpoint_id: str) -> int:
    """The trial that wrote a checkpoint. An id is the trial, the attempt and a count."""
    return int(checkpoint_id.partition("-")[0])


class ProcessRecord(Row):
    """One process of an attempt."""

    host: str
    pid: int
    number: int = 0
    left: float | None = None
    is_server: bool = False
    joined: float | None = None
    """When it came, if the group was there before it."""
    outcome: str | None = None


class Attempt(Row):
    """One start of a trial: a group of processes. Any change of the group raises `membership`."""

    number: int
    membership: int = 1
    members: tuple[ProcessRecord, ...] = ()
    from_step: int = 0
    """The steps of the history that earlier attempts made."""
    began: float | None = None
    ended: float | None = None
    outcome: str | None = None
    is_retraining: bool = False
    """It only trained for a checkpoint that the trial lacked, and added nothing to the history."""


class Report(Row):
    """The metrics of one step. Reports of the same step merge."""

    step: int
    metrics: dict[str, Scalar]
    step_seconds: float
    total_seconds: float
    timestamp: float


class Ruling(Row):
    """A decision to pause or end a trial, kept until it has been carried out."""

    status: Literal["paused", "stopped", "completed"]
    reason: str


class Suggested(Row):
    """One answered call of `bw.suggest`; `distribution` and `value` are JSON text."""

    name: str
    distribution: str
    value: str


class Heritage(Row):
    """What a trial takes from its parent's checkpoint."""

    what: Literal["state", "weights"]
    seed: int | None
    """For its random streams. With None it carries the parent on: its streams and private state."""
    taken: tuple[str, ...] = ()
    """The names of the weights that fitted."""


class Offer(Row):
    """One of a trial's checkpoints, from which others may start."""

    step: int
    scores: Scores | None
    number: int
    """Later offers have higher numbers."""
    seat: int


class TrialRecord(Row):
    id: int
    config: str
    """JSON text. It never changes, except that `bw.suggest` adds to it."""
    seed: int
    """The seed of the trial's first ancestor."""
    status: Status = "pending"
    reason: str | None = None
    error: str | None = None
    parent: int | None = None
    origin: CheckpointRecord | None = None
    """The checkpoint that it starts from. A parent's is let go once it is no longer needed."""
    heritage: Heritage | None = None
    first_step: int = 0
    replaces: int | None = None
    """The member of the population whose place it took."""
    picked: str | None = None
    """The hand-picked configuration that this trial stands for."""
    repeat_of: int | None = None
    suggested: tuple[Suggested, ...] = ()
    needs_score: bool = True
    offers: bool = False
    keeps: bool = False
    """Its offer stands for as long as the run does."""
    memo: str | None = None
    """What its searcher wanted kept."""

    scores: Scores | None = None
    score_step: int = 0
    returned: bool = False
    """The function returned the objective, which overrides the scores of the steps."""
    values: tuple[tuple[int, str], ...] = ()
    """For a group: each rank with the metrics that it returned, as JSON text."""
    step: int = 0
    """The last step of the history."""
    reached: int = 0
    """The furthest step that was ever decided on; after a crash it may be beyond `step`."""
    max_steps: int | None = None
    cap: int | None = None
    """The run's `max_steps`, when it last started."""
    reopened_at: int | None = None
    """It had been completed at this step, and is again if it fails to get any further."""
    resumable: bool = False
    checkpoints: tuple[CheckpointRecord, ...] = ()
    skipped: tuple[CheckpointRecord, ...] = ()
    """It went back to a step before these. Each is kept until the trial has got as far again."""
    may_lack_checkpoint: bool = False
    """A step that should have a checkpoint may have none: it was not saved, or was damaged."""
    offer: Offer | None = None

    attempts: tuple[Attempt, ...] = ()
    ruling: Ruling | None = None
    turn: int | None = None
    """Set while the trial is due to run, with no need of the scheduler's word. Lower is sooner."""
    seated: bool = False
    """Its turn comes with a share of the resources, although it may have no process right now."""
    seat: int = 0
    """The seat that it holds or last held. The trials of one seat follow each other in a worker."""
    granted: bool = False
    """One step of `total_steps` is set aside for it."""
    restarts: int = 0
    retries: int = 0
    cause: Cause | None = None
    """The typed form of `reason`."""

    def __post_init__(self) -> None:
        if self.cause is None and self.reason is not None:
            self.cause = cause_of_old_reason(self.reason)

    @property
    def own_checkpoints(self) -> tuple[CheckpointRecord, ...]:
        return self.checkpoints + self.skipped

    @property
    def named_checkpoints(self) -> tuple[CheckpointRecord, ...]:
        """Its own checkpoints, and the one that it starts from."""
        return (*self.own_checkpoints, self.origin) if self.origin else self.own_checkpoints

    def checkpoint_before(self, position: Position) -> CheckpointRecord | None:
        """The last checkpoint from the end of an earlier step, if the trial can go on from one."""
        if not self.resumable:
            return None
        earlier = (c for c in reversed(self.checkpoints) if c.position < position)
        return next((c for c in earlier if c.committed and not c.position.call), None)

    @property
    def latest(self) -> CheckpointRecord | None:
        return next((c for c in reversed(self.checkpoints) if c.committed), None)

    @property
    def at_score(self) -> CheckpointRecord | None:
        """The checkpoint of the very step that gave the score."""
        return self.at_step(self.score_step)

    @property
    def offered(self) -> CheckpointRecord | None:
        return self.at_step(self.offer.step) if self.offer else None

    def at_step(self, step: int) -> CheckpointRecord | None:
        end = Position(step)
        return next((c for c in self.checkpoints if c.position == end and c.committed), None)

    @property
    def by_version(self) -> dict[int, CheckpointRecord]:
        """The last checkpoint of each version, oldest first."""
        return {c.version: c for c in self.checkpoints if c.committed}

    @property
    def pending(self) -> CheckpointRecord | None:
        """The checkpoint that its worker is still writing, or was when it died."""
        return next((c for c in self.checkpoints if not c.committed), None)

    @property
    def restart_point(self) -> CheckpointRecord | None:
        """The checkpoint of its own that the next attempt would start from."""
        return self.latest if self.resumable else None

    @property
    def idle_status(self) -> Status:
        """Its status while it is due to run but has no process."""
        return "paused" if self.resumable else "pending"
