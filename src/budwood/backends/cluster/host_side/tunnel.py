"""Tunnels, which join the private sockets of a group across hosts.

    worker ──Unix──▶ tunnel server ──TCP──▶ tunnel server ──Unix──▶ worker

The tunnel server's TCP port is the only port that a host keeps open. The server decodes nothing of
what passes through a tunnel. When the driver gives a host up, the tunnels to that host are cut, so
the workers here notice even if that host has closed nothing.

A tunnel that the network has cut only falls silent. So the server also keeps making new
connections to the hosts that it is told to probe, and the driver hears how those went.
"""

from __future__ import annotations

import asyncio
import os
import re
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import msgspec

from budwood.backends.cluster.handshake import authenticate
from budwood.backends.cluster.host_side import tunnel_protocol
from budwood.backends.cluster.host_side.link_health import LinkHealth, summarize
from budwood.backends.cluster.host_side.tunnel_protocol import TunnelRequest
from budwood.backends.cluster.messages import AddPeer, LinkReport, ProbePeers, RemovePeer
from budwood.backends.cluster.timing import Timing
from budwood.transport.framing import FrameTooLarge
from budwood.transport.sockets import CONNECTED, DialRequest, Sockets

_SECONDS_TO_CONNECT = 10
_PAUSE_AFTER_FAILED_CALL = 0.5
_PAUSE_AFTER_FAILED_ACCEPT = 0.1
_BACKLOG = 1024
_COPY_BYTES = 1 << 18
_GROUP_SOCKET_NAME = re.compile(r"\d+-\d+-\d+")
"""The form of `sockets.socket_name`. A tunnel leads to no socket with any other name."""

_Handler = Callable[[socket.socket], Awaitable[None]]


