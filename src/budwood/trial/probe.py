"""Noting a loop's variables at the end of each step, in the workers of `bw.verify`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from budwood.trial import calls
from budwood.trial.found.digests import deep_digest
from budwood.trial.found.graph import Graph
from budwood.trial.job import Wrap
from budwood.trial.model import Adapter
from budwood.trial.parts import AttemptParts


class Observations(msgspec.Struct):
    """What the workers of a job have seen of its loop."""

    digests: dict[int, dict[str, str]] = {}
    """For each step, a digest of each variable's value, by the variable's name."""
    found: list[str] = []
    """The variables that were saved although the function did not name them."""


@dataclass(frozen=True)
class Probe:
    """The `wrap` of a job whose variables are to be compared. Other runs do none of this work."""

    file: Path
    """Holds the `Observations`. Each attempt adds to them as it ends."""
    users_wrap: Wrap | None

    @contextmanager
    def __call__(self, config: dict[str, Any]) -> Iterator[None]:
        session = calls.current()
        assert session is not None
        observations = self.read()
        session.parts.reporter.watch_steps(partial(_note_digests, session.parts, observations))
        try:
            with self.users_wrap(config) if self.users_wrap else nullcontext():
                yield
        finally:
            _note_found_names(session.parts, observations)
            self.file.write_bytes(msgspec.json.encode(observations))

    def read(self) -> Observations:
        if not self.file.exists():
            return Observations()
        return msgspec.json.decode(self.file.read_bytes(), type=Observations)


def _note_digests(parts: AttemptParts, observations: Observations) -> None:
    found = parts.checkpointer.found
    objects = parts.checkpointer.objects
    if found is not None:
        observations.digests[parts.loop.step] = found.variable_digests()
    elif objects and not isinstance(parts.job.fn, Adapter):
        # Only the named objects are in sight. Those of a `bw.Model` are Budwood's own wrappers.
        values = objects.tracked_values()
        digests = {name: deep_digest(Graph(), value) for name, value in values.items()}
        observations.digests[parts.loop.step] = digests


def _note_found_names(parts: AttemptParts, observations: Observations) -> None:
    found = parts.checkpointer.found
    if found is not None:
        observations.found = sorted({*observations.found, *found.names})
