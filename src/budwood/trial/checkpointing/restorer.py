"""Taking up a checkpoint: the trial's own, or another's, as state or as mere weights."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from budwood.checkpoints.checkpoint import Targets
from budwood.layout import Layout
from budwood.protocol.commands import Launch
from budwood.protocol.records import CheckpointRecord
from budwood.trial.checkpointing.snapshot import Notes, Snapshot
from budwood.trial.checkpointing.storage import CheckpointStorage
from budwood.trial.driver_client import DriverClient
from budwood.trial.found.notes import Source
from budwood.trial.inherit import misfits, weights
from budwood.trial.inherit.mutations import NO_MUTATIONS, Mutations, as_built, scalars
from budwood.trial.inherit.optimizer_settings import OptimizerSettings, is_optimizer
from budwood.trial.inherit.origins import inherited_in
from budwood.trial.state import rng, sharded
from budwood.trial.state.objects import Objects

if TYPE_CHECKING:
    from budwood.checkpoints.shards import Allocate
    from budwood.trial.found.state import FoundState
    from budwood.trial.inherit.new_start import NewStart

_TOOK_NO_WEIGHTS = (
    "it was to start warm, but took no weights: none that it gave to bw.steps match "
    "the donor's, and it never called bw.inherited_weights()"
)
_KEEPS_DONORS_SETTINGS = (
    "{} was first made inside the donor's loop, so it keeps the donor's settings. "
    "Make it above the loop, or set its settings in each step"
)
_OTHER_SIZE = (
    "its state differed from rank to rank, and was saved with workers={saved}. With workers={now}, "
    "every rank has resumed from the state of rank 0"
)
_STREAMS_BEGUN_ANEW = (
    "its ranks are seeded differently, and only the random streams of rank 0 were saved. "
    "Give the state to bw.steps, which saves every rank's"
)
_SEEDED_APART = (
    "since init_process_group, each rank draws random numbers of its own, but bw.batches needs the "
    "same data on all ranks. If the data or the model is built at random, seed the function itself"
)
_HOLDS_ONE_SHARD = (
    "the checkpoint is from an earlier release, which saved only rank 0's shard of {name!r}. No "
    "trial can resume from it, so start a new run"
)
_SHAPE_WAS_MUTATED = "a mutation has changed a tensor's shape: give its value mutable=False"


class LossyCheckpoint(ValueError):
    """A named object came back from the checkpoint in a form that cannot be trained."""


class Restorer:
    """Knows what an attempt may take from its checkpoint, and warns if that undoes a mutation."""

    def __init__(
        self,
        layout: Layout,
        launch: Launch,
        config: Mapping[str, Any],
        storage: CheckpointStorage,
        driver: DriverClient,
    ) -> None:
        self._layout = layout
        self._launch = launch
        self._config = config
        self._storage = storage
        self._driver = driver
        self._start = launch.continues_from
        self._donor = launch.checkpoint if self._start is None else None
        """The checkpoint that gives a warm start its weights."""
        self._inherit = inherited_in(launch)
        """What the attempt takes from `start_from`, if it starts there."""
        self._unfinished_start: NewStart | None = None
        self.took_weights = False
        self.built_values: dict[str, Any] = {}
        """The scalars inside the objects, before any restore."""
        self.seed_as_built: int | None = None
        """The seed of torch's RNG, in a rank whose function restores its state by hand."""
        self._rank = launch.place.rank if launch.place else 0
        self._size = launch.place.size if launch.place else 1
        self.unseeded_streams: list[str] = []
        """The RNGs that differ by rank although the function has not seeded them."""
        self._streams_of_donors_ranks: list[str] = []
        """The RNGs that differed by rank in the donor of a warm start."""
        self._seed = launch.seed
        """The seed that Budwood last gave to this rank's RNGs."""
        self._has_set_rng = False
        self._has_leaders_streams = False
        self._has_warned_of_seeds = False
        self._mutations = NO_MUTATIONS
        self._must_check_next_save = False
        self._is_restored_by_hand = False
        self._scratch_folders = 0

    def restore(
        self, objects: Objects, settings: OptimizerSettings, found: FoundState | None
    ) -> Notes:
        """Restore the objects in place, and the RNG state. Returns the checkpoint's notes."""
        if not self.built_values:
            self.built_values = as_built(objects.shared)
        self._forget_streams_seeded_since()
        snapshot = None
        if self._donor is not None and objects:
            self._take_weights(self._read(self._donor, objects=objects), objects)
            if found is None or found.has_frames:
                self.finish_new_start(settings, found)
        elif self._start is not None:
            snapshot = self._restore_state(self._start, objects, settings, found)
        self._set_rng(snapshot)
        return snapshot.notes if snapshot else Notes()

    def finish_new_start(self, settings: OptimizerSettings, found: FoundState | None) -> None:
        """Take what `start_from` gives beside its weights, once the loop's variables are known."""
        if self._unfinished_start is not None:
            self._unfinished_start.take_the_rest(settings, found)
            self._unfinished_start = None

    @property
    def may_start_again_cold(self) -> bool:
        """A warm start may do without its donor's weights, but `start_from` may not."""
        return self.took_weights and self._inherit is None

    def read_for_the_user(self, is_first_call: bool) -> Snapshot | None:
        """The newest checkpoint, for a function that restores its state by hand."""
        self._is_restored_by_hand = True
        snapshot = None
        if self._storage.newest is not None:
            snapshot = self._read(self._storage.newest, copy_files=True)
        if is_first_call:
            if self._size > 1:
                self.seed_as_built = rng.own_seed()
            self._forget_streams_seeded_since()
            self._set_rng(snapshot)
            self._must_check_next_save = bool(self._mutations)
        return snapshot

    def seed_ranks_apart(self) -> None:
        """The function makes a process group, so its ranks draw apart as they do under torchrun."""
        if self._rank == 0:
            return
        from budwood.trial import rank_streams

        streams = rank_streams.streams_from(self._seed)
        if not streams or rank_streams.wants_one_seed():
            return
        self.unseeded_streams = streams
        step = self._start.step if self._start and self._has_leaders_streams else 0
        gpus = bool(self._launch.gpus)
        self._seed = rng.seed_apart(streams, self._seed, step, self._rank, gpus=gpus)
        if self._has_leaders_streams and self._is_restored_by_hand and self._launch.own_checkpoint:
            self._driver.report_inexact(_STREAMS_BEGUN_ANEW)

    def _forget_streams_seeded_since(self) -> None:
        """Call this before a restore, after which the RNGs no longer show who seeded them."""
        if self.unseeded_streams and not self._has_set_rng:
            from budwood.trial.rank_streams import streams_from

            self.unseeded_streams = streams_from(self._seed)

    def read_donors_weights(self) -> dict[str, Any] | None:
        if self._donor is None:
            return None
        values = self._read(self._donor, copy_files=True).values
        self._note_weights(list(values))
        return values

    def check_saved_values(self, values: Mapping[str, Any]) -> None:
        """The first state that is saved by hand shows whether the restore undid a mutation."""
        self._require_weights_of_start_from()
        if not self._must_check_next_save:
            return
        self._must_check_next_save = False
        if warning := self._mutations.brought_back(values, self._config):
            self._driver.warn(warning)

    def warn_if_weights_were_ignored(self) -> None:
        self._require_weights_of_start_from()
        if self._donor is not None and not self.took_weights:
            self._driver.warn(_TOOK_NO_WEIGHTS)

    def _require_weights_of_start_from(self) -> None:
        if self._donor is not None and self._inherit is not None and not self.took_weights:
            raise ValueError(misfits.NEVER_TAKES_WEIGHTS)

    def warn_if_seeded_apart(self) -> None:
        """The function uses `bw.batches`, which its code did not show at the seeding."""
        if self.unseeded_streams and not self._has_warned_of_seeds:
            self._has_warned_of_seeds = True
            self._driver.warn(_SEEDED_APART)

    def advice_for(self, error: BaseException) -> str | None:
        """What to do about the error, if a model that differs from the saved one has caused it."""
        if self._inherit is not None:
            return misfits.advice_about_start_from(error, self._mutations)
        advice = self._mutations.cure(error)
        if advice:
            self._driver.warn(_SHAPE_WAS_MUTATED)
        return advice

    def new_scratch_folder(self) -> Path:
        """Returns the path for a folder that is removed when the attempt ends."""
        self._scratch_folders += 1
        return self._scratch_folder / str(self._scratch_folders)

    def close(self) -> None:
        if self._scratch_folders:
            shutil.rmtree(self._scratch_folder, ignore_errors=True)

    @property
    def _takes_private_state(self) -> bool:
        """Whether the attempt carries on the trial that wrote its checkpoint. A copy does not."""
        heritage = self._launch.heritage
        return self._launch.own_checkpoint or (heritage is not None and heritage.seed is None)

    @property
    def _scratch_folder(self) -> Path:
        launch = self._launch
        return self._layout.scratch / f"{launch.trial}-{launch.attempt}-{launch.process_number}"

    def _take_weights(self, donor: Snapshot, objects: Objects) -> None:
        self._streams_of_donors_ranks = _streams_of_ranks(donor.notes)
        if self._inherit is None:
            self._note_weights(weights.take(objects.shared, donor.values))
            return
        from budwood.trial.inherit.new_start import NewStart  # Other trials are spared this import.

        start = NewStart(self._inherit, donor, objects, self._driver.warn)
        taken_names = start.take_weights()
        if not (taken_names or self.took_weights):
            raise misfits.nothing_fits(start.differences)
        start.tell_of_weights(taken_names, has_taken_by_hand=self.took_weights)
        self._note_weights(taken_names)
        self._unfinished_start = start

    def _restore_state(
        self,
        checkpoint: CheckpointRecord,
        objects: Objects,
        settings: OptimizerSettings,
        found: FoundState | None,
    ) -> Snapshot:
        def targets(raw_notes: dict[str, Any]) -> dict[str, Any]:
            notes = cast(Notes, raw_notes)
            rebound = notes["found"]["rebound"] if "found" in notes else ()
            return objects.targets(notes, self._names_to_skip(objects, notes).union(rebound))

        launch = self._launch
        snapshot = self._read(checkpoint, targets=targets, objects=objects, found=found)
        notes = snapshot.notes
        if "found" in notes and notes["found"]["lossy"]:
            raise LossyCheckpoint(f"{notes['found']['lossy'][0]} cannot resume from its pickle")
        trial_folder = self._layout.attempt_dir(launch.trial, launch.is_retraining)
        is_mutated = bool(self._mutations)
        skip = self._names_to_skip(objects, notes)
        is_from_another_run = self._inherit is not None
        if is_from_another_run and (text := misfits.warning_about_order(objects, snapshot.values)):
            self._driver.warn(text)
        with (
            misfits.explained(objects, snapshot.values, skip, launch),
            nullcontext() if launch.own_checkpoint else settings.kept(notes, is_mutated),
        ):
            snapshot.restore_objects(objects, trial_folder, skip, found, self._source(snapshot))
        if self._rank == 0 and self._was_saved_by_other_ranks(notes):
            tell = self._driver.report_inexact if launch.own_checkpoint else self._driver.warn
            tell(_OTHER_SIZE.format(saved=notes["ranks"]["size"], now=self._size))
        if is_mutated and found is not None:
            self._renew_optimizers_made_in_the_loop(found, settings)
        restored_values = as_built(objects.shared) if is_mutated else self.built_values
        donors_values = notes.get("built", {})
        warning = self._mutations.overwritten(donors_values, self.built_values, restored_values)
        if warning:
            self._driver.warn(warning)
        return snapshot

    def _was_saved_by_other_ranks(self, notes: Notes) -> bool:
        """Whether the ranks' states differed, in a group of another size than this one."""
        ranks = notes.get("ranks")
        return ranks is not None and ranks["differ"] and ranks["size"] != self._size

    def _is_from_another_rank(self, notes: Notes) -> bool:
        ranks = notes.get("ranks")
        if ranks is not None and ranks["size"] == self._size:
            return self._rank in ranks["lacking"]
        return self._rank > 0 or self._was_saved_by_other_ranks(notes)

    def _source(self, snapshot: Snapshot) -> Source:
        launch = self._launch
        place = launch.place
        return Source(
            is_own=launch.own_checkpoint,
            is_from_another_rank=self._is_from_another_rank(snapshot.notes),
            has_unseeded_stream="torch" in self.unseeded_streams,
            takes_private=self._takes_private_state,
            rebuilds_the_same_data=(
                launch.own_checkpoint
                and place is None
                and "ranks" not in snapshot.notes
                and not self._is_restored_by_hand
            ),
            mutations=self._mutations,
        )

    def _renew_optimizers_made_in_the_loop(
        self, found: FoundState, settings: OptimizerSettings
    ) -> None:
        """Such an optimizer has the donor's settings, and none as built to compare them with."""
        variables = [each for frame in found.baseline.frames for each in frame.read().items()]
        for name, value in variables:
            if "param_groups" not in getattr(value, "__dict__", ()) or not is_optimizer(value):
                continue
            if settings.knows(value):
                continue
            is_renewed = False
            for group in value.param_groups:
                renewed = {key: self._mutations.renewed(item) for key, item in group.items()}
                is_renewed |= any(renewed[key] is not group[key] for key in group)
                group.update(renewed)
            if not is_renewed:
                self._driver.warn(_KEEPS_DONORS_SETTINGS.format(name))

    def _read(
        self,
        checkpoint: CheckpointRecord,
        *,
        copy_files: bool = False,
        targets: Targets | None = None,
        objects: Objects | None = None,
        found: FoundState | None = None,
    ) -> Snapshot:
        """With `copy_files`, the trial gets files of its own, which outlast the checkpoint."""
        copy_folder = self.new_scratch_folder() if copy_files else None
        is_from_this_attempt = checkpoint is not self._launch.checkpoint
        snapshot = self._storage.read(
            checkpoint,
            with_private=self._takes_private_state or is_from_this_attempt,
            copy_files_to=copy_folder,
            targets=targets,
            allocate=_allocator_of_shards(objects, found),
        )
        _take_own_state(snapshot, self._rank)
        is_anothers_state = checkpoint is self._start and not self._launch.own_checkpoint
        if is_anothers_state and "config" in snapshot.notes:
            self._mutations = Mutations(snapshot.notes["config"], scalars(self._config))
        return snapshot

    def _set_rng(self, snapshot: Snapshot | None) -> None:
        self._has_set_rng = True
        heritage = self._launch.heritage
        notes = snapshot.notes if snapshot else Notes()
        streams = _streams_of_ranks(notes) or self._streams_of_donors_ranks
        if heritage is not None and heritage.seed is not None:
            rng.seed(heritage.seed, gpus=bool(self._launch.gpus))
            self._seed = heritage.seed
            self._give_own_streams(streams, heritage.seed)
            return
        if snapshot is None:
            return
        snapshot.restore_rng()
        seed = hash((self._launch.seed, self._start.step if self._start else 0))
        self._has_leaders_streams = self._is_from_another_rank(notes)
        if self._rank > 0 and "ranks" not in notes and self._is_seeded_unlike(notes):
            self._give_own_streams(list(rng.TORCH_STREAMS), seed)
            self._driver.report_inexact(_STREAMS_BEGUN_ANEW)
        elif self._has_leaders_streams:
            self._give_own_streams(streams, seed)

    def _is_seeded_unlike(self, notes: Notes) -> bool:
        if self.seed_as_built is None or not self._launch.own_checkpoint:
            return False
        return notes.get("seed", self.seed_as_built) != self.seed_as_built

    def _give_own_streams(self, streams: list[str], seed: int) -> None:
        """The RNGs that differed by rank must differ again, though their states are of no use."""
        names = {*streams, *self.unseeded_streams}
        if self._rank > 0 and names:
            rng.seed_apart(names, seed, self._rank, gpus=bool(self._launch.gpus))

    def _names_to_skip(self, objects: Objects, notes: Notes) -> set[str]:
        """The names of the objects that this process does not restore."""
        names: set[str] = set()
        if not self._takes_private_state:
            names.update(objects.private, notes.get("private", ()))
        place = self._launch.place
        if place is not None and place.local_rank > 0:
            names |= objects.paths  # The ranks of one host share their files.
        return names

    def _note_weights(self, names: list[str]) -> None:
        if names:
            self.took_weights = True
            self._driver.report_inherited_weights(tuple(names))


