"""The link between a framework and one worker of an elastic group."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy

from budwood.integrations._bridge import Bridge, Save
from budwood.protocol.commands import HeartbeatReply
from budwood.protocol.records import Scalar
from budwood.strategies.allreduce import AllReduceStrategy
from budwood.transport.communicator import has_own_process_group
from budwood.trial.metrics import of_another_tool
from budwood.trial.session import Session

T = TypeVar("T")
_FILES = "files"
_BATCHES_IN_STEP = "batches in the step"
_TIMES = ("runtime", "per_second", "time")
"""A metric whose name ends like this is expected to differ between workers."""
_HAS_A_PROCESS_GROUP = (
    "Budwood's integration shares the gradients between the workers by itself, and the function "
    "has also set up torch.distributed. Leave init_process_group out"
)
_DIFFERS = (
    "{name!r} differs between the workers, and the value of rank 0 is reported. A training step "
    "sees only its worker's slice of the batch, so a total that you keep by hand covers only those "
    "slices. Have the framework add the values up, or compute the metric during validation"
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
        self._differing_metrics: set[str] = set()
        self.is_saving = False
        """Any one worker may save by itself, as one does that has been told to exit."""
        super().__init__(session, name)

    @property
    def rank(self) -> int:
        return self._strategy.rank

    @property
    def is_leader(self) -> bool:
        return self._strategy.is_leader

    def begin_training(self, save: Save) -> None:
        """From now on, workers may come and go. Before, they wait for each other without limit."""
        self._strategy.become_elastic_with(partial(self._values_for_a_new_worker, save))

    def broadcast(self, purpose: str, value: T) -> T:
        """Returns the leader's value. Every worker must make this call."""
        return self._strategy.communicator.broadcast(purpose, value)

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
        self.is_saving = True
        try:
            return super()._checkpoint(save)
        finally:
            self.is_saving = False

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
        self._compare(of_another_tool(metrics))
        super().report(metrics, save, may_be_last=may_be_last)
        is_due = self._parts.driver.is_heartbeat_due(self._parts.stopwatch.now())
        if self.is_leader and is_due and not may_be_last:
            self._strategy.send_heartbeat(None)  # A new worker may join here.

    def end_training(self) -> None:
        self._strategy.end_elastic_training()

    def _compare(self, metrics: dict[str, Scalar]) -> None:
        communicator = self._strategy.communicator
        gather = partial(communicator.gather, "the metrics of a step", metrics)
        leaders, *others = communicator.run(gather)
        for name in leaders.keys() - self._differing_metrics:
            values = [each[name] for each in others if name in each]
            if name.endswith(_TIMES) or all(_are_close(leaders[name], each) for each in values):
                continue
            self._differing_metrics.add(name)
            if self.is_leader:
                self._parts.driver.warn(_DIFFERS.format(name=name))

    def _send_heartbeat(self) -> HeartbeatReply:
        return self._strategy.send_heartbeat(self._batches_in_step)


def _are_close(first: Scalar, second: Scalar) -> bool:
    """A GPU may give other last digits for the same validation."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-4) or repr(first) == repr(second)
    return first == second
