"""Between a trial, and a framework that has its own loop and its own checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakSet

from budwood.trial import calls
from budwood.trial.inherit.optimizer_settings import OptimizerSettings
from budwood.trial.metrics import of_another_tool

_SETTINGS = "settings"
_bridged: WeakSet[Any] = WeakSet()


def expect_steps(count: float | None) -> None:
    if (session := calls.current()) and count and count > 0:
        session.expect_steps(int(count))


def require_one_process(processes: int, library: str) -> None:
    if processes > 1:
        raise ValueError(
            f"Budwood's {library} integration trains in one process, not {processes}: "
            "give each trial one device, and run several trials at once"
        )


class Bridge:
    """The framework's checkpoint is a file or folder, stored under `name`."""

    def __init__(self, name: str) -> None:
        if (session := calls.current()) in _bridged:
            raise RuntimeError(
                "this trial has been trained through Budwood's integration already, and a second "
                "call would resume that. Use the framework's own call for the others"
            )
        _bridged.add(session)
        self._name, self._saved = name, calls.last_checkpoint() or {}
        if self._saved and name not in self._saved:
            raise ValueError(f"the trial starts from a checkpoint that has no {name!r}")
        self.start: str | None = str(self._saved[name]) if self._saved else None
        self._settings: OptimizerSettings | None = None

    def restoring(
        self, optimizers: list[Any], schedulers: list[Any]
    ) -> AbstractContextManager[Any]:
        """Around the framework's restore, so that a donor's state leaves the new settings be."""
        self._settings = OptimizerSettings({"optimizers": optimizers, "schedulers": schedulers})
        session = calls.current()
        if not self._saved or session is None or session.launch.own_checkpoint:
            return nullcontext()
        return self._settings.kept(self._saved[_SETTINGS], config_differs=True)

    def report(self, metrics: Mapping[str, Any], save: Callable[[], Path] | None) -> None:
        """One step. `save` is called only if a checkpoint is wanted."""

        def checkpoint() -> dict[str, Any]:
            assert save is not None and self._settings is not None
            return {self._name: save(), _SETTINGS: self._settings.notes()}

        calls.report(of_another_tool(metrics), checkpoint=checkpoint if save else None)
