"""What a backend needs of any process of an attempt, be it a worker or a server."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from budwood.protocol.events import AttemptEnded
from budwood.trial.exit_state import ExitState


class AttemptResult(NamedTuple):
    """How one process of an attempt ended."""

    event: AttemptEnded
    error: BaseException | None
    """The exception that ended the attempt, if one did."""


class AttemptProcess(Protocol):
    """The work that one `Launch` gives to one operating-system process."""

    @property
    def exit_state(self) -> ExitState: ...

    @property
    def outlives_sigterm(self) -> bool:
        """Whether SIGTERM should let the process go on until the trial's state is saved."""

    def run(self) -> AttemptResult: ...
