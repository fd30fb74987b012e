"""Reading a checkpoint."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from budwood.checkpoints.decoder import Decoder
from budwood.checkpoints.manifest import STATE, read_manifest
from budwood.checkpoints.writer import ARRAY_NOTE_PREFIX

Targets = Callable[[dict[str, Any]], dict[str, Any]]
"""Takes a checkpoint's notes, and gives the live tensors to read into: see `Decoder.decode`."""


def read_state(
    folder: Path,
    *,
    files: Path | None = None,
    devices: bool = False,
    private: bool = True,
    targets: Targets | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The saved values, and the runtime's own notes. No target is touched if there is damage."""
    read_manifest(folder)
    state = json.loads((folder / STATE).read_text())
    notes = state["runtime"]
    left_out = () if private else notes.get("private", ())
    decoder = Decoder(folder, state, files=files, devices=devices)
    live = targets(notes) if targets else {}
    values = {
        name: decoder.decode(data, live.get(name))
        for name, data in state["values"]
        if name not in left_out
    }
    notes |= {name: values.pop(name) for name in list(values) if name.startswith(ARRAY_NOTE_PREFIX)}
    return values, notes


@dataclass(frozen=True)
class Checkpoint:
    """A trial's state after `step` steps. Give it, or its `path`, to `start_from`."""

    path: Path
    step: int
    version: int = 0
    """The updates that its model has had, counted by `bw.batches`."""

    def load(self) -> dict[str, Any]:
        """The state, by the names given to `bw.steps` or `bw.report`, with tensors on the CPU.

        This may unpickle, so load only checkpoints that you trust.
        """
        return read_state(self.path)[0]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step}, path={str(self.path)!r})"
