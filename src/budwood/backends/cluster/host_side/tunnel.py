"""The one port that a host opens: it joins the private sockets of a group across hosts.

Both ends prove that they know the run's secret, in messages of a fixed size, before either reads
anything else. The gate decodes nothing of what then passes through. When the driver gives a host
up, its tunnels are cut, so the workers here notice even if that host has closed nothing.

A tunnel that the network has cut only falls silent. So the gate also keeps making new connections
to the hosts that it is told to watch, and the driver hears how those went.
"""

from __future__ import annotations

import asyncio
import hmac
import os
import re
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from budwood.backends.cluster.host_side.link_health import Link, summarize
from budwood.backends.cluster.messages import Links, Neighbour
from budwood.backends.cluster.timing import Timing
from budwood.transport.sockets import CONNECTED, Sockets

_NONCE = _PROOF = 32
_REQUEST = 512
_SECONDS_TO_CONNECT = 10
_PAUSE_AFTER_FAILING = 0.5
_NAME = re.compile(r"\d+-\d+-\d+")


class TunnelServer:
    def __init__(self, sockets: Sockets, address: str, secret: bytes, timing: Timing) -> None:
        self._sockets = sockets
        self._secret = secret
        self._timing = timing
        self._watched: frozenset[str] = frozenset()
        self._links: dict[str, Link] = {}
        self._probing: dict[str, asyncio.Task[None]] = {}
        self._family = socket.AF_INET6 if ":" in address else socket.AF_INET
        outer = socket.create_server((address, 0), family=self._family, backlog=1024)
        inner = socket.create_server(sockets.tunnel, family=socket.AF_UNIX, backlog=1024)
        self.port: int = outer.getsockname()[1]
        self._neighbours: dict[str, Neighbour] = {}
        self._gone: set[tuple[str, int]] = set()
        self._tunnels: defaultdict[str | None, set[asyncio.Task[Any]]] = defaultdict(set)
        """By the host at the other end. Under None are all, or they might be collected."""
        self._loop = asyncio.new_event_loop()
        for listener, handle in ((outer, self._let_in), (inner, self._lead_out)):
            self._start(self._accept(listener, handle))
        self._thread = threading.Thread(target=self._work, name="budwood-gate", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        with closing(self._loop):
            self._loop.run_forever()
            for task in (tasks := list(self._tunnels[None])):
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def meet(self, neighbour: Neighbour) -> None:
        self._loop.call_soon_threadsafe(self._meet, neighbour)

    def _meet(self, neighbour: Neighbour) -> None:
        if neighbour.port:
            self._neighbours[neighbour.host] = neighbour
            self._gone.discard((neighbour.host, neighbour.port))
        elif old := self._neighbours.pop(neighbour.host, None):
            self._gone.add((old.host, old.port))
            for tunnel in self._tunnels[old.host]:
                tunnel.cancel()
        self._watch(self._watched)

    def watch(self, hosts: Iterable[str]) -> None:
        """From now on, keep probing just these hosts."""
        self._loop.call_soon_threadsafe(self._watch, frozenset(hosts))

    def links(self) -> Links:
        return summarize(self._links.copy(), time.monotonic())

    def _watch(self, hosts: frozenset[str]) -> None:
        self._watched = hosts
        known = hosts & self._neighbours.keys()
        for host in self._probing.keys() - known:
            self._probing.pop(host).cancel()
            del self._links[host]
        for host in known - self._probing.keys():
            self._links[host] = Link(self._timing)
            self._probing[host] = self._start(self._keep_probing(host, self._links[host]))

    async def _keep_probing(self, host: str, link: Link) -> None:
        while True:
            link.begin_probe(time.monotonic())
            error = await self._probe(self._neighbours[host])
            link.end_probe(time.monotonic(), error)
            await asyncio.sleep(self._timing.heartbeat)

    async def _probe(self, neighbour: Neighbour) -> str | None:
        """Returns why the neighbour's gate cannot be reached, or None if it can."""
        try:
            with socket.socket(self._family) as far:
                await self._call(far, neighbour, self._timing.probe)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else "no answer"
            return f"{neighbour.address}, port {neighbour.port}: {cause}"
        return None

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tunnels[None].add(task := self._loop.create_task(work))
        task.add_done_callback(self._tunnels[None].discard)
        return task

    async def _accept(
        self, listener: socket.socket, handle: Callable[[socket.socket], Awaitable[None]]
    ) -> None:
        async def serve(sock: socket.socket) -> None:
            with sock, suppress(OSError, ValueError):
                await handle(sock)

        listener.setblocking(False)
        with listener:
            while True:
                try:
                    self._start(serve((await self._loop.sock_accept(listener))[0]))
                except OSError:  # Out of descriptors, until some callers have timed out.
                    await asyncio.sleep(0.1)

    @contextmanager
    def _to(self, host: str) -> Iterator[None]:
        task = asyncio.current_task()
        assert task is not None
        self._tunnels[host].add(task)
        try:
            yield
        finally:
            self._tunnels[host].discard(task)

    async def _read(self, sock: socket.socket, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._loop.sock_recv(sock, size - len(data))):
                raise ConnectionResetError
            data += more
        return data

    async def _shake_hands(self, sock: socket.socket, is_caller: bool) -> None:
        """The caller proves itself first, so a stranger learns nothing."""
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await self._loop.sock_sendall(sock, ours := os.urandom(_NONCE))
        theirs = await self._read(sock, _NONCE)
        nonces = ours + theirs if is_caller else theirs + ours
        for role in (b"caller", b"called"):
            proof = hmac.digest(self._secret, role + nonces, "sha256")
            if (role == b"caller") == is_caller:
                await self._loop.sock_sendall(sock, proof)
            elif not hmac.compare_digest(await self._read(sock, _PROOF), proof):
                raise PermissionError

    async def _let_in(self, far: socket.socket) -> None:
        async with asyncio.timeout(_SECONDS_TO_CONNECT):
            await self._shake_hands(far, is_caller=False)
            name, port, host = (await self._read(far, _REQUEST)).decode().rstrip().split(" ", 2)
        if not _NAME.fullmatch(name) or (host, int(port)) in self._gone:
            return
        with self._to(host), socket.socket(socket.AF_UNIX) as near:
            near.setblocking(False)
            await self._loop.sock_connect(near, f"{self._sockets.folder}/{name}")
            await self._loop.sock_sendall(far, CONNECTED)
            await self._join(near, far)

    async def _lead_out(self, near: socket.socket) -> None:
        name, host = (await self._loop.sock_recv(near, _REQUEST)).decode().rstrip().split(" ", 1)
        if (neighbour := self._neighbours.get(host)) is None:
            return
        with self._to(host), socket.socket(self._family) as far:
            try:
                await self._call(far, neighbour, _SECONDS_TO_CONNECT)
            except OSError:
                await asyncio.sleep(_PAUSE_AFTER_FAILING)  # The worker will try again at once.
                raise
            request = f"{name} {self.port} {self._sockets.host}".encode().ljust(_REQUEST)
            await self._loop.sock_sendall(far, request)
            await self._join(near, far)

    async def _call(self, far: socket.socket, neighbour: Neighbour, seconds: float) -> None:
        far.setblocking(False)
        async with asyncio.timeout(seconds):
            await self._loop.sock_connect(far, (neighbour.address, neighbour.port))
            await self._shake_hands(far, is_caller=True)

    async def _join(self, near: socket.socket, far: socket.socket) -> None:
        async def pump(source: socket.socket, sink: socket.socket) -> None:
            with suppress(OSError):
                while data := await self._loop.sock_recv(source, 1 << 18):
                    await self._loop.sock_sendall(sink, data)
                    await asyncio.sleep(0)  # Neither call lets others go on unless it must wait.
            with suppress(OSError):
                sink.shutdown(socket.SHUT_WR)

        await asyncio.gather(pump(near, far), pump(far, near), return_exceptions=True)