class TunnelServer:
    """Opens tunnels for the workers of this host, and accepts tunnels from other hosts.

    The server runs an event loop in a thread of its own. Only the public methods may be called
    from other threads.
    """

    def __init__(self, sockets: Sockets, address: str, secret: bytes, timing: Timing) -> None:
        self._sockets = sockets
        self._secret = secret
        self._timing = timing
        self._peers: dict[str, AddPeer] = {}
        self._removed_ports: defaultdict[str, set[int]] = defaultdict(set)
        """For each other host, the ports of its tunnel servers that the driver has given up."""
        self._hosts_to_probe: set[str] = set()
        self._links: dict[str, LinkHealth] = {}
        self._probe_tasks: dict[str, asyncio.Task[None]] = {}
        self._tunnel_tasks: defaultdict[str, set[asyncio.Task[Any]]] = defaultdict(set)
        """The task of each open tunnel, by the host at the other end."""
        self._all_tasks: set[asyncio.Task[None]] = set()
        """The event loop holds its tasks only weakly, so they might otherwise be collected."""

        self._family = socket.AF_INET6 if ":" in address else socket.AF_INET
        for_peers = socket.create_server((address, 0), family=self._family, backlog=_BACKLOG)
        for_workers = socket.create_server(sockets.tunnel, family=socket.AF_UNIX, backlog=_BACKLOG)
        self.port: int = for_peers.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._start_task(self._accept_forever(for_peers, self._serve_peer))
        self._start_task(self._accept_forever(for_workers, self._serve_worker))
        self._thread = threading.Thread(target=self._run_loop, name="budwood-tunnel", daemon=True)
        self._thread.start()

    def handle(self, message: AddPeer | RemovePeer | ProbePeers) -> None:
        """Act on the driver's news of the other hosts."""
        self._loop.call_soon_threadsafe(self._handle, message)

    def link_report(self) -> LinkReport:
        """Returns what the probes have found so far."""
        return summarize(self._links.copy(), time.monotonic())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _run_loop(self) -> None:
        with closing(self._loop):
            self._loop.run_forever()
            tasks = list(self._all_tasks)
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._all_tasks.add(task)
        task.add_done_callback(self._all_tasks.discard)
        return task

    # The other hosts

    def _handle(self, message: AddPeer | RemovePeer | ProbePeers) -> None:
        match message:
            case AddPeer():
                self._peers[message.host] = message
                self._removed_ports[message.host].discard(message.port)
            case RemovePeer():
                self._remove_peer(message.host)
            case ProbePeers():
                self._hosts_to_probe = set(message.hosts)
        self._update_probe_tasks()

    def _remove_peer(self, host: str) -> None:
        if (peer := self._peers.pop(host, None)) is not None:
            self._removed_ports[host].add(peer.port)
            for task in self._tunnel_tasks[host]:
                task.cancel()

    def _update_probe_tasks(self) -> None:
        wanted = self._hosts_to_probe & self._peers.keys()
        for host in self._probe_tasks.keys() - wanted:
            self._probe_tasks.pop(host).cancel()
            del self._links[host]
        for host in wanted - self._probe_tasks.keys():
            self._links[host] = LinkHealth(self._timing)
            self._probe_tasks[host] = self._start_task(self._probe_forever(host, self._links[host]))

    async def _probe_forever(self, host: str, link: LinkHealth) -> None:
        while True:
            link.begin_probe(time.monotonic())
            error = await self._probe(self._peers[host])
            link.end_probe(time.monotonic(), error)
            await asyncio.sleep(self._timing.heartbeat)

    async def _probe(self, peer: AddPeer) -> str | None:
        """Returns why the peer's tunnel server cannot be reached, or None if it can."""
        try:
            with socket.socket(self._family) as peer_socket:
                await self._call_peer(peer_socket, peer, self._timing.probe)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else "no answer"
            return f"{peer.address}, port {peer.port}: {cause}"
        return None

    async def _call_peer(self, peer_socket: socket.socket, peer: AddPeer, timeout: float) -> None:
        peer_socket.setblocking(False)
        async with asyncio.timeout(timeout):
            await self._loop.sock_connect(peer_socket, (peer.address, peer.port))
            await authenticate(peer_socket, self._secret, is_caller=True)

    # Tunnels

    async def _accept_forever(self, listener: socket.socket, handler: _Handler) -> None:
        listener.setblocking(False)
        with listener:
            while True:
                try:
                    sock, _ = await self._loop.sock_accept(listener)
                except OSError:  # The descriptors have run out, until some callers time out.
                    await asyncio.sleep(_PAUSE_AFTER_FAILED_ACCEPT)
                else:
                    self._start_task(_serve_and_close(sock, handler))

    async def _serve_worker(self, worker_socket: socket.socket) -> None:
        """Open a tunnel for a worker of this host. The worker sees a failure as a closed socket."""
        dial = await tunnel_protocol.receive_request(worker_socket, DialRequest)
        peer = self._peers.get(dial.host)
        if peer is None:
            return
        with self._cut_when_removed(dial.host), socket.socket(self._family) as peer_socket:
            try:
                await self._call_peer(peer_socket, peer, _SECONDS_TO_CONNECT)
            except OSError:
                await asyncio.sleep(_PAUSE_AFTER_FAILED_CALL)  # The worker will try again at once.
                raise
            request = TunnelRequest(dial.name, self._sockets.host, self.port)
            await tunnel_protocol.send_request(peer_socket, request)
            await self._copy_both_ways(worker_socket, peer_socket)

    async def _serve_peer(self, peer_socket: socket.socket) -> None:
        """Lead a tunnel from another host to a worker of this host."""
        async with asyncio.timeout(_SECONDS_TO_CONNECT):
            await authenticate(peer_socket, self._secret, is_caller=False)
            request = await tunnel_protocol.receive_request(peer_socket, TunnelRequest)
        if not _GROUP_SOCKET_NAME.fullmatch(request.socket_name):
            return
        if request.caller_port in self._removed_ports[request.caller_host]:
            return
        with (
            self._cut_when_removed(request.caller_host),
            socket.socket(socket.AF_UNIX) as worker_socket,
        ):
            worker_socket.setblocking(False)
            await self._loop.sock_connect(worker_socket, self._sockets.path(request.socket_name))
            await self._loop.sock_sendall(peer_socket, CONNECTED)
            await self._copy_both_ways(worker_socket, peer_socket)

    @contextmanager
    def _cut_when_removed(self, host: str) -> Iterator[None]:
        """Inside this block, the current task is cancelled if the driver gives up `host`."""
        task = asyncio.current_task()
        assert task is not None
        self._tunnel_tasks[host].add(task)
        try:
            yield
        finally:
            self._tunnel_tasks[host].discard(task)

    async def _copy_both_ways(self, first: socket.socket, second: socket.socket) -> None:
        await asyncio.gather(
            self._copy(first, second), self._copy(second, first), return_exceptions=True
        )

    async def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := await self._loop.sock_recv(source, _COPY_BYTES):
                await self._loop.sock_sendall(sink, data)
                await asyncio.sleep(0)  # Neither call lets other tasks run unless it has to wait.
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


async def _serve_and_close(sock: socket.socket, handler: _Handler) -> None:
    """Serve one connection. A failure or a malformed request only closes that connection."""
    with sock, suppress(OSError, FrameTooLarge, msgspec.DecodeError, UnicodeDecodeError):
        await handler(sock)
