"""An attempt's access to the checkpoint folders."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msgspec import Struct

from budwood.checkpoints.checkpoint import Targets, read_state
from budwood.checkpoints.tensor_set import LARGE_CHECKPOINT, PreviousCheckpoint
from budwood.checkpoints.writer import ARRAY_NOTE_PREFIX, CheckpointWriter
from budwood.errors import TrialEnded
from budwood.layout import Layout
from budwood.protocol.commands import Launch
from budwood.protocol.records import CheckpointRecord, Position
from budwood.trial.checkpointing.background import BackgroundWriter, CopyBuffer
from budwood.trial.checkpointing.snapshot import Notes, Snapshot
from budwood.trial.checkpointing.storage_faults import is_storage_fault
from budwood.trial.exit_state import ExitState
from budwood.trial.found.notes import FOUND_VALUE

if TYPE_CHECKING:
    from budwood.checkpoints.shards import Allocate

_WORTH_SKIPPING = 64 << 20
"""A checkpoint of fewer bytes is saved for every step that may be the best."""
_BYTES_A_SECOND = 500e6
"""A cautious guess at the speed of a disk, and of filling memory that was never used."""
_COMPARED_BYTES_A_SECOND = 5e9
_MONITORS = f"{ARRAY_NOTE_PREFIX}monitors"


class Allowance(Struct, frozen=True):
    """How long training may wait for a save that the trial could do without."""

    seconds: float
    training_left: float = math.inf
    """Seconds of training until the last step. A write that takes longer holds that step up."""


class SaveRequest(Struct, frozen=True):
    """What the record will say of a checkpoint, and how the checkpoint may be written."""

    position: Position
    version: int
    trial_seconds: float
    may_defer: bool
    """A large checkpoint is then only copied to memory, and is pending until it is written."""
    allowance: Allowance | None
    unsaved: tuple[str, ...] = ()
    compared_bytes: int = 0
    """The size of the arrays that had to be read, only to find that they have not changed."""


class SaveTooCostly(Exception):
    """The save would have taken more than its allowance, so nothing was saved."""


class CheckpointStorage:
    """Reads checkpoints, and writes one at a time, at once or in the background."""

    def __init__(self, layout: Layout, launch: Launch, host: str, exit_state: ExitState) -> None:
        self._layout = layout
        self._launch = launch
        self._host = host
        self._exit_state = exit_state
        self.newest = launch.continues_from
        """The last whole checkpoint that holds this trial's state."""
        self._expected_size = self.newest.size if self.newest else 0
        self._compared_bytes = 0
        self._has_shards = False
        """Shards are never written in the background, as a copy would double their memory."""
        self._writer: CheckpointWriter | None = None
        self._ids_used = 0
        self._buffer = CopyBuffer()
        self._pending_write: Callable[[], CheckpointRecord] | None = None
        self._background = BackgroundWriter(partial(_note_failed_write, exit_state))

    def read(
        self,
        checkpoint: CheckpointRecord,
        *,
        with_private: bool,
        copy_files_to: Path | None,
        targets: Targets | None,
        allocate: Allocate | None = None,
    ) -> Snapshot:
        place = self._launch.place
        values, notes, rank_part = read_state(
            self._layout.checkpoint(checkpoint.id),
            files=copy_files_to,
            devices=True,
            private=with_private,
            targets=targets,
            rank=(place.rank, place.size) if place and not place.is_server else (0, 1),
            allocate=allocate,
            # The first of several servers only passes most tensors on to the others.
            maps=place is not None and place.is_server and len(place.hosts) > 1,
        )
        if _MONITORS in notes:
            notes["monitors"] = notes.pop(_MONITORS)
        found = notes.pop(FOUND_VALUE, None)
        return Snapshot(values, cast(Notes, notes), found, rank_part=rank_part)

    def add(self, values: Mapping[str, Any], *, may_change: bool) -> None:
        """Put the values of `bw.report(checkpoint=...)` into the next checkpoint."""
        with self._writing() as writer:
            writer.add(values, copy=may_change, store_paths=True)

    def write_shards(self, snapshot: Snapshot) -> None:
        """Put the leader's own shards into the next checkpoint, if it has any."""
        if snapshot.sharded is None:
            return
        from budwood.checkpoints.shards import file_name

        self._has_shards = True
        with self._writing() as writer:
            writer.write_file(file_name(0), snapshot.sharded.file_content())

    def prepare_to_write(self) -> None:
        """Wait for the write that is under way, and end the attempt if any write has failed."""
        self.wait()
        fault = self._exit_state.fault
        if fault is not None and fault.outcome == "storage":
            raise TrialEnded

    def write(self, snapshot: Snapshot, request: SaveRequest) -> CheckpointRecord:
        """Raises `SaveTooCostly` if the request's allowance does not suffice."""
        notes: dict[str, Any] = dict(snapshot.notes)
        self._compared_bytes = request.compared_bytes
        with self._writing() as writer:
            writer.add(snapshot.values, store_paths=False)
            if "monitors" in notes:
                writer.add({_MONITORS: notes.pop("monitors")}, store_paths=False)
            if snapshot.found is not None:
                writer.add({FOUND_VALUE: snapshot.found}, store_paths=False)
            if snapshot.rank_parts:
                from budwood.checkpoints.rank_parts import store

                notes["rank_parts"] = store(snapshot.rank_parts, snapshot.blocks, writer.tensors)
            for file in snapshot.shard_files:
                writer.link_file(file.path, file.part)
            checkpoint = self._pending_record(writer.id, request)
            commit = partial(writer.commit, checkpoint, self._launch.seed, notes, self._previous())
            self._has_shards |= writer.tensors.has_remote_tensors
            may_defer = request.may_defer and not self._has_shards
            if may_defer and writer.tensors.nbytes >= LARGE_CHECKPOINT:
                self._copy_to_memory(writer, request.allowance)
                self._pending_write = commit
            else:
                checkpoint = commit()
                self.newest = checkpoint
                self._expected_size = checkpoint.size
        self._writer = None
        return checkpoint

    def start_pending_write(self, on_written: Callable[[CheckpointRecord], None]) -> None:
        """Begin to write the pending checkpoint, if there is one. A thread calls `on_written`."""
        commit = self._pending_write
        if commit is None:
            return
        self._pending_write = None

        def write() -> None:
            self.newest = commit()
            on_written(self.newest)

        self._background.start(write)

    def wait(self) -> None:
        """Return once no checkpoint is being written in the background."""
        self._background.wait()

    def fits_in(self, allowance: Allowance) -> bool:
        """Whether the expected wait for a save that begins now is within the allowance."""
        if self._expected_size + self._compared_bytes < _WORTH_SKIPPING:
            return True
        write_seconds = self._background.seconds or self._expected_size / _BYTES_A_SECOND
        hidden_seconds = 0 if self._has_shards else allowance.training_left
        wait = max(write_seconds - hidden_seconds, 0)
        wait += self._compared_bytes / _COMPARED_BYTES_A_SECOND
        if self._background.is_busy or self._buffer.is_being_prepared:
            wait += write_seconds
        return wait <= allowance.seconds

    def abandon(self) -> None:
        """Drop the values that were added for a checkpoint which will not be written."""
        if self._writer is not None:
            self._writer.abandon()
            self._writer = None

    def remove(self, checkpoint: CheckpointRecord) -> None:
        """Remove a checkpoint that the driver was never told of."""
        shutil.rmtree(self._layout.checkpoint(checkpoint.id), ignore_errors=True)

    def close(self) -> None:
        self.abandon()
        self._buffer.release()

    def _next_id(self) -> str:
        launch = self._launch
        self._ids_used += 1
        checkpoint_id = f"{launch.trial}-{launch.attempt}-{self._ids_used}"
        if launch.process_number:
            return f"{checkpoint_id}-{launch.process_number}"
        return checkpoint_id

    def _pending_record(self, checkpoint_id: str, request: SaveRequest) -> CheckpointRecord:
        return CheckpointRecord(
            id=checkpoint_id,
            position=request.position,
            host=self._host,
            seconds=request.trial_seconds,
            committed=False,
            version=request.version,
            unsaved=request.unsaved,
        )

    def _previous(self) -> PreviousCheckpoint | None:
        """The checkpoint with which the next one shares the tensors that have not changed."""
        if self.newest is None:
            return None
        parts = {part.name: part for part in self.newest.parts}
        return PreviousCheckpoint(self._layout.checkpoint(self.newest.id), parts)

    def _copy_to_memory(self, writer: CheckpointWriter, allowance: Allowance | None) -> None:
        size = writer.tensors.nbytes
        self._expected_size = size
        is_slow = allowance is not None and size / _BYTES_A_SECOND > allowance.seconds
        if is_slow and size >= _WORTH_SKIPPING and not self._buffer.holds(size):
            self._buffer.prepare(size)
            self.abandon()
            raise SaveTooCostly
        self._buffer.take_copy(writer.tensors)

    @contextmanager
    def _writing(self) -> Iterator[CheckpointWriter]:
        try:
            if self._writer is None:
                self._writer = CheckpointWriter(self._layout.checkpoint(self._next_id()))
            yield self._writer
        except OSError as error:
            if not is_storage_fault(error, self._layout):
                raise
            self._exit_state.fail("storage", f"cannot write a checkpoint: {error}")


def _note_failed_write(exit_state: ExitState, error: Exception) -> None:
    """This is no method, as a cycle of references would leave each attempt to the collector."""
    cause = f"{type(error).__name__}: {error}"
    exit_state.note_fault("storage", f"cannot write a checkpoint in the background: {cause}")
