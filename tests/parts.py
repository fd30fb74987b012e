"""`python -m tests.parts` runs all tests, in parts that each have a pytest process of their own.

Its arguments go to pytest, and `pytest --part NAME` runs one part. The parts are plain processes,
as the threads of a plugin such as xdist would keep runs from forking.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = (
    "cluster",
    "groups",
    "integrations",
    "processes",
    "torch",
    "programs",
    "partitions",
    "algorithms",
    "browser",
    "install",
)
"""They begin in this order. The short ones are last, so that no core is idle for long."""
WITHOUT_TORCH = ("processes", "algorithms")
THAT_FORK = (*WITHOUT_TORCH, "torch", "groups")
"""The tests of these parts start their runs in pytest's own process."""
_PARTS_AT_A_TIME = 4
"""Many tests wait for timers or for other processes, so fewer parts would leave a core idle."""

_PART_OF_PREFIX = {
    "tests/cluster/test_partitions.py": "partitions",
    "tests/cluster/": "cluster",
    "tests/parallel/": "groups",
    "tests/servers/": "groups",
    "tests/corpus/": "programs",
    "tests/integrations/": "integrations",
    "tests/test_docs.py": "programs",
    "tests/test_examples.py": "programs",
    "tests/dashboard/test_loading.py": "torch",
    "tests/dashboard/test_plots": "torch",
    "tests/dashboard/": "browser",
    "tests/test_install.py": "install",
    "tests/test_site.py": "install",
    "tests/backends/isolation/": "torch",
    "tests/checkpoints/test_old_names.py": "torch",
    "src/": "torch",
}
_IMPORTS_TORCH = re.compile(
    r"^(import|from) (torch|budwood\.torch|tests\.(parallel|servers))", re.M
)
_ABOUT_ALGORITHMS = ("api", "core", "schedule", "search", "space")
_MEMORY = Path("/dev/shm")
_LEAST_FREE_MEMORY = 2 << 30


def part_of(file):
    """Returns the one part to which a file of tests belongs.

    The files that import torch are kept from the rest. A fork of a process that holds torch is
    several times as dear, and each checkpoint there also saves torch's random state.
    """
    name = file.resolve().relative_to(ROOT).as_posix()
    for prefix, part in _PART_OF_PREFIX.items():
        if name.startswith(prefix):
            return part
    if _IMPORTS_TORCH.search(file.read_text()):
        return "torch"
    return "algorithms" if name.split("/")[1] in _ABOUT_ALGORITHMS else "processes"


class OnlyPart:
    """A plugin that keeps pytest from importing the files of all other parts."""

    def __init__(self, part):
        self._part = part

    def pytest_ignore_collect(self, collection_path):
        if collection_path.suffix == ".py" and part_of(collection_path) != self._part:
            return True
        return None

    def pytest_collection_modifyitems(self, items):
        """pytest ignores no file that is named on its command line."""
        own_files = {file for file in {item.path for item in items} if part_of(file) == self._part}
        items[:] = [item for item in items if item.path in own_files]


def _has_room_in_memory():
    return _MEMORY.is_dir() and shutil.disk_usage(_MEMORY).free >= _LEAST_FREE_MEMORY


def _run(part, arguments):
    """Returns the exit status of the part's pytest, and a report with its output."""
    command = [Path(sys.executable).with_name("pytest"), "--quiet", "-p", "no:cacheprovider"]
    began = time.monotonic()
    with ExitStack() as cleanup:
        # These tests write thousands of checkpoints, and none of them is about the disk.
        if part == "algorithms" and _has_room_in_memory():
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir=_MEMORY))
            command.append(f"--basetemp={folder}")
        # This is no pipe, as a process that outlived its test would keep a pipe open.
        log = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        status = subprocess.call(
            [*command, f"--part={part}", *arguments],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        log.seek(0)
        return status, f"The part {part!r} took {time.monotonic() - began:.0f} s:\n{log.read()}"


def main(arguments):
    failures = 0
    pool = ThreadPoolExecutor(_PARTS_AT_A_TIME)
    try:
        for finished in as_completed([pool.submit(_run, part, arguments) for part in PARTS]):
            status, report = finished.result()
            print(report, flush=True)
            # The arguments may leave a part with no test, for which pytest has the status 5.
            if status != 0 and not (status == 5 and arguments):
                failures += 1
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, no further part begins.
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
