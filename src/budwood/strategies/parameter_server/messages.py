"""What workers and the sequencer say to each other.

A worker says where in its function it is, with a `Request`. The `Reply` is either a job, whose
outcome comes with the next request, or the word to go on.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from budwood.protocol.records import Scalar
from budwood.tables.table import SparseGradient
from budwood.torch.packing import Packed
from budwood.trial.scorer import Cadence

BEFORE, AFTER = -1, 2**62
"""The steps of a worker that is above the loop, and below it."""
Settings = dict[tuple[int, int, str], Any]
"""By optimizer, parameter group and name."""
Tensors = dict[str, Packed]
"""By name. One with indices holds only those rows."""


@dataclass
class Hello:
    """A worker has come to `bw.steps`. The answer says whether it is to send a `ModelSpec`."""

    process_number: int


@dataclass
class ModelSpec:
    objects: bytes
    steps: int
    suggested: bytes
    streams: dict[str, Any]
    monitors: list[tuple[Cadence, Score]]


@dataclass
class Failed:
    """The function has raised, and the worker is about to hang up."""

    reason: str
    details: str
    starved: bool
    """It had no batch of a call in this step, which may be why."""


@dataclass
class Left:
    """The function has left a loop early. Its next message tells if by `break` or by an error."""

    steps: bool
    """It is the loop over steps, and not one over batches."""


class Goodbye:
    """The worker goes for a reason that is not its batch, such as being dismissed."""


@dataclass
class Train:
    """A call of `bw.batches`. The fields that are compared must be the same on all workers."""

    records: int
    batch_size: int
    count: int | None
    shuffle: bool
    edges: tuple[int, ...] = field(compare=False, repr=False)
    name: tuple[str, str] = field(compare=False, repr=False)
    data: str = field(compare=False, repr=False)
    broke_off: bool = field(default=False, compare=False, repr=False)


@dataclass
class Score:
    records: int
    batch_size: int
    data: str = field(compare=False, repr=False)

    @property
    def batches(self) -> int:
        return -(-self.records // self.batch_size)


@dataclass
class SchedulerStep:
    """A scheduler's `step`."""

    scheduler: int
    args: tuple[Any, ...] = field(compare=False, repr=False)
    kwargs: dict[str, Any] = field(compare=False, repr=False)


@dataclass
class End:
    """Of a step, or of the code above the loop."""

    metrics: dict[str, Scalar]
    own_state: bytes | None
    broke_off: bool = False


@dataclass
class Finish:
    metrics: dict[str, Scalar]
    returned: dict[str, Scalar]
    gave_up: str | None = None


@dataclass
class Push:
    """One shard's part of a gradient."""

    gradients: Tensors = field(default_factory=dict)
    rows: dict[str, SparseGradient] = field(default_factory=dict)
    buffers: Tensors = field(default_factory=dict)


@dataclass
class Computed:
    """What the loop's body did with a batch."""

    push: Push | None
    """For shard 0. The others have theirs already."""
    weight: float = 0
    optimizers: list[int] = field(default_factory=list)
    before: Settings = field(default_factory=dict)
    ticks: list[SchedulerStep] = field(default_factory=list)
    after: Settings = field(default_factory=dict)


@dataclass
class Request:
    step: int
    call: int
    what: Train | Score | SchedulerStep | End | Finish
    changed: Settings
    have: int
    """The version of shard 0's tensors that the worker has."""
    outcome: Computed | bytes | None


@dataclass
class BatchJob:
    lease: int
    index: int
    share: int
    epoch: int
    positions: list[range]


@dataclass
class ScoreJob:
    monitor: int | None
    batch: int
    to_merge: list[bytes] | None


@dataclass
class GoOn:
    result: bytes | None = None
    step: int = 0
    """After an `End`: the step to run, counted over the whole trial from 1."""
    index: int = 0
    """The same, as the loop counts."""
    left: int = 0
    own_state: bytes | None = None


@dataclass
class Reply:
    word: BatchJob | ScoreJob | GoOn
    place: tuple[int, int]
    version: int
    is_held: bool
    """The version is one that is held for a monitor."""
    tensors: Tensors
    settings: Settings
    schedules: list[dict[str, Any]]