def _streams_of_ranks(notes: Notes) -> list[str]:
    """Returns the keys of the RNGs whose states differed by rank."""
    return notes["ranks"]["streams"] if "ranks" in notes else []


def _take_own_state(snapshot: Snapshot, rank: int) -> None:
    """Turn the leader's state into this rank's, if the checkpoint has a part for this rank."""
    notes = snapshot.notes
    if snapshot.rank_part is not None:
        snapshot.set_tree(snapshot.tree() | snapshot.rank_part)
        own_notes: Notes = notes["ranks"]["notes"][str(rank)]
        notes.pop("found", None)
        notes.update(own_notes)
    elif sharded.is_in_use() and "sharded" not in notes:
        _refuse_single_shards(snapshot)


def _allocator_of_shards(objects: Objects | None, found: FoundState | None) -> Allocate | None:
    if objects is None or not sharded.is_in_use():
        return None

    @cache
    def live_meshes() -> list[Any]:
        values, _ = objects.capture()
        tensors = [tensor for _, tensor in sharded.find(values)]
        if found is not None:
            tensors += filter(sharded.is_sharded, (node.value for node in found.baseline.graph.own))
        return list({tensor.device_mesh: None for tensor in tensors})

    return lambda note: sharded.allocate_shard(note, live_meshes())


def _refuse_single_shards(snapshot: Snapshot) -> None:
    from budwood.checkpoints.pickling import is_whole

    for path, tensor in sharded.find(snapshot.values):
        if not is_whole(tensor):
            raise ValueError(_HOLDS_ONE_SHARD.format(name=path[0]))
