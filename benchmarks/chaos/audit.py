"""Watching a run's record and folder for what must never happen to them."""

import math
import os
import re
import time
import warnings
from collections import Counter

import budwood as bw
from budwood.checkpoints.manifest import read_manifest

HARMS = (
    "finished trials lost or run again",
    "usable checkpoints deleted",
    "trials sent back further than their saved step",
    "trials failed by a fault of Budwood's",
    "calls that hung, or raised for no injected cause",
    "histories or checkpoints with a step doubled or missing",
    "winners with no checkpoint",
    "processes left",
    "ordered runs that differ from an unbroken one",
)
LOST, DELETED, SENT_BACK, FAILED, BROKEN, MISCOUNTED, NO_CHECKPOINT, PROCESSES, DIFFER = HARMS
_SECONDS_TO_SYNC = 2
"""A driver that has run for this long has synced all that came before."""


def _own_attempts(trial):
    return [attempt for attempt in trial._record.attempts if not attempt.is_retraining]


def _result(trial):
    return trial.status, trial.score, len(_own_attempts(trial))


def _counted(checkpoint):
    state = checkpoint.load()
    if "model" in state:
        return state["model"]["weight"].item()
    return state["weights"][-1] if "frozen" in state else state["state"]["steps"]


class Audit:
    """Remembers what the record has promised, and counts each promise that is broken."""

    def __init__(self, path, tell):
        self._path = path
        self._tell = tell
        self.harms = Counter()
        self._finished = {}
        """For each trial, its result and when that was first seen."""
        self._saved = {}
        """For each trial and checkpoint that was seen as its latest: the step, and when."""
        self._floors = {}
        """For each trial: its attempts so far, and the step that later ones must start from."""
        self._blamed = set()
        self._synced_until = 0
        self._promises = {}
        """At the last power cut: whether each checkpoint that was promised had been removed."""

    def harm(self, kind, details):
        self.harms[kind] += 1
        self._tell(f"{kind}: {details}")

    def trials(self):
        try:
            return bw.load(self._path).trials
        except bw.StorageError as error:
            if not re.search("there is no run|has recorded nothing yet", str(error)):
                self.harm(BROKEN, error)
            return []

    def driver_is_running(self, since):
        if (settled := time.monotonic() - _SECONDS_TO_SYNC) >= since:
            self._synced_until = settled

    def driver_has_ended_well(self):
        self._synced_until = time.monotonic()

    def look(self, may_skip):
        """`may_skip` tells whether an injected error may have made a trial skip a checkpoint."""
        trials = self.trials()
        now = time.monotonic()
        for trial_id, (result, _) in list(self._finished.items()):
            if trial_id >= len(trials) or _result(trials[trial_id]) != result:
                self.harm(LOST, f"trial {trial_id} had {result}")
                del self._finished[trial_id]
        for trial in trials:
            if not may_skip():
                self._check_floor(trial)
            self._floors.pop(trial.id, None)
            if trial.status in ("completed", "stopped"):
                self._finished.setdefault(trial.id, (_result(trial), now))
            elif (latest := trial._record.latest) and self._is_whole(latest.id):
                self._saved.setdefault((trial.id, latest.id), (latest.step, now))
                self._floors[trial.id] = len(trial._record.attempts), latest.step
            is_ours = trial.status == "failed" and "Typo" not in trial.error
            if is_ours and trial.id not in self._blamed:
                self._blamed.add(trial.id)
                self.harm(FAILED, f"trial {trial.id}: {trial.error}")

    def _is_whole(self, name):
        """After a power cut, the record may name a checkpoint that never reached the disk."""
        try:
            read_manifest(self._path / "checkpoints" / name)
        except bw.StorageError:
            return False
        return True

    def _check_floor(self, trial):
        """A trial may skip a checkpoint only after its function has raised on that checkpoint."""
        attempts = trial._record.attempts
        earlier_attempts, step = self._floors.get(trial.id, (0, 0))
        for number in range(earlier_attempts, len(attempts)):
            if number > 0 and attempts[number - 1].outcome == "unusable checkpoint":
                return
            if attempts[number].from_step < step:
                starts = [(attempt.from_step, attempt.outcome) for attempt in attempts]
                details = f"trial {trial.id} had saved step {step} before attempt {number + 1}"
                self.harm(SENT_BACK, f"{details}: {starts}, {self._promises}")

    def before_power_cut(self):
        """Only what has had time to be synced is promised, and whatever replaced a removed one."""
        on_disk = {folder.name for folder in self._folders()}
        self._finished = {
            trial: (result, seen)
            for trial, (result, seen) in self._finished.items()
            if seen <= self._synced_until
        }
        self._saved = {
            (trial, name): (step, 0)
            for (trial, name), (step, seen) in self._saved.items()
            if seen <= self._synced_until or name not in on_disk
        }

        self._promises = {name: name not in on_disk for _, name in list(self._saved)[-4:]}

    def after_power_cut(self):
        trials = self.trials()
        furthest = self._furthest()
        self._floors = {}
        for trial in trials:
            if not trial._record.skipped:
                self._floors[trial.id] = len(trial._record.attempts), furthest.get(trial.id, 0)

    def _furthest(self):
        furthest = {}
        for (trial_id, _), (step, _) in self._saved.items():
            furthest[trial_id] = max(step, furthest.get(trial_id, 0))
        return furthest

    def _folders(self):
        folder = self._path / "checkpoints"
        return [folder / name for name in (os.listdir(folder) if folder.is_dir() else ())]

    def check_disk(self):
        """While no driver runs: each unfinished trial's furthest saved step is on the disk."""
        trials = self.trials()
        whole = {}
        for folder in self._folders():
            try:
                step = read_manifest(folder).record.step
            except bw.StorageError:
                continue
            trial_id = int(folder.name.partition("-")[0])
            whole[trial_id] = max(step, whole.get(trial_id, 0))
        for trial_id, step in self._furthest().items():
            is_over = trial_id < len(trials) and trials[trial_id].status in ("completed", "stopped")
            if not is_over and whole.get(trial_id, -1) < step:
                self.harm(DELETED, f"trial {trial_id} had saved step {step}: {self._promises}")
                self._saved = {key: v for key, v in self._saved.items() if key[0] != trial_id}

    def check_results(self):
        run = bw.load(self._path)
        for trial in run.trials:
            history = [entry for entry in trial.history if "counted" in entry]
            first = trial._record.first_step + 1
            is_whole = [entry["step"] for entry in history] == [*range(first, first + len(history))]
            if not is_whole or not all(math.isclose(e["counted"], e["step"]) for e in history):
                self.harm(MISCOUNTED, [(entry["step"], entry["counted"]) for entry in history])
            with warnings.catch_warnings(action="ignore"):  # Only the winners are retrained.
                checkpoint = trial.checkpoint
            if checkpoint and not math.isclose(_counted(checkpoint), checkpoint.step):
                self.harm(MISCOUNTED, checkpoint)
        if run.best.checkpoint is None:
            self.harm(NO_CHECKPOINT, run.best)
