"""The main process on a host of a cluster. It connects the host's `Agent` with the driver."""

from __future__ import annotations

import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from budwood.backends import host
from budwood.backends.base import News, WorkerNews
from budwood.backends.cluster import user_modules
from budwood.backends.cluster.folder_transfer import FolderReceiver
from budwood.backends.cluster.host_side.file_transfer import FileTransfer
from budwood.backends.cluster.host_side.trial_files import LogTimer
from budwood.backends.cluster.host_side.uplink import Uplink
from budwood.backends.cluster.host_side.watchdog import DriverUnreachable, DriverWatchdog
from budwood.backends.cluster.messages import (
    JOB_FILE,
    JOB_FOLDER,
    TO_HOST,
    AddPeer,
    FileChunk,
    FolderEnd,
    HostConfig,
    HostError,
    HostReady,
    LinkReport,
    Ping,
    ProbePeers,
    RemovePeer,
    SetGpus,
    ShutDown,
    Subfolder,
    Symlink,
)
from budwood.backends.inspection_timer import INSPECTION_INTERVAL, InspectionTimer
from budwood.backends.local.agent import Agent
from budwood.backends.local.channel import Channel
from budwood.backends.local.setup import Setup
from budwood.checkpoints.remote import RemoteStorage
from budwood.errors import BudwoodError, StorageError
from budwood.layout import Layout
from budwood.protocol.commands import Abort, Discard, Launch
from budwood.protocol.events import AttemptEvent
from budwood.system import cores, gpus, open_files, processes
from budwood.system.sockets import new_socket_folder_path
from budwood.transport.sockets import Sockets

if TYPE_CHECKING:
    from budwood.backends.cluster.host_side.tunnel import TunnelServer

_SECONDS_TO_FLUSH = 5
_OPEN_FILES_WITH_TUNNELS = 1 << 16
"""Each tunnel takes two descriptors, and a group needs two tunnels for each pair of ranks."""


class _Dismissed(Exception):
    """The driver has told this host to shut down."""


def run_host_agent(sock: socket.socket, scratch_folder: str) -> NoReturn:
    """Serve the driver at the other end of `sock`, report any error to it, and exit."""
    # Batch systems signal every process of a job, but the driver decides when this process ends.
    processes.ignore_signals(signal.SIGTERM, signal.SIGINT)
    uplink = Uplink(sock)
    try:
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, scratch_folder, ignore_errors=True)
            HostAgent(sock, uplink, Layout(Path(scratch_folder)), cleanup).serve()
    except (_Dismissed, DriverUnreachable, EOFError):
        pass
    except (StorageError, OSError) as error:
        uplink.send(HostError(str(error), is_storage_error=True))
    except BudwoodError as error:
        uplink.send(HostError(str(error)))
    except Exception:
        uplink.send(HostError(traceback.format_exc()))
    uplink.close(_SECONDS_TO_FLUSH)
    os._exit(0)  # A normal exit would wait for any upload that is still under way.


