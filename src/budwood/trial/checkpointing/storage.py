"""The checkpoint that a trial's current step may become."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from budwood.checkpoints.tensor_set import LARGE_CHECKPOINT, PreviousCheckpoint
from budwood.checkpoints.writer import ARRAY_NOTE_PREFIX, CheckpointWriter
from budwood.errors import TrialEnded
from budwood.layout import Layout
from budwood.protocol.commands import Launch
from budwood.protocol.events import Outcome
from budwood.protocol.records import CheckpointRecord, Position
from budwood.trial.checkpointing.background import BackgroundWriter, CopyBuffer
from budwood.trial.checkpointing.restorer import Restorer
from budwood.trial.checkpointing.storage_faults import is_storage_fault
from budwood.trial.inherit.mutations import scalars
from budwood.trial.inherit.optimizer_settings import OptimizerSettings
from budwood.trial.state import rng
from budwood.trial.state.objects import Objects, unwrap

Offer = Mapping[str, Any] | Callable[[], Mapping[str, Any]]
_WORTH_SKIPPING = 64 << 20
"""Bytes. A smaller checkpoint is saved for every step that may be the best."""
_BYTES_A_SECOND = 500e6
"""A cautious guess at the speed of a disk, and of filling memory that was never used."""


@dataclass(frozen=True)
class Allowance:
    """How long training may wait for a save that the trial could do without."""

    seconds: float
    training_left: float = math.inf
    """Seconds of training until the last step. A write that takes longer holds that step up."""


class SaveTooCostly(Exception):
    """The save would have taken more than its allowance, so nothing was saved."""


class Saver:
    """Collects the state of the current step, and writes it now or in the background."""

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
        self._settings: OptimizerSettings | None = None
        self._loop_start = 0
        self._private: set[str] = set()
        self._writer: CheckpointWriter | None = None
        self._function: Callable[[], Mapping[str, Any]] | None = None
        self._given = False
        self._count = 0
        self._size = self.newest.size if self.newest else 0
        """The bytes of the last checkpoint, from which the cost of the next is guessed."""
        self._buffer = CopyBuffer()
        self._deferred: Callable[[], CheckpointRecord] | None = None
        self._background = BackgroundWriter(self._note_failed_write)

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

    def track(self, objects: Objects, settings: OptimizerSettings, loop_start: int) -> None:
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
        return values, notes | {"config": scalars(self._config), "streams": rng.capture()}

    def fits_in(self, allowance: Allowance) -> bool:
        """Whether the expected wait for a save that begins now is within the allowance."""
        if self._size < _WORTH_SKIPPING:
            return True
        write_seconds = self._background.seconds or self._size / _BYTES_A_SECOND
        wait = max(write_seconds - allowance.training_left, 0)
        if self._background.is_busy or self._buffer.is_being_prepared:
            wait += write_seconds
        return wait <= allowance.seconds

    def save(
        self,
        position: Position,
        version: int,
        seconds: float,
        more: dict[str, Any],
        may_defer: bool,
        allowance: Allowance | None,
    ) -> CheckpointRecord:
        """With `may_defer`, a large checkpoint is only copied to memory, and comes back pending.

        With an `allowance`, this may raise `SaveTooCostly`.
        """
        self.wait()
        if self.fault is not None and self.fault[0] == "storage":
            raise TrialEnded
        if self._function is not None:
            self._add(self._function(), copy=False)
        values, notes = self.capture()
        with self._writing() as writer:
            writer.add(values, store_paths=False)
            bulky = {
                name: more.pop(name) for name in list(more) if name.startswith(ARRAY_NOTE_PREFIX)
            }
            writer.add(bulky, store_paths=False)
            record = CheckpointRecord(writer.id, position, self._host, seconds, False, (), version)
            facts = record, self._launch.seed, notes | more, self._previous()
            if may_defer and writer.tensors.nbytes >= LARGE_CHECKPOINT:
                self._copy_to_memory(writer, allowance)
                self._deferred = partial(writer.commit, *facts)
            else:
                record = self.newest = writer.commit(*facts)
                self._size = record.size
        self._writer = None
        self._given = False
        return record

    def _previous(self) -> PreviousCheckpoint | None:
        if self.newest is None:
            return None
        parts = {part.name: part for part in self.newest.parts}
        return PreviousCheckpoint(self._layout.checkpoint(self.newest.id), parts)

    def _copy_to_memory(self, writer: CheckpointWriter, allowance: Allowance | None) -> None:
        self._size = size = writer.tensors.nbytes
        is_slow = allowance is not None and size / _BYTES_A_SECOND > allowance.seconds
        if is_slow and size >= _WORTH_SKIPPING and not self._buffer.holds(size):
            self._buffer.prepare(size)
            writer.abandon()
            self._writer = None
            raise SaveTooCostly
        self._buffer.take_copy(writer.tensors)

    def write_deferred(self, tell: Callable[[CheckpointRecord], None]) -> None:
        """Begin to write the pending checkpoint, if there is one."""
        commit = self._deferred
        if commit is None:
            return
        self._deferred = None

        def write() -> None:
            self.newest = commit()
            tell(self.newest)

        self._background.start(write)

    def _note_failed_write(self, error: Exception) -> None:
        cause = f"{type(error).__name__}: {error}"
        self.fault = "storage", f"cannot write a checkpoint in the background: {cause}"

    def wait(self) -> None:
        self._background.wait()

    @contextmanager
    def _writing(self) -> Iterator[CheckpointWriter]:
        try:
            if self._writer is None:
                self._count += 1
                name = f"{self._launch.trial}-{self._launch.attempt}-{self._count}"
                name += f"-{self._launch.process_number}" if self._launch.process_number else ""
                self._writer = CheckpointWriter(self._layout.checkpoint(name))
            yield self._writer
        except OSError as error:
            if not is_storage_fault(error, self._layout):
                raise
            self.fault = "storage", f"cannot write a checkpoint: {error}"
            raise TrialEnded from None

    def next_step(self) -> None:
        """What was offered belongs to a step that is over."""
        if self._writer is not None:
            self._writer.abandon()
        self._writer, self._function, self._given = None, None, False

    def close(self) -> None:
        self.next_step()
        self._buffer.release()
