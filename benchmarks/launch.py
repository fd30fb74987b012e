"""Starting a tool's processes in a scratch folder, and knowing all that they start in turn."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent


class Launch:
    def __init__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="bench")
        self.folder = Path(self._scratch.name)
        self.started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()
        self._scratch.cleanup()

    def start(self, module, *arguments):
        settings = {
            "BENCHMARK_FOLDER": str(self.folder),
            "RAY_TMPDIR": os.environ.get("RAY_TMPDIR", str(self.folder)),
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
        }
        with open(self.folder / "out", "a") as out, open(self.folder / "errors", "a") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)],
                env=os.environ | settings,
                stdout=out,
                stderr=errors,
            )
        self.started.append(process)
        return process

    def finish(self):
        while self.started:
            if self.started.pop().wait() != 0:
                raise RuntimeError((self.folder / "errors").read_text()[-3000:])

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def numbers(self, name):
        return [float(line) for line in self.lines(name)]

    def wait_for(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline or any(process.poll() for process in self.started):
                raise RuntimeError((self.folder / "errors").read_text()[-3000:])
            time.sleep(0.01)

    def processes(self):
        """Ray's workers overwrite their environment with their title, so children count too."""
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("BENCHMARK_FOLDER") == str(self.folder):
                    found |= {process, *process.children(recursive=True)}
        return found

    def kill_all(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        while self.started:
            self.started.pop().wait()
