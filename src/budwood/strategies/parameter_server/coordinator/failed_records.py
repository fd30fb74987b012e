"""Naming the records of a job that keeps failing, so that the user can find them."""

from __future__ import annotations

from budwood.strategies.parameter_server.coordinator.task_queue import Lease
from budwood.strategies.parameter_server.coordinator.training_work import TrainingProgress
from budwood.strategies.parameter_server.messages import EvaluateCall
from budwood.wording import abridged

_MOST_IDS_SHOWN = 20


def describe_training_job(lease: Lease, progress: TrainingProgress, data: str) -> str:
    ids = progress.order.ids(progress.epoch, *lease.ranges)
    return _describe(sorted(ids.tolist()), data)


def describe_scoring_job(lease: Lease, call: EvaluateCall) -> str:
    first = lease.first_position * call.batch_size
    ids = list(range(first, min(first + call.batch_size, call.records)))
    if not ids:
        return f"combining the scores of {call.data}"
    return _describe(ids, call.data)


def _describe(ids: list[int], data: str) -> str:
    is_consecutive = ids[-1] - ids[0] == len(ids) - 1
    if len(ids) > 2 and is_consecutive:
        return f"the records {ids[0]} to {ids[-1]} of {data}"
    shown = abridged(ids, _MOST_IDS_SHOWN)
    if len(ids) > _MOST_IDS_SHOWN:
        print(f"The records that failed: {ids}")
        shown += " (all are in the trial's log)"
    return f"the records {shown} of {data}"
