"""The causes for which an attempt ends before its function has returned."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

from budwood.errors import TrialEnded
from budwood.protocol.events import Outcome


class Fault(NamedTuple):
    """A cause to end the attempt that is no exception of the user's function."""

    outcome: Outcome
    reason: str


class ExitState:
    """Remembers why the attempt must end, as the function may swallow the `TrialEnded`.

    The `note_` methods only remember a cause, so a signal handler or a thread may call them.
    """

    def __init__(self) -> None:
        self.was_told_to_end = False
        self.got_sigterm = False
        """The worker must exit, once the trial has saved at its next step or batch."""
        self.stop_reason: str | None = None
        """The reason that the function gave to `bw.stop`."""
        self.fault: Fault | None = None
        self._delayed_error: BaseException | None = None

    def require_running(self) -> None:
        if self.was_told_to_end or self.stop_reason is not None or self.fault:
            raise TrialEnded
        if self._delayed_error is not None:
            raise self._delayed_error

    def note_order_to_end(self) -> None:
        self.was_told_to_end = True

    def note_sigterm(self) -> None:
        self.got_sigterm = True

    def note_fault(self, outcome: Outcome, reason: str) -> None:
        self.fault = Fault(outcome, reason)

    def note_error(self, error: BaseException) -> None:
        """Keep an error that cannot be raised now, and raise it at the function's next call."""
        self._delayed_error = error

    def obey(self) -> NoReturn:
        """End the attempt, because the driver says so."""
        self.note_order_to_end()
        raise TrialEnded

    def give_up(self, reason: str) -> NoReturn:
        self.stop_reason = reason
        raise TrialEnded

    def fail(self, outcome: Outcome, reason: str) -> NoReturn:
        self.note_fault(outcome, reason)
        raise TrialEnded from None

    def leave_after_sigterm(self) -> NoReturn:
        self.fail("lost", "its worker was told to exit (SIGTERM)")
