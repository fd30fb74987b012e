"""The data of a single training job's page."""

from __future__ import annotations

from typing import Any

from budwood.dashboard.loading import place_of
from budwood.protocol.records import CheckpointRecord
from budwood.results.plots.intervals import IntervalEnd, activity_of
from budwood.results.plots.job_events import events_of
from budwood.results.selection import Selection
from budwood.results.trial import Trial
from budwood.store.reader import snapshot

_ACTIONS_AFTER_A_FAULT = ("retry", "regroup", "repair", "inexact")


def job_page(selection: Selection) -> dict[str, Any]:
    """Return a job's progress, what has happened to its processes, and its checkpoints.

    A job that follows a schedule is a chain of trials, of which the last is the one at work.
    """
    run = selection.run
    if not run.trials:
        return {"unavailable": "the job has not started yet"}
    job = run.trials[-1]
    record = job._record
    activity = activity_of(run.trials, run._is_live)
    with snapshot(job._layout) as reader:
        decisions = [row for trial in run.trials for row in reader.decisions(trial.id)]
    at_work = [each for each in activity.intervals if each.ending is IntervalEnd.RUNNING]
    last_steps = [step for step in (record.max_steps, record.cap) if step is not None]
    return {
        "id": job.id,
        "status": job.status,
        "reason": job.reason,
        "error": job.error,
        "inexact": job.inexact,
        "step": record.step,
        "lastStep": min(last_steps, default=None),
        "secondsOfRunning": activity.seconds,
        "workersNow": sum(not each.process.is_server for each in at_work),
        "workerRange": run._record.workers,
        "events": [event._asdict() for event in events_of(activity)],
        "causes": [row for row in decisions if row.action in _ACTIONS_AFTER_A_FAULT],
        "checkpoints": [
            _checkpoint(trial, checkpoint, is_last_trial=trial is job)
            for trial in run.trials
            for checkpoint in trial._record.own_checkpoints
        ],
    }


def _checkpoint(trial: Trial, checkpoint: CheckpointRecord, is_last_trial: bool) -> dict[str, Any]:
    record = trial._record
    remarks = []
    if is_last_trial and checkpoint == record.latest:
        remarks.append("the latest")
    if is_last_trial and record.scores and checkpoint == record.at_score:
        remarks.append("gave the score")
    if checkpoint.position.is_mid_step:
        remarks.append(f"{checkpoint.position.batch} batches into the next step")
    if not checkpoint.committed:
        remarks.append("not fully written")
    if checkpoint in record.skipped:
        remarks.append("passed over for an earlier checkpoint")
    return {
        "step": checkpoint.step,
        "bytes": checkpoint.size if checkpoint.parts else None,
        "remarks": remarks,
        "place": place_of(trial, checkpoint),
    }
