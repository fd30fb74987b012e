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
    """A callback that writes each trial's metrics and configuration to `path`/trial-ID.

    By default the path is `tensorboard` in the run folder.
    """

    def __init__(self, path: AnyPath | None = None) -> None:
        super().__init__()
        self._folder = None if path is None else Path(path).expanduser().absolute()
        if self._folder and self._folder.is_file():
            raise ValueError(f"TensorBoard needs a folder, but {self._folder} is a file")
        self._name = f"events.out.tfevents.{int(time.time())}.budwood.{os.getpid()}"

    def _append(self, trial: Trial, event: Any) -> None:
        """No file stays open, as a run may have thousands of paused trials."""
        folder = (self._folder or trial._layout.root / "tensorboard") / f"trial-{trial.id}"
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / self._name, "ab") as file:
            head = (
                [] if file.tell() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
            )
            for each in (*head, event):
                RecordWriter(file).write(each.SerializeToString())

    def _write(self, trial: Trial, numbers: dict[str, float], step: int, time: float) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._append(trial, Event(wall_time=time, step=step, summary=Summary(value=values)))

    def _note(self, trial: Trial, config: dict[str, Any]) -> None:
        if trial.status != "running":  # By now it has all that it asks of bw.suggest.
            plain = {k: v if isinstance(v, int | float) else str(v) for k, v in config.items()}
            summary = hparams_pb(plain, trial_id=f"trial-{trial.id}")
            self._append(trial, Event(wall_time=time.time(), summary=summary))
