"""Bringing home what the trials of a host write: their logs, and their own folders."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

from budwood.backends.cluster.folder_transfer import Listing, listing, pieces
from budwood.backends.cluster.messages import Logged, Piece, Whole
from budwood.backends.cluster.relay import CHUNK
from budwood.backends.logs import KEPT_BYTES
from budwood.layout import Layout


class TrialFiles:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._sent: dict[int, dict[int, int]] = {}
        """How much of its log is home, for each process that runs here, by trial and member."""
        self._home: dict[int, Listing] = {}

    def has(self, trial: int) -> bool:
        return trial in self._sent

    def begin(self, trial: int, member: int) -> None:
        self._sent.setdefault(trial, {})[member] = 0

    def came_from_home(self, trial: int) -> None:
        self._home[trial] = listing(self._layout.trial_dir(trial))
        self._tidy(trial)  # Its launch may have been called off.

    def log(self, trial: int, member: int) -> Iterator[Logged]:
        """What is new in it."""
        sent = self._sent[trial]
        with suppress(OSError), open(self._layout.log(trial, member), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(sent[member] if sent[member] <= size else KEPT_BYTES)  # It was cut.
            while text := file.read(max(min(CHUNK, size - file.tell()), 0)):
                sent[member] = file.tell()
                yield Logged(trial, member, text)

    def logs(self) -> Iterator[Logged]:
        for trial, members in self._sent.items():
            for member in members:
                yield from self.log(trial, member)

    def changes(self, trial: int) -> Iterator[Piece | Whole] | None:
        """Of its folder, if there are any."""
        folder, old = self._layout.trial_dir(trial), self._home.get(trial, {})
        if (new := listing(folder)) == old:
            return None
        self._home[trial] = new

        def messages() -> Iterator[Piece | Whole]:
            yield from pieces(folder, [name for name in new if new[name] != old.get(name)])
            removed = tuple(map(os.fsencode, old.keys() - new.keys()))
            yield Whole(self._layout.relative(folder), removed)

        return messages()

    def end(self, trial: int, member: int) -> None:
        """All of it is home."""
        with suppress(FileNotFoundError):
            os.unlink(self._layout.log(trial, member))
        del self._sent[trial][member]
        if not self._sent[trial]:
            del self._sent[trial]
            self._tidy(trial)

    def _tidy(self, trial: int) -> None:
        if not self.has(trial):
            self._home.pop(trial, None)
            shutil.rmtree(self._layout.trial_dir(trial), ignore_errors=True)
