"""The driver's care of a run's checkpoints: which are on the disk, and when one may be removed.

The record's table `checkpoints` lists each checkpoint from when a trial first names it until its
folder is gone. So after a crash, the next driver can tell three kinds of folder apart:

- A *named* checkpoint is one that a trial refers to.
- A *released* checkpoint is listed, but no trial names it any more. It waits to be removed.
- An *unknown* checkpoint is one that the record never listed.
"""

from __future__ import annotations

import os
import re
import shutil
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path

from budwood.checkpoints.manifest import (
    MANIFEST,
    STATE,
    DamagedCheckpoint,
    UnreadableCheckpoint,
    read_manifest,
)
from budwood.checkpoints.remote import RemoteStorage
from budwood.core.ranking.final import FinalRanking
from budwood.core.retention.repair import Findings
from budwood.errors import StorageError
from budwood.files import PARTIAL
from budwood.layout import Layout
from budwood.protocol.goal import Goal
from budwood.protocol.records import COPIED_IN, CheckpointRecord, TrialRecord
from budwood.store.syncer import Syncer

_TRIAL_CHECKPOINT_ID = re.compile(r"\d+(-\d+){2,3}")
"""Matches the id of a checkpoint that a trial wrote, as opposed to a copy of `start_from`."""
_MUST_BE_CHECKED = (
    "The last driver ended before this checkpoint was known to be on the disk, so it must be "
    "checked before earlier ones are removed. Make the call again once it can be read, or move it "
    "away to resume from the checkpoint before it"
)
_MAY_BE_NEEDED = (
    "A later checkpoint is damaged, so a trial may need this one. Make the call again once it can "
    "be read, or move it away to continue without it"
)
_LIST = "INSERT OR IGNORE INTO checkpoints VALUES (?, 0)"
_MARK_SYNCED = "UPDATE checkpoints SET is_synced = 1 WHERE id = ?"
_UNLIST = "DELETE FROM checkpoints WHERE id = ?"


