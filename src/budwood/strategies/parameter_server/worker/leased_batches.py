"""A loop over `bw.batches` under a parameter server: the worker trains on what it is leased."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from budwood.data.sources import Source
from budwood.errors import UnsupportedByParameterServer
from budwood.strategies.parameter_server.local_state import LocalState
from budwood.strategies.parameter_server.messages import (
    BatchesCall,
    BatchJob,
    BatchResult,
    LoopLeft,
)
from budwood.strategies.parameter_server.worker.coordinator_client import CoordinatorClient
from budwood.transport.communicator import Communicator
from budwood.trial.batch_loop import Batch, BatchRequest
from budwood.trial.frames import is_breaking
from budwood.trial.loading import Loader
from budwood.trial.parts import AttemptParts

_LOST_GRADIENT = (
    "a batch has ended with a gradient and no step(), so that gradient is lost: under a parameter "
    "server, gradients do not add up over batches. For fewer updates, take a larger batch_size and "
    "give backward a micro_batch_size"
)


@dataclass
class _OpenBatch:
    """A batch that the loop's body has, or had when the function left the loop."""

    call: BatchesCall
    lease: int
    batch: Batch
    is_plain_loop: bool
    is_loop_left: bool = False
    is_left_by_break: bool = False


class LeasedBatches:
    """Gives the loop's body each batch that the coordinator leases, and hands in the result."""

    def __init__(
        self, parts: AttemptParts, coordinator: CoordinatorClient, local_state: LocalState
    ) -> None:
        self._parts = parts
        self._coordinator = coordinator
        self._local_state = local_state
        self._open: _OpenBatch | None = None
        self._warned_names: set[str] = set()
        self._has_warned_of_lost_gradient = False
        self.had_empty_loop = False
        """A loop of the current step gave this worker no batch."""

    @property
    def has_open_batch(self) -> bool:
        return self._open is not None

    @property
    def was_left_by_break(self) -> bool:
        return self._open is not None and self._open.is_left_by_break

    def begin_step(self) -> None:
        self.had_empty_loop = False

    def run(self, request: BatchRequest) -> Iterator[Batch]:
        coordinator = self._coordinator
        position = self._parts.data_position
        source = request.source
        if not isinstance(source, Source):
            raise UnsupportedByParameterServer(
                f"bw.batches cannot take {source}",
                "the workers are given records by their numbers. Use bw.records, or a data set "
                "with __len__ and __getitem__",
            )
        call = BatchesCall(
            records=source.length,
            batch_size=request.batch_size,
            count=request.count,
            shuffle=request.shuffle,
            drop_last=request.drop_last,
            data=str(source),
            edges=source.edges,
            name=position.name(source.identity, source.length, source.mark()),
        )
        order = position.order(source.edges, request.shuffle)
        alone = Communicator()
        loader = Loader(source, alone, 0, position.seed)
        checksums = self._local_state.checksums()

        job = coordinator.ask(call)
        if not isinstance(job, BatchJob):
            self.had_empty_loop = True
        call = replace(call, edges=())
        prefetcher = coordinator.replica.prefetcher
        prefetcher.begin_loop(call.name)
        last_result = None
        is_result_sent = True
        while isinstance(job, BatchJob):
            ids = order.ids(job.epoch, *job.positions)
            batch = Batch(job.index, job.epoch, ids, loader, alone, job.share * request.batch_size)
            open_batch = _OpenBatch(call, job.lease, batch, request.is_plain_loop)
            self._open = open_batch
            coordinator.replica.begin_batch(batch, job)
            if not is_result_sent:
                coordinator.ask_ahead(call, last_result)
            elif job.may_ask_ahead and (last_result is None or last_result.may_overlap):
                coordinator.ask_ahead(call, None)
            prefetcher.prefetch(job, source, order)
            try:
                yield batch
            except GeneratorExit:
                self._note_loop_left(open_batch)
                raise
            self._parts.exit_state.require_running()
            last_result = self._close_batch()
            job_ahead = coordinator.take_job_ahead()
            if job_ahead is not None and last_result.may_overlap:
                job = job_ahead
                is_result_sent = False
            else:
                job = coordinator.ask(call, result=last_result)
                is_result_sent = True
        self._warn_of_changed_local_state(checksums)

    def settle_before(self, call: str) -> None:
        """The function has come to another call, so it left any open batch by `break`."""
        open_batch = self._open
        if open_batch is None:
            return
        if not open_batch.is_loop_left:
            cure = "use budwood.torch.monitor" if call == "evaluate" else "end that loop first"
            raise UnsupportedByParameterServer(
                f"{call} cannot come inside a loop over bw.batches", cure
            )
        if not open_batch.is_plain_loop:
            raise UnsupportedByParameterServer(
                "batches that are taken through enumerate, islice or next must all be taken",
                "each worker would count only its own. Give bw.batches a count=",
            )
        result = self._close_batch()
        self._coordinator.take_job_ahead()
        self._coordinator.ask(replace(open_batch.call, broke_off=True), result=result)

    def _note_loop_left(self, open_batch: _OpenBatch) -> None:
        open_batch.is_loop_left = True
        open_batch.is_left_by_break = is_breaking(sys._getframe())
        if open_batch.is_plain_loop:
            self._coordinator.tell(LoopLeft(is_step_loop=False))

    def _close_batch(self) -> BatchResult:
        open_batch = self._open
        assert open_batch is not None
        self._open = None
        replica = self._coordinator.replica
        if open_batch.batch._backward_calls and not self._has_warned_of_lost_gradient:
            self._has_warned_of_lost_gradient = replica.has_unused_gradient
            if self._has_warned_of_lost_gradient:
                self._parts.driver.warn(_LOST_GRADIENT)
        return replica.end_batch(open_batch.lease, open_batch.batch._weight)

    def _warn_of_changed_local_state(self, earlier_checksums: dict[str, int]) -> None:
        for name, checksum in self._local_state.checksums().items():
            if checksum != earlier_checksums.get(name) and name not in self._warned_names:
                self._warned_names.add(name)
                self._parts.driver.warn(
                    f"the loop over bw.batches changes {name!r}, which the servers do not hold: "
                    "each worker has its own, from its own batches, and checkpoints get that of "
                    "rank 0"
                )
