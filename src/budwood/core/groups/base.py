"""The processes of one attempt. To the rest of the core they speak as one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from budwood.core.groups import root_cause
from budwood.core.groups.deduplicator import RequestDeduplicator
from budwood.core.resources.pool import Holding, Share
from budwood.core.state import RunState
from budwood.core.trials.attempts import KILL_AFTER
from budwood.protocol.commands import (
    Abort,
    Announce,
    Discard,
    Launch,
    Place,
    StepReply,
    SuggestReply,
    ToAttempt,
    WriteReport,
)
from budwood.protocol.events import (
    FROM_OUTSIDE,
    UNORDERED,
    AttemptEnded,
    AttemptEvent,
    AttemptStarted,
    MembershipRequest,
    Outcome,
    RankReported,
    StepReported,
    SuggestRequest,
)
from budwood.protocol.records import CheckpointRecord, ProcessRecord, Report

TO_FOLLOW = 1.0
"""Seconds for the others to do by themselves what one has done: to end, or to stop waiting."""


@dataclass
class Process:
    share: Share
    is_newcomer: bool
    is_server: bool
    sequence: int = -1
    record: ProcessRecord | None = None
    waiting: MembershipRequest | None = None
    gives_up_at: float = math.inf
    """When its patience with those who are not yet waiting ends."""
    abort_at: float = math.inf
    aborted: bool = False
    hung: bool = False


class Group(ABC):
    def __init__(
        self,
        state: RunState,
        launch: Launch,
        holding: Holding,
        keep: Callable[[CheckpointRecord], None],
    ) -> None:
        self._state, self._launch, self.trial = state, launch, state.trials[launch.trial]
        self._attempt, self._speaker = (
            self.trial.attempts[-1],
            RequestDeduplicator(state, self.trial, keep),
        )
        self.processes: dict[int, Process] = {}
        self.ranks: list[int] = []
        """The workers that have a part in the training."""
        self.closing = False
        self.failed_joins = self._started = self._sequence = 0
        self._ends: list[tuple[int, AttemptEnded]] = []
        self._aborted: list[tuple[int, AttemptEnded]] = []
        self._has_network_fault = False
        """The network has lost a process, and the group has not yet recovered from that."""
        self.trial.values = ()
        self._begin(holding)

    @abstractmethod
    def _begin(self, holding: Holding) -> None:
        """Start a process for each share."""

    @abstractmethod
    def add(self, share: Share) -> None:
        """Start one more worker."""

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """Whether workers may come and go."""

    @abstractmethod
    def _hear(self, event: AttemptEvent, process: Process, now: float) -> bool:
        """Returns whether the event is for the rest of the core too."""

    @abstractmethod
    def _ended(self, event: AttemptEnded, process: Process, now: float) -> None: ...

    def _name(self, rank: int) -> str:
        return f"rank {rank}"

    def _start(self, share: Share, place: Place, seen: tuple[int, ...]) -> None:
        place.local_rank = sum(other.share.host == share.host for other in self.workers.values())
        launch = replace(
            self._launch, process_number=self._started, gpus=seen, host=share.host, place=place
        )
        if place.joining:
            launch.checkpoint, launch.heritage, launch.own_checkpoint = None, None, False
        self.processes[self._started] = Process(share, place.joining, place.is_server)
        self._started += 1
        self._state.emit(launch)

    @property
    def workers(self) -> dict[int, Process]:
        return {m: process for m, process in self.processes.items() if not process.is_server}

    @property
    def staying(self) -> list[int]:
        """The workers that are not on their way out, with those that have no rank yet last."""
        order = [*self.ranks, *(member for member in self.workers if member not in self.ranks)]
        return [m for m in order if m in self.processes and not self.processes[m].aborted]

    def dismiss(self, member: int, now: float) -> None:
        """Ask the process to end now; on the second call, kill it."""
        process = self.processes[member]
        self._state.emit(
            Abort(self.trial.id, self._attempt.number, process.aborted, process_number=member)
        )
        process.abort_at = math.inf if process.aborted else now + KILL_AFTER
        process.aborted, process.waiting = True, None

    def _give_up_on(self, member: int, now: float) -> None:
        self.processes[member].hung = True
        self.dismiss(member, now)

    def pass_down(self, command: ToAttempt, now: float) -> None:
        """Take a command that the core has addressed to the attempt."""
        if isinstance(command, Abort):
            self._close(now, 0)
        elif isinstance(command, StepReply | SuggestReply):
            self._state.emit(self._speaker.answered(command))
        else:
            self._state.emit(command)

    def next_question(self) -> AttemptEvent | None:
        question = self._speaker.next_question() if self.processes else None
        return question and self._as_one(question)

    def _as_one(self, event: AttemptEvent) -> AttemptEvent:
        self._sequence += 1
        return replace(event, process_number=0, sequence=self._sequence)

    def receive(self, event: AttemptEvent, now: float) -> AttemptEvent | None:
        """Returns what the rest of the core is to hear of it."""
        process = self.processes.get(event.process_number)
        if process is None or event.attempt != self._attempt.number:
            return None
        if UNORDERED < event.sequence <= process.sequence:
            return None
        process.sequence = max(process.sequence, event.sequence)
        match event:
            case AttemptStarted():
                process.record = replace(
                    event.members[0], number=event.process_number, is_server=process.is_server
                )
                process.record.joined = now if process.is_newcomer else None
                self._attempt.members += (process.record,)
                self._state.touch(self.trial)
                if len(self._attempt.members) == 1:
                    return self._as_one(replace(event, members=self._attempt.members))
            case StepReported() | SuggestRequest():
                self._speaker.hear(event)
            case RankReported():
                self._note(event.rank, event.report)
            case AttemptEnded():
                if event.by_network:
                    self._has_network_fault = True
                self._ended(self._take_off(event, now), process, now)
                return None if self.processes else self._as_one(self._conclusion())
            case _ if self._hear(event, process, now):
                return self._as_one(event)
        return None

    def _note(self, rank: int, report: Report) -> None:
        self._sequence += 1
        self._state.emit(
            WriteReport(self.trial.id, self._attempt.number, self._sequence, report, rank)
        )

    def _warn(self, text: str, details: str | None = None) -> None:
        self._state.decided(self.trial, "regroup", text)
        self._state.emit(
            Announce("warning", self.trial, text="\n".join(filter(None, [text, details])))
        )

    def _take_off(self, event: AttemptEnded, now: float) -> AttemptEnded:
        process = self.processes.pop(event.process_number)
        if process.record:
            process.record.left = now
            process.record.outcome = "obeyed" if process.aborted else event.outcome
            process.record.outcome = "lost" if process.hung else process.record.outcome
            self._state.touch(self.trial)
        if not process.hung:
            return event
        reason = f"it kept the others waiting for {self._state.plan.patience:g} s (hang_timeout)"
        return replace(event, outcome="lost", reason=reason)

    def _close(self, now: float, delay: float) -> None:
        """End the attempt: its processes have `delay` seconds to do so by themselves."""
        self.closing = True
        for member, process in self.processes.items():
            if not process.aborted:
                process.abort_at = min(
                    process.abort_at,
                    now + (delay if member in self.ranks or process.is_server else 0),
                )

    def _fail(self, outcome: Outcome, reason: str, now: float) -> None:
        attempt = self._attempt.number
        self._ends.append(
            (0, AttemptEnded(self.trial.id, attempt, 0, FROM_OUTSIDE, outcome, reason))
        )
        self._close(now, TO_FOLLOW)

    @property
    def deadline(self) -> float:
        return min((process.abort_at for process in self.processes.values()), default=math.inf)

    def enforce_limits(self, now: float) -> None:
        for member, process in self.processes.items():
            if now >= process.abort_at:
                self.dismiss(member, now)

    def _conclusion(self) -> AttemptEnded:
        ended = root_cause.verdict(self._ends, self._aborted, self._name)
        is_echo = ended.outcome == "error" and root_cause.is_connection_error(ended)
        may_be_a_consequence = ended.outcome == "lost" or is_echo
        if self._has_network_fault and may_be_a_consequence:
            ended = replace(ended, outcome="lost", by_network=True)
        elif ended.outcome == "obeyed":
            # The others may have noticed the loss of a process, and ended, before the driver did.
            for _, cut_off in self._aborted:
                if cut_off.by_network:
                    ended = replace(ended, outcome="lost", reason=cut_off.reason, by_network=True)
        for _, other in self._ends:
            if other.checkpoint and other.checkpoint is not ended.checkpoint:
                self._state.emit(Discard(other.checkpoint.id))
        return ended
