"""What a Lightning module has logged. Lightning's own checkpoint holds none of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_ARGUMENTS_OF_LOG = (
    "fx",
    "name",
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "reduce_fx",
    "enable_graph",
    "add_dataloader_idx",
    "metric_attribute",
)
_TOTALS = ("value", "cumulated_batch_size", "_forward_cache")


class LoggedMetrics:
    """Knows which metrics are new, and saves the latest values and the epoch's running totals."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._connector = trainer._logger_connector
        self._results = trainer.fit_loop.epoch_loop._results
        self._reported: dict[str, Any] = {}

    def take_new(self) -> dict[str, Any]:
        """Returns the metrics that were logged since the last call."""
        logged = dict(self._trainer.callback_metrics)
        new = {name: value for name, value in logged.items() if self._is_new(name, value)}
        self._reported = logged
        return new

    def capture(self) -> dict[str, Any]:
        latest = dict(self._connector._callback_metrics)
        return {
            "latest": latest,
            "reported": [name for name, value in latest.items() if not self._is_new(name, value)],
            "totals": [_capture(each) for each in self._results.values() if not each.has_reset],
            "is_first_batch": self._connector._first_loop_iter,
        }

    def restore_latest(self, saved: Mapping[str, Any]) -> None:
        """A scheduler or a callback may watch a metric that was logged some epochs ago."""
        self._connector._callback_metrics.update(saved["latest"])
        self._reported = {name: saved["latest"][name] for name in saved["reported"]}

    def restore_totals(self, saved: Mapping[str, Any]) -> None:
        module = self._trainer.lightning_module
        for metric in saved["totals"]:
            arguments = metric["arguments"]
            totals = metric["totals"]
            value = totals["value"] if totals else module.get_submodule(metric["attribute"])
            reduce = self._trainer.strategy.reduce
            self._results.log(value=value, batch_size=1, sync_dist_fn=reduce, **arguments)
            vars(self._results[f"{arguments['fx']}.{arguments['name']}"]).update(totals)
        # At what it takes for an epoch's first batch, Lightning would reset the totals.
        self._connector._first_loop_iter = saved["is_first_batch"]

    def _is_new(self, name: str, value: Any) -> bool:
        # Until the next validation, Lightning holds the very objects that the last one logged.
        return value is not self._reported.get(name)


def _capture(result: Any) -> dict[str, Any]:
    """A metric of torchmetrics has no totals here, as it keeps them in its own attributes."""
    meta = result.meta
    arguments = {name: getattr(meta, name) for name in _ARGUMENTS_OF_LOG}
    arguments["sync_dist"] = meta.sync.should
    arguments["rank_zero_only"] = meta.sync.rank_zero_only
    totals = {}
    if result.is_tensor:
        totals = {name: getattr(result, name) for name in _TOTALS if hasattr(result, name)}
    return {"arguments": arguments, "totals": totals, "attribute": meta.metric_attribute}
