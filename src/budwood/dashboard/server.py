"""Serving a run to browsers on this machine. Nothing here writes to the run."""

from __future__ import annotations

import gc
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from budwood.dashboard import content
from budwood.errors import BudwoodError, StorageError, needs
from budwood.layout import Layout
from budwood.results.export import to_json
from budwood.results.run import Run, load
from budwood.results.selection import Selection
from budwood.store import lock
from budwood.store.reader import snapshot

with needs("ui", "the dashboard"):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.requests import Request
    from starlette.responses import FileResponse, Response
    from starlette.routing import Route

_PORT, _LOG_CHARACTERS = 8377, 200_000
_HOSTS = ["127.0.0.1", "localhost"]
"""Any other name may be a site that has pointed its own at this machine, to read the answers."""
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class _Source:
    """The run, read again when it has changed, but for a fifth of the time at most."""

    def __init__(self, folder: str) -> None:
        self._layout, self._lock = Layout.at(folder), threading.Lock()
        with snapshot(self._layout):  # It raises if there is no run.
            self._seen: object = None
        self._run: Run | None = None
        self._next_look = 0.0
        self.versions: WeakKeyDictionary[Run, str] = WeakKeyDictionary()

    def _marks(self) -> object:
        marks: list[object] = [lock.is_held(self._layout)]
        for suffix in ("", "-wal"):
            with suppress(OSError):
                stat = self._layout.record.with_name(self._layout.record.name + suffix).stat()
                marks += [(stat.st_mtime_ns, stat.st_size)] * bool(stat.st_size)
        return marks

    def select(self, where: str | None, may_reload: bool) -> Selection:
        with self._lock:
            began = time.monotonic()
            is_due = may_reload and began >= self._next_look
            if self._run is None or (is_due and self._marks() != self._seen):
                marks = self._marks()
                self._run, self._seen = load(self._layout.root), marks
                self._next_look = began + 5 * (time.monotonic() - began)
            self.versions.setdefault(self._run, str(began))
            selection = Selection(self._run, where)
            _ = selection.columns  # Once, and not in each thread.
        return selection


def _application(source: _Source) -> Starlette:
    def data(path: str, answer: Callable[[Selection, Any], Any]) -> Route:
        def respond(request: Request) -> Response:
            given, code = {**request.query_params, **request.path_params}, 200
            try:
                body = answer(source.select(given.get("where"), path == "run"), given)
            except ValueError as error:
                body, code = {"problem": str(error)}, 400
            except StorageError as error:
                body, code = {"problem": str(error)}, 503
            return Response(to_json(body), code, _HEADERS, "application/json")

        return Route(f"/api/{path}", respond)

    def file(url: str, path: Any) -> Route:
        return Route(f"/{url}", lambda _: FileResponse(path, headers=_HEADERS))

    routes = [
        file("", content.STATIC / "index.html"),
        file("plotly.js", content.plotly_script()),
        *(file(name, content.STATIC / name) for name in (*content.SCRIPTS, "style.css")),
        data("run", lambda s, _: content.overview(s) | {"version": source.versions[s.run]}),
        data("leaders", lambda s, _: content.table(s, only_leaders=True)),
        data("trials", lambda s, _: content.table(s)),
        data("trial/{number:int}", lambda s, q: content.trial(s, q["number"], _LOG_CHARACTERS)),
        data("view/{view}", lambda s, q: content.figure(s, q["view"], q.get("metric"))),
    ]
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, _HOSTS)])


def _listening(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_HOSTS[0], _PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listening(0)
        raise BudwoodError(f"cannot use port {port}: {error.strerror}") from None


def serve(folder: str, port: int | None, announce: Callable[[str], None]) -> None:
    application = _application(source := _Source(folder))
    gc.set_threshold(200_000)  # Collections would take a quarter of the time to read a large run.

    def read_ahead() -> None:
        """While the browser loads its scripts. A fault shows on the page."""
        with suppress(StorageError):
            source.select(None, may_reload=True)

    threading.Thread(target=read_ahead, daemon=True).start()
    with _listening(port) as listener:
        announce(f"http://{_HOSTS[0]}:{listener.getsockname()[1]}")
        settings = uvicorn.Config(application, log_level="warning", lifespan="off", ws="none")
        uvicorn.Server(settings).run([listener])
