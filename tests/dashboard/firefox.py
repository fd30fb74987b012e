"""Driving an installed Firefox through WebDriver BiDi, which needs no driver program."""

import asyncio
import itertools
import json
import shutil
import subprocess
from contextlib import contextmanager, suppress

import aiohttp

from tests.helpers import wait_for

PROGRAM = shutil.which("firefox") or shutil.which("firefox-esr")
_NO_BACKGROUND_CONNECTIONS = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.newtabpage.enabled": False,
    "browser.region.network.url": "",
    "browser.region.update.enabled": False,
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.safebrowsing.update.enabled": False,
    "browser.search.update": False,
    "browser.topsites.contile.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.blocklist.enabled": False,
    "extensions.getAddons.cache.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,  # This stops whatever the others miss. The tests need no name.
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "toolkit.telemetry.enabled": False,
}


class Tab:
    """The one tab of a Firefox. `errors` has the errors that the tab's pages have logged."""

    def __init__(self, runner, socket):
        self.errors = []
        self._runner = runner
        self._socket = socket
        self._ids = itertools.count()
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.create", type="tab")["context"]
        size = {"width": 1300, "height": 900}
        self._send("browsingContext.setViewport", context=self._context, viewport=size)

    def _send(self, method, **parameters):
        command = {"id": next(self._ids), "method": method, "params": parameters}
        self._runner.run(self._socket.send_json(command))
        while (message := self._runner.run(self._socket.receive_json()))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def reload(self):
        self._send("browsingContext.reload", context=self._context, wait="complete")

    def evaluate(self, expression):
        answer = self._send(
            "script.evaluate",
            expression=f"JSON.stringify(({expression}) ?? null)",
            target={"context": self._context},
            awaitPromise=False,
        )
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({selector!r})].map(n => n.textContent)"
        )

    def drag(self, selector, start, end):
        """Drag over an element. Both points are shares of the element's width and height."""
        wait_for(lambda: self.texts(selector))
        box = self.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect()")

        def move_to(x, y):
            x = round(box["x"] + x * box["width"])
            y = round(box["y"] + y * box["height"])
            return {"type": "pointerMove", "x": x, "y": y}

        press = {"type": "pointerDown", "button": 0}
        release = {"type": "pointerUp", "button": 0}
        self._perform("pointer", [move_to(*start), press, move_to(*end), release])

    def click(self, selector):
        self.drag(selector, (0.5, 0.5), (0.5, 0.5))

    def type(self, text):
        kinds = ("keyDown", "keyUp")
        self._perform("key", [{"type": kind, "value": key} for key in text for kind in kinds])

    def _perform(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._send("input.performActions", context=self._context, actions=[source])


@contextmanager
def firefox(profile):
    """Start a headless Firefox with its profile in an empty folder, and yield its tab."""
    preferences = _NO_BACKGROUND_CONNECTIONS.items()
    lines = [f'user_pref("{name}", {json.dumps(value)});' for name, value in preferences]
    (profile / "user.js").write_text("\n".join(lines))

    def read_port():
        with suppress(OSError, ValueError):
            return json.loads((profile / "WebDriverBiDiServer.json").read_text())["ws_port"]

    async def connect(port):
        session = aiohttp.ClientSession()
        return session, await session.ws_connect(f"ws://127.0.0.1:{port}/session")

    options = ["--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen([PROGRAM, *options]) as process, asyncio.Runner() as runner:
        try:
            session, socket = runner.run(connect(wait_for(read_port, seconds=180)))
            try:
                yield Tab(runner, socket)
            finally:
                runner.run(session.close())
        finally:
            process.terminate()
