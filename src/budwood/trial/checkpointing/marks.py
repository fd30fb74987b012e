"""Keeping a copy of the state in memory, to which a loop over batches can be rewound."""

from __future__ import annotations

from budwood.trial.checkpointing.handover import Handover, pack
from budwood.trial.checkpointing.mid_step import MidStepState
from budwood.trial.checkpointing.snapshot import Snapshot
from budwood.trial.found.changes import compare
from budwood.trial.found.graph import Node
from budwood.trial.found.notes import FOUND_VALUE, Source
from budwood.trial.found.patch import undo_changes
from budwood.trial.parts import AttemptParts


class Mark:
    """This worker's state between two batches. Take it and use it from within the same loop."""

    def __init__(self, parts: AttemptParts, mid_step: MidStepState) -> None:
        objects = parts.checkpointer.objects
        assert objects is not None
        self._parts = parts
        self._objects = objects
        self._metrics = dict(mid_step.metrics)
        snapshot = parts.checkpointer.snapshot(mid_step)
        self._is_whole = not snapshot.unsaved
        self._saved_contents = self._changed_contents()
        values = {**snapshot.values, FOUND_VALUE: snapshot.found}
        pieces = pack(snapshot.notes, values, objects.filled_in_place())
        self._copy = Handover(bytearray().join(pieces))

    def _changed_contents(self) -> set[Node]:
        found = self._parts.finder.found
        return {node for node in found.baseline.graph.own if node.has_changed} if found else set()

    def rewind(self) -> bool:
        """Returns False, and changes nothing, if the state cannot be brought back exactly."""
        parts = self._parts
        found = parts.finder.found
        if found is None or not self._is_whole:
            return False
        # An array that was still as the function had built it is in no copy.
        compare(found.baseline.graph)
        if not self._changed_contents() <= self._saved_contents:
            return False

        values = self._copy.values()
        stored = values.pop(FOUND_VALUE)
        snapshot = Snapshot(values, self._copy.facts, stored)
        source = Source(borrowed_names=self._objects.filled_in_place())
        trial_folder = parts.job.layout.trial_dir(parts.launch.trial)
        undo_changes(found.baseline.graph)
        snapshot.restore_objects(self._objects, trial_folder, self._objects.paths, found, source)
        snapshot.restore_rng()
        parts.data_position.restore(snapshot.notes["ledger"])
        parts.loop.take_metrics()
        parts.loop.add_metrics(self._metrics)
        return True
