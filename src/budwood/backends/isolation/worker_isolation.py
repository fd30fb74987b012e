"""All that a worker does before and after each attempt to keep its trials apart."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from budwood.backends.isolation import file_writes
from budwood.backends.isolation.switches import SwitchGuard
from budwood.layout import Layout
from budwood.protocol.commands import Launch
from budwood.protocol.events import UNORDERED, Event, WarningIssued
from budwood.trial import worker_setup
from budwood.trial.state.import_hooks import with_module

if TYPE_CHECKING:
    from budwood.backends.isolation.script_effects import ScriptEffects
    from budwood.backends.isolation.trial_directory import TrialDirectory
    from budwood.backends.isolation.user_memory import UserMemory
    from budwood.backends.local.setup import Setup


class WorkerIsolation:
    """Looks after the switches, the working directory and the written files of one worker."""

    def __init__(
        self,
        setup: Setup,
        layout: Layout,
        effects: ScriptEffects | None,
        memory: UserMemory | None,
        send: Callable[[Event], None],
    ) -> None:
        """`effects` is None in a fork of the driver, and `memory` if the worker is not reused.

        `send` may be called in any thread.
        """
        self._setup = setup
        self._layout = layout
        self._effects = effects
        self._send = send
        self._pid = os.getpid()
        self._working_folder = os.getcwd()
        self._budwoods_folders = (f"{layout.checkpoints}/", f"{layout.logs}/")
        self._launch: Launch | None = None
        self._directory: TrialDirectory | None = None
        self._folders_with_neighbours: set[object] = set()
        self._noted_paths: set[str] = set()
        self._is_in_once = False

        if setup.has_trial_directories:
            sys.path[:] = map(os.path.abspath, sys.path)
        file_writes.watch(self._before_write)
        with_module("multiprocessing.spawn", partial(_give_script_to_children, setup.is_local))
        self._switches = None if memory is None else SwitchGuard(memory)
        worker_setup.around_once.append(self._in_shared_directory)
        if self._switches is not None:
            worker_setup.around_once.append(self._switches.keeping_changes_of_once)
            worker_setup.around_imports.append(self._switches.keeping_changes)
        if effects is not None:
            worker_setup.around_imports.append(effects.applied_afterwards)
        worker_setup.watch_imports()

    def accept_switches(self) -> None:
        """The worker itself has changed switches between two attempts, and they are to stay."""
        if self._switches is not None:
            self._switches.accept()

    def begin(self, launch: Launch) -> None:
        """Enter the attempt's working directory."""
        if self._setup.has_trial_directories:
            self._directory = self._make_directory(launch)
        os.chdir(self._working_folder if self._directory is None else self._directory.path)
        self._launch = launch
        if self._effects is not None:
            self._warn_of_differences(self._effects)

    def end(self) -> bool:
        """Undo what the attempt has changed. Returns whether another attempt may run here."""
        if self._effects is not None:
            self._warn_of_differences(self._effects)
        if self._directory is not None:
            self._leave(self._directory)
        self._launch = None
        self._noted_paths.clear()
        return self._switches is not None and self._switches.put_back()

    def _warn(self, text: str) -> None:
        if (launch := self._launch) is not None:
            sender = launch.trial, launch.attempt, launch.process_number
            self._send(WarningIssued(*sender, UNORDERED, text))

    def _warn_of_differences(self, effects: ScriptEffects) -> None:
        while effects.warnings:
            self._warn(effects.warnings.pop(0))

    # The working directory

    def _make_directory(self, launch: Launch) -> TrialDirectory:
        from budwood.backends.isolation.trial_directory import TrialDirectory, link_neighbours

        folder = self._layout.attempt_dir(launch.trial, launch.is_retraining)
        if folder.parent not in self._folders_with_neighbours:
            link_neighbours(folder.parent, self._working_folder)
            self._folders_with_neighbours.add(folder.parent)
        directory = TrialDirectory(folder, self._working_folder, self._layout)
        directory.fill()
        return directory

    def _leave(self, directory: TrialDirectory) -> None:
        assert self._launch is not None
        self._directory = None
        os.chdir(self._working_folder)
        if (name := directory.changed_file()) is not None:
            self._warn(
                f"{name!r} in the driver's working directory changed while the trial ran. If "
                "trials write it, they share it: move it away, so that each trial makes its own"
            )
        if self._launch.place is None:  # The other ranks of a group may still need the links.
            with suppress(OSError):
                directory.clear()

    @contextmanager
    def _in_shared_directory(self) -> Iterator[None]:
        """What `bw.once` loads or downloads is for all trials, and so are the paths in it."""
        was_in_once = self._is_in_once
        directory = None if self._directory is None else os.getcwd()
        self._is_in_once = True
        if directory is not None:
            os.chdir(self._working_folder)
        try:
            yield
        finally:
            self._is_in_once = was_in_once
            if directory is not None:
                os.chdir(directory)

    def _before_write(self, path: str, overwrites: bool) -> None:
        launch = self._launch
        if launch is None or path.startswith(self._budwoods_folders):
            return
        with suppress(OSError, ValueError):  # The write itself gives the error for a bad path.
            if self._directory is not None:
                self._directory.before_write(path, overwrites)
            if overwrites and not self._is_in_once and os.getpid() == self._pid:
                self._note_overwrite(path, launch.trial)

    def _note_overwrite(self, path: str, trial: int) -> None:
        absolute_path = os.path.abspath(path)
        if absolute_path in self._noted_paths:
            return
        self._noted_paths.add(absolute_path)
        from budwood.backends.isolation.shared_files import SharedFiles

        files = SharedFiles(self._setup.sockets, self._working_folder, self._layout)
        if (warning := files.warning_for(path, trial)) is not None:
            self._warn(warning)


def _give_script_to_children(may_run_script: bool, spawn: Any) -> None:
    """Complete the data with which multiprocessing prepares each child that it does not fork."""
    original = vars(spawn).setdefault("_original_preparation_data", spawn.get_preparation_data)

    def get_preparation_data(name: str) -> dict[str, Any]:
        from budwood.backends.isolation.child_processes import with_script

        return with_script(original(name), may_run_script)

    spawn.get_preparation_data = get_preparation_data
