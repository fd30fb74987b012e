"""A trial's state at one moment, whether it comes from a checkpoint or from another process."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from msgspec import Struct

from budwood.trial.checkpointing import mid_step_format_1
from budwood.trial.checkpointing.mid_step import MidStepState
from budwood.trial.found.finder import StateFinder
from budwood.trial.found.notes import FOUND_VALUE, FoundNotes, Source
from budwood.trial.inherit.optimizer_settings import SettingsNotes
from budwood.trial.state import rng
from budwood.trial.state.objects import ObjectNotes, Objects
from budwood.trial.state.sharded import ShardedTensors, is_in_use

if TYPE_CHECKING:
    from budwood.checkpoints.rank_parts import Blocks, RankPart
    from budwood.checkpoints.shards import ShardFile
    from budwood.trial.found.baseline import LiveFrames
    from budwood.trial.found.state import FoundState


class RankNotes(TypedDict):
    """What a checkpoint says of the ranks beside the leader. The keys are the format on disk."""

    size: int
    notes: dict[str, Any]
    """The `Notes` of each rank whose state differs from the leader's."""
    differ: bool
    """The states differ in more than the RNGs that the function has left unseeded."""
    streams: list[str]
    """The keys of the RNGs whose states differ by rank."""
    lacking: list[int]
    """The ranks that did not give their state."""
    unsaved: list[str]
    """All that the checkpoint lacks of the ranks beside the leader, as the user is told it."""


class Notes(ObjectNotes, SettingsNotes, total=False):
    """What Budwood itself needs to go on, as JSON data. The keys are the format on disk."""

    streams: dict[str, Any]
    """The RNG state of Python, numpy and torch."""
    ledger: dict[str, Any]
    """The data position."""
    loop_start: int
    """The steps that came before the loop over `bw.steps`."""
    private: list[str]
    """The names of the values that no other trial may take."""
    config: dict[str, Any]
    """The scalars of the configuration, from which a copy tells what was mutated."""
    built: dict[str, Any]
    """The scalars inside the objects, before any restore."""
    mid_step: dict[str, Any]
    midway: str
    """The mid-step state of checkpoint format 1."""
    found: FoundNotes
    ranks: RankNotes
    sharded: list[Any]
    """A `ShardedNote` for each tensor of which the ranks have saved their shards."""
    seed: int
    """The seed of the leader's torch RNG, as a function that restores by hand had set it."""
    unseeded: list[str]
    """The keys of the RNGs that Budwood, and not the function, has seeded apart on this rank."""
    monitors: dict[str, Any]
    """The coordinator's unfinished evaluations. These hold arrays, and are stored as a value."""


class Snapshot(Struct):
    """The values of the user's objects, with the notes that are needed to restore them."""

    values: dict[str, Any]
    notes: Notes
    found: dict[str, Any] | None = None
    """The changes that were found beyond the named objects."""
    rank_parts: dict[int, RankPart] = {}
    """When saving: the state of each rank that differs from the leader's."""
    blocks: Blocks = {}
    sharded: ShardedTensors | None = None
    """When saving: the sharded tensors that were taken out of the values and the found state."""
    shard_files: list[ShardFile] = []
    rank_part: dict[str, Any] | None = None
    """When restoring: the `tree` of this rank's own state, if the checkpoint has one."""

    @classmethod
    def capture(
        cls,
        objects: Objects | None,
        finder: StateFinder,
        is_in_mid_step: bool,
        live: LiveFrames | None = None,
    ) -> Snapshot:
        """The values may share memory with the objects, so use them before training goes on."""
        notes = Notes(streams=rng.capture())
        if not objects:
            return cls({}, notes)
        found = finder.found
        rebound = found.baseline.rebound_named() if found else {}
        values, object_notes = objects.capture(rebound)
        snapshot = cls(values, Notes(**notes, **object_notes))
        if found is not None and found.has_frames:
            with finder.giving_up_on_error():
                saved = found.save(values, list(rebound), is_in_mid_step=is_in_mid_step, live=live)
                snapshot.found, snapshot.notes["found"] = saved
        return snapshot

    @property
    def unsaved(self) -> tuple[str, ...]:
        own = self.notes["found"]["unsaved"] if "found" in self.notes else []
        of_other_ranks = self.notes["ranks"]["unsaved"] if "ranks" in self.notes else []
        return tuple(dict.fromkeys(own + of_other_ranks))

    def tree(self) -> dict[str, Any]:
        """Returns the values and the found state in one dict."""
        return {**self.values, FOUND_VALUE: self.found}

    def set_tree(self, tree: dict[str, Any]) -> None:
        self.values = dict(tree)
        self.found = self.values.pop(FOUND_VALUE)

    def take_out_sharded_tensors(self) -> None:
        if not is_in_use():
            return
        tensors = ShardedTensors(self.tree())
        if tensors.shards:
            self.sharded = tensors
            self.set_tree(tensors.rest)

    def restore_objects(
        self,
        objects: Objects,
        trial_folder: Path,
        skip: set[str],
        found: FoundState | None,
        source: Source,
    ) -> None:
        """Restore all but the names in `skip` and, with `found`, the rest of the state too."""

        def restore_named(also_skip: set[str]) -> None:
            objects.restore(self.values, self.notes, trial_folder, skip | also_skip)

        if found is None:
            restore_named(set())
        else:
            found.restore(self.found, self.notes.get("found"), self.values, restore_named, source)

    def restore_rng(self) -> None:
        rng.restore(self.notes["streams"])


def mid_step_of(notes: Notes) -> MidStepState | None:
    """The state of the step that was under way, or None if the notes are from a step's end."""
    if "mid_step" in notes:
        return MidStepState.from_json_data(notes["mid_step"])
    if "midway" in notes:
        return mid_step_format_1.read_mid_step(notes["midway"])
    return None
