"""Keeping track of what the trials on a host write: their logs, and their own folders."""

from __future__ import annotations

import math
import os
import random
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from budwood.backends import logs
from budwood.backends.cluster.folder_transfer import Listing, list_folder, read_entries
from budwood.backends.cluster.messages import FolderEnd, FolderMessage, LogChunk
from budwood.backends.cluster.relay import CHUNK_BYTES
from budwood.layout import Layout


class LogTimer:
    """Says when a host is to send what its running processes have logged."""

    def __init__(self) -> None:
        self.longest_wait = 0.0
        self._share = random.SystemRandom().uniform(0.5, 1)
        """Hosts that have started together must not all send their logs together."""
        self._sent_at = -math.inf

    def is_due(self, now: float) -> bool:
        """Returns whether it is time to send. If so, the next wait begins."""
        if now < self._sent_at + self._share * self.longest_wait:
            return False
        self._sent_at = now
        return True


class TrialFiles:
    """Knows how much of each trial's log and folder the driver has, and reads what is new."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._log_offsets: dict[int, dict[int, int]] = {}
        """The bytes sent of the log of each process that runs here, by trial and process number."""
        self._driver_listings: dict[int, Listing] = {}
        """For each trial, the listing of its folder when the driver's copy last matched it."""

    def is_running(self, trial: int) -> bool:
        """Returns whether any process of the trial is on this host."""
        return trial in self._log_offsets

    def begin(self, trial: int, process_number: int) -> None:
        """Start to follow a process."""
        self._log_offsets.setdefault(trial, {})[process_number] = 0

    def on_folder_fetched(self, trial: int) -> None:
        """Note that the trial's folder has just come from the driver."""
        self._driver_listings[trial] = list_folder(self._layout.trial_dir(trial))
        self._remove_folder_if_unused(trial)  # The launch may have been cancelled meanwhile.

    def read_new_log(self, trial: int, process_number: int) -> Iterator[LogChunk]:
        """Yield what the process has added to its log since the last call."""
        offsets = self._log_offsets[trial]
        with suppress(OSError), open(self._layout.log(trial, process_number), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            was_cut = size < offsets[process_number]
            offset = file.seek(logs.KEPT_BYTES if was_cut else offsets[process_number])
            while offset < size:
                text = file.read(min(CHUNK_BYTES, size - offset))
                if not text:
                    return
                offset += len(text)
                offsets[process_number] = offset
                yield LogChunk(trial, process_number, text)

    def read_new_logs(self) -> Iterator[LogChunk]:
        """Yield what all the processes have added to their logs."""
        for trial, offsets in self._log_offsets.items():
            for process_number in offsets:
                yield from self.read_new_log(trial, process_number)

    def folder_changes(self, trial: int) -> Iterator[FolderMessage] | None:
        """Returns the messages that update the driver's copy of the trial's folder, if any do."""
        folder = self._layout.trial_dir(trial)
        old = self._driver_listings.get(trial, {})
        new = list_folder(folder)
        if new == old:
            return None
        self._driver_listings[trial] = new
        changed = [name for name, version in new.items() if version != old.get(name)]
        removed = tuple(os.fsencode(name) for name in old.keys() - new.keys())
        end = FolderEnd(self._layout.relative(folder), removed)
        return chain(read_entries(folder, changed), [end])

    def end(self, trial: int, process_number: int) -> None:
        """Stop following a process, and remove its files. They must all have been sent."""
        with suppress(FileNotFoundError):
            os.unlink(self._layout.log(trial, process_number))
        del self._log_offsets[trial][process_number]
        if not self._log_offsets[trial]:
            del self._log_offsets[trial]
        self._remove_folder_if_unused(trial)

    def _remove_folder_if_unused(self, trial: int) -> None:
        if not self.is_running(trial):
            self._driver_listings.pop(trial, None)
            shutil.rmtree(self._layout.trial_dir(trial), ignore_errors=True)
