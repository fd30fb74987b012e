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
    """The processes of one measurement, and the folder in which they write their figures.

    Leaving the `with` block kills the processes and their descendants, and removes the folder.
    """

    def __init__(self, checkout=ROOT):
        """The processes import Budwood from `checkout`, and the benchmarks from this checkout."""
        self._python_path = os.pathsep.join([str(ROOT), str(Path(checkout, "src"))])
        self._scratch = tempfile.TemporaryDirectory(prefix="bench")
        self.folder = Path(self._scratch.name)
        self.started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()
        self._scratch.cleanup()

    def start(self, module, *arguments):
        """Run a module of this package. It prints into the files "out" and "errors"."""
        settings = {
            "BENCHMARK_FOLDER": str(self.folder),
            "RAY_TMPDIR": os.environ.get("RAY_TMPDIR", str(self.folder)),
            "PYTHONPATH": self._python_path,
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
        """Wait for every process that was started, and raise if one has failed."""
        while self.started:
            if self.started.pop().wait() != 0:
                raise self._failure()

    def _failure(self):
        return RuntimeError((self.folder / "errors").read_text()[-3000:])

    def lines(self, name):
        """Return the lines that have been written so far to a file of the folder."""
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def numbers(self, name):
        return [float(line) for line in self.lines(name)]

    def check(self):
        """Raise if a process that was started has failed."""
        if any(process.poll() not in (None, 0) for process in self.started):
            raise self._failure()

    def wait_for(self, condition, seconds=300, what="the tool"):
        deadline = time.monotonic() + seconds
        while not condition():
            self.check()
            if time.monotonic() > deadline:
                raise RuntimeError(f"waited {seconds} s for {what}\n{self._failure()}")
            time.sleep(0.01)

    def processes(self):
        """Return every process that has this launch's folder in its environment.

        Ray's workers overwrite their environment with their title, so children count too.
        """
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