class HostAgent:
    """Passes the driver's commands to this host's `Agent`, and the workers' events back.

    Launches and events go through `FileTransfer`, which moves the files that belong to them.
    """

    def __init__(
        self, sock: socket.socket, uplink: Uplink, layout: Layout, cleanup: ExitStack
    ) -> None:
        """Receive the job and start loading it. `cleanup` gets all that must be undone at exit."""
        self._channel = Channel(sock, TO_HOST)
        self._uplink = uplink
        self._layout = layout
        self._cleanup = cleanup
        self._unhandled: deque[Any] = deque()
        self._folder_receiver = FolderReceiver(layout)
        self._inspections = InspectionTimer()
        self._log_timer = LogTimer()
        self._tunnel_server: TunnelServer | None = None
        self._last_link_report = LinkReport()
        layout.logs.mkdir()

        config = self._receive_config()
        # The answers to the driver's pings normally come sooner, and make keep-alives needless.
        uplink.keep_alive_interval = 2 * config.timing.heartbeat
        self._watchdog = DriverWatchdog(config.driver_address, config.timing)
        self._receive_job()
        self._adopt_driver_environment(config)
        setup = self._setup_for_this_host(config)
        if config.tunnel_address is not None:
            self._start_tunnel_server(config.tunnel_address, config, setup)
        remote = None
        if config.checkpoint_url:
            remote = RemoteStorage(config.checkpoint_url)
            remote.require_mark()
        self._agent = Agent(layout.root / JOB_FOLDER / JOB_FILE, setup)
        self._file_transfer = FileTransfer(layout, self._agent, uplink, remote)
        cleanup.callback(self._close)

    def _receive_config(self) -> HostConfig:
        while not self._unhandled:
            self._unhandled.extend(self._channel.receive())
        message: HostConfig | ShutDown = self._unhandled.popleft()
        if isinstance(message, ShutDown):
            raise _Dismissed
        return message

    def _receive(self) -> None:
        self._unhandled.extend(self._channel.receive())
        self._watchdog.note_message()

    def _receive_job(self) -> None:
        """Wait until all of the job's folder has come."""
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        while True:
            while self._unhandled:
                message = self._unhandled.popleft()
                if isinstance(message, FolderEnd):
                    self._folder_receiver.receive(message)
                    return
                # Until the host is ready, the driver sends only files, `Ping` and `ShutDown`.
                self._handle(message)
            if poller.poll(INSPECTION_INTERVAL * 1000):
                self._receive()
            if self._inspections.is_due():
                self._watchdog.check(self._inspections.stalled_seconds)

    def _adopt_driver_environment(self, config: HostConfig) -> None:
        """Take the working directory, the variables and the cores that the workers inherit."""
        if os.path.isdir(config.working_directory):
            os.chdir(config.working_directory)
        else:
            os.chdir(self._layout.root)
        os.environb.update(config.variables)
        if config.cores:
            cores.keep_to(config.cores)

    def _setup_for_this_host(self, config: HostConfig) -> Setup:
        """Returns the driver's setup, with this host's own paths in it."""
        root = self._layout.root
        module_folders = user_modules.search_path(root / JOB_FOLDER, config.module_roots)
        socket_folder = new_socket_folder_path(str(root))
        os.mkdir(socket_folder, 0o700)
        self._cleanup.callback(shutil.rmtree, socket_folder, ignore_errors=True)
        return replace(
            config.setup,
            sys_path=[*module_folders, *sys.path],
            root=str(root),
            sockets=f"{socket_folder}/s",
            tunnel=f"{socket_folder}/tunnel",
            has_gpus=bool(gpus.visible()),
        )

    def _start_tunnel_server(self, address: str, config: HostConfig, setup: Setup) -> None:
        # This brings in asyncio, which is slow to import, and which a run with no groups is spared.
        from budwood.backends.cluster.host_side.tunnel import TunnelServer

        open_files.raise_limit(_OPEN_FILES_WITH_TUNNELS)
        # The workers' own connections, as for gloo, take the same interface as the tunnels.
        if (interface := host.interfaces_by_address().get(address)) is not None:
            os.environ.setdefault(host.INTERFACE, interface)
        sockets = Sockets(setup.host, setup.sockets, setup.tunnel)
        try:
            self._tunnel_server = TunnelServer(sockets, address, config.secret, config.timing)
        except OSError as error:
            raise BudwoodError(f"cannot listen on {address}: {error}") from None
        self._cleanup.callback(self._tunnel_server.close)

    def serve(self) -> NoReturn:
        """Serve until an exception says that the driver is done, is gone or is out of reach."""
        self._agent.listen(self._channel.socket, self._receive)
        has_announced_ready = False
        while True:
            while self._unhandled:
                self._handle(self._unhandled.popleft())
            self._file_transfer.run_callbacks()
            self._agent.wait(INSPECTION_INTERVAL, self._forward)
            if not has_announced_ready and self._agent.is_ready:
                has_announced_ready = True
                port = None if self._tunnel_server is None else self._tunnel_server.port
                self._uplink.send(HostReady(port))
            if self._inspections.is_due():
                self._inspect()

    def _handle(self, message: Any) -> None:
        """Act on one message from the driver."""
        match message:
            case Launch():
                self._file_transfer.launch(message)
            case Abort():
                self._file_transfer.abort(message)
            case Discard():
                self._file_transfer.discard(message.checkpoint)
            case FileChunk() | Subfolder() | Symlink():
                self._folder_receiver.receive(message)
            case FolderEnd():
                self._folder_receiver.receive(message)
                self._file_transfer.on_folder_fetched(message.folder)
            case SetGpus():
                self._agent.set_gpus(message.gpus, message.withdrawn)
            case AddPeer() | RemovePeer() | ProbePeers():
                assert self._tunnel_server is not None
                self._tunnel_server.handle(message)
            case Ping():
                self._uplink.hold_seconds = message.hold_seconds
                self._log_timer.longest_wait = message.log_seconds
                self._uplink.send(message)
            case ShutDown():
                raise _Dismissed
            case _:
                self._agent.send(message)

    def _forward(self, news: Sequence[News]) -> None:
        """Pass the agent's news on to the driver."""
        for item in news:
            if isinstance(item, AttemptEvent):
                self._file_transfer.send_event(item)
            elif isinstance(item, WorkerNews):
                self._uplink.send(item)

    def _inspect(self) -> None:
        self._watchdog.check(self._inspections.stalled_seconds)
        self._file_transfer.report_delays()
        if not self._uplink.is_congested and self._log_timer.is_due(time.monotonic()):
            self._file_transfer.send_logs()
        if self._tunnel_server is not None:
            report = self._tunnel_server.link_report()
            if report != self._last_link_report:
                self._last_link_report = report
                self._uplink.send(report)

    def _close(self) -> None:
        self._agent.stop_listening(self._channel.socket)
        self._forward(self._agent.close())
        self._file_transfer.send_logs()
