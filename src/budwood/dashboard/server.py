"""Serving a run to browsers on this machine. Nothing here writes to the run."""

from __future__ import annotations

import gc
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from budwood.dashboard import content, wire
from budwood.dashboard.job_page import job_page
from budwood.dashboard.runs_page import runs_figure, runs_page
from budwood.dashboard.trial_page import trial_curves, trial_page
from budwood.errors import BudwoodError, StorageError, needs
from budwood.layout import Layout
from budwood.results.comparison import name_runs, require_different_paths
from budwood.results.contents import RunContents
from budwood.results.run import load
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
    from starlette.routing import BaseRoute, Mount, Route

_ADDRESS = "127.0.0.1"
_DEFAULT_PORT = 8377
_ALLOWED_HOSTS = [_ADDRESS, "localhost"]
"""A request for any other name may come from a web site that has pointed its name at this machine,
in order to read the answers."""
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
"""Python would ask the registry of Windows, which may call a script plain text."""
_LOG_CHARACTERS = 200_000
_MAX_SHARE_OF_TIME_FOR_LOADING = 0.2
_LONGEST_REST_SECONDS = 3

_Answer = Callable[[Selection, dict[str, Any]], Any]
"""Takes the selected trials and a request's parameters, and returns the data to send."""


class _RunCache:
    """Holds the loaded run for all requests, and loads it again when its record has changed."""

    def __init__(self, folder: str) -> None:
        self._layout = Layout.at(folder)
        with snapshot(self._layout):
            pass  # This raises if there is no run, before the server starts.
        self._lock = threading.Lock()
        self._run: RunContents | None = None
        self._loaded_fingerprint: list[object] = []
        self._no_reload_before = 0.0
        self._last_load_seconds = 0.0
        self._versions: WeakKeyDictionary[RunContents, str] = WeakKeyDictionary()

    def select(self, where: str | None, may_reload: bool) -> Selection:
        """Return the trials that pass a filter."""
        with self._lock:
            if self._run is None or (may_reload and self._is_reload_due()):
                self._run = self._load()
            selection = Selection(self._run, where)
            # This fills the run's cache of rows under the lock, and not once in each thread.
            _ = selection.columns
        return selection

    def version_of(self, run: RunContents) -> str:
        """Return a text that differs for each load, so that the page knows when to redraw."""
        return self._versions[run]

    def _is_reload_due(self) -> bool:
        if time.monotonic() < self._no_reload_before:
            return False
        return self._fingerprint() != self._loaded_fingerprint

    def _load(self) -> RunContents:
        began = time.monotonic()
        # The fingerprint is taken first, so that a change during the load causes another load.
        fingerprint = self._fingerprint()
        run = load(self._layout.root)
        self._loaded_fingerprint = fingerprint
        self._versions[run] = os.urandom(8).hex()
        self._rest_after_load(time.monotonic() - began)
        return run

    def _rest_after_load(self, seconds: float) -> None:
        """Put off the next load of a large run, so that loading leaves the CPU to the trials.

        One slow load may be due to a cold disk or a busy moment, so it takes two to cause a rest.
        """
        usual_seconds = min(seconds, self._last_load_seconds)
        self._last_load_seconds = seconds
        rest = usual_seconds / _MAX_SHARE_OF_TIME_FOR_LOADING - usual_seconds
        self._no_reload_before = time.monotonic() + min(rest, _LONGEST_REST_SECONDS)

    def _fingerprint(self) -> list[object]:
        """Return facts that change whenever the record changes, or a driver starts or ends."""
        facts: list[object] = [lock.is_held(self._layout)]
        record = self._layout.record
        for path in (record, record.with_name(f"{record.name}-wal")):
            with suppress(OSError):
                status = path.stat()
                if status.st_size > 0:  # A mere reader can make an empty log come and go.
                    facts += [status.st_mtime_ns, status.st_size]
        return facts


