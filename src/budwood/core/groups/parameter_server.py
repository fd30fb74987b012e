"""A group with parameter servers. They hold the state, so workers come and go freely.

The first server is the sequencer, which speaks for the trial. The attempt ends with any server.
"""

from __future__ import annotations

from budwood import jsontext
from budwood.core.groups import root_cause
from budwood.core.groups.base import TO_FOLLOW, Group, Process
from budwood.core.resources.pool import Holding, Share
from budwood.protocol.commands import Place
from budwood.protocol.events import AttemptEnded, AttemptEvent, WorkersChanged


class ParameterServerGroup(Group):
    def _begin(self, holding: Holding) -> None:
        self._servers, self._size = len(holding.servers), len(holding.workers)
        self._hosts = tuple(share.host for share in holding.servers)
        self._have_joined: set[int] = set()
        for shard, share in enumerate(holding.servers):
            # Only the sequencer reads the checkpoint: all others get their state from it.
            place = Place(shard, self._servers, False, shard > 0, hosts=self._hosts, is_server=True)
            self._start(share, place, ())
        for share in holding.workers:
            self.add(share)

    def add(self, share: Share) -> None:
        rank = len(self.workers)
        place = Place(rank, max(rank + 1, self._size), False, joining=True, hosts=self._hosts)
        self._start(share, place, share.gpus)

    @property
    def is_open(self) -> bool:
        return not self.closing

    def _name(self, rank: int) -> str:
        return f"{'server' if rank < self._servers else 'process'} {rank}"

    def _hear(self, event: AttemptEvent, process: Process, now: float) -> bool:
        if not isinstance(event, WorkersChanged):
            return True
        if not self._have_joined.issuperset(event.members):
            self._have_joined.update(event.members)
            self.failed_joins = 0
            self._has_network_fault = False
        self.ranks = [member for member in event.members if member in self.processes]
        for member in event.hung:
            if member in self.processes and not self.processes[member].aborted:
                self._give_up_on(member, now)
        return False

    def _ended(self, event: AttemptEnded, process: Process, now: float) -> None:
        member, is_death = event.process_number, root_cause.is_death(event)
        well = ("returned", "obeyed", "gave up" if member in self._have_joined else None)
        self.ranks = [other for other in self.ranks if other != member]
        if process.aborted and not process.hung and (is_death or event.outcome == "obeyed"):
            self._aborted += [(member, event)] * self.closing
        elif process.is_server:
            self._ends.append((member, event))
            if member == 0 and event.value:
                self.trial.values = ((0, jsontext.dumps(event.value)),)
            self._close(now, 0 if is_death else TO_FOLLOW)
        elif event.outcome in well and not is_death:
            self.closing = True  # A worker ends well only once a server has gone.
        elif not self.closing:
            self._lost_worker(event, is_death, now)

    def _lost_worker(self, event: AttemptEnded, is_death: bool, now: float) -> None:
        """Failures that the sequencer has heard of are for it to count, and come as deaths."""
        is_one_of_the_first = event.process_number < self._servers + self._size
        has_joined = event.process_number in self._have_joined
        if not (has_joined or event.by_network):
            self.failed_joins += 1
        is_hopeless = self.failed_joins > self._state.plan.restarts and not self.workers
        is_an_error = not is_death and (has_joined or is_one_of_the_first)
        if is_an_error or is_hopeless:
            self._ends.append((event.process_number, event))
            self._close(now, 0)
        else:
            what = "its work goes to others" if has_joined else "it had not yet joined"
            self._warn(f"{self._name(event.process_number)}: {event.reason}; {what}", event.error)
