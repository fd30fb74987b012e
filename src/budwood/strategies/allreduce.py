"""One process of a group, seen from inside.

Rank 0 reports and saves, and the others run on without it. Once the ranks train through
`backward`, they also end each step together, so that any of them can take over as rank 0.
"""

from __future__ import annotations

import pickle
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from budwood.errors import TrialEnded
from budwood.protocol.commands import HeartbeatReply, Launch, Membership, StepReply
from budwood.protocol.events import MembershipRequest, RankReported
from budwood.protocol.records import Scalar
from budwood.transport.communicator import Communicator, GroupCommunicator
from budwood.transport.sockets import Sockets
from budwood.trial.checkpointing.handover import Handover, pack
from budwood.trial.inherit.optimizer_settings import OptimizerSettings
from budwood.trial.job import Job, Link
from budwood.trial.session import Session
from budwood.trial.state import rng
from budwood.trial.state.objects import Objects
from budwood.trial.stopwatch import RESTORING, TRAINING, WAITING


class MemberSession(Session):
    pulse_every = 0.05

    def __init__(self, job: Job, launch: Launch, link: Link, sockets: Sockets) -> None:
        super().__init__(job, launch, link, sockets.host)
        place = launch.place
        assert place is not None
        self._peers = GroupCommunicator(
            launch, sockets, self._regroup, job.strategy.hang_timeout or 300
        )
        self._joining = place.joining
        self._prologue: list[bytes] = pickle.loads(place.prologue) if place.prologue else []
        self._steps_since_asked_to_leave, self._next_offer_to_join = 0, 0.0
        # Until it has joined, a newcomer works through the code above the loop by itself.
        self.team = Communicator() if place.joining else self._peers

    @property
    def leads(self) -> bool:
        return self._peers.rank == 0

    @property
    def rank_and_size(self) -> tuple[int, int]:
        return self._peers.rank, self._peers.size

    @property
    def local_rank(self) -> int:
        return self._peers.local_rank

    def _regroup(self, operations: int | None, at_gap: bool, waited: float) -> Membership:
        prologue = pickle.dumps(self._prologue) if self._prologue else b""
        regroup = MembershipRequest(
            *self.stamp(), operations, self._peers.elastic, at_gap, waited, prologue
        )
        self.watch.lap(TRAINING)
        group = self._link.ask(regroup)
        assert isinstance(group, Membership)
        self.watch.lap(WAITING)
        if not group.members:
            self.told_to_end = True
            raise TrialEnded
        return group

    def above_the_loop(self, call: Callable[[], Any]) -> Any:
        if self._joining:
            self._prologue.append(self._prologue.pop(0))
            return pickle.loads(self._prologue[-1])
        result = call()
        self._prologue.append(pickle.dumps(result))
        return result

    def begin_training(self) -> None:
        if not self._peers.elastic and self.loop == "inside" and self._objects_suffice:
            distributed = sys.modules.get("torch.distributed")
            if not (distributed and distributed.is_initialized()):
                self._peers.become_elastic()

    def report(self, metrics: dict[str, Scalar], step: int | None, offer: Any) -> None:
        if not self._joining:
            super().report(metrics, step, offer)

    def _end_step(self, metrics: dict[str, Scalar]) -> None:
        team = self._peers
        if metrics and not self.leads:
            self._link.send(RankReported(*self.stamp(), team.rank, self._make_report(metrics)))
        if team.elastic:
            submit = cache(lambda: self._submit(metrics))

            def hear_verdict() -> StepReply | None:
                return team.gather("the end of a step", submit() if self.leads else None)[0]

            self._obey(team.run(hear_verdict))
            team.elastic = self.step < min(self._loop_end or 0, self.job.max_steps or sys.maxsize)
            if team.elastic and self.leads and time.monotonic() >= self._next_offer_to_join:
                self._next_offer_to_join = time.monotonic() + self.pulse_every
                self._pulse(None)
        elif self.leads:
            self._obey(self._submit(metrics))
        elif self.leave_soon:  # Rank 0 may have had the signal too, and must get to save.
            self._steps_since_asked_to_leave += 1
            if self._steps_since_asked_to_leave > 1:
                self._leave()

    def between_batches(self, batch: int) -> None:
        """Where other code keeps the ranks together, they need not be between the same batches."""
        if self._peers.elastic or self._peers.size == 1:
            super().between_batches(batch)

    def _pulse(self, batch: int | None) -> HeartbeatReply:
        beat = super()._pulse(batch)
        if beat.regroup and not beat.halt:
            self._peers.welcome(lambda: self._snapshot(batch))
            self.watch.lap(WAITING)
        return beat

    def _snapshot(self, batch: int | None) -> list[Any]:
        values, notes = self.saver.capture()
        notes |= self._notes(None if batch is None else self._midway(batch))
        seconds = time.monotonic() - self._origin_of_time
        facts = self.steps_done, seconds, self._bar, self._offer_from
        only_read = self.saver.objects.filled_in_place() if self.saver.objects else set()
        return pack((facts, notes), values, only_read)

    def _way_to_restore(
        self, objects: Objects, settings: OptimizerSettings
    ) -> Callable[[], dict[str, Any]]:
        if not self._joining:
            restore = super()._way_to_restore(objects, settings)
            if not (objects.paths and self._start):
                return restore

            def with_files() -> dict[str, Any]:
                notes = restore()
                self._peers.run(lambda: self._peers.gather("restoring files", None))
                return notes

            return with_files
        self._peers.elastic = True
        state = Handover(self._peers.join())
        (self.step, seconds, self._bar, self._offer_from), notes = state.facts
        self.team, self._joining = self._peers, False
        self._origin_of_time = time.monotonic() - seconds

        def from_a_peer() -> dict[str, Any]:
            values = state.values()
            objects.restore(
                values, notes, self.job.layout.trial_dir(self.launch.trial), objects.paths
            )
            rng.restore(notes["streams"])
            self._last_save = self.watch.lap(RESTORING)
            return self._take_ledger(notes)

        return from_a_peer

    def leave_loop(self) -> None:
        self._peers.elastic = False
        super().leave_loop()

    def close(self) -> None:
        self._peers.close()
        super().close()
