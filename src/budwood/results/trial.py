"""The record of one trial."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

from budwood import jsontext
from budwood.checkpoints.checkpoint import Checkpoint
from budwood.checkpoints.remote import RemoteStorage
from budwood.layout import Layout
from budwood.protocol.records import EVALUATIONS, CheckpointRecord, Report, Status, TrialRecord
from budwood.results.schedule import Schedule
from budwood.space.values import ConfigCodec
from budwood.store.reader import ReportRow
from budwood.store.schema import RunRecord
from budwood.validate import require_int


def history_entry(
    trial: TrialRecord, attempt: int, report: Report, rank: int = 0
) -> dict[str, Any]:
    """Its host and pid are those of the process that had `rank` at the time."""
    everyone = sorted(trial.attempts[attempt - 1].members, key=lambda member: member.number)
    present = (m for m in everyone if (m.left or math.inf) >= report.timestamp and not m.is_server)
    members = list(present)[rank:] or everyone
    return {
        **report.metrics,
        "step": report.step,
        "step_seconds": report.step_seconds,
        "total_seconds": report.total_seconds,
        "timestamp": report.timestamp,
        "host": members[0].host if members else None,
        "pid": members[0].pid if members else None,
    }


def short_repr(value: Any) -> str:
    """A value of a configuration, short enough for a table."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}={short_repr(item)}" for key, item in value.items()) + "}"
    text = " ".join((getattr(value, "__name__", None) or repr(value)).split())
    return text if len(text) <= 40 else f"{text[:37]}..."


