"""What the workers and the coordinator say to each other.

A worker says with a `Request` which call of its function it has come to. The `Reply` is either a
job, whose result comes with the worker's next request, or the instruction to proceed.

In async mode, a worker may also ask *ahead*: it begins one batch, and meanwhile hands in the batch
before it and asks for the batch after it. A worker never has more than one request unanswered.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from budwood.protocol.records import Scalar
from budwood.tables.table import SparseGradient
from budwood.torch.packing import Packed
from budwood.trial.scorer import Cadence

BEFORE_LOOP = -1
"""The step of a worker that is in the code above the loop over `bw.steps`."""
AFTER_LOOP = 2**62
"""The step of a worker that is in the code below that loop."""
Settings = dict[tuple[int, int, str], Any]
"""The settings of the optimizers, by optimizer, parameter group and name."""
Tensors = dict[str, Packed]
"""Tensors by name. A tensor that comes with indices holds only those rows."""


# The calls of the function. All workers must agree on the fields that are compared.


@dataclass
class BatchesCall:
    """A loop over `bw.batches`."""

    records: int
    batch_size: int
    count: int | None
    shuffle: bool
    data: str = field(compare=False, repr=False)
    """The data set, as a message to the user names it."""
    edges: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """Where the data's blocks begin. Only the request that opens the call needs to give them."""
    name: tuple[str, str] = field(default=("", ""), compare=False, repr=False)
    """The data set's name in the data position."""
    broke_off: bool = field(default=False, compare=False, repr=False)
    """The worker has left the loop by `break`, which ends the call for all workers."""
    drop_last: bool = False


@dataclass
class EvaluateCall:
    """A call of `evaluate`, or one evaluation of a monitor."""

    records: int
    batch_size: int
    data: str = field(compare=False, repr=False)

    @property
    def batches(self) -> int:
        return math.ceil(self.records / self.batch_size)


@dataclass
class SchedulerStep:
    """A call of a learning-rate scheduler's `step`."""

    scheduler: int
    args: tuple[Any, ...] = field(compare=False, repr=False)
    kwargs: dict[str, Any] = field(compare=False, repr=False)


SharedCall = BatchesCall | EvaluateCall | SchedulerStep
"""A call that every worker makes, and that is carried out once for all of them."""


@dataclass
class StepEnd:
    """The worker is at the end of a step, or of the code above the loop."""

    metrics: dict[str, Scalar]
    local_state: bytes | None
    broke_off: bool = False
    """The worker has left the loop over steps early, so this step is the last."""
    unsaved: tuple[str, ...] = ()
    """The variables that the loop changes, and that were not given to `bw.steps`."""


@dataclass
class FunctionEnd:
    """The worker's function has returned, or has called `bw.stop`."""

    metrics: dict[str, Scalar]
    returned: dict[str, Scalar]
    stop_reason: str | None = None


# The results of a batch.


@dataclass
class Push:
    """One shard's part of a gradient."""

    gradients: Tensors = field(default_factory=dict)
    rows: dict[str, SparseGradient] = field(default_factory=dict)
    buffers: Tensors = field(default_factory=dict)


@dataclass
class BatchResult:
    """What the loop's body did with a batch."""

    push: Push | None
    """The part for shard 0. The worker has sent the other shards their parts already."""
    weight: float = 0
    optimizers: list[int] = field(default_factory=list)
    """The optimizers whose `step` was called."""
    settings_at_step: Settings = field(default_factory=dict)
    """The settings that the body changed before it called an optimizer's `step`."""
    scheduler_steps: list[SchedulerStep] = field(default_factory=list)
    settings_at_end: Settings = field(default_factory=dict)
    """The settings that the body changed after that."""

    @property
    def may_overlap(self) -> bool:
        """Whether the next batch may begin before the servers have this result.

        Settings and buffers are replaced whole, so a batch on their old values would undo a change.
        """
        has_buffers = self.push is not None and bool(self.push.buffers)
        return not (has_buffers or self.settings_at_step or self.settings_at_end)


