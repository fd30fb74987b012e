"""The driver's care of a run's checkpoints: which are on the disk, and when one may be removed.

The record's table `checkpoints` lists each checkpoint from when a trial first names it until its
folder is gone. So after a crash, the next driver can tell three kinds of folder apart: one that a
trial names, one that was let go and only waits to be removed, and one that the record never knew.
"""

from __future__ import annotations

import os
import re
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from budwood.checkpoints.manifest import (
    MANIFEST,
    STATE,
    DamagedCheckpoint,
    UnreadableCheckpoint,
    read_manifest,
)
from budwood.checkpoints.remote import RemoteStorage
from budwood.core.retention.repair import Findings
from budwood.errors import StorageError
from budwood.files import PARTIAL
from budwood.layout import Layout
from budwood.protocol.goal import Goal
from budwood.protocol.records import COPIED_IN, CheckpointRecord, TrialRecord
from budwood.store.syncer import Syncer

if TYPE_CHECKING:
    from concurrent.futures import Executor

_WRITTEN_BY_A_TRIAL = re.compile(r"\d+(-\d+){2,3}")
_MUST_BE_CHECKED = (
    "The last driver ended before this checkpoint was known to be on the disk, so it must be "
    "checked before earlier ones are removed. Make the call again once it can be read, or move "
    "it away to go on from the checkpoint before it"
)
_LIST = "INSERT OR IGNORE INTO checkpoints VALUES (?, 0)"
_MARK_SYNCED = "UPDATE checkpoints SET is_synced = 1 WHERE id = ?"
_UNLIST = "DELETE FROM checkpoints WHERE id = ?"


