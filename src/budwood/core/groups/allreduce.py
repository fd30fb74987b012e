"""A group whose processes are ranks, which all hold the state.

It is *elastic* once they train through `budwood.torch.backward`. It then outlives the death of any
of them. Any other ends with its first death, and starts again as a new attempt.
"""

from __future__ import annotations

import math

from msgspec.structs import replace

from budwood import jsontext
from budwood.core.groups import root_cause
from budwood.core.groups.base import TO_FOLLOW, Group, Process
from budwood.core.groups.membership import form
from budwood.core.resources.pool import Holding, Share
from budwood.protocol.commands import (
    HeartbeatReply,
    Membership,
    Place,
    StepReply,
    SuggestReply,
    ToAttempt,
)
from budwood.protocol.events import (
    AttemptEnded,
    AttemptEvent,
    Heartbeat,
    MembershipRequest,
    TransferDelayed,
)


class AllReduceGroup(Group):
    def _begin(self, holding: Holding) -> None:
        first = holding.workers[0].host  # The ranks of one host are neighbours, as under torchrun.
        shares = sorted(holding.workers, key=lambda share: (share.host != first, share.host))
        self._least, most = self._state.plan.workers or (1, 1)
        self.ranks, fixed = list(range(len(shares))), self._least == most
        self.elastic = self._lost_one = self._lost_leader = False
        self._prologue, self._joins_midway, self._may_welcome = b"", True, True
        self._formed, self._excused_until = 0, 0.0
        # Code written for torchrun picks its device by LOCAL_RANK, so it must see them all.
        seen: dict[str, dict[int, None]] = {share.host: {} for share in shares}
        for host, gpus in shares:
            seen[host] |= dict.fromkeys(gpus)
        hosts = tuple(share.host for share in shares)
        for rank, share in enumerate(shares):
            gpus = tuple(seen[share.host]) if fixed else share.gpus
            device = gpus.index(share.gpus[0]) if fixed and gpus else None
            self._start(share, Place(rank, len(shares), fixed, device=device, hosts=hosts), gpus)

    def add(self, share: Share) -> None:
        size = len(self.ranks)
        place = Place(size, size + 1, False, joining=True, prologue=self._prologue)
        self._start(share, place, share.gpus)

    @property
    def is_open(self) -> bool:
        """Whether processes may come and go."""
        return self.elastic and not (self.closing or self._ends)

    def pass_down(self, command: ToAttempt, now: float) -> None:
        if isinstance(command, HeartbeatReply):
            any_waits = any(process.waiting for process in self.processes.values())
            command.regroup = self.is_open and self._may_welcome and any_waits
            command.process_number = self.ranks[0]
        elif isinstance(command, StepReply | SuggestReply):
            for process in self.processes.values():  # Rank 0 was held up by us, and is not hung.
                process.gives_up_at = max(process.gives_up_at, now + self._state.plan.patience)
        super().pass_down(command, now)

    def _hear(self, event: AttemptEvent, process: Process, now: float) -> bool:
        if isinstance(event, Heartbeat):
            self.elastic |= event.elastic
            self._may_welcome = self._joins_midway or not event.in_step
        elif isinstance(event, TransferDelayed):
            self._excused_until = now + self._state.plan.patience
        elif isinstance(event, MembershipRequest) and not process.aborted:
            process.waiting, self._prologue = event, event.prologue or self._prologue
            self.elastic |= event.elastic
            left = max(self._state.plan.patience - event.waited, TO_FOLLOW)
            process.gives_up_at = now + left if event.elastic else math.inf
            self._regroup(now)
        return not isinstance(event, MembershipRequest)

    def _ended(self, event: AttemptEnded, process: Process, now: float) -> None:
        self._left(event, process, now)
        self._regroup(now)

    def _left(self, event: AttemptEnded, process: Process, now: float) -> None:
        if event.process_number not in self.ranks:
            if not (process.aborted or self.closing):
                if not event.by_network:
                    self.failed_joins += 1
                self._warn(f"a new worker could not join: {event.reason}", event.error)
            return
        rank = self.ranks.index(event.process_number)
        if event.outcome == "misfit" and process.is_newcomer:  # From now on, only between steps.
            event, self._joins_midway = replace(event, outcome="lost"), False
        if root_cause.is_death(event) or (event.outcome == "obeyed" and process.aborted):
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
            self._close(now, TO_FOLLOW if will_follow else 0)

    def _died(self, rank: int, event: AttemptEnded, process: Process, now: float) -> None:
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

    def _regroup(self, now: float) -> None:
        ranked = [self.processes[member] for member in self.ranks if member in self.processes]
        if not self.closing and ranked and all(process.waiting for process in ranked):
            self._form(now)
        for member, process in self.processes.items() if self.closing else ():
            if process.waiting:
                process.waiting, process.abort_at = None, now + TO_FOLLOW
                self._state.emit(
                    Membership(self.trial.id, self._attempt.number, process_number=member)
                )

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
        self._has_network_fault = False
        self.failed_joins *= not group.newcomers
        self._state.touch(self.trial)
        hosts = tuple(self.processes[member].share.host for member in self.ranks)
        facts = group.members, hosts, group.operations, group.source, group.behind, group.newcomers
        for member in self.ranks:
            self.processes[member].waiting = None
            self._state.emit(
                Membership(
                    self.trial.id, self._attempt.number, self._formed, *facts, process_number=member
                )
            )

    def _end_of_the_loop(self, elastic: bool, now: float) -> None:
        """Some have ended, and the rest wait for them. In the loop, they missed a last message."""
        reason = (
            f"it waits for rank {self._ends[0][0]}, which has ended. Every rank must make the same "
            "calls of barrier, broadcast, backward and evaluate"
        )
        if elastic and any(rank == 0 for rank, _ in self._ends):
            self._close(now, TO_FOLLOW)
        else:
            self._fail("lost" if elastic or self._lost_one else "error", reason, now)

    def _absent(self) -> list[int]:
        return [m for m in self.staying if m in self.ranks and not self.processes[m].waiting]

    def _patience_ends(self) -> float:
        if self.closing or self._speaker.is_busy:
            return math.inf
        ends = min((p.gives_up_at for p in self.processes.values() if p.waiting), default=math.inf)
        return max(ends, self._excused_until) if ends < math.inf and self._absent() else math.inf

    @property
    def deadline(self) -> float:
        return min(self._patience_ends(), super().deadline)

    def enforce_limits(self, now: float) -> None:
        for member in self._absent() if now >= self._patience_ends() else ():
            self._give_up_on(member, now)
        super().enforce_limits(now)
