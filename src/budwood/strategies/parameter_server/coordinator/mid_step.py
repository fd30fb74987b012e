"""The coordinator's part of a mid-step checkpoint. The keys here are the format on disk."""

from __future__ import annotations

from typing import Any, NamedTuple

from budwood.data.order import Order
from budwood.data.position import Cursor
from budwood.strategies.parameter_server.coordinator.call_log import LoggedCall
from budwood.strategies.parameter_server.coordinator.step_counts import StepCounts
from budwood.strategies.parameter_server.coordinator.training_work import TrainingProgress
from budwood.strategies.parameter_server.messages import (
    BatchesCall,
    EvaluateCall,
    SchedulerStep,
    SharedCall,
)
from budwood.trial.checkpointing.mid_step import FinishedCall, MidStepState


class UnfinishedStep(NamedTuple):
    """A step whose last call is a loop over batches that is under way."""

    calls: list[LoggedCall]
    progress: TrainingProgress
    counts: StepCounts

    def to_mid_step_state(self) -> MidStepState:
        """The coordinator replays none of the user's code, and so needs no RNG state."""
        coordinator = {
            "calls": [_call_to_data(logged.call) for logged in self.calls],
            "progress": _progress_to_data(self.progress),
            "counts": self.counts.to_json_data(),
        }
        finished = [FinishedCall(logged.result, rng_after={}) for logged in self.calls[:-1]]
        return MidStepState({}, finished, self.progress.batches_done, {}, coordinator)

    @classmethod
    def from_mid_step_state(cls, state: MidStepState) -> UnfinishedStep:
        data = state.coordinator
        assert data is not None
        calls = [LoggedCall(_call_from_data(call)) for call in data["calls"]]
        for logged, finished in zip(calls[:-1], state.calls, strict=True):
            logged.result = finished.result
        return cls(calls, _progress_from_data(data["progress"]), StepCounts(**data["counts"]))


def _call_to_data(call: SharedCall) -> dict[str, Any]:
    if isinstance(call, SchedulerStep):
        return {"kind": "scheduler step", "scheduler": call.scheduler}
    data = {"records": call.records, "batch_size": call.batch_size, "data": call.data}
    if isinstance(call, EvaluateCall):
        return {"kind": "evaluate", **data}
    options = {"count": call.count, "shuffle": call.shuffle, "drop_last": call.drop_last}
    return {"kind": "batches", **data, **options}


def _call_from_data(data: dict[str, Any]) -> SharedCall:
    if data["kind"] == "scheduler step":
        return SchedulerStep(data["scheduler"], (), {})
    if data["kind"] == "evaluate":
        return EvaluateCall(data["records"], data["batch_size"], data["data"])
    return BatchesCall(
        records=data["records"],
        batch_size=data["batch_size"],
        count=data["count"],
        shuffle=data["shuffle"],
        data=data["data"],
        drop_last=data.get("drop_last", False),
    )


def _progress_to_data(progress: TrainingProgress) -> dict[str, Any]:
    return {
        "key": progress.key,
        "edges": progress.order.edges,
        "seed": progress.order.seed,
        "batch_size": progress.batch_size,
        "batches": progress.later_batches,
        "cursor": progress.cursor,
        "epoch": progress.epoch,
        "left": [(positions.start, positions.stop) for positions in progress.unfinished],
        "next_index": progress.next_index,
        "early": sorted(progress.done_early),
        "drop_last": progress.drop_last,
    }


def _progress_from_data(data: dict[str, Any]) -> TrainingProgress:
    return TrainingProgress(
        key=data["key"],
        order=Order(tuple(data["edges"]), data["seed"]),
        batch_size=data["batch_size"],
        later_batches=data["batches"],
        cursor=Cursor(*data["cursor"]),
        epoch=data["epoch"],
        unfinished=[range(start, stop) for start, stop in data["left"]],
        next_index=data["next_index"],
        done_early=set(data["early"]),
        drop_last=data.get("drop_last", False),
    )
