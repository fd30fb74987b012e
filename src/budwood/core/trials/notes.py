"""Keeping a trial's notes in step with its history.

An attempt that starts from a checkpoint makes the later notes again, so the trial gives those up.
If the trial keeps its history until the attempt has made progress, it keeps its notes too, and the
attempt's own notes wait.
"""

from __future__ import annotations

from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.events import CallbackNoted, FunctionNoted


def begin_notes(live: LiveAttempt) -> None:
    """Call this when the attempt is launched."""
    trial = live.trial
    if live.must_rewind or trial.step == trial.reopened_at:
        live.waiting_notes = []
    elif live.number > 1:
        trial.roll_back_notes(live.start)


def take_function_notes(live: LiveAttempt, event: FunctionNoted) -> None:
    if live.waiting_notes is None:
        _add(live.trial, event)
    else:
        live.waiting_notes.append(event)


def take_callback_notes(trial: TrialState, live: LiveAttempt | None, event: CallbackNoted) -> None:
    _add(trial, event)
    if live is not None and live.waiting_notes is not None:
        live.waiting_notes.append(event)  # The roll-back that is still to come may drop all notes.


def release_waiting_notes(live: LiveAttempt) -> None:
    """Call this when the attempt has made progress, and before that progress is recorded."""
    if live.waiting_notes is None:
        return
    live.trial.roll_back_notes(live.start)
    for event in live.waiting_notes:
        _add(live.trial, event)
    live.waiting_notes = None


def _add(trial: TrialState, event: FunctionNoted | CallbackNoted) -> None:
    if isinstance(event, CallbackNoted):
        # No continued attempt makes these notes again, so they count as older than any checkpoint.
        trial.add_notes(event.notes)
        return
    notes = event.notes
    if event.is_repeated:
        known = trial.current_notes
        notes = {name: text for name, text in notes.items() if name not in known}
    # In a group, a later checkpoint from another process may have overtaken the event.
    earlier = (each.position for each in trial.checkpoints if each.step <= event.steps_done)
    trial.add_notes(notes, after=max(earlier, default=None))