class CheckpointStore:
    """Keeps the checkpoints' folders and the record's list of them in step."""

    def __init__(self, layout: Layout, db: sqlite3.Connection, exits: ExitStack) -> None:
        self._layout = layout
        self._db = db
        self._exits = exits
        rows = db.execute("SELECT id, is_synced FROM checkpoints").fetchall()
        self._sizes: dict[str, int] = {checkpoint_id: 0 for checkpoint_id, _ in rows}
        """The bytes of each listed checkpoint, as far as they are known."""
        self._synced = {checkpoint_id for checkpoint_id, is_synced in rows if is_synced}
        self._new: list[str] = []
        self._held_back: set[str] = set()
        """An I/O error has left it open whether these are needed, so this driver removes none."""
        self._remote: tuple[RemoteStorage, Executor] | None = None
        self.syncer = Syncer(layout, self._remove)

    def use_remote(self, url: str, is_new: bool) -> None:
        from concurrent.futures import ThreadPoolExecutor

        remote = RemoteStorage(url)
        if is_new:
            remote.create()
        else:
            remote.require_mark()
        self._remote = remote, self._exits.enter_context(ThreadPoolExecutor(4, "budwood-remote"))
        self._layout.remote = url

    def before_commit(self, trials: Iterable[TrialRecord]) -> None:
        """Inside the transaction that writes these trials."""
        for trial in trials:
            for checkpoint in trial.named_checkpoints:
                if checkpoint.committed and checkpoint.id not in self._sizes:
                    self._list(checkpoint)
            if trial.origin is not None and trial.origin.id not in self._synced:
                self._sync_origin(trial, trial.origin)
        self._note_finished_work()

    def after_commit(self) -> None:
        self.syncer.sync_soon(self._new)
        self._new = []
        if self.syncer.error:
            raise self.syncer.error

    def discard(self, checkpoint_id: str) -> None:
        if checkpoint_id in self._held_back:
            return
        if checkpoint_id in self._sizes:
            self.syncer.remove_after_sync(checkpoint_id, self._sizes[checkpoint_id])
        else:  # It never counted as saved, so nothing rests on it.
            self._remove([checkpoint_id])

    def flush(self) -> None:
        self.syncer.flush()
        if self.syncer.error:
            raise self.syncer.error
        if (self.syncer.synced or self.syncer.removed) and not self._db.in_transaction:
            self._db.execute("BEGIN IMMEDIATE")
            self._note_finished_work()
            self._db.execute("COMMIT")

    def _list(self, checkpoint: CheckpointRecord) -> None:
        self._db.execute(_LIST, (checkpoint.id,))
        self._sizes[checkpoint.id] = checkpoint.size
        self._new.append(checkpoint.id)

    def _sync_origin(self, trial: TrialRecord, origin: CheckpointRecord) -> None:
        """A trial that goes on from another's state has no earlier checkpoint to go back to."""
        if trial.heritage is None or trial.heritage.what == "state":
            self.syncer.sync_checkpoint(origin.id)
            self._synced.add(origin.id)

    def _note_finished_work(self) -> None:
        while self.syncer.synced:
            checkpoint_id = self.syncer.synced.popleft()
            self._db.execute(_MARK_SYNCED, (checkpoint_id,))
            if checkpoint_id in self._sizes:
                self._synced.add(checkpoint_id)
        while self.syncer.removed:
            checkpoint_id = self.syncer.removed.popleft()
            self._db.execute(_UNLIST, (checkpoint_id,))
            self._sizes.pop(checkpoint_id, None)
            self._synced.discard(checkpoint_id)

    def _remove(self, checkpoint_ids: list[str]) -> list[str]:
        """Returns the ids of those that are gone. The others are left for the next driver."""
        gone = []
        for checkpoint_id in checkpoint_ids:
            shutil.rmtree(self._layout.checkpoint(checkpoint_id), ignore_errors=True)
            if not os.path.lexists(self._layout.checkpoint(checkpoint_id)):
                gone.append(checkpoint_id)
        if self._remote is None:
            return gone
        remote, threads = self._remote
        removals = {name: threads.submit(remote.remove, name) for name in gone}
        return [name for name, removal in removals.items() if removal.exception() is None]

    def clear_unknown(self, trials: list[TrialRecord]) -> list[str]:
        """Remove unfinished checkpoints, and set aside the whole ones that the record lacks.

        Returns the places that those were moved to.
        """
        known = {c.id for trial in trials for c in trial.named_checkpoints} | self._sizes.keys()
        folder = self._layout.checkpoints
        places: list[str] = []
        for name in sorted(set(os.listdir(folder) if folder.is_dir() else ()) - known):
            if name.endswith(PARTIAL):
                shutil.rmtree(folder / name, ignore_errors=True)
            elif _WRITTEN_BY_A_TRIAL.fullmatch(name) or name.startswith(COPIED_IN):
                places += self._clear(folder / name)
        if self._remote is not None:
            remote = self._remote[0]
            for name in sorted(set(remote.ids()) - known):
                places.append(remote.set_aside(name, f"{name}-{os.urandom(4).hex()}"))
        return places

    def _clear(self, folder: Path) -> Iterator[str]:
        is_copied_in = folder.name.startswith(COPIED_IN)
        try:
            read_manifest(folder, checksums=is_copied_in)
        except DamagedCheckpoint:
            if (folder / STATE).exists() or (folder / MANIFEST).exists():  # Or it is the user's.
                shutil.rmtree(folder, ignore_errors=True)
            return
        except StorageError:
            pass  # It may be whole.
        if not is_copied_in:  # The run's first trial will name a copy of start_from.
            self._layout.set_aside.mkdir(exist_ok=True)
            names = (f"{folder.name}.{n}" if n else folder.name for n in count())
            places = (self._layout.set_aside / name for name in names)
            yield str(folder.rename(next(place for place in places if not place.exists())))

    def inspect(self, trials: list[TrialRecord], goal: Goal) -> Findings:
        """Compare the checkpoints that the record lists with the disk, as a run is continued."""
        own = [checkpoint for trial in trials for checkpoint in trial.own_checkpoints]
        named = {c.id: c for trial in trials for c in trial.named_checkpoints if c.committed}
        released = frozenset(self._sizes.keys() - named.keys())
        for checkpoint in named.values():
            self._list_again(checkpoint)
        at_url = set(self._remote[0].ids()) if self._remote else set()
        damaged = set()
        best = _best_checkpoint(trials, goal)
        for checkpoint in own:
            if not checkpoint.committed or checkpoint.id in at_url:
                continue
            # A check of the sizes is enough for what has been on the disk once.
            checksums = checkpoint.id not in self._synced or checkpoint is best
            try:
                read_manifest(self._layout.checkpoint(checkpoint.id), checksums=checksums)
            except DamagedCheckpoint:
                damaged.add(checkpoint.id)
            except UnreadableCheckpoint as error:
                if released and checkpoint.id not in self._synced:
                    raise StorageError(f"{error}. {_MUST_BE_CHECKED}") from error
        candidates = [checkpoint.id for checkpoint in own if not checkpoint.committed]
        if damaged:
            candidates += sorted(released)
        return Findings(frozenset(damaged), tuple(self._whole_ones(candidates)), released)

    def _list_again(self, checkpoint: CheckpointRecord) -> None:
        """The last driver may have been killed before it synced this one."""
        if checkpoint.id not in self._synced:
            self._list(checkpoint)
        self._sizes[checkpoint.id] = checkpoint.size

    def _whole_ones(self, checkpoint_ids: list[str]) -> Iterator[CheckpointRecord]:
        for checkpoint_id in filter(_WRITTEN_BY_A_TRIAL.fullmatch, checkpoint_ids):
            try:
                record = read_manifest(self._layout.checkpoint(checkpoint_id)).record
            except DamagedCheckpoint:
                continue
            except UnreadableCheckpoint:
                self._held_back.add(checkpoint_id)
                continue
            if checkpoint_id in self._sizes:
                self._list_again(record)  # A trial may name it again.
            yield record


def _best_checkpoint(trials: list[TrialRecord], goal: Goal) -> CheckpointRecord | None:
    scored = [trial for trial in trials if trial.scores and trial.status != "failed"]
    if scored:
        return min(scored, key=lambda trial: goal.loss(trial.scores)).at_score
    return trials[-1].latest if trials else None
