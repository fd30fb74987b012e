"""Moving the files that go with launches and events.

A launch is held back until its files have reached this host. An event is held back until its files
have reached the run's storage. So the core can trust any checkpoint that it hears of.
"""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from budwood.backends.base import Backend, ProcessKey, end_of, process_key
from budwood.backends.cluster.folder_transfer import checkpoint_of, has_all_parts, read_folder
from budwood.backends.cluster.host_side.trial_files import TrialFiles
from budwood.backends.cluster.host_side.uplink import Uplink
from budwood.backends.cluster.messages import FetchFolder, FolderMessage
from budwood.checkpoints.remote import RemoteStorage
from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.protocol.commands import Abort, Launch
from budwood.protocol.events import (
    UNORDERED,
    AttemptEnded,
    AttemptEvent,
    CheckpointSaved,
    TransferDelayed,
)

_REMOTE_THREADS = 4


@dataclass
class _HeldLaunch:
    """A launch that waits for folders, which are given relative to the run folder."""

    launch: Launch
    folders: list[str]


@dataclass
class _Upload:
    """An event whose files are on their way, and the later events of the same process."""

    event: AttemptEvent
    held_events: list[AttemptEvent] = field(default_factory=list)

    @property
    def is_in_background(self) -> bool:
        """True if the trial trains on meanwhile, and nothing that it has sent since must wait."""
        return self.event.sequence == UNORDERED and not self.held_events


def _key_of(event: AttemptEvent) -> ProcessKey:
    return event.trial, event.process_number


