"""Sending the notes of one process to the driver."""

from __future__ import annotations

from typing import NamedTuple

from budwood.trial.notes import require_room
from budwood.trial.parts import AttemptParts
from budwood.trial.step_loop import Phase
from budwood.trial.strategy import Strategy


class _UnsentNote(NamedTuple):
    """A note's value as JSON text, with the fields that `FunctionNoted` has for it."""

    text: str
    steps_done: int
    is_repeated: bool


class NoteSender:
    """Sends the notes of rank 0.

    Any other rank keeps its notes. It may take the place of a rank 0 that was lost before it got to
    make them.
    """

    def __init__(self, parts: AttemptParts, strategy: Strategy) -> None:
        self._parts = parts
        self._strategy = strategy
        self._noted: dict[str, str] = {}
        self._unsent: dict[str, _UnsentNote] = {}

    def add(self, notes: dict[str, str]) -> None:
        """Take in notes as `to_notes` returns them."""
        if self._parts.replay.is_replaying:
            return  # The trial has made these notes already, and from the right state.
        require_room(self._noted | notes)
        self._noted |= notes
        for name, text in notes.items():
            self._unsent[name] = _UnsentNote(text, self._parts.loop.steps_done, self._is_repeating)
        self.send_if_leader()

    def send_if_leader(self) -> None:
        if not self._unsent or self._strategy.rank != 0:
            return
        # The notes of one call travel together, so that no reader sees only some of them.
        by_moment: dict[tuple[int, bool], dict[str, str]] = {}
        for name, note in self._unsent.items():
            by_moment.setdefault((note.steps_done, note.is_repeated), {})[name] = note.text
        self._unsent = {}
        for (steps_done, is_repeated), notes in by_moment.items():
            self._parts.driver.report_notes(notes, steps_done, is_repeated)

    @property
    def _is_repeating(self) -> bool:
        """True while the process runs the code above the loop for a trial that is under way."""
        parts = self._parts
        place = parts.launch.place
        is_under_way = parts.launch.own_checkpoint or (place is not None and place.joining)
        has_taken_up_state = parts.checkpointer.is_resumable
        return is_under_way and parts.loop.phase is Phase.BEFORE_LOOP and not has_taken_up_state
