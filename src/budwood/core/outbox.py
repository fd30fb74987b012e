"""Collecting the commands that the core gives while it handles an event."""

from __future__ import annotations

from budwood.protocol.commands import Announce, Command, WriteDecision, WriteTrial
from budwood.protocol.records import TrialRecord


class Outbox:
    """The commands that the driver has not yet been given, and the trials that have changed."""

    def __init__(self) -> None:
        self._commands: list[Command] = []
        self.changed_trials: dict[int, TrialRecord] = {}
        """Each of these is written once, however often it has changed. `TrialState` adds itself."""

    def emit(self, command: Command) -> None:
        self._commands.append(command)

    def log_decision(self, trial: TrialRecord | None, action: str, reason: str) -> None:
        """Record what was decided about a trial, or with None about the whole run."""
        if trial is None:
            self.emit(WriteDecision(None, None, action, reason))
        else:
            self.emit(WriteDecision(trial.id, trial.step, action, reason))

    def warn(self, trial: TrialRecord, text: str) -> None:
        self.emit(Announce("warning", trial, text=text))

    def drain(self) -> list[Command]:
        """Returns all that was collected, and empties the outbox."""
        commands = self._commands
        self._commands = []
        while self.changed_trials:
            _, trial = self.changed_trials.popitem()
            commands.append(WriteTrial(trial))
        return commands
