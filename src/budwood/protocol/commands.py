"""What the core asks for: messages to workers, changes to the record, and news for the user.

The driver carries them out in an order that keeps the record ahead of the world: `Write`s are
committed before a `Launch`, a `Discard` or an `Announce` that came with them.
"""

from __future__ import annotations

import math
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
    pass


class _ToMember(Command, kw_only=True):
    process_number: int = 0


class ToAttempt(_ToMember):
    trial: int
    attempt: int


class Place(Struct, array_like=True):
    """Where in its group a process starts."""

    rank: int
    size: int
    fixed: bool
    """The group's size never changes."""
    joining: bool = False
    """It takes its state from a peer, and not from a checkpoint."""
    prologue: bytes = b""
    device: int | None = None
    """Which of the GPUs that it sees is its own."""
    hosts: tuple[str, ...] = ()
    """Those of the first ranks, or those of the servers."""
    local_rank: int = 0
    master: tuple[str, int] = ("", 0)
    """An address of rank 0, and a port there. The back end fills this in."""
    is_server: bool = False
    """Of a parameter server. Its `rank` is then its shard, and shard 0 is the sequencer."""


class Launch(ToAttempt):
    """Start this configuration from that checkpoint."""

    config: str
    suggested: tuple[Suggested, ...]
    seed: int
    resources: Resources
    gpus: tuple[int, ...]
    slot: int
    checkpoint: CheckpointRecord | None
    inherited: bool
    """The trial began from another's checkpoint."""
    own_checkpoint: bool
    heritage: Heritage | None
    """What to take from the checkpoint, if it is the parent's."""
    offers: bool
    save_threshold: float
    """A step whose loss is below this might be among the best, so its state must be saved."""
    offer_from: float
    """The first score at or after this step is saved too, for others to start from."""
    host: str
    place: Place | None = None
    is_retraining: bool = False
    """The attempt only trains for a missing checkpoint, and must leave the trial's files alone."""

    @property
    def continues_from(self) -> CheckpointRecord | None:
        """The checkpoint whose step the attempt goes on from. Inherited weights begin at step 0."""
        if self.heritage is not None and self.heritage.what == "weights":
            return None
        return self.checkpoint


class StepReply(ToAttempt):
    go_on: bool
    save: bool = False
    save_threshold: float = math.inf
    offer_from: float = math.inf
    holds_until: float = 0
    """Steps before this one need not wait for a verdict of their own."""


class SuggestReply(ToAttempt):
    value: str | None
    """JSON text; None tells the trial to end."""


class HeartbeatReply(ToAttempt):
    halt: bool
    """Save now, and end."""
    regroup: bool = False
    """A newcomer is waiting."""


class Membership(ToAttempt):
    """The group from now on, in order of rank. With no members, the attempt is over."""

    number: int = 0
    members: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    operations: int = 0
    source: int = 0
    """It gives its last result to those who are `behind`, and its state to the `newcomers`."""
    behind: tuple[int, ...] = ()
    newcomers: tuple[int, ...] = ()


class Abort(ToAttempt):
    """End the attempt in mid-step: dump its stack and ask it to, or with `kill` use force."""

    kill: bool


class Write(Command):
    pass


class WriteTrial(Write):
    trial: TrialRecord


class WriteReport(Write):
    trial: int
    attempt: int
    sequence: int
    report: Report
    rank: int = 0


class WriteDecision(Write):
    trial: int | None
    step: int | None
    action: str
    reason: str


class Supersede(Write):
    """Take the trial's reports from this step on out of its history."""

    trial: int
    from_step: int
    evaluations: bool = False
    """It is about the results of monitors, whose steps are versions."""
    before_attempt: int | None = None
    """If this is given, the reports of this attempt and of later ones stay."""


class Discard(Command):
    checkpoint: str


class Announce(Command):
    what: Literal["start", "report", "pause", "finish", "fail", "warning"]
    trial: TrialRecord
    report: Report | None = None
    attempt: int = 0
    text: str = ""
