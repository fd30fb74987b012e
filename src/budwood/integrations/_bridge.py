"""The link between a trial and a framework that has its own loop and its own checkpoints."""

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
"""The name under which a checkpoint holds the optimizers' settings."""
_sessions_with_a_bridge: WeakSet[Any] = WeakSet()


def expect_steps(count: float | None) -> None:
    """Tell the schedulers how many steps the trial will take, if the framework knows that."""
    session = calls.current()
    if session is not None and count is not None and count > 0:
        session.expect_steps(int(count))


def require_one_process(processes: int, library: str) -> None:
    if processes > 1:
        raise ValueError(
            f"Budwood's {library} integration trains in one process, not {processes}: "
            "give each trial one device, and run several trials at once"
        )


class Bridge:
    """Reports a framework's steps, and keeps its checkpoint, a file or a folder, under `name`."""

    def __init__(self, name: str) -> None:
        session = calls.current()
        if session in _sessions_with_a_bridge:
            raise RuntimeError(
                "this trial has been trained through Budwood's integration already, and a second "
                "call would resume that. Use the framework's own call for the others"
            )
        _sessions_with_a_bridge.add(session)
        self._name = name
        self._saved = calls.last_checkpoint() or {}
        if self._saved and name not in self._saved:
            raise ValueError(f"the trial starts from a checkpoint that has no {name!r}")
        self.resume_path: str | None = str(self._saved[name]) if self._saved else None
        """The framework's checkpoint to continue from, or None for a fresh start."""
        self._settings: OptimizerSettings | None = None

    def restoring(
        self, optimizers: list[Any], schedulers: list[Any]
    ) -> AbstractContextManager[Any]:
        """Return a context manager inside which the framework must restore its optimizers.

        A donor's checkpoint would otherwise overwrite this trial's own settings, such as its
        learning rate.
        """
        self._settings = OptimizerSettings({"optimizers": optimizers, "schedulers": schedulers})
        session = calls.current()
        if not self._saved or session is None or session.launch.own_checkpoint:
            return nullcontext()
        return self._settings.kept(self._saved[_SETTINGS], config_differs=True)

    def report(self, metrics: Mapping[str, Any], save: Callable[[], Path] | None) -> None:
        """Report one step. `save` writes a checkpoint, and is called only if one is wanted."""

        def checkpoint() -> dict[str, Any]:
            assert save is not None and self._settings is not None
            return {self._name: save(), _SETTINGS: self._settings.notes()}

        calls.report(of_another_tool(metrics), checkpoint=checkpoint if save else None)
