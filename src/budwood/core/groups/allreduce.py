"""A group whose processes are ranks, which all hold the state.

The group is *elastic* once its ranks train through `budwood.torch.backward`. An elastic group
outlives the death of any rank. Any other group ends with its first death, and its trial starts
again with a new attempt.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from msgspec.structs import replace

from budwood.core.groups import root_cause
from budwood.core.groups.base import SECONDS_TO_FOLLOW, Group, Process
from budwood.core.groups.membership import next_membership, why_none_can_form
from budwood.core.groups.root_cause import ProcessEnd
from budwood.core.groups.unshared_gradients import WeightComparison
from budwood.core.resources.pool import Allocation, Placement
from budwood.core.state import RunState
from budwood.protocol.commands import (
    HeartbeatReply,
    Launch,
    Membership,
    Place,
    Recall,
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
    WeightsSampled,
)
from budwood.protocol.records import CheckpointRecord


class AllReduceGroup(Group):
    """Gives the ranks a new membership whenever a worker joins or leaves, and finds hung ranks."""

    def __init__(
        self,
        state: RunState,
        launch: Launch,
        send: Callable[[ToAttempt], None],
        keep_checkpoint: Callable[[CheckpointRecord], None],
    ) -> None:
        super().__init__(state, launch, send, keep_checkpoint)
        self._is_elastic = False
        self._memberships_formed = 0
        self._has_lost_a_rank = False
        """A rank has died since the last membership was formed."""
        self._has_lost_the_leader = False
        """Rank 0 has died since the last membership was formed."""
        self._prologue = b""
        """What the ranks broadcast above their training loop, which a newcomer needs."""
        self._allows_mid_step_joins = True
        self._may_admit_newcomers = True
        """At the leader's last heartbeat, the ranks were at a point where a newcomer may join."""
        self._excused_until = 0.0
        """A process has been waiting for files, so no rank counts as hung before this time."""
        self._weights = WeightComparison()

    # Starting processes.

    def start(self, allocation: Allocation) -> None:
        # The ranks of one host are neighbours, as under torchrun.
        first_host = allocation.workers[0].host
        placements = sorted(
            allocation.workers, key=lambda each: (each.host != first_host, each.host)
        )
        size = len(placements)
        self.ranks = list(range(size))
        hosts = tuple(placement.host for placement in placements)
        is_fixed = self._settings.least_workers == self._settings.most_workers
        for rank, placement in enumerate(placements):
            visible_gpus = placement.gpus
            device = None
            if is_fixed and placement.gpus:
                # Code written for torchrun picks its device by LOCAL_RANK, so it must see all the
                # GPUs that the group has on its host.
                visible_gpus = _gpus_on(placement.host, placements)
                device = visible_gpus.index(placement.gpus[0])
            place = Place(rank, size, is_fixed, device=device, hosts=hosts)
            self._start_process(placement, place, visible_gpus)

    def add_worker(self, placement: Placement) -> None:
        rank = len(self.ranks)
        place = Place(rank, size=rank + 1, fixed=False, joining=True, prologue=self._prologue)
        self._start_process(placement, place, placement.gpus)

    @property
    def is_open(self) -> bool:
        return self._is_elastic and not self._is_closing and not self._ends

    # Commands and events.

    def pass_down(self, command: ToAttempt, now: float) -> None:
        if isinstance(command, HeartbeatReply):
            is_any_waiting = any(process.request for process in self.processes.values())
            regroup = self.is_open and self._may_admit_newcomers and is_any_waiting
            again = command.again or is_any_waiting
            command = replace(command, regroup=regroup, again=again, process_number=self.ranks[0])
        elif isinstance(command, Recall):
            command = replace(command, process_number=self.ranks[0])
        elif isinstance(command, StepReply | SuggestReply):
            # The leader has been waiting for the core, and so it was not hung.
            for process in self.processes.values():
                process.gives_up_at = max(process.gives_up_at, now + self._settings.patience)
        super().pass_down(command, now)

    def _handle_event(self, event: AttemptEvent, process: Process, now: float) -> bool:
        if isinstance(event, MembershipRequest):
            if not process.is_aborted:
                self._membership_requested(event, process, now)
            return False
        if isinstance(event, WeightsSampled):
            self._compare_weights(event, now)
            return False
        if isinstance(event, Heartbeat):
            if event.elastic:
                self._is_elastic = True
            self._may_admit_newcomers = self._allows_mid_step_joins or not event.in_step
        elif isinstance(event, TransferDelayed):
            self._excused_until = now + self._settings.patience
        return True

    def _compare_weights(self, sample: WeightsSampled, now: float) -> None:
        finding = self._weights.add(sample)
        if finding is None:
            return
        if finding.is_error:
            self._fail("error", finding.text, now)
            self._close(now)
        else:
            self._outbox.warn(self.trial, finding.text)

    def _membership_requested(
        self, request: MembershipRequest, process: Process, now: float
    ) -> None:
        process.request = request
        if request.prologue:
            self._prologue = request.prologue
        if request.elastic:
            self._is_elastic = True
        # A newcomer holds nobody up, and may have to wait for the end of a step of any length.
        if request.elastic and request.process_number in self.ranks:
            patience_left = max(self._settings.patience - request.waited, SECONDS_TO_FOLLOW)
            process.gives_up_at = now + patience_left
        else:
            process.gives_up_at = math.inf
        if request.process_number not in self.ranks:
            # The leader hears of the newcomer in the reply to a heartbeat.
            self.pass_down(Recall(request.trial, request.attempt), now)
        self._answer_membership_requests(now)

    # The end of a process.

    def _process_ended(self, event: AttemptEnded, process: Process, now: float) -> None:
        if event.process_number in self.ranks:
            self._rank_ended(self.ranks.index(event.process_number), event, process, now)
        elif not (process.is_aborted or self._is_closing):
            if not event.by_network:
                self._failed_joins += 1
            self._warn(f"a new worker could not join: {event.reason}", event.error)
        self._answer_membership_requests(now)

    def _rank_ended(self, rank: int, event: AttemptEnded, process: Process, now: float) -> None:
        if event.outcome == "misfit" and process.is_newcomer:
            # The newcomer failed before it reached the current batch, so later newcomers join only
            # between steps.
            self._allows_mid_step_joins = False
            event = replace(event, outcome="lost")
        if root_cause.is_death(event) or (event.outcome == "obeyed" and process.is_aborted):
            self._rank_died(rank, event, process, now)
        else:
            self._function_ended(rank, event, now)

    def _function_ended(self, rank: int, event: AttemptEnded, now: float) -> None:
        if self._has_lost_the_leader and event.outcome == "returned":
            self._fail("lost", "it was lost at the end, with its last report", now)
        self._ends.append(ProcessEnd(rank, event))
        is_leader = rank == 0
        if event.report and not is_leader:
            self._record_report(rank, event.report)
        if event.value:
            self._record_returned_value(rank, event.value)

        has_obeyed = event.outcome == "obeyed"
        if event.outcome == "returned" or (has_obeyed and not is_leader):
            # The other ranks go on to their own ends, but it is too late for a newcomer.
            for number in self.processes.keys() - set(self.ranks):
                self.abort_process(number, now)
        elif event.outcome == "gave up" or (has_obeyed and self._is_elastic):
            self._close(now, SECONDS_TO_FOLLOW)
        else:
            self._close(now)

    def _rank_died(self, rank: int, event: AttemptEnded, process: Process, now: float) -> None:
        was_dismissed = process.is_aborted and not process.is_hung
        if self._can_go_on_without(rank):
            del self.ranks[rank]
            self._has_lost_a_rank = True
            if rank == 0:
                self._has_lost_the_leader = True
            if not was_dismissed:
                self._warn(f"rank {rank}: {event.reason}; the other workers continue", event.error)
        elif was_dismissed and self._is_closing:
            self._aborted_ends.append(ProcessEnd(rank, event))
        else:
            # Once the leader of an elastic group has ended, a death no longer changes the result.
            if not (self._is_elastic and self._has_leader_ended):
                if was_dismissed:
                    event = replace(event, outcome="lost")
                self._ends.append(ProcessEnd(rank, event))
            self._close(now)

    def _can_go_on_without(self, rank: int) -> bool:
        if not self.is_open or len(self.ranks) <= self._settings.least_workers:
            return False
        pending = self.trial.pending
        if rank != 0 or pending is None:
            return True
        # Only the leader had the state of the step that it was saving. A pending decision needs
        # that checkpoint, and so does the trial's best step.
        return self.trial.decision is None and pending.step != self.trial.score_step

    @property
    def _has_leader_ended(self) -> bool:
        return any(end.rank == 0 for end in self._ends)

    # Memberships.

    def _answer_membership_requests(self, now: float) -> None:
        """Answer once every rank has asked, or at once if the attempt is ending."""
        ranked = [self.processes[number] for number in self.ranks if number in self.processes]
        if not self._is_closing and ranked and all(process.request for process in ranked):
            self._regroup(now)
        if not self._is_closing:
            return
        for number, process in self.processes.items():
            if process.request is not None:
                process.request = None
                process.abort_at = now + SECONDS_TO_FOLLOW
                self._send(Membership(self.trial.id, self._launch.attempt, process_number=number))

    def _regroup(self, now: float) -> None:
        """Every rank is waiting. Form the next membership, or else end the attempt."""
        staying = [self.processes[number] for number in self.staying]
        requests = [process.request for process in staying if process.request is not None]
        if self._ends:
            self._end_after_a_rank_has_ended(requests, now)
            return
        problem = why_none_can_form(requests, self._settings.least_workers, self._has_lost_a_rank)
        if problem is None:
            self._form_membership(requests)
        else:
            self._fail("lost", problem, now)

    def _form_membership(self, requests: list[MembershipRequest]) -> None:
        formed = next_membership(requests)
        if list(formed.members) != self.ranks or self._has_lost_a_rank:
            self.trial.note_new_generation()
        self.ranks = list(formed.members)
        self._memberships_formed += 1
        self._has_lost_a_rank = False
        self._has_lost_the_leader = False
        self._has_network_fault = False
        if formed.newcomers:
            self._failed_joins = 0

        membership = Membership(
            self.trial.id,
            self._launch.attempt,
            number=self._memberships_formed,
            members=formed.members,
            hosts=tuple(self.processes[number].placement.host for number in self.ranks),
            operations=formed.operations,
            source=formed.source,
            behind=formed.behind,
            newcomers=formed.newcomers,
        )
        for number in self.ranks:
            self.processes[number].request = None
            self._send(replace(membership, process_number=number))

    def _end_after_a_rank_has_ended(self, requests: list[MembershipRequest], now: float) -> None:
        """Some ranks have ended, and the other ranks wait for them.

        Ranks that wait inside the training loop have only missed a last message. Ranks that wait
        outside it, with no rank lost, have made a call that the ended ranks did not make.
        """
        are_in_the_loop = all(request.elastic for request in requests)
        if are_in_the_loop and self._has_leader_ended:
            self._close(now, SECONDS_TO_FOLLOW)
            return
        reason = (
            f"it waits for rank {self._ends[0].rank}, which has ended. Every rank must make the "
            "same calls of barrier, broadcast, backward and evaluate"
        )
        self._fail("lost" if are_in_the_loop or self._has_lost_a_rank else "error", reason, now)

    # Hung ranks.

    def _absent_ranks(self) -> list[int]:
        """Returns the process numbers of the ranks that have not asked for a new membership."""
        ranked = filter(self._is_staying, self.ranks)
        return [number for number in ranked if self.processes[number].request is None]

    def _patience_ends_at(self) -> float:
        """Returns when the absent ranks count as hung."""
        if self._is_closing or self._requests.has_open_requests:
            return math.inf
        waiting = [process for process in self.processes.values() if process.request]
        if not waiting or not self._absent_ranks():
            return math.inf
        return max(min(process.gives_up_at for process in waiting), self._excused_until)

    @property
    def deadline(self) -> float:
        return min(self._patience_ends_at(), super().deadline)

    def enforce_limits(self, now: float) -> None:
        if now >= self._patience_ends_at():
            for number in self._absent_ranks():
                self._abort_as_hung(number, now)
        super().enforce_limits(now)


def _gpus_on(host: str, placements: list[Placement]) -> tuple[int, ...]:
    """Returns the GPUs that the placements have on this host, each once, in order of rank."""
    gpus = [gpu for placement in placements if placement.host == host for gpu in placement.gpus]
    return tuple(dict.fromkeys(gpus))
