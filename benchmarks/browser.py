"""A real browser on a real `budwood dashboard`, for the tests and the benchmark."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
_NO_NETWORK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


@contextmanager
def chromium():
    """Yield a headless browser that can reach only this machine."""
    path = next(filter(None, map(shutil.which, _BROWSER_NAMES)), None)
    assert path, f"none of {_BROWSER_NAMES} is on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[_NO_NETWORK])


@contextmanager
def dashboard(*folders, python=sys.executable):
    """Serve the dashboard of one run folder or of several, and yield its URL."""
    command = [python, "-m", "budwood", "dashboard", *folders, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.kill()


def settled(page):
    """Wait until all that was asked for is drawn."""
    page.wait_for_selector('main[aria-busy="false"]')
