"""Copying a run to TensorBoard."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from budwood.errors import needs
from budwood.files import AnyPath
from budwood.integrations._tracker import Tracker
from budwood.results.trial import Trial

with needs("tensorboard", "budwood.integrations.tensorboard"):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

__all__ = ["TensorBoard"]


class TensorBoard(Tracker):
    """A callback that writes each trial's metrics and configuration for TensorBoard.

    Args:
        path: The folder in which each trial gets a subfolder `trial-ID`. By default, it is
            `tensorboard` in the run folder.
    """

    def __init__(self, path: AnyPath | None = None) -> None:
        super().__init__()
        self._folder = None if path is None else Path(path).expanduser().absolute()
        if self._folder and self._folder.is_file():
            raise ValueError(f"TensorBoard needs a folder, but {self._folder} is a file")
        self._file_name = f"events.out.tfevents.{int(time.time())}.budwood.{os.getpid()}"

    def _write_metrics(
        self, trial: Trial, metrics: dict[str, float], step: int, timestamp: float
    ) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._append(trial, Event(wall_time=timestamp, step=step, summary=Summary(value=values)))

    def _write_status(self, trial: Trial, config: dict[str, Any]) -> None:
        if trial.status == "running":
            return  # `bw.suggest` may still add to the configuration.
        hyperparameters = {
            name: value if isinstance(value, int | float) else str(value)
            for name, value in config.items()
        }
        summary = hparams_pb(hyperparameters, trial_id=f"trial-{trial.id}")
        self._append(trial, Event(wall_time=time.time(), summary=summary))

    def _append(self, trial: Trial, event: Any) -> None:
        """Add an event to the trial's file. No file stays open, as trials may be thousands."""
        parent = self._folder or trial._layout.root / "tensorboard"
        folder = parent / f"trial-{trial.id}"
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / self._file_name, "ab") as file:
            writer = RecordWriter(file)
            if file.tell() == 0:
                header = Event(wall_time=time.time(), file_version="brain.Event:2")
                writer.write(header.SerializeToString())
            writer.write(event.SerializeToString())
