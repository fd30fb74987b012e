"""Keeping a copy of the state in memory, to which a loop over batches can be rewound."""

from __future__ import annotations

from typing import Any

from budwood.trial.checkpointing.handover import Handover, pack
from budwood.trial.checkpointing.snapshot import Snapshot
from budwood.trial.found.baseline import LiveFrames
from budwood.trial.found.changes import compare, has_left_its_first_content
from budwood.trial.found.graph import Node, Origin
from budwood.trial.found.notes import Source
from budwood.trial.found.patch import undo_changes
from budwood.trial.parts import AttemptParts


def expect_changes(parts: AttemptParts, arrays: list[Any]) -> None:
    """Have these arrays saved even before they have changed, so that a mark can undo a change."""
    found = parts.finder.found
    for array in arrays:
        node = found.baseline.graph.nodes.get(id(array)) if found else None
        if node is not None and node.origin is Origin.FOUND:
            node.has_changed = True


class Mark:
    """This worker's state at one moment of a loop over batches. Use it from within that loop.

    Attributes:
        batch: How many batches the trial had handed out.
        liveness: The variables that matter at the head of the loop, which the mark holds.
    """

    def __init__(self, parts: AttemptParts, earlier: Mark | None = None) -> None:
        """Inside the loop's body, give an `earlier` mark that was taken between two batches."""
        objects = parts.checkpointer.objects
        found = parts.finder.found
        assert objects is not None and found is not None
        self._parts = parts
        self._objects = objects
        self._metrics = dict(parts.loop.metrics)
        self.batch = parts.data_position.batches
        self._is_in_the_body = earlier is not None
        self.liveness: LiveFrames = (
            earlier.liveness if earlier else found.baseline.liveness_in_mid_step()
        )
        snapshot = Snapshot.capture(objects, parts.finder, True, self.liveness)
        snapshot.notes["ledger"] = parts.data_position.state()
        self._is_whole = not snapshot.unsaved
        self._saved_contents = self._changed_contents()
        pieces = pack(snapshot.notes, snapshot.tree(), objects.filled_in_place())
        self._copy = Handover(bytearray().join(pieces))

    def _changed_contents(self) -> set[Node]:
        found = self._parts.finder.found
        return set(filter(has_left_its_first_content, found.baseline.graph.own)) if found else set()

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

        snapshot = Snapshot({}, self._copy.facts)
        snapshot.set_tree(self._copy.values())
        source = Source(borrowed_names=self._objects.filled_in_place())
        trial_folder = parts.job.layout.trial_dir(parts.launch.trial)
        undo_changes(found.baseline.graph)
        snapshot.restore_objects(self._objects, trial_folder, self._objects.paths, found, source)
        # The body draws from RNGs of its own, and leaves the shared ones as they were.
        if not self._is_in_the_body:
            snapshot.restore_rng()
        parts.data_position.restore(snapshot.notes["ledger"])
        parts.loop.take_metrics()
        parts.loop.add_metrics(self._metrics)
        return True
