"""`Trial`, the results of one trial."""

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
from budwood.core.ranking.final import FinalRanking
from budwood.core.ranking.repeats import Repeats
from budwood.layout import Layout
from budwood.protocol.records import (
    EVALUATIONS,
    Attempt,
    CheckpointRecord,
    ProcessRecord,
    Report,
    Status,
    TrialRecord,
)
from budwood.results.schedule import Schedule
from budwood.results.trial_files import walk_files
from budwood.space.values import ConfigCodec
from budwood.store.reader import ReportRow
from budwood.store.schema import RunRecord
from budwood.validate import require_int

_MAX_REPR_LENGTH = 40


def history_entry(
    trial: TrialRecord, attempt: int, report: Report, rank: int = 0
) -> dict[str, Any]:
    """Return a report as an entry of `Trial.history`: its metrics, and when and where it ran."""
    process = _process_with_rank(trial.attempts[attempt - 1], rank, report.timestamp)
    return {
        **report.metrics,
        "step": report.step,
        "step_seconds": report.step_seconds,
        "total_seconds": report.total_seconds,
        "timestamp": report.timestamp,
        "host": process.host if process else None,
        "pid": process.pid if process else None,
    }


def _process_with_rank(attempt: Attempt, rank: int, timestamp: float) -> ProcessRecord | None:
    """Return the worker that had `rank` at this time, or else the attempt's first process."""
    processes = sorted(attempt.members, key=lambda process: process.number)
    workers = [
        process
        for process in processes
        if not process.is_server and not _has_given_up_its_rank(attempt, process, timestamp)
    ]
    if rank < len(workers):
        return workers[rank]
    return processes[0] if processes else None


def _has_given_up_its_rank(attempt: Attempt, process: ProcessRecord, timestamp: float) -> bool:
    """Ranks move up only in a new membership, and not when one rank ends before the others."""
    has_left = (process.left or math.inf) < timestamp
    return has_left and attempt.membership > 1 and process.outcome != "returned"