class FileTransfer:
    """Holds back the launches and the events of one host while their files are moving."""

    def __init__(
        self, layout: Layout, agent: Backend, uplink: Uplink, remote: RemoteStorage | None
    ) -> None:
        """`remote` is the run's checkpoint URL, if the run has one."""
        self._layout = layout
        self._agent = agent
        self._uplink = uplink
        self._remote = remote
        self._trial_files = TrialFiles(layout)
        self._held_launches: list[_HeldLaunch] = []
        self._awaited_folders: dict[str, int | None] = {}
        """The folders being fetched. Each maps to its trial, or to None if it is a checkpoint."""
        self._starting_checkpoints: dict[ProcessKey, Path] = {}
        """For each process, this host's copy of the checkpoint that the process starts from."""
        self._uploads: dict[ProcessKey, _Upload] = {}
        self._uploading_checkpoints: set[str] = set()
        self._delays_reported_at = time.monotonic()
        self._threads = ThreadPoolExecutor(_REMOTE_THREADS, "budwood-remote")
        self._callbacks: SimpleQueue[Callable[[], object]] = SimpleQueue()

    # Working with other threads. All the state of this class belongs to the main thread.

    def run_callbacks(self) -> None:
        """Go on from whatever other threads have finished."""
        while not self._callbacks.empty():
            callback = self._callbacks.get()
            callback()

    def _call_in_main_thread(self, callback: Callable[[], object]) -> None:
        self._callbacks.put(callback)
        self._agent.wake()

    def _run_in_thread(self, work: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """Have the main thread pass the result of `work` to `then`, or raise its error."""

        def on_done(future: Future[Any]) -> None:
            self._call_in_main_thread(lambda: then(future.result()))

        self._threads.submit(work).add_done_callback(on_done)

    # Launches

    def launch(self, launch: Launch) -> None:
        """Fetch the files that the launch needs, and then give the launch to the agent."""
        needed_folders = []
        is_joining = launch.place is not None and launch.place.joining
        if launch.attempt > 1 or is_joining:
            needed_folders.append(self._fetch_trial_folder(launch.trial))
        if launch.checkpoint is not None:
            path = self._layout.checkpoint(launch.checkpoint.id)
            self._starting_checkpoints[process_key(launch)] = path
            if not path.exists():
                needed_folders.append(self._fetch_checkpoint(path))
        self._trial_files.begin(launch.trial, launch.process_number)
        self._held_launches.append(_HeldLaunch(launch, needed_folders))
        self._release_launches()

    def _fetch_trial_folder(self, trial: int) -> str:
        """Ask for the trial's folder, unless it is here or on its way. Returns its name."""
        folder = self._layout.relative(self._layout.trial_dir(trial))
        if not self._trial_files.is_running(trial) and folder not in self._awaited_folders:
            self._awaited_folders[folder] = trial
            self._uplink.send(FetchFolder(folder))
        return folder

    def _fetch_checkpoint(self, path: Path) -> str:
        """Ask for a checkpoint's folder, unless it is on its way. Returns its name."""
        folder = self._layout.relative(path)
        if folder not in self._awaited_folders:
            self._awaited_folders[folder] = None
            if self._remote is None:
                self._uplink.send(FetchFolder(folder))
            else:
                download = partial(self._remote.get, path)
                self._run_in_thread(download, then=partial(self._on_download_ended, folder))
        return folder

    def _on_download_ended(self, folder: str, was_found: bool) -> None:
        if was_found:
            self.on_folder_fetched(folder)
        else:  # A checkpoint that is not at the URL may be in the run folder.
            self._uplink.send(FetchFolder(folder))

    def on_folder_fetched(self, folder: str) -> None:
        """Release the launches that waited only for this folder.

        If the checkpoint was missing, the worker finds that out as it would on any backend.
        """
        if (trial := self._awaited_folders.pop(folder)) is not None:
            self._trial_files.on_folder_fetched(trial)
        self._release_launches()

    def _release_launches(self) -> None:
        still_held = []
        for held in self._held_launches:
            if self._awaited_folders.keys().isdisjoint(held.folders):
                self._agent.send(held.launch)
            else:
                still_held.append(held)
        self._held_launches = still_held

    def abort(self, abort: Abort) -> None:
        """Cancel the process's launch if that is still held here, or else tell the agent."""
        for held in self._held_launches:
            if process_key(held.launch) == process_key(abort):
                self._held_launches.remove(held)
                self.send_event(end_of(held.launch, "obeyed", None))
                return
        self._agent.send(abort)

    def discard(self, checkpoint_id: str) -> None:
        """Remove this host's copy of a checkpoint."""
        # The core decides again about a checkpoint that is being uploaded, once it has arrived.
        if checkpoint_id not in self._uploading_checkpoints:
            shutil.rmtree(self._layout.checkpoint(checkpoint_id), ignore_errors=True)

    # Events

    def send_event(self, event: AttemptEvent) -> None:
        """Send the event's files, and then the event. A process's events keep their order."""
        if isinstance(event, AttemptEnded):
            self._remove_damaged_copy(event)
        upload = self._uploads.get(_key_of(event))
        if upload is None or self._may_overtake(event, upload):
            self._send_with_files(event)
        else:
            upload.held_events.append(event)

    @staticmethod
    def _may_overtake(event: AttemptEvent, upload: _Upload) -> bool:
        """A trial goes on beside a background upload, up to its next checkpoint or its end."""
        if checkpoint_of(event) is not None or isinstance(event, AttemptEnded):
            return False
        return upload.is_in_background

    def _remove_damaged_copy(self, ended: AttemptEnded) -> None:
        """Remove a damaged copy of a checkpoint, so that the next attempt fetches it again."""
        path = self._starting_checkpoints.pop(_key_of(ended), None)
        if path is not None and ended.outcome == "damaged checkpoint":
            shutil.rmtree(path, ignore_errors=True)

    def _send_with_files(self, event: AttemptEvent) -> None:
        checkpoint = checkpoint_of(event)
        if checkpoint is not None and checkpoint.committed:
            path = self._layout.checkpoint(checkpoint.id)
            # Only the thread that writes in the background sends its events out of order.
            is_from_background = isinstance(event, CheckpointSaved) and event.sequence == UNORDERED
            if has_all_parts(path, checkpoint):
                self._upload_checkpoint(event, path)
            elif is_from_background:
                pass  # The core discarded the checkpoint while it was being written.
            else:
                raise StorageError(
                    f"the checkpoint {path} was removed before it could be sent to the driver"
                )
            return
        if isinstance(event, AttemptEnded):
            changes = self._trial_files.folder_changes(event.trial)
            if changes is not None:
                self._uploads[_key_of(event)] = _Upload(event)
                self._send_files_then_event(changes, event)
                return
        self._send_now(event)

    def _upload_checkpoint(self, event: AttemptEvent, path: Path) -> None:
        """Upload a checkpoint, and the changes to the trial's folder, ahead of their event."""
        self._uploads[_key_of(event)] = _Upload(event)
        self._uploading_checkpoints.add(path.name)
        changes = self._trial_files.folder_changes(event.trial) or iter(())
        if self._remote is None:
            checkpoint_files = read_folder(self._layout, self._layout.relative(path))
            self._send_files_then_event(chain(checkpoint_files, changes), event)
        else:
            upload = partial(self._remote.put, path)
            self._run_in_thread(upload, then=lambda _: self._send_files_then_event(changes, event))

    def _send_files_then_event(self, files: Iterator[FolderMessage], event: AttemptEvent) -> None:
        def files_then_callback() -> Iterator[FolderMessage]:
            # The uplink's thread runs this generator, as fast as the connection takes the files.
            yield from files
            self._call_in_main_thread(partial(self._finish_upload, event))

        self._uplink.send_folder(files_then_callback())

    def _finish_upload(self, event: AttemptEvent) -> None:
        if (checkpoint := checkpoint_of(event)) is not None:
            self._uploading_checkpoints.discard(checkpoint.id)
        self._send_now(event)
        upload = self._uploads.pop(_key_of(event))
        for held_event in upload.held_events:
            self.send_event(held_event)

    def _send_now(self, event: AttemptEvent) -> None:
        if isinstance(event, AttemptEnded):
            for chunk in self._trial_files.read_new_log(event.trial, event.process_number):
                self._uplink.send(chunk)
            self._trial_files.end(event.trial, event.process_number)
        self._uplink.send(event)

    # Periodic work

    def send_logs(self) -> None:
        """Send what the running processes have added to their logs."""
        for chunk in self._trial_files.read_new_logs():
            self._uplink.send(chunk)

    def report_delays(self) -> None:
        """Tell the core which trials are waiting for files, so that no time limit ends them."""
        now = time.monotonic()
        seconds = now - self._delays_reported_at
        self._delays_reported_at = now
        held_by_trial: dict[int, Launch | AttemptEvent] = {}
        for held_launch in self._held_launches:
            held_by_trial[held_launch.launch.trial] = held_launch.launch
        for upload in self._uploads.values():
            if not upload.is_in_background:
                held_by_trial[upload.event.trial] = upload.event
        for trial, held in held_by_trial.items():
            self._uplink.send(
                TransferDelayed(trial, held.attempt, held.process_number, UNORDERED, seconds)
            )
