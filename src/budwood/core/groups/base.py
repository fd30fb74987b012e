"""What all kinds of group do: start and end processes, and speak for them as one attempt."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from budwood import jsontext
from budwood.core.groups import root_cause
from budwood.core.groups.deduplicator import RequestDeduplicator
from budwood.core.groups.root_cause import ProcessEnd
from budwood.core.resources.pool import Allocation, Placement
from budwood.core.state import RunState
from budwood.core.trials.attempts import KILL_AFTER
from budwood.protocol.commands import (
    Abort,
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
    CheckpointSaved,
    MembershipRequest,
    Outcome,
    RankReported,
    StepReported,
    SuggestRequest,
)
from budwood.protocol.records import CheckpointRecord, Report, Scalar

SECONDS_TO_FOLLOW = 1.0
"""The time for the other processes to do by themselves what one has done, such as to end."""


@dataclass
class Process:
    """What a group knows of one of its processes. Only that group changes the fields."""

    placement: Placement
    is_newcomer: bool
    """The process takes its state from a peer, and not from a checkpoint."""
    is_server: bool
    last_sequence: int = -1
    has_started: bool = False
    request: MembershipRequest | None = None
    """The request for which the process awaits a new membership."""
    gives_up_at: float = math.inf
    """When the process has waited long enough for the ranks that have sent no request."""
    abort_at: float = math.inf
    """When the process is to be aborted, or if it is aborted already, to be killed."""
    is_aborted: bool = False
    is_hung: bool = False
    """The process was aborted because it kept the others waiting."""


class Group(ABC):
    """The processes of one attempt, which look like one process to the rest of the core.

    `receive` turns the events of the processes into events of the attempt, and `pass_down` turns
    commands for the attempt into commands for processes. A subclass says which processes a
    strategy has, and which of them the attempt can do without.
    """

    def __init__(
        self,
        state: RunState,
        launch: Launch,
        send: Callable[[ToAttempt], None],
        keep_checkpoint: Callable[[CheckpointRecord], None],
    ) -> None:
        """`send` takes the commands that are addressed to one of the group's processes."""
        self._settings = state.settings
        self._outbox = state.outbox
        self._launch = launch
        self._send = send
        self.trial = state.trials[launch.trial]
        self._requests = RequestDeduplicator(self.trial, send, keep_checkpoint)

        self.processes: dict[int, Process] = {}
        """The processes that have not ended, by their numbers."""
        self.ranks: list[int] = []
        """The numbers of the workers that have a part in the training, in order of rank."""
        self._processes_started = 0
        self._last_sequence = 0
        self._is_closing = False
        """The attempt is ending, and only waits for its processes to go."""
        self._failed_joins = 0
        """How many new workers in a row have ended before they could join."""
        self._has_network_fault = False
        """The network has lost a process, and the group has not yet recovered from that."""
        self._ends: list[ProcessEnd] = []
        """The ends that came by themselves, and that the attempt does not outlive."""
        self._aborted_ends: list[ProcessEnd] = []
        """The ends of the processes that were aborted because the attempt is ending."""
        if not launch.is_retraining:
            self.trial.forget_returned_values()

    # What each kind of group defines.

    @abstractmethod
    def start(self, allocation: Allocation) -> None:
        """Start a process for each placement."""

    @abstractmethod
    def add_worker(self, placement: Placement) -> None:
        """Start one more worker, which gets its state from the running processes."""

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """True if workers may come and go."""

    @abstractmethod
    def _handle_event(self, event: AttemptEvent, process: Process, now: float) -> bool:
        """Look at an event that `receive` has no rule for. Returns True to pass the event on."""

    @abstractmethod
    def _process_ended(self, event: AttemptEnded, process: Process, now: float) -> None:
        """Go on without the process, or begin to end the attempt."""

    def _name_of(self, rank: int) -> str:
        """Returns what the user calls the process of this rank."""
        return f"rank {rank}"

    # Starting and ending processes.

    @property
    def workers(self) -> dict[int, Process]:
        """The processes that are not servers, by their numbers."""
        return {number: each for number, each in self.processes.items() if not each.is_server}

    @property
    def staying(self) -> list[int]:
        """The numbers of the workers that are not aborted, with those that have no rank last."""
        in_order = dict.fromkeys([*self.ranks, *self.workers])
        return [number for number in in_order if self._is_staying(number)]

    def _is_staying(self, number: int) -> bool:
        return number in self.processes and not self.processes[number].is_aborted

    @property
    def may_try_a_new_worker(self) -> bool:
        """False once so many new workers have failed to join that the next would fail too."""
        return self._failed_joins <= self._settings.restarts

    def _start_process(
        self, placement: Placement, place: Place, visible_gpus: tuple[int, ...]
    ) -> None:
        number = self._processes_started
        self._processes_started += 1
        on_host = [each for each in self.workers.values() if each.placement.host == placement.host]
        launch = replace(
            self._launch,
            process_number=number,
            gpus=visible_gpus,
            host=placement.host,
            place=replace(place, local_rank=len(on_host)),
        )
        if place.joining:
            launch = replace(launch, checkpoint=None, heritage=None, own_checkpoint=False)
        self.processes[number] = Process(placement, place.joining, place.is_server)
        self._send(launch)

    def abort_process(self, number: int, now: float) -> None:
        """Ask the process to end now. A second call kills it."""
        process = self.processes[number]
        kill = process.is_aborted
        self._send(Abort(self.trial.id, self._launch.attempt, kill, process_number=number))
        process.abort_at = math.inf if kill else now + KILL_AFTER
        process.is_aborted = True
        process.request = None

    def _abort_as_hung(self, number: int, now: float) -> None:
        self.processes[number].is_hung = True
        self.abort_process(number, now)

    def _close(self, now: float, delay: float = 0) -> None:
        """End the attempt. The ranks and the servers have `delay` seconds to end by themselves."""
        self._is_closing = True
        for number, process in self.processes.items():
            if not process.is_aborted:
                takes_part = number in self.ranks or process.is_server
                process.abort_at = min(process.abort_at, now + delay if takes_part else now)

    def _fail(self, outcome: Outcome, reason: str, now: float) -> None:
        """End the attempt for a reason that is no single process's."""
        ended = AttemptEnded(self.trial.id, self._launch.attempt, 0, FROM_OUTSIDE, outcome, reason)
        self._ends.append(ProcessEnd(0, ended))
        self._close(now, SECONDS_TO_FOLLOW)

    @property
    def deadline(self) -> float:
        """When `enforce_limits` must be called next."""
        return min((process.abort_at for process in self.processes.values()), default=math.inf)

    def enforce_limits(self, now: float) -> None:
        for number, process in self.processes.items():
            if now >= process.abort_at:
                self.abort_process(number, now)

    # Commands go down to the processes.

    def pass_down(self, command: ToAttempt, now: float) -> None:
        """Take a command that the core has addressed to the attempt."""
        if isinstance(command, Abort):
            self._close(now)
        elif isinstance(command, StepReply | SuggestReply):
            self._requests.pass_on(command)
        else:
            self._send(command)

    # Events go up to the rest of the core.

    def receive(self, event: AttemptEvent, now: float) -> AttemptEvent | None:
        """Take in a process's event. Returns the attempt's event that follows from it, if any."""
        process = self.processes.get(event.process_number)
        if process is None or event.attempt != self._launch.attempt:
            return None
        if event.sequence != UNORDERED:
            if event.sequence <= process.last_sequence:
                return None
            process.last_sequence = event.sequence

        match event:
            case AttemptStarted():
                return self._process_started(event, process, now)
            case StepReported(waits=False):
                return self._as_one_attempt(event)
            case StepReported() | SuggestRequest() | CheckpointSaved(waits=True):
                self._requests.add(event)
            case RankReported():
                self._record_report(event.rank, event.report)
            case AttemptEnded():
                self._process_ended(self._remove_process(event, now), process, now)
                if not self.processes:
                    return self._as_one_attempt(self._conclude())
            case _:
                if self._handle_event(event, process, now):
                    return self._as_one_attempt(event)
        return None

    def next_request(self) -> AttemptEvent | None:
        """Returns the next step or call of `bw.suggest` that the core is to answer, if any."""
        request = self._requests.next_request() if self.processes else None
        return None if request is None else self._as_one_attempt(request)

    def _as_one_attempt(self, event: AttemptEvent) -> AttemptEvent:
        return replace(event, process_number=0, sequence=self._next_sequence())

    def _next_sequence(self) -> int:
        self._last_sequence += 1
        return self._last_sequence

    def _process_started(
        self, event: AttemptStarted, process: Process, now: float
    ) -> AttemptEvent | None:
        """The attempt starts with its first process."""
        process.has_started = True
        record = replace(
            event.members[0],
            number=event.process_number,
            is_server=process.is_server,
            joined=now if process.is_newcomer else None,
        )
        self.trial.add_process(record)
        if len(self.trial.attempts[-1].members) > 1:
            return None
        return self._as_one_attempt(replace(event, members=(record,)))

    def _remove_process(self, event: AttemptEnded, now: float) -> AttemptEnded:
        """Record the end of a process. Returns the event, in which a hang counts as a loss."""
        process = self.processes.pop(event.process_number)
        if event.by_network:
            self._has_network_fault = True
        if process.is_hung:
            reason = f"it kept the others waiting for {self._settings.patience:g} s (hang_timeout)"
            event = replace(event, outcome="lost", reason=reason)
        if process.has_started:
            was_dismissed = process.is_aborted and not process.is_hung
            outcome = "obeyed" if was_dismissed else event.outcome
            self.trial.end_process(event.process_number, now, outcome)
        return event

    def _conclude(self) -> AttemptEnded:
        """Returns the end of the attempt, once all its processes have ended."""
        ended = root_cause.end_of_attempt(self._ends, self._aborted_ends, self._name_of)
        ended = self._blame_network_if_at_fault(ended)
        for _, other in self._ends:
            if other.checkpoint and other.checkpoint is not ended.checkpoint:
                self._outbox.emit(Discard(other.checkpoint.id))
        return ended

    def _blame_network_if_at_fault(self, ended: AttemptEnded) -> AttemptEnded:
        is_connection_error = ended.outcome == "error" and root_cause.is_connection_error(ended)
        may_be_a_consequence = ended.outcome == "lost" or is_connection_error
        if self._has_network_fault and may_be_a_consequence:
            return replace(ended, outcome="lost", by_network=True)
        if ended.outcome == "obeyed":
            # The others may have noticed the loss of a process, and ended, before the driver did.
            for _, cut_off in reversed(self._aborted_ends):
                if cut_off.by_network:
                    return replace(ended, outcome="lost", reason=cut_off.reason, by_network=True)
        return ended

    # What a group records by itself. Retraining adds nothing to a trial's results.

    def _record_report(self, rank: int, report: Report) -> None:
        sequence = self._next_sequence()
        if not self._launch.is_retraining:
            attempt = self._launch.attempt
            self._outbox.emit(WriteReport(self.trial.id, attempt, sequence, report, rank))

    def _record_returned_value(self, rank: int, metrics: dict[str, Scalar]) -> None:
        if not self._launch.is_retraining:
            self.trial.add_returned_value(rank, jsontext.dumps(metrics))

    def _warn(self, text: str, details: str | None) -> None:
        self._outbox.log_decision(self.trial, "regroup", text)
        self._outbox.warn(self.trial, f"{text}\n{details}" if details else text)
