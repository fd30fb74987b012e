"""One Tuner among the others in a run folder: who else is alive, and whose turn it is.

Each Tuner holds a lock of its own for as long as it is open. The system frees that lock when the
process dies, so a death is known on every host, with no process id, clock or heartbeat.
"""

from __future__ import annotations

import os
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum

from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.store import lock
from budwood.system import disk, file_systems

_SHORTEST_PAUSE = 0.001
_LONGEST_PAUSE = 0.2
"""The pauses between two tries for a turn grow up to so many seconds, to spare a file server."""
_SECONDS_BEFORE_WARNING = 120


class _Access(StrEnum):
    """How a Tuner uses the record. This is a part of its lock's name, for the others to see."""

    LOG = "log"
    """It uses a write-ahead log, which needs memory that all the writers share."""
    JOURNAL = "journal"
    """It uses a rollback journal, which works across hosts."""
    ONE_HOST = "one-host"
    """It uses a rollback journal, on a file system whose locks do not reach other hosts."""


def _access_of(name: str) -> str:
    return name.rpartition(".")[0].rpartition(".")[2]


def _host_of(name: str) -> str:
    return name.rsplit(".", 4)[0]


class Presence:
    """A Tuner's locks in a run folder.

    Attributes:
        name: The name of the Tuner's own lock, by which the record knows whose a trial is.
        has_company: Another Tuner had the folder open when this Tuner came.
    """

    def __init__(self, layout: Layout, warn: Callable[[str], None]) -> None:
        """Keep drivers out of the folder. The next step is `enter`, during a turn."""
        self._layout = layout
        self._warn = warn
        self._is_local = file_systems.is_local(layout.root)
        self._turn_file = f"{layout.tuners}/turn.lock"
        self._own_file: str | None = None
        self.name = ""
        self.host = socket.gethostname()
        self.has_company = False
        with ExitStack() as stack:
            stack.callback(lock.acquire_shared(layout).close)
            layout.tuners.mkdir(exist_ok=True)
            self._locks = stack.pop_all()

    def enter(self) -> None:
        """Take a lock of one's own, and raise if it is unsafe to work beside the other Tuners."""
        obstacle = file_systems.why_hosts_cannot_share(self._layout.root)
        access = self._choose_access(obstacle)
        self.name = f"{self.host}.{os.getpid()}.{os.urandom(4).hex()}.{access}.tuner"
        self._own_file = f"{self._layout.tuners}/{self.name}"
        self._locks.callback(lock.acquire_own(self._layout, self.name).close)
        # The others are listed only now. So of two Tuners that come at once, at least one sees the
        # other, even where turns do not keep hosts apart.
        others = [name for name in lock.tuner_names(self._layout) if name != self.name]
        for other in others:
            self._require_safe_beside(other, obstacle)
        self.has_company = any(self.is_alive(other) for other in others)

    def _choose_access(self, obstacle: str | None) -> _Access:
        if obstacle is not None:
            return _Access.ONE_HOST
        if not self._is_local:
            return _Access.JOURNAL
        # This host may be the file server of the others.
        for other in lock.tuner_names(self._layout):
            if _access_of(other) == _Access.JOURNAL and self.is_alive(other):
                return _Access.JOURNAL
        return _Access.LOG

    def _require_safe_beside(self, other: str, obstacle: str | None) -> None:
        root = self._layout.root
        host = _host_of(other)
        has_unseen_locks = obstacle is not None or _access_of(other) == _Access.ONE_HOST
        if has_unseen_locks and host != self.host:
            raise StorageError(
                f"a bw.Tuner on {host} may have the run at {root} open, and the file system "
                f"({obstacle or f'as {host} has mounted it'}) does not keep hosts from writing at "
                "once. Run all the processes on one host, or choose a path on a file system with "
                f"shared locks. If that Tuner has died, remove {self._layout.tuners / other}"
            )
        if _access_of(other) == _Access.LOG and not self.uses_log and self.is_alive(other):
            raise StorageError(
                f"a bw.Tuner on {host} has the run at {root} open as a local folder, in a way that "
                "is unsafe over a network. Close that Tuner and start this one first, or run no "
                "Tuner on the file server itself"
            )

    @property
    def uses_log(self) -> bool:
        return _access_of(self.name) == _Access.LOG

    @property
    def was_taken_for_dead(self) -> bool:
        """Whoever finds a lock free removes its file. A network fault can free a held lock."""
        return self._own_file is not None and not os.path.exists(self._own_file)

    def is_alive(self, name: str) -> bool:
        """Tell whether a Tuner still has the folder open. Call this only during a turn."""
        if name == self.name:
            return True
        path = self._layout.tuners / name
        try:
            if lock.is_locked(path):
                return True
        except sqlite3.OperationalError:
            return True  # An I/O error is no sign of a death.
        with suppress(OSError):
            path.unlink()
        return False

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until no other Tuner is at the record, and keep them all away within the block."""
        descriptor = os.open(self._turn_file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._wait_for_lock(descriptor)
            try:
                if not self._is_local:
                    self._see_current_journal()
                yield
            finally:
                disk.unlock_before_closing(descriptor)
        finally:
            os.close(descriptor)

    def _wait_for_lock(self, descriptor: int) -> None:
        """This polls, as a blocked client of NFS may hear only after 30 s that a lock is free."""
        waited = 0.0
        has_warned = False
        while not disk.try_to_lock(descriptor):
            pause = min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE)
            time.sleep(pause)
            waited += pause
            if waited > _SECONDS_BEFORE_WARNING and not has_warned:
                has_warned = True
                self._warn(
                    f"still waiting for the run at {self._layout.root}, which other processes keep "
                    "busy. One of them may have been suspended inside a call of its bw.Tuner"
                )

    def _see_current_journal(self) -> None:
        """Make a network file system drop what it has cached about the record's journal.

        SQLite tells from the journal's presence and size whether a writer has died in mid-commit.
        NFS may answer both from a cache that is a minute old, unless the file has just been opened.
        """
        for path in (self._layout.root, f"{self._layout.record}-journal"):
            with suppress(FileNotFoundError, PermissionError):  # Windows cannot open a folder.
                os.close(os.open(path, os.O_RDONLY))

    def leave(self) -> None:
        """Give up the locks. The other Tuners hand out the trials that this Tuner still owns."""
        self._locks.close()  # This comes first, as Windows cannot remove an open file.
        if self._own_file is not None:
            with suppress(OSError):
                os.unlink(self._own_file)

    def leave_to_parent(self) -> None:
        """Forget the locks in a forked child. They remain those of the parent."""
        self._locks.close()
