"""The state of one attempt: what belongs to it, saving it, and getting it back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from msgspec.structs import replace

from budwood.checkpoints.manifest import (
    CodeOfAnotherPython,
    DamagedCheckpoint,
    UnreadableCheckpoint,
)
from budwood.data.position import DataPosition
from budwood.protocol.commands import Launch
from budwood.protocol.records import COPIED_IN, CheckpointRecord, Position, Report
from budwood.trial.checkpointing.mid_step import MidStepState
from budwood.trial.checkpointing.restorer import LossyCheckpoint, Restorer
from budwood.trial.checkpointing.snapshot import Notes, Snapshot
from budwood.trial.checkpointing.storage import Allowance, CheckpointStorage, SaveRequest
from budwood.trial.checkpointing.storage_faults import is_storage_fault
from budwood.trial.exit_state import ExitState
from budwood.trial.found.finder import StateFinder
from budwood.trial.found.notes import Source
from budwood.trial.inherit.mutations import scalars
from budwood.trial.inherit.optimizer_settings import OptimizerSettings
from budwood.trial.job import Job
from budwood.trial.state import sharded
from budwood.trial.state.objects import Objects, unwrap
from budwood.trial.step_loop import Phase, StepLoop
from budwood.trial.stopwatch import Activity, Stopwatch
from budwood.trial.strategy import GivenState

if TYPE_CHECKING:
    from budwood.trial.checkpointing.ranks import RankState
    from budwood.trial.found.state import FoundState
    from budwood.trial.state.sharded import ShardedTensors

CollectStates = Callable[
    [int, "RankState", bool, Callable[[], None]], "dict[int, RankState | None]"
]
"""Gives the other ranks' states.

