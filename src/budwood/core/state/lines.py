"""The lines in which trials wait for their turn, and the numbers of their slots."""

from __future__ import annotations

from collections.abc import Iterable

from budwood.core.sorted_index import SortedIndex
from budwood.core.trials.trial_state import TrialState


class Lines:
    """A trial that has not finished is in exactly one of `paused`, `queue` and `allocated`."""

    def __init__(self) -> None:
        self.paused: dict[int, TrialState] = {}
        """The trials that only a scheduler can resume."""
        self.queue: dict[int, TrialState] = {}
        """The trials that are due to run and wait for a slot, in turn."""
        self.allocated: dict[int, TrialState] = {}
        """The trials that hold a slot, in turn."""
        self._last_turn = 0
        self._slots_ever_used = 0
        """All the slots from this number on are free."""
        self._vacated_slots = SortedIndex()
        """The free slots below that number. A slot's number is both its id and its key."""

    def load(self, trials: Iterable[TrialState]) -> None:
        """No trial holds resources under a new driver. Those that had a slot go first."""
        due = [trial for trial in trials if trial.turn is not None]
        for trial in sorted(due, key=lambda trial: (not trial.has_slot, trial.turn)):
            self.queue[trial.id] = trial
            self._last_turn = max(self._last_turn, trial.turn or 0)

    def note_status(self, trial: TrialState) -> None:
        self.paused.pop(trial.id, None)
        if trial.status == "paused" and trial.turn is None:
            self.paused[trial.id] = trial

    def put_last(self, trial: TrialState, line: dict[int, TrialState]) -> None:
        """Move the trial to the end of `queue` or of `allocated`."""
        self._leave(trial)
        trial.set_turn(self._last_turn, has_slot=line is self.allocated)
        line[trial.id] = trial
        if line is self.allocated:
            self._take_slot(trial.slot)

    def take_out(self, trial: TrialState) -> None:
        """Note that the trial is not due to run any more."""
        self._leave(trial)
        trial.set_turn(None, has_slot=False)

    def _leave(self, trial: TrialState) -> None:
        self.paused.pop(trial.id, None)
        self.queue.pop(trial.id, None)
        if self.allocated.pop(trial.id, None) is not None:
            self._vacated_slots.set(trial.slot, trial.slot)
        self._last_turn += 1

    def put_in_recorded_line(self, trial: TrialState) -> None:
        """Put the trial where its record has it.

        Only a `bw.Tuner`'s trials outlive a process, and the numbers of their slots mean nothing.
        """
        line = self.allocated if trial.has_slot else self.queue
        for other_line in (self.queue, self.allocated):
            if other_line is not line or trial.turn is None:
                other_line.pop(trial.id, None)
        if trial.turn is not None:
            line[trial.id] = trial
            self._last_turn = max(self._last_turn, trial.turn)

    def _take_slot(self, slot: int) -> None:
        for skipped in range(self._slots_ever_used, slot):
            self._vacated_slots.set(skipped, skipped)
        self._slots_ever_used = max(self._slots_ever_used, slot + 1)
        self._vacated_slots.set(slot, None)

    def free_slot(self, preferred: int = 0, skip: int = 0) -> int:
        """Returns `preferred` if it is free, or else the lowest free slot after `skip` others."""
        vacated = self._vacated_slots
        is_free = preferred in vacated.keys or preferred >= self._slots_ever_used
        if is_free and not skip:
            return preferred
        if skip >= len(vacated):
            return self._slots_ever_used + skip - len(vacated)
        _, slot = vacated[skip]
        return slot
