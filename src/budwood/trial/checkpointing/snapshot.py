"""A trial's state at one moment, whether it comes from a checkpoint or from another process."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from budwood.trial.checkpointing import mid_step_format_1
from budwood.trial.checkpointing.mid_step import MidStepState
from budwood.trial.inherit.optimizer_settings import SettingsNotes
from budwood.trial.state import rng
from budwood.trial.state.objects import ObjectNotes, Objects


class Notes(ObjectNotes, SettingsNotes, total=False):
    """What Budwood itself needs to go on, as JSON data. The keys are the format on disk."""

    streams: dict[str, Any]
    """The RNG state of Python, numpy and torch."""
    ledger: dict[str, Any]
    """The data position."""
    loop_start: int
    """The steps that came before the loop over `bw.steps`."""
    private: list[str]
    """The names of the values that no other trial may take."""
    config: dict[str, Any]
    """The scalars of the configuration, from which a copy tells what was mutated."""
    built: dict[str, Any]
    """The scalars inside the objects, before any restore."""
    mid_step: dict[str, Any]
    midway: str
    """The mid-step state of checkpoint format 1."""
    monitors: dict[str, Any]
    """The coordinator's unfinished evaluations. These hold arrays, and are stored as a value."""


@dataclass
class Snapshot:
    """The values of the user's objects, with the notes that are needed to restore them."""

    values: dict[str, Any]
    notes: Notes

    @classmethod
    def capture(cls, objects: Objects | None) -> Snapshot:
        """The values may share memory with the objects, so use them before training goes on."""
        notes = Notes(streams=rng.capture())
        if not objects:
            return cls({}, notes)
        values, object_notes = objects.capture()
        return cls(values, Notes(**notes, **object_notes))

    def restore_objects(self, objects: Objects, trial_folder: Path, skip: set[str]) -> None:
        objects.restore(self.values, self.notes, trial_folder, skip)

    def restore_rng(self) -> None:
        rng.restore(self.notes["streams"])


def mid_step_of(notes: Notes) -> MidStepState | None:
    """The state of the step that was under way, or None if the notes are from a step's end."""
    if "mid_step" in notes:
        return MidStepState.from_json_data(notes["mid_step"])
    if "midway" in notes:
        return mid_step_format_1.read_mid_step(notes["midway"])
    return None
