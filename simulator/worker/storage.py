"""Checkpoints in memory, some of which are written in the background."""

import pickle

from msgspec.structs import replace

from budwood.checkpoints.manifest import DamagedCheckpoint
from budwood.trial.checkpointing.snapshot import Snapshot
from budwood.trial.checkpointing.storage import CheckpointStorage

_CHANCE_OF_A_BACKGROUND_WRITE = 0.3
_CHANCE_THAT_A_SAVE_IS_TOO_COSTLY = 0.3


class Disk:
    """The checkpoints of a run. `labels` is shared with the record, which deletes from it."""

    def __init__(self, labels):
        self.labels = labels
        """For each checkpoint's id: the trial and the step that it holds, or None if damaged."""
        self._contents = {}

    def write(self, checkpoint, trial, contents):
        self.labels[checkpoint.id] = trial, checkpoint.step
        self._contents[checkpoint.id] = contents

    def read(self, checkpoint):
        """Returns the trial that wrote the checkpoint, and the checkpoint's contents."""
        assert checkpoint.id in self.labels, f"the checkpoint {checkpoint.id} is gone"
        if self.labels[checkpoint.id] is None:
            raise DamagedCheckpoint("damaged")
        trial, step = self.labels[checkpoint.id]
        assert step == checkpoint.step
        return trial, self._contents[checkpoint.id]

    def damage(self, checkpoint_id):
        self.labels[checkpoint_id] = None

    def remove(self, checkpoint_id):
        self.labels.pop(checkpoint_id, None)
        self._contents.pop(checkpoint_id, None)


class VirtualStorage(CheckpointStorage):
    """A background write ends either at once, or as late as it can: when it is waited for."""

    def __init__(
        self, layout, launch, host, exit_state, *, disk, suspender, rng, refusal, unsaved_from
    ):
        super().__init__(layout, launch, host, exit_state)
        self._disk = disk
        self._suspender = suspender
        self._rng = rng
        self._refusal = refusal
        self._unsaved_from = unsaved_from
        self._added_values = {}
        self._unwritten = None
        """The pending checkpoint, with its contents."""
        self._on_written = None

    def read(self, checkpoint, **_options):
        trial, contents = self._disk.read(checkpoint)
        if checkpoint is self._launch.checkpoint:
            assert (trial == self._launch.trial) == self._launch.own_checkpoint
        if self._refusal is not None:
            self._exit_state.fail(self._refusal, self._refusal)
        return Snapshot(*pickle.loads(contents))

    def add(self, values, *, may_change):
        self._added_values.update(values)

    def abandon(self):
        self._added_values = {}

    def write(self, snapshot, request):
        self._suspender.require_alive()
        contents = pickle.dumps((self._added_values | snapshot.values, snapshot.notes))
        self.abandon()
        checkpoint = self._pending_record(self._next_id(), request)
        if checkpoint.step >= self._unsaved_from:
            checkpoint = replace(checkpoint, unsaved=("stream",))
        if request.may_defer and self._rng.random() < _CHANCE_OF_A_BACKGROUND_WRITE:
            self._unwritten = checkpoint, contents
            return checkpoint
        return self._commit(checkpoint, contents)

    def start_pending_write(self, on_written):
        if self._unwritten is None or self._on_written is not None:
            return
        self._on_written = on_written
        if self._rng.random() < 0.5:
            self.wait()

    def wait(self):
        on_written = self._on_written
        if on_written is None:
            return
        self._suspender.require_alive()
        checkpoint = self._commit(*self._unwritten)
        self._unwritten = None
        self._on_written = None
        on_written(checkpoint)

    def fits_in(self, allowance):
        return self._rng.random() >= _CHANCE_THAT_A_SAVE_IS_TOO_COSTLY

    def remove(self, checkpoint):
        self._disk.remove(checkpoint.id)

    def _commit(self, checkpoint, contents):
        self._disk.write(checkpoint, self._launch.trial, contents)
        self.newest = replace(checkpoint, committed=True)
        return self.newest
