"""The checkpoint that a trial's current step may become."""

from __future__ import annotations

import errno
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from budwood.checkpoints.writer import BULKY, CheckpointWriter
from budwood.core.commands import Launch
from budwood.core.events import Outcome
from budwood.core.model import CheckpointRecord, Position
from budwood.layout import Layout
from budwood.trial import streams
from budwood.trial.job import TrialEnded
from budwood.trial.mutations import scalars
from budwood.trial.objects import Objects, unwrap
from budwood.trial.restorer import Restorer
from budwood.trial.settings import Settings

Offer = Mapping[str, Any] | Callable[[], Mapping[str, Any]]
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EFBIG)
_WORTH_DEFERRING = 8 << 20
"""Bytes. Less is written in a few milliseconds, and is then safe at once."""


class Saver:
    def __init__(
        self,
        layout: Layout,
        launch: Launch,
        host: str,
        config: Mapping[str, Any],
        restorer: Restorer,
    ) -> None:
        self._layout, self._launch, self._host = layout, launch, host
        self._config, self._restorer = config, restorer
        self.newest = restorer.start
        self.fault: tuple[Outcome, str] | None = None
        """The outcome and the reason, if the attempt must end through no fault of its own."""
        self._objects: Objects | None = None
        self._settings: Settings | None = None
        self._loop_start = 0
        self._private: set[str] = set()
        self._writer: CheckpointWriter | None = None
        self._function: Callable[[], Mapping[str, Any]] | None = None
        self._given = False
        self._count = 0
        self._buffers: dict[str, Any] = {}
        self._deferred: Callable[[], CheckpointRecord] | None = None
        self._thread: threading.Thread | None = None

    @property
    def can_save(self) -> bool:
        return bool(self._objects or self._given or self._function)

    @property
    def must_save(self) -> bool:
        """A dict was given with a report of this step."""
        return self._given

    @property
    def objects(self) -> Objects | None:
        return self._objects

    @property
    def has_function(self) -> bool:
        return self._function is not None

    def track(self, objects: Objects, settings: Settings, loop_start: int) -> None:
        """Save these from now on."""
        self._objects, self._settings, self._loop_start = objects, settings, loop_start
        self._private |= objects.private

    def offer(self, offer: Offer, *, may_change: bool) -> None:
        """Take what came with a report. A dict is taken as it is now."""
        if callable(offer):
            self._function = offer
        else:
            self._add(offer, copy=may_change)
            self._given = True

    def _add(self, values: Any, copy: bool) -> None:
        if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
            raise TypeError(
                "checkpoint= must be a dict with text keys, or a function that returns one, "
                f"not {type(values).__name__}; for example checkpoint={{'model': ...}}"
            )
        if clash := [name for name in values if self._objects and name in self._objects]:
            raise ValueError(f"{clash[0]!r} is given both to bw.steps and in checkpoint=")
        values, private = unwrap(values)
        self._private |= private
        self._restorer.check(values)
        with self._writing() as writer:
            writer.add(values, copy=copy, store_paths=True)

    def capture(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The objects' values, and the notes that go with them."""
        values, notes = self._objects.capture() if self._objects else ({}, {})
        notes |= self._settings.notes() if self._settings else {}
        notes |= {"loop_start": self._loop_start, "private": sorted(self._private)}
        notes |= {"built": self._restorer.built}
        return values, notes | {"config": scalars(self._config), "streams": streams.capture()}

    def save(
        self,
        position: Position,
        version: int,
        seconds: float,
        more: dict[str, Any],
        may_defer: bool,
    ) -> CheckpointRecord:
        """With `may_defer`, a large checkpoint is only copied to memory, and comes back pending."""
        self.wait()
        if self._function is not None:
            self._add(self._function(), copy=False)
        values, notes = self.capture()
        with self._writing() as writer:
            writer.add(values, store_paths=False)
            bulky = {name: more.pop(name) for name in list(more) if name.startswith(BULKY)}
            writer.add(bulky, store_paths=False)
            record = CheckpointRecord(writer.id, position, self._host, seconds, False, (), version)
            facts = record, self._launch.seed, notes | more
            if may_defer and writer.encoder.size >= _WORTH_DEFERRING:
                writer.encoder.detach(self._buffers)
                self._deferred = partial(writer.commit, *facts)
            else:
                record = self.newest = writer.commit(*facts)
        self._writer, self._given = None, False
        return record

    def write_deferred(self, tell: Callable[[CheckpointRecord], None]) -> None:
        """Begin to write the pending checkpoint, if there is one."""
        commit, self._deferred = self._deferred, None
        if commit is None:
            return

        def write() -> None:
            try:
                self.newest = commit()
            except OSError as error:
                self.fault = "storage", f"cannot write a checkpoint: {error}"
            else:
                tell(self.newest)

        self._thread = threading.Thread(target=write, name="budwood-checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None

    @contextmanager
    def _writing(self) -> Iterator[CheckpointWriter]:
        try:
            if self._writer is None:
                self._count += 1
                name = f"{self._launch.trial}-{self._launch.attempt}-{self._count}"
                name += f"-{self._launch.member}" if self._launch.member else ""
                self._writer = CheckpointWriter(self._layout.checkpoint(name))
            yield self._writer
        except OSError as error:
            if not self._is_storage_fault(error):
                raise
            self.fault = "storage", f"cannot write a checkpoint: {error}"
            raise TrialEnded from None

    def _is_storage_fault(self, error: OSError) -> bool:
        """The alternative is a fault of the user's own files, which fails only this trial."""
        if isinstance(error, shutil.Error):  # From copying a folder: one text for each file.
            return any(f"[Errno {number}]" in str(error) for number in DISK_FAULTS)
        ours = str(error.filename).startswith(str(self._layout.checkpoints))
        return ours or error.errno in DISK_FAULTS

    def next_step(self) -> None:
        """What was offered belongs to a step that is over."""
        if self._writer is not None:
            self._writer.abandon()
        self._writer, self._function, self._given = None, None, False
