"""The link between a framework and one worker of an elastic group."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy

from budwood.integrations._attributes import ModelState
from budwood.integrations._bridge import OF_ONE_WORKER, Bridge, Save
from budwood.protocol.commands import HeartbeatReply
from budwood.strategies.allreduce import AllReduceStrategy
from budwood.torch.prepared.slice_metrics import warn_of_differences
from budwood.transport.communicator import has_own_process_group
from budwood.trial.session import Session

T = TypeVar("T")
_FILES = "files"
_BATCHES_IN_STEP = "batches in the step"
_HAS_A_PROCESS_GROUP = (
    "Budwood's integration shares the gradients between the workers by itself, and the function "
    "has also set up torch.distributed. Leave init_process_group out"
)
_LET_THE_FRAMEWORK_ADD = "have the framework add it up, or compute it during validation"
_TAKE_THE_SAME_BRANCH = (
    "Every worker must skip a batch, run a backward pass or stop at the same moment. So let no "
    "such decision depend on the data or the loss of the worker's own slice, or on the clock"
)
_BELONGS_TO_A_SLICE = (
    "{name!r} holds tensors that differ between the workers, as a training step sees only its "
    "worker's slice. A checkpoint holds them for one worker only, and they do not follow the "
    "samples when workers come or go. Training that depends on them needs workers=1"
)


class GroupBridge(Bridge):
    """Only the leader reports and saves, and any worker may become the leader.

    A new worker goes on from a checkpoint that the leader makes for it, and sends over the mesh.
    """

    def __init__(self, session: Session, name: str) -> None:
        if has_own_process_group():
            raise ValueError(_HAS_A_PROCESS_GROUP)
        assert isinstance(session.strategy, AllReduceStrategy) and session.launch.place
        self.session = session
        self._strategy = session.strategy
        self.is_new_worker = session.launch.place.joining
        self._differing_attributes: set[str] = set()
        self._model_state: ModelState | None = None
        self.is_saving = False
        """Any one worker may save by itself, as one does that has been told to exit."""
        super().__init__(session, name)

    @property
    def rank(self) -> int:
        return self._strategy.rank

    @property
    def is_leader(self) -> bool:
        return self._strategy.is_leader

    def begin_training(self, model_state: ModelState, save: Save) -> None:
        """From now on, workers may come and go. Before, they wait for each other without limit."""
        self._model_state = model_state
        check = partial(warn_of_differences, self.session.warn, _LET_THE_FRAMEWORK_ADD)
        self._strategy.check_ranks_metrics = check
        capture = partial(self._values_for_a_new_worker, save)
        self._strategy.become_elastic_with(capture, _TAKE_THE_SAME_BRANCH)

    def broadcast(self, purpose: str, value: T) -> T:
        """Returns the leader's value. Every worker must make this call."""
        return self._strategy.communicator.broadcast(purpose, value)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Inside this block, the worker writes files and asks no peer, whatever its rank."""
        self.is_saving = True
        try:
            yield
        finally:
            self.is_saving = False

    def _take_up_checkpoint(self) -> dict[str, Any]:
        saved = super()._take_up_checkpoint()
        if not self.is_new_worker:
            return saved
        saved = self._strategy.join_for_values()
        self.is_own_checkpoint = True
        self._batches_in_step = saved.pop(_BATCHES_IN_STEP)
        folder = self._parts.restorer.new_scratch_folder()
        for name, data in saved.pop(_FILES).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        saved[self._name] = folder / saved[self._name]
        return saved

    def _checkpoint(self, save: Save) -> dict[str, Any]:
        with self.saving():
            values = super()._checkpoint(save)
        if self._differing_attributes:
            values[OF_ONE_WORKER] = sorted(self._differing_attributes & self._checksums().keys())
        return values

    def _values_for_a_new_worker(self, save: Save) -> dict[str, Any]:
        values = self._checkpoint(save)
        path: Path = values[self._name]
        files = {
            str(file.relative_to(self._folder)): numpy.fromfile(file, numpy.uint8)
            for file in self._folder.rglob("*")
            if file.is_file()
        }
        self._remove_files()
        return values | {
            self._name: str(path.relative_to(self._folder)),
            _FILES: files,
            _BATCHES_IN_STEP: self._batches_in_step,
        }

    def report(self, metrics: Mapping[str, Any], save: Save, *, may_be_last: bool) -> None:
        self._compare_attributes()
        super().report(metrics, save, may_be_last=may_be_last)
        is_due = self._parts.driver.is_heartbeat_due(self._parts.stopwatch.now())
        if self.is_leader and is_due and not may_be_last:
            self._strategy.send_heartbeat(None)  # A new worker may join here.

    def between_batches(self, save: Save) -> None:
        if self._batches_in_step == 0:
            self._compare_attributes()  # What the batches leave may be cleared within the step.
        super().between_batches(save)

    def end_training(self) -> None:
        self._strategy.end_elastic_training()

    def _checksums(self) -> dict[str, int]:
        assert self._model_state is not None
        return self._model_state.checksums_of_arrays()

    def _compare_attributes(self) -> None:
        """Warn of each attribute whose tensors are not the same in all workers."""
        communicator = self._strategy.communicator
        gather = partial(communicator.gather, "the end of a batch or a step", self._checksums())
        leaders, *others = communicator.run(gather)
        for name in leaders.keys() - self._differing_attributes:
            if any(each.get(name, leaders[name]) != leaders[name] for each in others):
                self._differing_attributes.add(name)
                self._parts.driver.warn(_BELONGS_TO_A_SLICE.format(name=name))

    def _send_heartbeat(self) -> HeartbeatReply:
        return self._strategy.send_heartbeat(self._batches_in_step)
