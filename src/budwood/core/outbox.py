"""Collecting the commands that the core gives while it handles an event."""

from __future__ import annotations

from budwood.core.changes import TrialChanges
from budwood.protocol.commands import Announce, Command, WriteDecision, WriteTrial
from budwood.protocol.records import TrialRecord


class Outbox:
    """The commands that the driver has not yet been given, and the trials that have changed."""

    def __init__(self) -> None:
        self._commands: list[Command] = []
        self.changes = TrialChanges()
        """Each changed trial is written once, however often it has changed."""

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
        commands += map(WriteTrial, self.changes.take_unwritten())
        return commands
