"""The processes of one attempt. To the rest of the core they speak as one.

A group is *elastic* once its ranks train through `budwood.torch.backward`. It then outlives the
death of any of them. Any other group ends with its first death, and starts again as a new attempt.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from budwood import jsontext
from budwood.core import blame
from budwood.core.attempts import KILL_AFTER
from budwood.core.commands import (
    Abort,
    Announce,
    Answer,
    Beat,
    Discard,
    Launch,
    Membership,
    Place,
    ToAttempt,
    Verdict,
    WriteReport,
)
from budwood.core.events import (
    FROM_OUTSIDE,
    UNORDERED,
    Asked,
    AttemptEvent,
    Began,
    Ended,
    Outcome,
    Pulse,
    Regroup,
    Reported,
    Stepped,
)
from budwood.core.membership import form
from budwood.core.model import CheckpointRecord, Member, Report
from budwood.core.spokesman import Spokesman
from budwood.core.state import RunState

_TO_FOLLOW = 1.0
"""Seconds for the others to do by themselves what one has done: to end, or to stop waiting."""


@dataclass
class Process:
    gpus: tuple[int, ...]
    is_newcomer: bool
    sequence: int = -1
    record: Member | None = None
    waiting: Regroup | None = None
    gives_up_at: float = math.inf
    """When its patience with those who are not yet waiting ends."""
    abort_at: float = math.inf
    aborted: bool = False
    hung: bool = False


class Group:
    def __init__(
        self,
        state: RunState,
        launch: Launch,
        shares: list[tuple[int, ...]],
        keep: Callable[[CheckpointRecord], None],
    ) -> None:
        self._state, self._launch, self.trial = state, launch, state.trials[launch.trial]
        self._attempt, self._speaker = self.trial.attempts[-1], Spokesman(state, self.trial, keep)
        self._least, most = state.plan.workers or (1, 1)
        self.processes: dict[int, Process] = {}
        self.ranks = list(range(len(shares)))
        self.elastic = self.closing = self._lost_one = self._lost_leader = False
        self.failed_joins = self._started = self._sequence = self._formed = 0
        self._prologue, self._joins_midway, self._may_welcome = b"", True, True
        self._ends: list[tuple[int, Ended]] = []
        self._aborted: list[tuple[int, Ended]] = []
        self.trial.values, fixed = (), self._least == most
        # Code written for torchrun picks its device by LOCAL_RANK, so it must see them all.
        seen = tuple(dict.fromkeys(gpu for gpus in shares for gpu in gpus))
        for rank, gpus in enumerate(shares):
            device = seen.index(gpus[0]) if fixed and gpus else None
            self._start(
                gpus, Place(rank, len(shares), fixed, device=device), seen if fixed else gpus
            )

    def _start(self, gpus: tuple[int, ...], place: Place, seen: tuple[int, ...]) -> None:
        launch = replace(self._launch, member=self._started, gpus=seen, place=place)
        if place.joining:
            launch.checkpoint, launch.heritage, launch.own_checkpoint = None, None, False
        self.processes[self._started] = Process(gpus, place.joining)
        self._started += 1
        self._state.emit(launch)

    def add(self, gpus: tuple[int, ...]) -> None:
        size = len(self.ranks)
        self._start(gpus, Place(size, size + 1, False, joining=True, prologue=self._prologue), gpus)

    @property
    def staying(self) -> list[int]:
        """The processes that are not on their way out, with those that have no rank yet last."""
        order = [*self.ranks, *(member for member in self.processes if member not in self.ranks)]
        return [m for m in order if m in self.processes and not self.processes[m].aborted]

    @property
    def is_open(self) -> bool:
        """Whether processes may come and go."""
        return self.elastic and not (self.closing or self._ends)

    def dismiss(self, member: int, now: float) -> None:
        """Ask the process to end now; on the second call, kill it."""
        process = self.processes[member]
        self._state.emit(Abort(self.trial.id, self._attempt.number, process.aborted, member=member))
        process.abort_at = math.inf if process.aborted else now + KILL_AFTER
        process.aborted, process.waiting = True, None

    def pass_down(self, command: ToAttempt, now: float) -> None:
        """Take a command that the core has addressed to the attempt."""
        if isinstance(command, Abort):
            self._close(now, 0)
        elif isinstance(command, Beat):
            any_waits = any(process.waiting for process in self.processes.values())
            command.regroup = self.is_open and self._may_welcome and any_waits
            self._state.emit(replace(command, member=self.ranks[0]))
        elif isinstance(command, Verdict | Answer):
            self._state.emit(self._speaker.answered(command))
            for process in self.processes.values():  # Rank 0 was held up by us, and is not hung.
                process.gives_up_at = max(process.gives_up_at, now + self._state.plan.patience)

    def next_question(self) -> AttemptEvent | None:
        question = self._speaker.next_question() if self.processes else None
        return question and self._as_one(question)

    def _as_one(self, event: AttemptEvent) -> AttemptEvent:
        self._sequence += 1
        return replace(event, member=0, sequence=self._sequence)

    def receive(self, event: AttemptEvent, now: float) -> AttemptEvent | None:
        """Returns what the rest of the core is to hear of it."""
        process = self.processes.get(event.member)
        if process is None or event.attempt != self._attempt.number:
            return None
        if UNORDERED < event.sequence <= process.sequence:
            return None
        process.sequence = max(process.sequence, event.sequence)
        match event:
            case Began():
                process.record = replace(event.members[0], number=event.member)
                self._attempt.members += (process.record,)
                self._state.touch(self.trial)
                if len(self._attempt.members) == 1:
                    return self._as_one(replace(event, members=self._attempt.members))
            case Stepped() | Asked():
                self._speaker.hear(event)
            case Reported():
                self._note(event.rank, event.report)
            case Regroup() if not process.aborted:
                process.waiting, self._prologue = event, event.prologue or self._prologue
                self.elastic |= event.elastic
                left = max(self._state.plan.patience - event.waited, _TO_FOLLOW)
                process.gives_up_at = now + left if event.elastic else math.inf
                self._regroup(now)
            case Regroup():
                pass
            case Ended():
                self._ended(event, now)
                self._regroup(now)
                return None if self.processes else self._as_one(self._conclusion())
            case Pulse():
                self.elastic |= event.elastic
                self._may_welcome = self._joins_midway or not event.in_step
                return self._as_one(event)
            case _:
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

    def _ended(self, event: Ended, now: float) -> None:
        process = self.processes.pop(event.member)
        if process.record:
            process.record.left = now
            self._state.touch(self.trial)
        if process.hung:
            patience = self._state.plan.patience
            reason = f"it kept the others waiting for {patience:g} s (bw.AllReduce's patience)"
            event = replace(event, outcome="lost", reason=reason)
        if event.member not in self.ranks:
            if not (process.aborted or self.closing):
                self.failed_joins += 1
                self._warn(f"a new worker could not join: {event.reason}", event.error)
            return
        rank = self.ranks.index(event.member)
        if event.outcome == "misfit" and process.is_newcomer:  # From now on, only between steps.
            event, self._joins_midway = replace(event, outcome="lost"), False
        if blame.is_death(event) or (event.outcome == "obeyed" and process.aborted):
            self._died(rank, event, process, now)
            return
        if self._lost_leader and event.outcome == "returned":
            self._fail("lost", "it was lost at the end, with its last report", now)
        self._ends.append((rank, event))
        if rank and event.report:
            self._note(rank, event.report)
        if event.value:
            self.trial.values += ((rank, jsontext.dumps(event.value)),)
        if event.outcome == "returned" or (event.outcome == "obeyed" and rank):
            for member in self.processes.keys() - set(self.ranks):
                self.dismiss(member, now)
        else:
            will_follow = event.outcome == "gave up" or (event.outcome == "obeyed" and self.elastic)
            self._close(now, _TO_FOLLOW if will_follow else 0)

    def _died(self, rank: int, event: Ended, process: Process, now: float) -> None:
        trial, meant = self.trial, process.aborted and not process.hung
        # Only its writer had the state of that step, and the best trial must have a checkpoint.
        pending = None if rank else trial.pending
        unsaved = pending is not None and (trial.ruling or pending.step == trial.score_step)
        if self.is_open and len(self.ranks) > self._least and not unsaved:
            del self.ranks[rank]
            self._lost_one, self._lost_leader = True, self._lost_leader or rank == 0
            if not meant:
                self._warn(f"rank {rank}: {event.reason}; the others go on", event.error)
        elif meant and self.closing:
            self._aborted.append((rank, event))
        else:
            if not (self.elastic and any(r == 0 for r, _ in self._ends)):
                self._ends.append((rank, replace(event, outcome="lost") if meant else event))
            self._close(now, 0)

    def _close(self, now: float, delay: float) -> None:
        """End the attempt: its processes have `delay` seconds to do so by themselves."""
        self.closing = True
        for member, process in self.processes.items():
            if not process.aborted:
                process.abort_at = min(
                    process.abort_at, now + (delay if member in self.ranks else 0)
                )

    def _fail(self, outcome: Outcome, reason: str, now: float) -> None:
        attempt = self._attempt.number
        self._ends.append((0, Ended(self.trial.id, attempt, 0, FROM_OUTSIDE, outcome, reason)))
        self._close(now, _TO_FOLLOW)

    def _regroup(self, now: float) -> None:
        ranked = [self.processes[member] for member in self.ranks if member in self.processes]
        if not self.closing and ranked and all(process.waiting for process in ranked):
            self._form(now)
        for member, process in self.processes.items() if self.closing else ():
            if process.waiting:
                process.waiting, process.abort_at = None, now + _TO_FOLLOW
                self._state.emit(Membership(self.trial.id, self._attempt.number, member=member))

    def _form(self, now: float) -> None:
        waiting = [asks for member in self.staying if (asks := self.processes[member].waiting)]
        if self._ends:
            self._end_of_the_loop(all(w.elastic for w in waiting), now)
            return
        group = form(waiting, self._least, self._lost_one)
        if isinstance(group, str):
            self._fail("lost", group, now)
            return
        self._attempt.membership += list(group.members) != self.ranks or self._lost_one
        self.ranks, self._lost_one, self._formed = list(group.members), False, self._formed + 1
        self._lost_leader = False
        self.failed_joins *= not group.newcomers
        self._state.touch(self.trial)
        records = (self.processes[member].record for member in self.ranks)
        hosts = tuple(record.host if record else "" for record in records)
        facts = group.members, hosts, group.operations, group.source, group.behind, group.newcomers
        for member in self.ranks:
            self.processes[member].waiting = None
            self._state.emit(
                Membership(self.trial.id, self._attempt.number, self._formed, *facts, member=member)
            )

    def _end_of_the_loop(self, elastic: bool, now: float) -> None:
        """Some have ended, and the rest wait for them. In the loop, they missed a last message."""
        reason = (
            f"it waits for rank {self._ends[0][0]}, which has ended. Every rank must make the same "
            "calls of barrier, broadcast, backward and evaluate"
        )
        if elastic and any(rank == 0 for rank, _ in self._ends):
            self._close(now, _TO_FOLLOW)
        else:
            self._fail("lost" if elastic or self._lost_one else "error", reason, now)

    def _absent(self) -> list[int]:
        return [m for m in self.staying if m in self.ranks and not self.processes[m].waiting]

    def _patience_ends(self) -> float:
        if self.closing or self._speaker.is_busy:
            return math.inf
        ends = min((p.gives_up_at for p in self.processes.values() if p.waiting), default=math.inf)
        return ends if ends < math.inf and self._absent() else math.inf

    @property
    def deadline(self) -> float:
        return min([self._patience_ends(), *(p.abort_at for p in self.processes.values())])

    def enforce_limits(self, now: float) -> None:
        for member in self._absent() if now >= self._patience_ends() else ():
            self.processes[member].hung = True
            self.dismiss(member, now)
        for member, process in self.processes.items():
            if now >= process.abort_at:
                self.dismiss(member, now)

    def _conclusion(self) -> Ended:
        ended = blame.verdict(self._ends, self._aborted)
        for _, other in self._ends:
            if other.checkpoint and other.checkpoint is not ended.checkpoint:
                self._state.emit(Discard(other.checkpoint.id))
        return ended
