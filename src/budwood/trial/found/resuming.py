"""Restoring found state, and checking that the restore has left no gap."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from budwood.errors import StorageError
from budwood.trial.found.baseline import Baseline
from budwood.trial.found.ignored import IgnoredNames
from budwood.trial.found.notes import VERSION, FoundNotes, Source
from budwood.trial.found.notices import Notices
from budwood.trial.found.patch import Patch, undo_changes
from budwood.trial.found.rebuilt import BuiltData
from budwood.trial.found.unpickler import MissingObject

RestoreNamed = Callable[[set[str]], None]
"""Restores the named objects in their own way, except for those of the given names."""


class Saved(NamedTuple):
    """What a checkpoint or a peer gives to a restore."""

    notes: FoundNotes
    stored: Mapping[str, Any] | None
    named_values: Mapping[str, Any]


class Resumer:
    """Restores one attempt. It does so twice for a start in mid-step, or under a progress bar."""

    def __init__(self, baseline: Baseline, ignored: IgnoredNames, notices: Notices) -> None:
        self._baseline = baseline
        self._ignored = ignored
        self._notices = notices
        self._has_restored = False
        self._has_checked_data = False

    def restore(
        self, saved: Saved, restore_named: RestoreNamed, source: Source, data: BuiltData | None
    ) -> None:
        """`data` is None while the loop has not begun, so that the baseline has no frames yet."""
        notes = saved.notes
        rebound = set(notes["rebound"])
        if notes["version"] > VERSION:
            raise StorageError("a later Budwood saved this trial's state: upgrade Budwood")
        if self._has_restored:
            undo_changes(self._baseline.graph)
        self._has_restored = True
        if data is None:
            # An error comes again as the loop begins, unless the found state mends its cause.
            with suppress(ValueError):
                restore_named(rebound)
            return

        try:
            patch = self._read(saved, source)
        except MissingObject as missing:
            self._notices.only_named_restored(str(missing), source)
            restore_named(set())
            return
        if patch is None:
            restore_named(set())
        else:
            patch.apply(lambda: restore_named(rebound))
            self._tell_of_gaps(patch, source)
        if handles := hook_handles():
            handles.next_id = max(handles.next_id, notes["next_hook"])
        self._check_ranks(notes, source)
        if source.rebuilds_the_same_data and not self._has_checked_data:
            self._has_checked_data = True
            for label in data.built_differently(notes["data"], patch.changed if patch else ()):
                if not self._ignored.covers(label):
                    self._notices.built_differently(label)

    def _read(self, saved: Saved, source: Source) -> Patch | None:
        if saved.stored is None:
            return None
        return Patch(
            self._baseline,
            saved.stored,
            saved.named_values,
            saved.notes["rebound"],
            source,
            self._notices.inexact,
        )

    def _check_ranks(self, notes: FoundNotes, source: Source) -> None:
        if source.is_from_a_peer and notes["unsaved"]:
            self._notices.joined_without(notes["unsaved"])
        is_seeded_unlike = notes["seed"] != self._baseline.seed and not source.has_unseeded_stream
        if source.is_own and source.is_from_another_rank and is_seeded_unlike:
            self._notices.differs_by_rank("the global random number generator")

    def _tell_of_gaps(self, patch: Patch, source: Source) -> None:
        # A mutation may well leave an object out, as when it chooses another optimizer.
        if gone := patch.lacking | (set() if source.mutations else patch.missing):
            self._notices.not_restored(gone, source)
        for name in sorted(patch.kept_as_built):
            if source.is_own:
                self._notices.differs_by_rank(name)
            else:
                self._notices.not_inherited(name)
        if source.mutations:
            self._tell_of_stale_settings(patch.variables, source)

    def _tell_of_stale_settings(self, restored: dict[str, Any], source: Source) -> None:
        """Warn of a variable that the donor's loop has computed from a setting, and still needs."""
        for frame, (_, needed) in self._baseline.liveness_at_the_loop().items():
            computed = frame.bytecode.computed_from(source.mutations.words, frame.first_position)
            for name in sorted(computed & needed & restored.keys()):
                value = restored[name]
                is_an_optimizer = "param_groups" in getattr(value, "__dict__", ())
                if not (is_an_optimizer or source.mutations.is_a_new_value(value)):
                    self._notices.keeps_the_donors_setting(name)


def hook_handles() -> Any:
    """Returns the class that numbers torch's hooks. A restored hook's number must not recur."""
    return getattr(sys.modules.get("torch.utils.hooks"), "RemovableHandle", None)