def short_repr(value: Any) -> str:
    """Return a value of a configuration as text that is short enough for a table."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, dict):
        items = ", ".join(f"{key}={short_repr(item)}" for key, item in value.items())
        return "{" + items + "}"
    text = getattr(value, "__name__", None) or repr(value)
    one_line = " ".join(text.split())
    if len(one_line) <= _MAX_REPR_LENGTH:
        return one_line
    return one_line[: _MAX_REPR_LENGTH - len("...")] + "..."


class Trial:
    """One configuration and its results, as they were when this object was made."""

    def __init__(
        self,
        record: TrialRecord,
        records: Sequence[TrialRecord],
        run: RunRecord,
        layout: Layout,
        codec: ConfigCodec,
        reports: Callable[[int], Iterable[ReportRow]],
        final: FinalRanking | None = None,
    ) -> None:
        self._record = copy(record)  # The driver goes on changing the original.
        self._records = records
        """The records of all the run's trials, among which are this trial's ancestors."""
        self._goal = run.goal
        self._created = run.created
        """The time at which the run was made, which tells that run from any other."""
        self._revision = run.revision
        """The revision of the run's latest call."""
        self._layout = layout
        self._codec = codec
        self._reports = reports
        """Takes a trial's id, and returns that trial's reports."""
        self._given_final = final

    @cached_property
    def _final(self) -> FinalRanking:
        """The ranking of the whole run. A trial that a callback is given has none at first."""
        return self._given_final or FinalRanking(self._records, self._goal)

    @property
    def id(self) -> int:
        """The trial's number. Trials are counted from 0, in order of creation."""
        return self._record.id

    @property
    def parent(self) -> int | None:
        """The id of the trial in this run whose state or weights this trial took, or None."""
        return self._record.parent

    @property
    def replaces(self) -> int | None:
        """The id of the population member whose place this trial took, or None."""
        return self._record.replaces

    @property
    def weights_taken(self) -> list[str]:
        """The names of the weights that the trial took from its parent in a warm start."""
        return list(self._record.heritage.taken) if self._record.heritage else []

    @cached_property
    def config(self) -> dict[str, Any]:
        """The trial's configuration, including the values that it got from `bw.suggest`."""
        config: dict[str, Any] = self._codec.loads(self._record.config)
        return config

    @property
    def schedule(self) -> list[tuple[int, dict[str, Any]]]:
        """The configurations of the trial's ancestors and its own, as `(from_step, config)` pairs.

        Pass this list as `schedule` to `bw.train` to replay the trial.
        """
        return Schedule(self._record, self._records, self._codec, self._goal)

    @property
    def status(self) -> Status:
        """One of "pending", "running", "paused", "completed", "stopped" and "failed"."""
        return self._record.status

    @property
    def reason(self) -> str | None:
        """The reason for the trial's status, in one line."""
        return self._record.reason

    @property
    def revisions(self) -> list[int]:
        """The revisions of the run's code and data that the trial ran, numbered from 1."""
        return list(self._record.revisions)

    @property
    def outdated(self) -> bool:
        """True if any of the trial's work was done by other code or data than the run has now."""
        return self._record.revisions != (self._revision,)

    @property
    def error(self) -> str | None:
        """The cause, the traceback and the tail of the log, if the trial's last attempt failed."""
        return self._record.error

    @property
    def inexact(self) -> str | None:
        """The reason why the numbers may differ from those of an uninterrupted trial, or None.

        A trial is inexact if it had to resume without a variable that could not be saved.
        """
        return self._record.inexact

    @property
    def log(self) -> str:
        """Everything that the trial has printed and logged, one process after another."""
        return self._log(0)

    def _log(self, start: int) -> str:
        """Return each process's log from byte `start`. A negative `start` counts from the end."""
        numbers = {
            process.number for attempt in self._record.attempts for process in attempt.members
        }
        sections = [self._layout.read_log(self.id, start)]
        for number in sorted(numbers - {0}):
            text = self._layout.read_log(self.id, start, number)
            if text:
                sections.append(f"\n[Process {number}]\n{text}")
        return "".join(sections)

    @property
    def dir(self) -> Path:
        """The trial's own folder, `bw.context().dir`. It exists only if the trial asked for it."""
        return self._layout.trial_dir(self.id)

    @property
    def files(self) -> dict[str, Path]:
        """The path of each file now in the trial's folder, by a name such as "plots/roc.png"."""
        folder = self.dir
        return {name: folder / name for name in walk_files(folder)}

    @property
    def notes(self) -> dict[str, Any]:
        """A dict of the facts that were kept with `bw.note`."""
        return {name: jsontext.loads(text) for name, text in self._record.current_notes.items()}

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """A list with a dict for each step, which holds the step's metrics and times."""
        return self.history_of(0)

    def history_of(self, rank: int) -> list[dict[str, Any]]:
        """Return the history that the worker with this `rank` has reported in a group."""
        return self._entries(self._reports(self.id), rank)

    def _entry_at(self, step: int) -> dict[str, Any]:
        """Return one step of the history without decoding the others, or {} if there is none."""
        rows = (row for row in self._reports(self.id) if row.step == step)
        entries = self._entries(rows, rank=0)
        return entries[0] if entries else {}

    def _history_rows(self) -> list[ReportRow]:
        """Return the reports that make up the history, with their metrics not yet decoded."""
        attempts = len(self._record.attempts)
        last_step = self._record.step
        return [
            row
            for row in self._reports(self.id)
            if row.rank == 0 and row.attempt <= attempts and row.step <= last_step
        ]

    def _decoded_reports(self) -> tuple[list[int], list[dict[str, Any]]]:
        """Return the step of each report of the history, and the metrics of each."""
        rows = self._history_rows()
        return [row.step for row in rows], jsontext.loads_each([row.metrics_json for row in rows])

    def _entries(self, rows: Iterable[ReportRow], rank: int) -> list[dict[str, Any]]:
        """Merge one rank's reports into one entry for each step."""
        record = self._record
        by_step: dict[int, dict[str, Any]] = {}
        for row in rows:
            # The reports may be read after this object was made, and so include later ones.
            is_later = row.attempt > len(record.attempts) or (rank == 0 and row.step > record.step)
            if row.rank != rank or is_later:
                continue
            metrics = jsontext.loads(row.metrics_json)
            report = Report(row.step, metrics, row.step_seconds, row.total_seconds, row.timestamp)
            entry = history_entry(record, row.attempt, report, rank)
            by_step.setdefault(row.step, {}).update(entry)
        return list(by_step.values())

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """A list with a dict for each model version that `budwood.torch.monitor` has scored."""
        by_version: dict[int, dict[str, Any]] = {}
        for row in self._reports(self.id):
            if row.rank == EVALUATIONS:
                version = row.step
                entry = by_version.setdefault(version, {})
                entry.update(jsontext.loads(row.metrics_json))
                entry.update(
                    version=version, total_seconds=row.total_seconds, timestamp=row.timestamp
                )
        return [by_version[version] for version in sorted(by_version)]

    @property
    def returned(self) -> dict[int, dict[str, Any]]:
        """The metrics that the function returned in each worker of a group, by rank."""
        return {rank: jsontext.loads(text) for rank, text in sorted(self._record.values)}

    @property
    def score(self) -> float | None:
        """The value of the first objective, which is finite, or None if the trial has no score."""
        return self._record.scores[0] if self._record.scores else None

    @property
    def scores(self) -> dict[str, float]:
        """The value of each objective and constrained metric, at the step of the score."""
        return dict(zip(self._goal.metrics, self._record.scores or (), strict=False))

    @property
    def partial(self) -> bool:
        """True if the score cannot win, because the trial did not get to its end.

        This can happen only with `score="mean"`, or if the function returns its score.
        """
        return self._final.terms.is_partial(self._record)

    @property
    def _summary(self) -> Repeats | None:
        return self._final.repeats.get(self._record.first_repeat)

    @property
    def repeats(self) -> int:
        """The number of trials of this configuration whose scores count towards `mean`."""
        return self._summary.size if self._summary else 0

    @property
    def mean(self) -> float | None:
        """The mean score of this configuration's repeats, by which the configuration is ranked."""
        return self._summary.means[0] if self._summary else None

    @cached_property
    def standard_error(self) -> float | None:
        """The standard error of `mean` over the repeats, or None if there is no estimate.

        With `score="mean"` and no repeats, this is the standard error of the score over the steps.
        """
        if self._summary is not None and self._has_error_from_repeats:
            return self._summary.standard_error
        if self._goal.score != "mean" or self.score is None:
            return None
        values = self._measurements
        if len(values) < 2:
            return None
        mean = sum(values) / len(values)
        squares = sum((value - mean) * (value - mean) for value in values)
        return math.sqrt(squares / (len(values) - 1) / len(values))

    @property
    def _has_error_from_repeats(self) -> bool:
        summary = self._summary
        if summary is None or summary.size < 2:
            return False
        # Repeats on fixed folds may all be equal, and then only the folds show any error.
        return bool(summary.squares) or self._goal.score != "mean"

    @cached_property
    def _measurements(self) -> list[float]:
        """The values of the first objective that the steps have reported."""
        metric = self._goal.objectives[0].metric
        by_step = {step: metrics.get(metric) for step, metrics in self._reported_metrics()}
        return [float(value) for value in by_step.values() if value is not None]

    def _reported_metrics(self) -> list[tuple[int, dict[str, Any]]]:
        """Return the metrics of each step, without those that came with a returned score."""
        rows = [row for row in self._reports(self.id) if row.rank == 0]
        if self._record.returned:
            rows = rows[:-1]
        by_step: dict[int, dict[str, Any]] = {}
        for row in rows:
            by_step.setdefault(row.step, {}).update(jsontext.loads(row.metrics_json))
        return list(by_step.items())

    @property
    def feasible(self) -> bool:
        """True if the trial has a score that meets the constraints."""
        return self._goal.is_met(self._record.scores)

    @property
    def step(self) -> int:
        """The number of steps that were done when the trial got its score.

        If the trial has no score, this is the number of all its steps.
        """
        return self._record.score_step if self._record.scores else self._record.step

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The `bw.Checkpoint` of the step that gave the trial's score, or None if it is not kept.

        In a job with no objective, this is the latest checkpoint.
        """
        record = self._record
        kept = self._checkpoint_record
        if kept is None and record.scores and record.may_lack_checkpoint and record.checkpoints:
            warnings.warn(
                f"trial {self.id} has no checkpoint of its best step, {record.score_step}. If "
                "it is among the best trials, continuing the run trains it up to that step again",
                stacklevel=2,
            )
        return self._fetch(kept)

    @property
    def _checkpoint_record(self) -> CheckpointRecord | None:
        """What the record knows of `checkpoint`. Reading this downloads nothing."""
        record = self._record
        is_judged = self._goal.objectives and (record.needs_score or record.scores)
        if not is_judged:
            return record.latest
        return None if record.scores is None else record.at_score

    @property
    def latest_checkpoint(self) -> Checkpoint | None:
        """The newest `bw.Checkpoint` that the trial has saved, or None if it is not kept."""
        return self._fetch(self._record.latest)

    @property
    def versions(self) -> list[int]:
        """The versions of the model that have a checkpoint. A version is a number of updates."""
        return list(self._record.by_version)

    def checkpoint_at(self, version: int) -> Checkpoint:
        """Return the checkpoint of the model after `version` updates."""
        record = self._record.by_version.get(require_int("version", version))
        checkpoint = self._fetch(record)
        if checkpoint is None:
            kept = ", ".join(map(str, self.versions)) or "none"
            raise ValueError(
                f"trial {self.id} has no checkpoint of version {version}; it has: {kept}"
            )
        return checkpoint

    def _fetch(self, record: CheckpointRecord | None) -> Checkpoint | None:
        """Make a checkpoint ready for the user, and download it if it is only at the URL."""
        if record is None:
            return None
        if record.caveat is not None and record == self._record.at_score:
            warnings.warn(f"trial {self.id}: {record.caveat}", stacklevel=3)
        path = self._layout.checkpoint(record.id)
        if self._layout.remote and not path.exists():
            RemoteStorage(self._layout.remote).get(path)
        return Checkpoint(path, record.step, record.version)

    def __repr__(self) -> str:
        parts = [str(self.id), self.status]
        parts += [f"{name}={value:.6g}" for name, value in self.scores.items()]
        if self._given_final is not None:  # Otherwise the whole run would have to be ranked.
            if self.repeats > 1:
                parts.append(f"mean={self.mean:.6g} ± {self.standard_error:.2g} of {self.repeats}")
            if self.partial:
                parts.append("partial")
        parts += [f"step={self.step}", f"config={short_repr(self.config)}"]
        if self.outdated:
            parts.append(f"outdated, revisions={self.revisions}")
        if self.reason:
            parts.append(f"reason={self.reason!r}")
        if self.inexact:
            parts.append(f"inexact={self.inexact!r}")
        return f"Trial({', '.join(parts)})"