# From a worker to the coordinator.


@dataclass
class WorkerArrived:
    """A worker has come to `bw.steps`. The answer is `ModelWanted` or `WorkerAdmitted`."""

    process_number: int


@dataclass
class ModelSpec:
    """What the coordinator needs to begin. The first worker sends it, with the objects as built."""

    objects: bytes
    """This lacks the large tensors of the other shards, which the worker has sent to those."""
    steps: int
    suggested: bytes
    rng_state: dict[str, Any]
    monitors: list[tuple[Cadence, EvaluateCall]]


@dataclass
class Request:
    """The worker has come to a call, and waits for a `Reply`."""

    step: int
    call_number: int
    """How many calls the worker has finished in this step."""
    call: SharedCall | StepEnd | FunctionEnd
    changed_settings: Settings
    known_version: int
    """The version of shard 0's tensors that the worker has."""
    job_result: BatchResult | bytes | None
    """The result of the job that the worker did last. That of a `ScoreJob` is a pickle."""
    is_ahead: bool = False
    """The worker is beginning the batch of the last reply, and is answered at once. A request that
    is not ahead gives up any batch that the worker has been leased and has not begun."""


@dataclass
class LoopLeft:
    """The function has left a loop early. Its next message tells if by `break` or by an error."""

    is_step_loop: bool
    """The loop is the one over steps, and not a loop over batches."""


@dataclass
class WorkerFailed:
    """The function has raised, and the worker is about to close its connection."""

    reason: str
    traceback: str
    had_no_batch: bool
    """A loop over batches in this step gave the worker none, which may be why it failed."""


class WorkerLeaving:
    """The worker leaves for a reason that is not its job, such as the driver's order."""


# To a server other than the coordinator.


@dataclass
class ShardSpec:
    """The objects as the first worker built them, without the other shards' large tensors."""

    objects: bytes


class CoordinatorArrived:
    """A worker has sent every server its spec, so the server is to build its shard."""


# From the coordinator to a worker.


class ModelWanted:
    """The worker is to send a `ModelSpec`, and then to wait for `WorkerAdmitted`."""


class WorkerAdmitted:
    """The servers have the model, so the worker may send its first request."""


@dataclass
class BatchJob:
    """The worker is to train on these positions of the pass."""

    lease: int
    index: int
    share: int
    """Which of the gradients of one update this is."""
    epoch: int
    positions: list[range]
    upcoming: range | None
    """The positions that the worker is likely to get next. They are not leased."""
    may_ask_ahead: bool


class NoJobAhead:
    """The answer to a request ahead, if the worker is to ask again once its batch is done."""


@dataclass
class ScoreJob:
    """The worker is to score one batch, or to merge the scores of all batches."""

    monitor: int | None
    """The monitor whose evaluation this is; None for the worker's own call of `evaluate`."""
    batch: int
    to_merge: list[bytes] | None


@dataclass
class Proceed:
    """The call is over. All fields but `result` answer a `StepEnd`."""

    result: bytes | None = None
    step: int = 0
    """The step to run next, counted over the whole trial from 1; or `AFTER_LOOP`."""
    index: int = 0
    """The value of the loop's variable in that step. After the loop, it is the last step."""
    steps_left: int = 0
    local_state: bytes | None = None
    """The leader's local state, for a worker that has missed the last step."""


Instruction = BatchJob | NoJobAhead | ScoreJob | Proceed


@dataclass
class Reply:
    """An instruction, and all that brings the worker's copy of shard 0 up to date."""

    instruction: Instruction
    rank: int
    world_size: int
    version: int
    is_held: bool
    """The version is an earlier one, which the servers hold for a monitor."""
    tensors: Tensors
    settings: Settings
    scheduler_states: list[dict[str, Any]]
