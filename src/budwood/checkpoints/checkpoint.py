"""Reading a checkpoint."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from budwood.checkpoints.decoder import Decoder
from budwood.checkpoints.manifest import SHARDS_PREFIX, STATE, check_parts, read_manifest
from budwood.checkpoints.writer import ARRAY_NOTE_PREFIX

if TYPE_CHECKING:
    from budwood.checkpoints.shards import Allocate

Targets = Callable[[dict[str, Any]], dict[str, Any]]
"""Takes a checkpoint's notes, and returns the live tensors to read into: see `Decoder.decode`."""


class SavedState(NamedTuple):
    """The content of a checkpoint."""

    values: dict[str, Any]
    """The user's state, by name."""
    notes: dict[str, Any]
    """What Budwood itself needs to continue the trial. Users never see the notes."""
    rank_part: dict[str, Any] | None = None
    """The values of the rank that was asked for, if the checkpoint has a part for that rank."""


def read_state(
    folder: Path,
    *,
    files: Path | None = None,
    devices: bool = False,
    private: bool = True,
    targets: Targets | None = None,
    array_notes: bool = True,
    rank: tuple[int, int] = (0, 1),
    allocate: Allocate | None = None,
    maps: bool = False,
) -> SavedState:
    """Check a checkpoint against its checksums, and read it. Damage leaves every target untouched.

    Args:
        folder: The checkpoint's folder.
        files: A folder to copy the stored files to. By default their paths lead into `folder`.
        devices: Put each tensor back on the GPU that it was on, rather than on the CPU.
        private: Also read the values that the user has marked with `bw.private`.
        targets: Gives the live tensors into which large tensors are read.
        array_notes: Also read the notes that hold arrays, which only a continued trial needs.
        rank: A rank and its group's size. The leader's values that its part replaces are not read.
        allocate: Gives the `DTensor` for each sharded tensor. By default these are read whole.
        maps: Map the large tensors that have no target from their files, rather than read them.
    """
    parts = read_manifest(folder, checksums=False).record.parts
    # A file of shards is checked only by the ranks that read from it.
    check_parts(folder, [part for part in parts if not part.name.startswith(SHARDS_PREFIX)])
    state = json.loads((folder / STATE).read_text())
    notes = state["runtime"]
    private_names = set(() if private else notes.get("private", ()))
    decoder = Decoder(folder, state, files=files, devices=devices, maps=maps)
    rank_part = _read_rank_part(decoder, notes, *rank)
    if rank_part is not None:
        rank_part = {name: rank_part[name] for name in rank_part if name not in private_names}
    stored = {
        name: data
        for name, data in state["values"]
        if name not in private_names and (array_notes or not name.startswith(ARRAY_NOTE_PREFIX))
    }
    sharded = None
    if "sharded" in notes:
        from budwood.checkpoints.shards import LoadedTensors, is_needed

        needed = [note for note in notes["sharded"] if is_needed(note, stored, private_names)]
        sharded = LoadedTensors(folder, parts, needed, allocate)

    live_tensors = targets(notes) if targets and rank_part is None else {}
    values = {
        name: decoder.decode(data, live_tensors.get(name))
        for name, data in stored.items()
        if rank_part is None or name not in rank_part
    }
    if sharded is not None:
        values = sharded.put_into(values)
        rank_part = None if rank_part is None else sharded.put_into(rank_part)
    for name in [name for name in values if name.startswith(ARRAY_NOTE_PREFIX)]:
        notes[name] = values.pop(name)
    return SavedState(values, notes, rank_part)


def _read_rank_part(
    decoder: Decoder, notes: dict[str, Any], rank: int, size: int
) -> dict[str, Any] | None:
    """A part is of use only to a group of the size that saved it."""
    stored = notes.get("rank_parts", {}).get(str(rank))
    if stored is None or notes["ranks"]["size"] != size:
        return None
    from budwood.checkpoints import rank_parts

    values: dict[str, Any] = rank_parts.load(stored, decoder.read_bytes)
    return values


@dataclass(frozen=True)
class Checkpoint:
    """A trial's saved state. Pass the checkpoint or its `path` as `start_from` to train from it."""

    path: Path
    """The folder that holds the checkpoint's files."""
    step: int
    """The number of steps that the trial had done when the checkpoint was saved."""
    version: int = 0
    """The number of updates that the model has had, as counted by `bw.batches`."""

    def load(self) -> dict[str, Any]:
        """Return the state as a dict, by the names that were given to `bw.steps` or `bw.report`.

        Tensors are loaded onto the CPU. Loading may unpickle objects, so load only checkpoints that
        you trust.
        """
        return read_state(self.path, array_notes=False).values

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step}, path={str(self.path)!r})"
