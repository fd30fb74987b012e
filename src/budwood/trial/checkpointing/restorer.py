"""Taking up a checkpoint: the trial's own, or another's, as state or as mere weights."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from budwood.checkpoints.checkpoint import Targets, read_state
from budwood.layout import Layout
from budwood.protocol.commands import Launch
from budwood.protocol.records import CheckpointRecord
from budwood.trial.inherit import weights
from budwood.trial.inherit.mutations import Mutations, as_built, scalars
from budwood.trial.inherit.optimizer_settings import OptimizerSettings
from budwood.trial.state import rng
from budwood.trial.state.objects import Objects

Tell = Callable[[tuple[str, ...], str | None], None]
"""Takes the names of the weights that were taken, and a warning."""


class Restorer:
    def __init__(
        self, layout: Layout, launch: Launch, config: Mapping[str, Any], tell: Tell
    ) -> None:
        self._layout, self._launch, self._config, self._tell = layout, launch, config, tell
        heritage = launch.heritage
        is_warm = heritage is not None and heritage.what == "weights"
        self.start = None if is_warm else launch.checkpoint
        """The checkpoint that the trial goes on from."""
        self._donor = launch.checkpoint if is_warm else None
        self._carries_on = launch.own_checkpoint or (heritage is not None and heritage.seed is None)
        self.built: dict[str, Any] = {}
        """The plain values in the objects, before any restore."""
        self._mutations = Mutations({}, {})
        self.notes: dict[str, Any] = {}
        """Those of `start`, once it has been read."""
        self._to_check = False
        self.took_weights = False
        self._copies = 0

    def _read(
        self, record: CheckpointRecord, copy_files: bool, targets: Targets | None = None
    ) -> tuple[dict[str, Any], Any]:
        """The trial gets its own copy of files, because retention may remove the checkpoint."""
        self._copies += copy_files
        first = record is self._launch.checkpoint
        values, notes = read_state(
            self._layout.checkpoint(record.id),
            files=self._scratch / str(self._copies) if copy_files else None,
            devices=True,
            private=self._carries_on or not first,
            targets=targets,
        )
        self.notes = notes if record is self.start else self.notes
        if record is self.start and not self._launch.own_checkpoint and "config" in notes:
            self._mutations = Mutations(notes["config"], scalars(self._config))
        return values, notes

    @property
    def _scratch(self) -> Path:
        return (
            self._layout.scratch
            / f"{self._launch.trial}-{self._launch.attempt}-{self._launch.process_number}"
        )

    def _set_streams(self, notes: dict[str, Any] | None) -> None:
        if (heritage := self._launch.heritage) and heritage.seed is not None:
            rng.seed(heritage.seed, gpus=bool(self._launch.gpus))
        elif notes is not None:
            rng.restore(notes["streams"])

    def by_hand(self, record: CheckpointRecord | None, at_start: bool) -> dict[str, Any] | None:
        values, notes = self._read(record, copy_files=True) if record else (None, None)
        if at_start:
            self._set_streams(notes)
            self._to_check = bool(self._mutations)
        return values

    def check(self, saved: Mapping[str, Any]) -> None:
        """The first checkpoint made by hand shows what the restore by hand did."""
        if self._to_check and (warning := self._mutations.brought_back(saved, self._config)):
            self._tell((), warning)
        self._to_check = False

    def into(self, objects: Objects, settings: OptimizerSettings) -> None:
        """Restore `objects` in place."""
        notes, self.built = None, self.built or as_built(objects.shared)
        if self._donor is not None and objects:
            donor = self._read(self._donor, copy_files=False)[0]
            self._took(weights.take(objects.shared, donor))
        elif self.start is not None:
            values, notes = self._read(
                self.start,
                copy_files=False,
                targets=lambda notes: objects.targets(notes, self._left_out(objects, notes)),
            )
            skip = self._left_out(objects, notes)
            is_own = self._launch.own_checkpoint
            with nullcontext() if is_own else settings.kept(notes, bool(self._mutations)):
                own = self._layout.attempt_dir(self._launch.trial, self._launch.is_retraining)
                objects.restore(values, notes, own, skip)
            after = as_built(objects.shared) if self._mutations else self.built
            if warning := self._mutations.overwritten(notes.get("built", {}), self.built, after):
                self._tell((), warning)
        self._set_streams(notes)

    def _left_out(self, objects: Objects, notes: dict[str, Any]) -> set[str]:
        """The names of the objects that this process does not restore."""
        names = set() if self._carries_on else {*objects.private, *notes.get("private", ())}
        if (place := self._launch.place) and place.local_rank:
            names |= objects.paths  # The ranks of one host share their files.
        return names

    def weights(self) -> dict[str, Any] | None:
        if self._donor is None:
            return None
        values = self._read(self._donor, copy_files=True)[0]
        self._took(list(values))
        return values

    def _took(self, names: list[str]) -> None:
        if names:
            self.took_weights = True
            self._tell(tuple(names), None)

    def finish(self) -> None:
        if self._donor is not None and not self.took_weights:
            self._tell(
                (),
                "it was to start warm, but took no weights: none that it gave to bw.steps match "
                "the donor's, and it never called bw.inherited_weights()",
            )

    def cure(self, error: BaseException) -> str | None:
        if cure := self._mutations.cure(error):
            self._tell((), "a mutation has changed a tensor's shape: give its value mutable=False")
        return cure

    def close(self) -> None:
        if self._copies:
            shutil.rmtree(self._scratch, ignore_errors=True)