class CheckpointStore:
    """Keeps the checkpoints' folders and the record's list of them in step."""

    def __init__(self, layout: Layout, db: sqlite3.Connection) -> None:
        self._layout = layout
        self._db = db
        rows = db.execute("SELECT id, is_synced FROM checkpoints").fetchall()
        self._listed_sizes: dict[str, int] = {checkpoint_id: 0 for checkpoint_id, _ in rows}
        """The bytes of each checkpoint that the record lists, or 0 where that is not known."""
        self._synced = {checkpoint_id for checkpoint_id, is_synced in rows if is_synced}
        self._sync_after_commit: list[str] = []
        self._never_remove: set[str] = set()
        """An I/O error hid whether these checkpoints are needed, so this driver keeps them."""
        self._remote: RemoteStorage | None = None
        self.syncer = Syncer(layout, self._remove)

    def use_remote(self, url: str, is_new: bool) -> None:
        """Also look after the checkpoints at this URL, where a new run gets its folder made."""
        storage = RemoteStorage(url)
        if is_new:
            storage.create()
        else:
            storage.require_mark()
        self._remote = storage
        self._layout.remote = url

    # While the run goes on.

    def before_commit(self, trials: Iterable[TrialRecord]) -> None:
        """List the new checkpoints of these trials, inside the transaction that writes the trials.

        The shared transaction ensures that the record never names a checkpoint without listing it.
        """
        for trial in trials:
            for checkpoint in trial.named_checkpoints:
                if checkpoint.committed and checkpoint.id not in self._listed_sizes:
                    self._list(checkpoint)
            if trial.origin is not None and trial.origin.id not in self._synced:
                self._sync_origin(trial, trial.origin)
        self._record_syncer_progress()

    def after_commit(self) -> None:
        """Have the new checkpoints and the record synced, and raise any error of the syncer."""
        self.syncer.sync_soon(self._sync_after_commit)
        self._sync_after_commit = []
        if self.syncer.error:
            raise self.syncer.error

    def discard(self, checkpoint_id: str) -> None:
        """Remove a checkpoint as soon as a power cut could not make it needed again."""
        if checkpoint_id in self._never_remove:
            return
        if checkpoint_id in self._listed_sizes:
            self.syncer.remove_after_sync(checkpoint_id, self._listed_sizes[checkpoint_id])
        else:
            # The checkpoint never counted as saved, so no state of the record depends on it.
            self._remove([checkpoint_id])

    def flush(self) -> None:
        """Wait until the syncer has done all its work, and note that work in the record."""
        self.syncer.flush()
        if self.syncer.error:
            raise self.syncer.error
        if (self.syncer.synced or self.syncer.removed) and not self._db.in_transaction:
            self._db.execute("BEGIN IMMEDIATE")
            self._record_syncer_progress()
            self._db.execute("COMMIT")

    def _list(self, checkpoint: CheckpointRecord) -> None:
        self._db.execute(_LIST, (checkpoint.id,))
        self._listed_sizes[checkpoint.id] = checkpoint.size
        self._sync_after_commit.append(checkpoint.id)

    def _sync_origin(self, trial: TrialRecord, origin: CheckpointRecord) -> None:
        """Sync the checkpoint that a trial continues from, before the record names the trial.

        If a power cut damaged that checkpoint, the trial would have no earlier one to go back to.
        """
        if trial.heritage is None or trial.heritage.what == "state":
            self.syncer.sync_checkpoints([origin.id])
            self._synced.add(origin.id)

    def _record_syncer_progress(self) -> None:
        """Write down which checkpoints the syncer has synced or removed since the last call."""
        while self.syncer.synced:
            checkpoint_id = self.syncer.synced.popleft()
            self._db.execute(_MARK_SYNCED, (checkpoint_id,))
            if checkpoint_id in self._listed_sizes:
                self._synced.add(checkpoint_id)
        while self.syncer.removed:
            checkpoint_id = self.syncer.removed.popleft()
            self._db.execute(_UNLIST, (checkpoint_id,))
            self._listed_sizes.pop(checkpoint_id, None)
            self._synced.discard(checkpoint_id)

    def _remove(self, checkpoint_ids: list[str]) -> list[str]:
        """Remove checkpoints, and return the ids of those that are gone.

        The others stay listed, so the next driver tries again.
        """
        left = set()
        for checkpoint_id in self._layout.checkpoints_to_look_for(checkpoint_ids):
            folder = self._layout.checkpoint(checkpoint_id)
            shutil.rmtree(folder, ignore_errors=True)
            if os.path.lexists(folder):
                left.add(checkpoint_id)
        gone = [checkpoint_id for checkpoint_id in checkpoint_ids if checkpoint_id not in left]
        return gone if self._remote is None else self._remote.remove(gone)

    # When a driver starts or ends.

    def clear_unknown(self, trials: Sequence[TrialRecord]) -> list[str]:
        """Remove unfinished checkpoints, and set aside the whole ones that the record lacks.

        A whole checkpoint is never removed here, because a power cut may have cost the record the
        commit that named it. Returns the paths and URLs that checkpoints were moved to.
        """
        named_ids = {checkpoint.id for trial in trials for checkpoint in trial.named_checkpoints}
        known_ids = named_ids | self._listed_sizes.keys()
        parent = self._layout.checkpoints
        names_on_disk = set(os.listdir(parent)) if parent.is_dir() else set()
        moved_to = []
        for name in sorted(names_on_disk - known_ids):
            folder = parent / name
            if name.endswith(PARTIAL):
                shutil.rmtree(folder, ignore_errors=True)
            elif name.startswith(COPIED_IN):
                # A whole copy of `start_from` stays, as the run's first trial is about to name it.
                if _is_damaged(folder, checksums=True):
                    _remove_damaged(folder)
            elif _TRIAL_CHECKPOINT_ID.fullmatch(name):
                if _is_damaged(folder, checksums=False):
                    _remove_damaged(folder)
                else:
                    moved_to.append(str(self._set_aside(folder)))
        if self._remote is not None:
            storage = self._remote
            for name in sorted(set(storage.ids()) - known_ids):
                moved_to.append(storage.set_aside(name, f"{name}-{os.urandom(4).hex()}"))
        return moved_to

    def _set_aside(self, folder: Path) -> Path:
        """Move a checkpoint to the folder `set-aside`, under a name that is still free there."""
        self._layout.set_aside.mkdir(exist_ok=True)
        target = self._layout.set_aside / folder.name
        number = 0
        while target.exists():
            number += 1
            target = self._layout.set_aside / f"{folder.name}.{number}"
        return folder.rename(target)

    def inspect(self, trials: Sequence[TrialRecord], goal: Goal) -> Findings:
        """Compare the checkpoints that the record lists with the disk, as a run is continued."""
        named = {
            checkpoint.id: checkpoint
            for trial in trials
            for checkpoint in trial.named_checkpoints
            if checkpoint.committed
        }
        released = frozenset(self._listed_sizes.keys() - named.keys())
        for checkpoint in named.values():
            self._list_again(checkpoint)

        written = [checkpoint for trial in trials for checkpoint in trial.own_checkpoints]
        committed = [checkpoint for checkpoint in written if checkpoint.committed]
        damaged = self._find_damaged(committed, _best_checkpoint(trials, goal), bool(released))

        # A pending checkpoint may have been finished just before the last driver ended.
        whole = self._find_whole([each.id for each in written if not each.committed])
        if damaged:
            # A checkpoint that its own trial has let go of may take the place of a damaged one. It
            # is either released, or still named as the origin of another trial.
            let_go = self._listed_sizes.keys() - {checkpoint.id for checkpoint in written}
            whole += self._find_whole(sorted(let_go))
        return Findings(damaged, whole, released)

    def _list_again(self, checkpoint: CheckpointRecord) -> None:
        """Note a checkpoint's size, and sync it if the last driver ended before it could."""
        if checkpoint.id not in self._synced:
            self._list(checkpoint)
        self._listed_sizes[checkpoint.id] = checkpoint.size

    def _find_damaged(
        self, checkpoints: list[CheckpointRecord], best: CheckpointRecord | None, has_released: bool
    ) -> frozenset[str]:
        """Return the ids of the damaged ones among these checkpoints."""
        remote_ids = set(self._remote.ids()) if self._remote else set()
        damaged = set()
        for checkpoint in checkpoints:
            if checkpoint.id in remote_ids:
                continue
            # A power cut cannot have harmed a synced checkpoint, so its sizes are check enough.
            # The best checkpoint is the run's result, and is worth a full check all the same.
            was_synced = checkpoint.id in self._synced
            checksums = not was_synced or checkpoint is best
            try:
                read_manifest(self._layout.checkpoint(checkpoint.id), checksums=checksums)
            except DamagedCheckpoint:
                damaged.add(checkpoint.id)
            except UnreadableCheckpoint as error:
                # Going on would remove the released checkpoints, which may be the last whole ones.
                if has_released and not was_synced:
                    raise StorageError(f"{error}. {_MUST_BE_CHECKED}") from error
        return frozenset(damaged)

    def _find_whole(self, checkpoint_ids: list[str]) -> tuple[CheckpointRecord, ...]:
        """Return the records, from their manifests, of the whole ones among these checkpoints."""
        whole = []
        for checkpoint_id in filter(_TRIAL_CHECKPOINT_ID.fullmatch, checkpoint_ids):
            try:
                record = read_manifest(self._layout.checkpoint(checkpoint_id)).record
            except DamagedCheckpoint:
                continue
            except UnreadableCheckpoint as error:
                if checkpoint_id in self._listed_sizes:
                    raise StorageError(f"{error}. {_MAY_BE_NEEDED}") from error
                self._never_remove.add(checkpoint_id)
                continue
            if checkpoint_id in self._listed_sizes:
                self._list_again(record)  # A trial may name this released checkpoint again.
            whole.append(record)
        return tuple(whole)


def _is_damaged(folder: Path, *, checksums: bool) -> bool:
    """Tell whether a checkpoint is known to be damaged. One that cannot be read may be whole."""
    try:
        read_manifest(folder, checksums=checksums)
    except StorageError as error:
        return isinstance(error, DamagedCheckpoint)
    return False


def _remove_damaged(folder: Path) -> None:
    """Remove a damaged checkpoint. A folder with none of our files is the user's, and stays."""
    if (folder / STATE).exists() or (folder / MANIFEST).exists():
        shutil.rmtree(folder, ignore_errors=True)


def _best_checkpoint(trials: Sequence[TrialRecord], goal: Goal) -> CheckpointRecord | None:
    """Return the checkpoint of the best score or, with no scores, the last trial's latest."""
    if ranked_ids := FinalRanking(trials, goal).ids:
        return trials[ranked_ids[0]].at_score
    scored = [trial for trial in trials if trial.scores and trial.status != "failed"]
    if scored:
        return min(scored, key=lambda trial: goal.loss(trial.scores)).at_score
    return trials[-1].latest if trials else None
