"""The workers that the coordinator has, and their ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from budwood.strategies.parameter_server.coordinator.call_log import Work
from budwood.strategies.parameter_server.messages import (
    BEFORE_LOOP,
    LoopLeft,
    Request,
    WorkerFailed,
    WorkerLeaving,
)
from budwood.transport.connections import ClientConnection


@dataclass(eq=False)
class WorkerState:
    """What the coordinator knows of one worker."""

    process_number: int
    connection: ClientConnection
    last_contact: float
    """When the worker last sent a request, or last got a reply."""
    step: int = BEFORE_LOOP
    request: Request | None = None
    """The request whose reply the worker waits for."""
    work: Work | None = None
    """The work that the worker has a job of, even if that job's lease has been revoked since."""
    is_evaluator: bool = False
    """The worker only scores for monitors."""
    left_loop: LoopLeft | None = None
    """The worker has left this loop early, and it is not yet known whether by an error."""
    last_message: WorkerFailed | WorkerLeaving | None = None
    """What the worker said of why it is about to close its connection."""
    rejection: str | None = None
    """Why a gradient of the worker was turned down. The worker fails once it reads this."""
    last_training: Work | None = None
    """The last loop over batches in which the worker had a batch."""

    def waits_at(self, kind_of_call: type, step: int) -> bool:
        request = self.request
        return request is not None and request.step == step and type(request.call) is kind_of_call


class WorkerRegistry:
    """Keeps the workers in order of rank, with the evaluators last.

    The leader is the worker that has been there longest. A worker that stalls, or gets no batch,
    goes behind the others.
    """

    def __init__(self, evaluators: int) -> None:
        self._evaluators_wanted = evaluators
        self._ranked: list[WorkerState] = []
        self._by_connection: dict[ClientConnection, WorkerState] = {}

    def __iter__(self) -> Iterator[WorkerState]:
        """Workers may be added, removed or ranked anew during the iteration."""
        return iter(self._ranked.copy())

    def __len__(self) -> int:
        return len(self._ranked)

    @property
    def leader(self) -> WorkerState | None:
        if not self._ranked or self._ranked[0].is_evaluator:
            return None
        return self._ranked[0]

    @property
    def evaluators(self) -> int:
        return sum(worker.is_evaluator for worker in self._ranked)

    @property
    def trainers(self) -> int:
        return len(self._ranked) - self.evaluators

    @property
    def has_waiting_worker(self) -> bool:
        return any(worker.request for worker in self._ranked)

    def find(self, connection: ClientConnection) -> WorkerState | None:
        return self._by_connection.get(connection)

    def rank_of(self, worker: WorkerState) -> int:
        return self._ranked.index(worker)

    def process_numbers(self) -> tuple[int, ...]:
        """In the order in which the driver should keep them: the leader, evaluators, the rest."""
        others = sorted(self._ranked[1:], key=lambda worker: not worker.is_evaluator)
        return tuple(worker.process_number for worker in (*self._ranked[:1], *others))

    def add(self, worker: WorkerState) -> None:
        worker.is_evaluator = self.leader is not None and self.evaluators < self._evaluators_wanted
        self._by_connection[worker.connection] = worker
        self._rank_last(worker)

    def remove(self, worker: WorkerState) -> None:
        self._ranked.remove(worker)
        del self._by_connection[worker.connection]

    def promote_those_who_trained(self, training: Work) -> None:
        """The leader's metrics make the history, and mean something only if it had a batch."""
        self._ranked.sort(
            key=lambda worker: (worker.is_evaluator, worker.last_training is not training)
        )

    def demote(self, process_number: int) -> None:
        worker = next(each for each in self._ranked if each.process_number == process_number)
        self._ranked.remove(worker)
        self._rank_last(worker)

    def _rank_last(self, worker: WorkerState) -> None:
        self._ranked.append(worker)
        self._ranked.sort(key=lambda each: each.is_evaluator)