class Trial:
    """One configuration and what came of it, as it was when this object was made."""

    def __init__(
        self,
        record: TrialRecord,
        records: Sequence[TrialRecord],
        run: RunRecord,
        layout: Layout,
        names: ConfigCodec,
        reports: Callable[[int], Iterable[ReportRow]],
    ) -> None:
        self._record, self._goal, self._layout = copy(record), run.goal, layout
        self._created = run.created
        """When its run was made, which tells that from any other."""
        self._records, self._names, self._reports = records, names, reports

    @property
    def id(self) -> int:
        """Counted from 0, in order of creation."""
        return self._record.id

    @property
    def parent(self) -> int | None:
        """The trial of this run whose state or weights it started from."""
        return self._record.parent

    @property
    def replaces(self) -> int | None:
        """The member of the population whose place it took."""
        return self._record.replaces

    @property
    def weights_taken(self) -> list[str]:
        """After a warm start, the names of what it took from its parent."""
        return list(self._record.heritage.taken) if self._record.heritage else []

    @cached_property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = self._names.loads(self._record.config)
        return config

    @property
    def schedule(self) -> list[tuple[int, dict[str, Any]]]:
        """Its configurations through all ancestors, each with the step from which it applied."""
        return Schedule(self._record, self._records, self._names, self._goal)

    @property
    def status(self) -> Status:
        return self._record.status

    @property
    def reason(self) -> str | None:
        """Why it has this status, in one line."""
        return self._record.reason

    @property
    def error(self) -> str | None:
        """For a failed trial: the cause, the traceback and the tail of its log."""
        return self._record.error

    @property
    def log(self) -> str:
        """Everything that it has printed and logged; for a group, one process after another."""
        return self._log(0)

    def _log(self, start: int) -> str:
        others = {m.number for attempt in self._record.attempts for m in attempt.members} - {0}
        texts = {n: self._layout.read_log(self.id, start, n) for n in sorted(others)}
        titled = (f"\n[Process {number}]\n{text}" for number, text in texts.items() if text)
        return self._layout.read_log(self.id, start) + "".join(titled)

    @property
    def dir(self) -> Path:
        """Its `bw.context().dir`, which exists if the trial asked for it."""
        return self._layout.trial_dir(self.id)

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """One dict for each step."""
        return self.history_of(0)

    def history_of(self, rank: int) -> list[dict[str, Any]]:
        """What one rank of a group has reported."""
        return self._entries(self._reports(self.id), rank)

    def _entry_at(self, step: int) -> dict[str, Any]:
        """One step of its history, without reading the others."""
        rows = (row for row in self._reports(self.id) if row[2] == step)
        return next(iter(self._entries(rows, 0)), {})

    def _entries(self, rows: Iterable[ReportRow], rank: int) -> list[dict[str, Any]]:
        record, steps = self._record, dict[int, dict[str, Any]]()
        for _, attempt, step, metrics, *times, of_rank in rows:
            if (
                of_rank == rank
                and attempt <= len(record.attempts)
                and (rank or step <= record.step)
            ):
                report = Report(step, jsontext.loads(metrics), *times)
                steps.setdefault(step, {}).update(history_entry(record, attempt, report, rank))
        return list(steps.values())

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """One dict for each version that `budwood.torch.monitor` has scored."""
        found: dict[int, dict[str, Any]] = {}
        for _, _, version, metrics, _, seconds, timestamp, rank in self._reports(self.id):
            if rank == EVALUATIONS:
                own = {"version": version, "total_seconds": seconds, "timestamp": timestamp}
                found.setdefault(version, {}).update(jsontext.loads(metrics) | own)
        return [found[version] for version in sorted(found)]

    @property
    def returned(self) -> dict[int, dict[str, Any]]:
        """For a group: the metrics that each rank's function returned."""
        return {rank: jsontext.loads(text) for rank, text in sorted(self._record.values)}

    @property
    def score(self) -> float | None:
        """Finite, or None. With several objectives, that of the first."""
        return self._record.scores[0] if self._record.scores else None

    @property
    def scores(self) -> dict[str, float]:
        """Each objective and constrained metric, at the step of its score."""
        return dict(zip(self._goal.metrics, self._record.scores or (), strict=False))

    @property
    def feasible(self) -> bool:
        """It has a score that meets the constraints."""
        return self._goal.is_met(self._record.scores)

    @property
    def step(self) -> int:
        """The steps done at its score; with no score, all the steps done."""
        return self._record.score_step if self._record.scores else self._record.step

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The state at the end of the step that gave its score, if that is kept."""
        if not self._goal.objectives or not (self._record.needs_score or self._record.scores):
            return self.latest_checkpoint
        record = self._record
        if record.scores is None:
            return None
        if record.at_score is None and record.may_lack_checkpoint and record.checkpoints:
            warnings.warn(
                f"trial {self.id} has no checkpoint of its best step, {record.score_step}. If "
                "it is among the best trials, continuing the run trains it up to that step again",
                stacklevel=2,
            )
        return self._open(record.at_score)

    @property
    def latest_checkpoint(self) -> Checkpoint | None:
        return self._open(self._record.latest)

    @property
    def versions(self) -> list[int]:
        """The versions of its model that have a checkpoint."""
        return list(self._record.by_version)

    def checkpoint_at(self, version: int) -> Checkpoint:
        """The checkpoint of the model after so many updates."""
        found = self._open(self._record.by_version.get(require_int("version", version)))
        if found is None:
            kept = ", ".join(map(str, self.versions)) or "none"
            raise ValueError(
                f"trial {self.id} has no checkpoint of version {version}; it has: {kept}"
            )
        return found

    def _open(self, record: CheckpointRecord | None) -> Checkpoint | None:
        if record is None:
            return None
        if record.caveat is not None:
            warnings.warn(f"trial {self.id}: {record.caveat}", stacklevel=3)
        path = self._layout.checkpoint(record.id)
        if self._layout.remote and not path.exists():
            RemoteStorage(self._layout.remote).get(path)
        return Checkpoint(path, record.step, record.version)

    def __repr__(self) -> str:
        parts = [str(self.id), self.status]
        parts += [f"{name}={value:.6g}" for name, value in self.scores.items()]
        parts += [f"step={self.step}", f"config={short_repr(self.config)}"]
        if self.reason:
            parts.append(f"reason={self.reason!r}")
        return f"Trial({', '.join(parts)})"
