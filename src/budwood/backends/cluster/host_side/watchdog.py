"""Noticing on a host that the network has cut the host off from the driver."""

from __future__ import annotations

import math
import socket
import threading
import time

from budwood.backends.cluster.timing import Timing

_CLOSED_PORT = 9
"""The port of the discard service, which hardly any machine runs."""


class DriverUnreachable(Exception):
    """The host has lost the driver. The driver has given the host up, or soon will."""


def machine_answers(address: str, timeout: float) -> bool:
    """Returns whether the machine's kernel answers a connection. A refusal is an answer too."""
    try:
        socket.create_connection((address, _CLOSED_PORT), timeout).close()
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

    def __init__(self, driver_address: str, timing: Timing) -> None:
        self._driver_address = driver_address
        self._timing = timing
        self._last_message_at = time.monotonic()
        self._machine_answered_at = -math.inf
        self._had_long_outage = False
        self._probe_thread: threading.Thread | None = None

    def note_message(self) -> None:
        """Note that something has come from the driver."""
        self._last_message_at = time.monotonic()
        self._had_long_outage = False

    def check(self, stalled_seconds: float) -> None:
        """Raise DriverUnreachable if it is time to give up.

        This process was itself held up for `stalled_seconds`, which do not count as silence.
        """
        now = time.monotonic()
        self._last_message_at = min(self._last_message_at + stalled_seconds, now)
        silence = now - self._last_message_at
        if silence > self._timing.probe:
            self._keep_probing()
        last_sign_of_life = max(self._last_message_at, self._machine_answered_at)
        if now > last_sign_of_life + self._timing.outage:
            self._had_long_outage = True
        # A firewall may drop every probe, so the whole silence must pass as well.
        if self._had_long_outage and silence > self._timing.silence:
            raise DriverUnreachable

    def _keep_probing(self) -> None:
        if self._probe_thread is not None and self._probe_thread.is_alive():
            return
        self._probe_thread = threading.Thread(target=self._probe, name="budwood-probe", daemon=True)
        self._probe_thread.start()

    def _probe(self) -> None:
        if machine_answers(self._driver_address, self._timing.probe):
            self._machine_answered_at = time.monotonic()
        time.sleep(self._timing.heartbeat)  # The next probe starts only once this thread has ended.
