"""What a virtual process asks of the simulator. The process stands still until it is resumed."""

import sys
from typing import NamedTuple

from greenlet import GreenletExit, getcurrent

from budwood.protocol.events import Event


class Send(NamedTuple):
    """Deliver an event to the driver."""

    event: Event
    awaits_reply: bool
    """If this is true, the process is to be resumed with the driver's reply."""


class Work(NamedTuple):
    """Let time pass. A process that hangs works for infinite seconds."""

    seconds: float


class WaitForPeers(NamedTuple):
    """Resume the process with True once a peer has acted, or with False after the timeout."""

    timeout: float


class Suspender:
    """Lets ordinary, blocking code in a greenlet hand a request to the simulator."""

    def __init__(self):
        self.is_killed = False

    def require_alive(self):
        """A killed process still unwinds its stack, and must have no effects while it does."""
        if self.is_killed:
            raise GreenletExit

    def request(self, request):
        """Returns the value that the simulator resumes the process with."""
        self.require_alive()
        # A real process is traced on its own, but greenlets share their thread's trace function.
        # They also share its ban on tracing during a call of that function, which is lifted here.
        own_trace = sys.gettrace()
        sys.settrace(None)
        try:
            return sys.call_tracing(getcurrent().parent.switch, (request,))
        finally:
            sys.settrace(own_trace)