def _file_route(url_path: str, file: Path) -> Route:
    def respond(request: Request) -> Response:
        return FileResponse(file, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return Route(f"/{url_path}", respond)


def _data_route(cache: _RunCache, path: str, answer: _Answer, may_reload: bool = False) -> Route:
    def respond(request: Request) -> Response:
        parameters = {**request.query_params, **request.path_params}
        try:
            body = answer(cache.select(parameters.get("where"), may_reload), parameters)
            status = HTTPStatus.OK
        except ValueError as error:
            body = {"problem": str(error)}
            status = HTTPStatus.BAD_REQUEST
        except StorageError as error:
            body = {"problem": str(error)}
            status = HTTPStatus.SERVICE_UNAVAILABLE
        return Response(wire.encode(body), status, _HEADERS, "application/json")

    return Route(f"/api/{path}", respond)


def _routes_of(cache: _RunCache, all_caches: list[_RunCache]) -> list[BaseRoute]:
    """Return the routes of one run's dashboard, which can also compare that run with the others."""

    def compared_runs() -> dict[str, RunContents]:
        return name_runs([each.select(None, may_reload=False).run for each in all_caches])

    def overview(selection: Selection, parameters: dict[str, Any]) -> Any:
        versions = [cache.version_of(selection.run)]
        for other in all_caches:
            if other is not cache:
                versions.append(other.version_of(other.select(None, may_reload=True).run))
        return content.overview(selection) | {
            "version": "-".join(versions),
            "runCount": len(all_caches),
        }

    def job(selection: Selection, parameters: dict[str, Any]) -> Any:
        return job_page(selection)

    def runs(selection: Selection, parameters: dict[str, Any]) -> Any:
        return runs_page(compared_runs())

    def figure_of_runs(selection: Selection, parameters: dict[str, Any]) -> Any:
        return runs_figure(compared_runs(), parameters.get("metric") or None)

    def leaders(selection: Selection, parameters: dict[str, Any]) -> Any:
        all_columns = parameters.get("columns") == "all"
        return content.table(selection, only_leaders=True, all_columns=all_columns)

    def trials(selection: Selection, parameters: dict[str, Any]) -> Any:
        return content.table(selection, all_columns=parameters.get("columns") == "all")

    def trial(selection: Selection, parameters: dict[str, Any]) -> Any:
        return trial_page(selection, parameters["number"], _LOG_CHARACTERS)

    def curves(selection: Selection, parameters: dict[str, Any]) -> Any:
        return trial_curves(selection, parameters["number"], int(parameters.get("page", 1)))

    def figure(selection: Selection, parameters: dict[str, Any]) -> Any:
        pair = (parameters["x"], parameters["y"]) if {"x", "y"} <= parameters.keys() else None
        return content.figure(selection, parameters["view"], parameters.get("metric") or None, pair)

    assets = [tag["name"] for tag in content.ASSET_TAG.finditer(content.page_html())]
    return [
        _file_route("", content.STATIC / "index.html"),
        _file_route("plotly.js", content.plotly_script()),
        *(_file_route(name, content.STATIC / name) for name in assets),
        # The page asks for the run first. Only that request may reload, so that all the panels
        # show the same moment.
        _data_route(cache, "run", overview, may_reload=True),
        _data_route(cache, "leaders", leaders),
        _data_route(cache, "trials", trials),
        _data_route(cache, "trial/{number:int}", trial),
        _data_route(cache, "trial/{number:int}/curves", curves),
        _data_route(cache, "view/{view}", figure),
        _data_route(cache, "job", job),
        _data_route(cache, "runs", runs),
        _data_route(cache, "runs/figure", figure_of_runs),
    ]


def _application(caches: list[_RunCache]) -> Starlette:
    """Serve the first run at the root, and each run under its number, as in "/runs/2/"."""
    routes = _routes_of(caches[0], caches)
    for number, cache in enumerate(caches, start=1):
        routes.append(Mount(f"/runs/{number}", routes=_routes_of(cache, caches)))
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, _ALLOWED_HOSTS)])


def _listen(port: int | None) -> socket.socket:
    """Listen on the given port. With none, use the default port or, if that is taken, any other."""
    try:
        return socket.create_server((_ADDRESS, _DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        raise BudwoodError(f"cannot use port {port}: {error.strerror}") from None


def serve(folders: Sequence[str], port: int | None, announce: Callable[[str], None]) -> None:
    """Serve the dashboard until the process is interrupted. `announce` is called with the URL."""
    require_different_paths([Layout.at(folder).root for folder in folders])
    caches = [_RunCache(folder) for folder in folders]
    application = _application(caches)
    gc.set_threshold(200_000)  # Collections would take a quarter of the time to read a large run.

    def preload() -> None:
        """Load the run while the browser loads its scripts."""
        with suppress(StorageError):  # The page's own request meets the error again, and shows it.
            for cache in caches:
                cache.select(None, may_reload=True)

    threading.Thread(target=preload, daemon=True).start()
    with _listen(port) as listener:
        _, bound_port = listener.getsockname()
        first_page = "/#runs" if len(caches) > 1 else ""
        announce(f"http://{_ADDRESS}:{bound_port}{first_page}")
        settings = uvicorn.Config(application, log_level="warning", lifespan="off", ws="none")
        uvicorn.Server(settings).run([listener])
