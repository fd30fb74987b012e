"""The process of a host's agent: it takes the job, and then stands between agent and driver."""

from __future__ import annotations

import os
import select
import shutil
import signal
import socket
import sys
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from budwood.backends import host, open_files
from budwood.backends.base import News, Rounds, WorkerNews
from budwood.backends.cluster import user_modules as modules
from budwood.backends.cluster.folder_transfer import Inbox
from budwood.backends.cluster.host_side.file_transfer import FileTransfer
from budwood.backends.cluster.host_side.uplink import Uplink
from budwood.backends.cluster.host_side.watchdog import CutOff, DriverWatchdog
from budwood.backends.cluster.messages import (
    JOB,
    PACKED,
    TO_HOST,
    Close,
    Devices,
    HostConfig,
    HostError,
    Links,
    Neighbour,
    Opened,
    Piece,
    Ping,
    Watch,
    Whole,
)
from budwood.backends.local.agent import Agent
from budwood.backends.local.channel import Channel
from budwood.backends.local.setup import Setup, place_for_sockets
from budwood.checkpoints.remote import RemoteStorage
from budwood.errors import BudwoodError, StorageError
from budwood.layout import Layout
from budwood.protocol.commands import Abort, Discard, Launch
from budwood.protocol.events import AttemptEvent
from budwood.transport.sockets import Sockets

_SECONDS_TO_FLUSH = 5


def serve(sock: socket.socket, scratch: str) -> NoReturn:
    """Batch systems signal every process of a job, but the driver decides when this one ends."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    uplink = Uplink(sock)
    try:
        with ExitStack() as exits:
            exits.callback(shutil.rmtree, scratch, ignore_errors=True)
            HostAgent(sock, uplink, Layout(Path(scratch)), exits).serve()
    except (EOFError, CutOff):
        pass
    except (BudwoodError, OSError) as error:
        uplink.send(HostError(str(error), of_storage=isinstance(error, StorageError | OSError)))
    except Exception:
        uplink.send(HostError(traceback.format_exc(), of_storage=False))
    uplink.close(_SECONDS_TO_FLUSH)
    os._exit(0)  # An upload may still be under way, which nobody waits for.


class HostAgent:
    def __init__(
        self, sock: socket.socket, uplink: Uplink, layout: Layout, exits: ExitStack
    ) -> None:
        self._channel, self._uplink, self._layout = Channel(sock, TO_HOST), uplink, layout
        self._inbox, self._heard = Inbox(layout), deque[Any]()
        layout.logs.mkdir()
        self._rounds = Rounds()
        while not self._heard:
            self._heard.extend(self._channel.receive())
        brief = self._heard.popleft()
        if isinstance(brief, Close):
            raise EOFError
        uplink.heartbeat = 2 * brief.timing.heartbeat  # The answers to pings normally come sooner.
        self._watchdog = DriverWatchdog(brief.driver_address, brief.timing)
        self._receive_job()
        setup = self._settle_in(brief, exits)
        self._gate = None
        self._links = Links()
        if brief.address is not None:
            from budwood.backends.cluster.host_side.tunnel import TunnelServer

            try:
                sockets = Sockets(setup.host, setup.sockets, setup.tunnel)
                self._gate = TunnelServer(sockets, brief.address, brief.secret, brief.timing)
            except OSError as error:
                raise BudwoodError(f"cannot listen on {brief.address}: {error}") from None
            exits.callback(self._gate.close)
        remote = RemoteStorage(brief.remote) if brief.remote else None
        if remote is not None:
            remote.require_mark()
        self._agent = Agent(layout.root / JOB / PACKED, setup)
        self._courier = FileTransfer(layout, self._agent, uplink, remote)
        exits.callback(self._close)

    def _receive(self) -> None:
        self._heard.extend(self._channel.receive())
        self._watchdog.hear()

    def _receive_job(self) -> None:
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        while True:
            while self._heard:
                message = self._heard.popleft()
                if isinstance(message, Whole):
                    self._inbox.finish(message)
                    return
                self._obey(message)  # Until the host is open, that is a Piece, a Ping or a Close.
            if poller.poll(Rounds.interval * 1000):
                self._receive()
            if self._rounds.is_due():
                self._watchdog.check(self._rounds.stalled)

    def _settle_in(self, brief: HostConfig, exits: ExitStack) -> Setup:
        root = self._layout.root
        os.chdir(brief.directory if os.path.isdir(brief.directory) else root)
        os.environb.update(brief.variables)
        if brief.cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, brief.cores)
        if brief.address is not None:
            open_files.raise_limit(1 << 16)  # Each tunnel takes two descriptors.
            if interface := host.interfaces().get(brief.address):
                os.environ.setdefault(host.INTERFACE, interface)
        path = [*modules.search_path(root / JOB, brief.roots), *sys.path]
        os.mkdir(own := place_for_sockets(str(root)), 0o700)
        exits.callback(shutil.rmtree, own, ignore_errors=True)
        return replace(
            brief.setup, sys_path=path, root=str(root), sockets=f"{own}/s", tunnel=f"{own}/tunnel"
        )

    def serve(self) -> None:
        self._agent.listen(self._channel.socket, self._receive)
        is_open = False
        while True:
            while self._heard:
                self._obey(self._heard.popleft())
            self._courier.go_on()
            self._agent.wait(Rounds.interval, self._pass_on)
            if not is_open and (is_open := self._agent.is_ready):
                self._uplink.send(Opened(self._gate.port if self._gate else 0))
            if self._rounds.is_due():
                self._watchdog.check(self._rounds.stalled)
                self._courier.excuse_delays()
                if not self._uplink.is_behind:
                    self._courier.send_logs()
                if self._gate and (links := self._gate.links()) != self._links:
                    self._links = links
                    self._uplink.send(links)

    def _obey(self, message: Any) -> None:
        match message:
            case Launch():
                self._courier.launch(message)
            case Abort():
                self._courier.abort(message)
            case Discard():
                self._courier.discard(message.checkpoint)
            case Piece():
                self._inbox.add(message)
            case Whole():
                self._inbox.finish(message)
                self._courier.arrived(message.folder)
            case Devices():
                self._agent.set_gpus(message.gpus, message.withdrawn)
            case Neighbour():
                assert self._gate is not None
                self._gate.meet(message)
            case Watch():
                assert self._gate is not None
                self._gate.watch(message.hosts)
            case Ping():
                self._uplink.send(message, urgent=False)
            case Close():
                raise EOFError
            case _:
                self._agent.send(message)

    def _pass_on(self, news: Sequence[News]) -> None:
        for item in news:
            if isinstance(item, AttemptEvent):
                self._courier.pass_on(item)
            elif isinstance(item, WorkerNews):
                self._uplink.send(item, urgent=False)

    def _close(self) -> None:
        self._agent.stop_listening(self._channel.socket)
        self._pass_on(self._agent.close())
        self._courier.send_logs()
