"""Reading the mid-step state of checkpoint format 1, which is one pickle of our own classes."""

from __future__ import annotations

import base64
from types import SimpleNamespace
from typing import Any

from budwood.trial.checkpointing.mid_step import FinishedCall, MidStepState

_STAND_INS = {
    ("budwood.trial.course", "Midway"): SimpleNamespace,
    ("budwood.parallel.order", "Order"): SimpleNamespace,
    ("budwood.parallel.training", "Progress"): SimpleNamespace,
    ("budwood.servers.messages", "Score"): SimpleNamespace,
    ("budwood.servers.messages", "Tick"): SimpleNamespace,
    ("budwood.servers.messages", "Train"): SimpleNamespace,
}
"""Only the attributes of these classes are read, so today's classes are free to change."""


def read_mid_step(text: str) -> MidStepState:
    from budwood.checkpoints import pickling  # cloudpickle is slow to import.

    old = pickling.loads(base64.b64decode(text), _STAND_INS)
    if old.progress is None:
        calls = [FinishedCall(result, rng_after) for result, rng_after in old.calls]
        return MidStepState(old.streams, calls, old.batch, old.metrics)

    open_call, progress, counts = old.progress
    finished = [call_and_result for call_and_result, _ in old.calls]
    coordinator = {
        "calls": [*(_call_data(call) for call, _ in finished), _call_data(open_call)],
        "progress": _progress_data(progress),
        "counts": counts,
    }
    calls = [FinishedCall(result, {}) for _, result in finished]
    return MidStepState({}, calls, old.batch, {}, coordinator)


def _call_data(call: SimpleNamespace) -> dict[str, Any]:
    if hasattr(call, "scheduler"):
        return {"kind": "scheduler step", "scheduler": call.scheduler}
    data = {"records": call.records, "batch_size": call.batch_size, "data": call.data}
    if hasattr(call, "shuffle"):
        return {"kind": "batches", **data, "count": call.count, "shuffle": call.shuffle}
    return {"kind": "evaluate", **data}


def _progress_data(progress: SimpleNamespace) -> dict[str, Any]:
    return {
        "key": progress.key,
        "edges": progress.order.edges,
        "seed": progress.order.seed,
        "batch_size": progress.batch_size,
        "batches": progress.batches,
        "cursor": progress.cursor,
        "epoch": progress.epoch,
        "left": [(positions.start, positions.stop) for positions in progress.left],
        "next_index": progress.next_index,
        "early": sorted(progress.early),
    }
