"""The signals that only some systems have."""

from __future__ import annotations

import signal
import sys

ALARM: int | None = None if sys.platform == "win32" else signal.SIGALRM
"""The signal of `signal.alarm`. Windows has no alarms."""


def abort_signal() -> int:
    """Returns the signal that ends an attempt. Frameworks take SIGUSR1 for Slurm's warning."""
    if sys.platform == "linux":
        return signal.SIGRTMIN + 3
    return signal.SIGUSR2  # macOS has no real-time signals.


def requests_to_end() -> list[signal.Signals]:
    """Returns the signals by which a user, a terminal or a batch system ends a program."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform == "win32":
        from_terminal = signal.SIGBREAK  # This is Ctrl-Break. Windows has no SIGHUP.
    else:
        from_terminal = signal.SIGHUP
    if signal.getsignal(from_terminal) == signal.SIG_DFL:  # Under nohup it must stay ignored.
        numbers.append(from_terminal)
    return numbers


def existing(*names: str) -> list[int]:
    """Returns the numbers of those of the named signals that this system has."""
    return [int(getattr(signal, name)) for name in names if hasattr(signal, name)]