It takes a step, the leader's state, whether the loop is being left, and what the leader is to do
while the other ranks are at work.
"""

NOT_RESUMABLE = (
    "the trial is to start from a checkpoint, but the function never takes it up: "
    "give its state to bw.steps, or call bw.last_checkpoint()"
)
_STATELESS = (
    "this run passes state from trial to trial, but the function has none: give its model to "
    "bw.steps, or use bw.last_checkpoint() and bw.report(checkpoint=...). To skip a configuration, "
    "call bw.stop"
)


class ShardedModel(Protocol):
    """A model that is trained on servers, so that the tracked objects may be out of date."""

    @property
    def version(self) -> int: ...

    def gather(self) -> Notes:
        """Bring the objects up to date. Returns further notes for the checkpoint."""


@dataclass(frozen=True)
class LastingState:
    """A function for `bw.report(checkpoint=...)` that also works once training has gone on."""

    get: Callable[[], Mapping[str, Any]]
    is_available: Callable[[], bool]
    """Whether `get` still gives the state of its step, and will after more training."""

    def __call__(self) -> Mapping[str, Any]:
        return self.get()


class Checkpointer:
    """Collects the state that the function hands over, and saves or restores it when asked.

    The state is the objects of `bw.steps`, what else the loop is found to change, and whatever came
    with a report of the current step. `SavePolicy` decides which steps are saved.
    """

    def __init__(
        self,
        *,
        job: Job,
        launch: Launch,
        config: Mapping[str, Any],
        loop: StepLoop,
        data_position: DataPosition,
        storage: CheckpointStorage,
        restorer: Restorer,
        finder: StateFinder,
        stopwatch: Stopwatch,
        exit_state: ExitState,
    ) -> None:
        self._job = job
        self._launch = launch
        self._config = config
        self._loop = loop
        self._data_position = data_position
        self._storage = storage
        self._restorer = restorer
        self._finder = finder
        self._stopwatch = stopwatch
        self._exit_state = exit_state

        self.is_resumable = False
        """The function has promised that it can go on from a checkpoint."""
        self.objects: Objects | None = None
        self._settings: OptimizerSettings | None = None
        self._private_names: set[str] = set()
        self._is_restored_by_hand = False
        self._sharded_model: ShardedModel | None = None
        self.collect_states: CollectStates | None = None
        """The leader of a group has this while the other ranks' states may differ from its own."""
        self._have_ranks_differed = False

        self.has_given_values = False
        """A report of the current step came with a dict, which must be saved."""
        self._state_function: Callable[[], Mapping[str, Any]] | None = None
        self.saved_step: int | None = None
        self.last_save_time = stopwatch.last_lap
        self.last_step_end_save_time = stopwatch.last_lap

    @property
    def found(self) -> FoundState | None:
        return self._finder.found

    @property
    def version(self) -> int:
        """The updates that the model has had."""
        if self._sharded_model is not None:
            return self._sharded_model.version
        return self._data_position.batches

    @property
    def has_state_function(self) -> bool:
        """A report of the current step came with a function that gives the state."""
        return self._state_function is not None

    @property
    def lasting_state(self) -> LastingState | None:
        """The state of the current step, if it can also be saved during later steps."""
        state = self._state_function
        return state if isinstance(state, LastingState) and state.is_available() else None

    @property
    def has_state(self) -> bool:
        return bool(self.objects) or self.has_given_values or self.has_state_function

    @property
    def is_step_saved(self) -> bool:
        return self.saved_step == self._loop.step

    @property
    def has_unsaved_state(self) -> bool:
        return self.has_state and not self.is_step_saved

    @property
    def is_all_state_in_objects(self) -> bool:
        """Only then can the state be taken at any batch, as the function adds nothing by hand."""
        return bool(self.objects) and not self._is_restored_by_hand

    @property
    def has_just_resumed(self) -> bool:
        """The attempt began from a checkpoint, and has ended no step since."""
        return self._launch.continues_from is not None and self._loop.has_ended_no_step

    @property
    def ignores_its_checkpoint(self) -> bool:
        """The attempt was given a checkpoint, and the function has not taken it up so far."""
        return self._launch.continues_from is not None and not self.is_resumable

    @property
    def lacks_needed_state(self) -> bool:
        return self._job.needs_state and not self.is_resumable

    def refuse_as_stateless(self) -> NoReturn:
        self._exit_state.fail("stateless", _STATELESS)

    def track(self, objects: Objects) -> None:
        """Save the objects of `bw.steps` from now on."""
        if objects:
            self.is_resumable = True
        if self.ignores_its_checkpoint and not self._launch.own_checkpoint:
            raise ValueError(NOT_RESUMABLE)
        if self.lacks_needed_state:
            self.refuse_as_stateless()
        self.objects = objects
        self._settings = OptimizerSettings(objects.shared)
        self._private_names |= objects.private

    def track_sharded_model(self, model: ShardedModel) -> None:
        self._sharded_model = model

    def take_given_state(self, state: GivenState) -> None:
        """Take the `checkpoint` of `bw.report`. A dict is taken as it is now."""
        is_in_loop = self._loop.phase is not Phase.BEFORE_LOOP
        if not is_in_loop:
            self.saved_step = None  # An earlier report of this step may have been saved.
        if callable(state):
            self._state_function = state
        else:
            self._add_values(state, may_change=is_in_loop)
            self.has_given_values = True

    def drop_given_state(self) -> None:
        """The state that came with reports belongs to a step that is over."""
        self._storage.abandon()
        self._state_function = None
        self.has_given_values = False

    def snapshot(self, mid_step: MidStepState | None) -> Snapshot:
        snapshot = Snapshot.capture(self.objects, self._finder, mid_step is not None)
        notes = Notes(
            ledger=self._data_position.state(),
            loop_start=self._loop.steps_before_loop,
            private=sorted(self._private_names),
            config=scalars(self._config),
            built=self._restorer.built_values,
        )
        if self._settings is not None:
            notes = Notes(**notes, **self._settings.notes())
        if self._restorer.seed_as_built is not None:
            notes["seed"] = self._restorer.seed_as_built
        if self._restorer.unseeded_streams:
            notes["unseeded"] = self._restorer.unseeded_streams
        if mid_step is not None:
            notes["mid_step"] = mid_step.to_json_data()
        snapshot.notes.update(notes)
        return snapshot

    def rank_state(self) -> tuple[RankState, ShardedTensors | None]:
        """Returns the state in the form in which a rank gives it to its leader, and its shards."""
        snapshot = self.snapshot(None)
        snapshot.take_out_sharded_tensors()
        return self._rank_state_of(snapshot), snapshot.sharded

    def _rank_state_of(self, snapshot: Snapshot) -> RankState:
        from budwood.trial.checkpointing.ranks import RankState

        return RankState.of(snapshot, self.objects.paths if self.objects else ())

    def _add_other_ranks(self, snapshot: Snapshot, is_leaving_loop: bool) -> None:
        from budwood.trial.checkpointing import ranks

        snapshot.take_out_sharded_tensors()
        write_own_shards = partial(self._storage.write_shards, snapshot)
        if self.collect_states is None:
            ranks.add_shards(snapshot, {})
            write_own_shards()
            return
        assert self._launch.place is not None
        own = self._rank_state_of(snapshot)
        loop = self._loop
        if loop.phase is Phase.IN_LOOP or is_leaving_loop:
            others = self.collect_states(loop.step, own, loop.is_step_open, write_own_shards)
        elif self._have_ranks_differed or own.shards:
            others = dict.fromkeys(range(1, self._launch.place.size))  # They have all run on.
        else:
            return
        ranks.add_other_ranks(snapshot, own, others)
        self._have_ranks_differed = snapshot.notes["ranks"]["differ"]

    def save(
        self,
        *,
        mid_step: MidStepState | None = None,
        may_defer: bool = False,
        allowance: Allowance | None = None,
        is_leaving_loop: bool = False,
    ) -> CheckpointRecord:
        """Save the end of the current step, or with `mid_step` the place between two batches."""
        step = self._loop.step
        self._stopwatch.lap(Activity.TRAINING)
        request = SaveRequest(
            position=mid_step.position(step) if mid_step else Position(step),
            version=self.version,
            trial_seconds=self._stopwatch.trial_seconds(),
            may_defer=may_defer and self._job.defers_saves,
            allowance=allowance,
        )
        further_notes = self._sharded_model.gather() if self._sharded_model else Notes()
        self._storage.prepare_to_write()
        if self._state_function is not None:
            self._add_values(self._state_function(), may_change=False)
        snapshot = self.snapshot(mid_step)
        snapshot.notes.update(further_notes)
        if self.collect_states is not None or sharded.is_in_use():
            self._add_other_ranks(snapshot, is_leaving_loop)
        found = self._finder.found
        if found is not None and mid_step is not None:
            self.last_save_time = self._stopwatch.now()  # A refusal counts as a try.
            found.require_exact_mid_step(snapshot.unsaved)
        request = replace(
            request,
            unsaved=snapshot.unsaved + self._finder.unsaved,
            compared_bytes=found.compared_bytes if found else 0,
        )
        checkpoint = self._storage.write(snapshot, request)

        self.has_given_values = False
        self.last_save_time = self._stopwatch.lap(Activity.SAVING)
        if mid_step is None:
            self.saved_step = step
            self.last_step_end_save_time = self.last_save_time
        return checkpoint

    def save_earlier_step(self, report: Report, state: LastingState) -> CheckpointRecord:
        """Save the step of that report. No later step may have been saved or have given values."""
        self._stopwatch.lap(Activity.TRAINING)
        request = SaveRequest(
            position=Position(report.step),
            version=self.version,
            trial_seconds=report.total_seconds,
            may_defer=False,
            allowance=None,
        )
        self._storage.prepare_to_write()
        self._add_values(state(), may_change=False)
        checkpoint = self._storage.write(self.snapshot(None), request)
        self._stopwatch.lap(Activity.SAVING)
        return checkpoint

    def restore(self) -> Notes:
        """Bring the tracked objects to the state of the attempt's checkpoint, if it has one."""
        assert self.objects is not None and self._settings is not None
        self._note_found_settings()
        with self._reading():
            notes = self._restorer.restore(self.objects, self._settings, self.found)
        self._restore_data_position(notes)
        return notes

    def restore_from_peer(self, snapshot: Snapshot) -> Notes:
        """Bring the tracked objects to the state of a running rank. Files are left as they are."""
        assert self.objects is not None
        self._note_found_settings()
        trial_folder = self._job.layout.trial_dir(self._launch.trial)
        source = Source(
            is_from_another_rank=True,
            is_from_a_peer=True,
            borrowed_names=self.objects.filled_in_place(),
        )
        snapshot.restore_objects(self.objects, trial_folder, self.objects.paths, self.found, source)
        self.restore_notes_from_peer(snapshot)
        return snapshot.notes

    def restore_notes_from_peer(self, snapshot: Snapshot) -> None:
        """Take up all of a running rank's state but its values."""
        snapshot.restore_rng()
        self._restore_data_position(snapshot.notes)
        self.last_save_time = self._stopwatch.lap(Activity.RESTORING)

    def last_checkpoint(self) -> dict[str, Any] | None:
        """The values of the newest checkpoint, for the function to restore by hand."""
        is_first_call = (
            not self._is_restored_by_hand
            and self._loop.phase is Phase.BEFORE_LOOP
            and not self.saved_step
        )
        self._is_restored_by_hand = True
        self.is_resumable = True
        with self._reading():
            self._storage.wait()
            snapshot = self._restorer.read_for_the_user(is_first_call)
        if snapshot is None:
            return None
        if is_first_call:
            self._restore_data_position(snapshot.notes)
        return snapshot.values

    def peek_at_start(self) -> dict[str, Any]:
        """The values that the attempt continues from. This restores and promises nothing."""
        if self._launch.continues_from is None:
            return {}
        with self._reading():
            snapshot = self._restorer.read_for_the_user(is_first_call=False)
        return snapshot.values if snapshot else {}

    def inherited_weights(self) -> dict[str, Any] | None:
        with self._reading():
            return self._restorer.read_donors_weights()

    def begin_wrapped_loop(self) -> None:
        """The loop's variables are known only now, some time after the call of `bw.steps`."""
        assert self._settings is not None
        self._note_found_settings()
        self._restorer.finish_new_start(self._settings, self.found)

    def _note_found_settings(self) -> None:
        """The settings as built must be read before the first step, and before any restore."""
        if self._settings is not None and self.found is not None:
            self._settings.add_found_holders(self.found.baseline.holders_of_settings)

    def _restore_data_position(self, notes: Notes) -> None:
        if "ledger" in notes:
            self._data_position.restore(notes["ledger"])

    def _add_values(self, given: Any, *, may_change: bool) -> None:
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise TypeError(
                "checkpoint= must be a dict with text keys, or a function that returns one, "
                f"not {type(given).__name__}; for example checkpoint={{'model': ...}}"
            )
        for name in given:
            if self.objects and name in self.objects:
                raise ValueError(f"{name!r} is given both to bw.steps and in checkpoint=")
        values, private_names = unwrap(given)
        self._private_names |= private_names
        self._restorer.check_saved_values(values)
        self._storage.add(values, may_change=may_change)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turns a failure to read a checkpoint into the end of the attempt, with that cause."""
        launch = self._launch
        try:
            yield
        except DamagedCheckpoint as error:
            is_copied_in = bool(launch.checkpoint and launch.checkpoint.id.startswith(COPIED_IN))
            is_of_this_run = launch.checkpoint is not None and not is_copied_in
            if not is_of_this_run or self._storage.newest is not launch.continues_from:
                raise
            self._exit_state.fail("damaged checkpoint", str(error))
        except LossyCheckpoint as error:
            if not launch.own_checkpoint:
                raise
            self._exit_state.fail("unusable checkpoint", str(error))
        except CodeOfAnotherPython as error:
            # This ends the run, and leaves the trial as it is for a call under the right Python.
            self._exit_state.fail("storage", str(error))
        except UnreadableCheckpoint as error:
            self._exit_state.fail("unreadable checkpoint", str(error))
        except OSError as error:
            if not is_storage_fault(error, self._job.layout):
                raise
            self._exit_state.fail("unreadable checkpoint", f"cannot read its checkpoint: {error}")
        # The top of the function counts as restoring too, as it ran only to take up the state.
        self._stopwatch.lap(Activity.RESTORING if self.has_just_resumed else Activity.TRAINING)
