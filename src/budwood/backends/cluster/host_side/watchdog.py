"""Noticing on a host that the network has cut it off from the driver."""

from __future__ import annotations

import math
import socket
import threading
import time

from budwood.backends.cluster.timing import Timing

_CLOSED_PORT = 9
"""The port of the discard service, which hardly any machine runs."""


class CutOff(Exception):
    """The host has lost the driver, which has given the host up by now or will do so."""


def machine_answers(address: str, seconds: float) -> bool:
    """Whether the machine's kernel answers a call. A refusal is an answer too."""
    try:
        socket.create_connection((address, _CLOSED_PORT), seconds).close()
    except ConnectionRefusedError:
        return True
    except OSError:
        return False
    return True


class DriverWatchdog:
    """Tells a driver that is out of reach from a driver that is only held up.

    Both are silent. But the machine of a driver that is held up, as by Ctrl-Z or a slow callback,
    still answers, and the host then waits for as long as it takes.
    """

    def __init__(self, address: str, timing: Timing) -> None:
        self._address = address
        self._timing = timing
        self._heard = time.monotonic()
        self._machine_answered = -math.inf
        self._had_an_outage = False
        self._probe: threading.Thread | None = None

    def hear(self) -> None:
        """Notes that something has come from the driver."""
        self._heard = time.monotonic()
        self._had_an_outage = False

    def check(self, stalled: float) -> None:
        """Raises CutOff when it is time to end. This process was held up for `stalled` seconds."""
        now = time.monotonic()
        self._heard = min(self._heard + stalled, now)
        silence = now - self._heard
        if silence > self._timing.probe and not (self._probe and self._probe.is_alive()):
            self._probe = threading.Thread(target=self._call, name="budwood-probe", daemon=True)
            self._probe.start()
        if now > max(self._heard, self._machine_answered) + self._timing.outage:
            self._had_an_outage = True
        # A firewall may drop every probe, so the whole silence must pass as well.
        if self._had_an_outage and silence > self._timing.silence:
            raise CutOff

    def _call(self) -> None:
        if machine_answers(self._address, self._timing.probe):
            self._machine_answered = time.monotonic()
        time.sleep(self._timing.heartbeat)
