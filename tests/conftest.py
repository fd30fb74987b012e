"""The fixtures that all tests share. Each test runs in an empty folder of its own."""

import gc
import itertools
import os
import signal
import sys
import threading

import pytest

import budwood as bw
from benchmarks.search.clock import skipping_time
from budwood.system import forks, gpus
from budwood.system.cores import allowed_cores
from tests import parts
from tests.helpers import Scripts, with_quick_startup
from tests.preload import preload

# The libraries that the integrations are tested with would otherwise call home.
os.environ |= {"HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
# The idle threads of OpenMP and OpenBLAS would otherwise spin, on cores that other tests need.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}
os.environ["PYTHONPATH"] = with_quick_startup(os.environ.get("PYTHONPATH"))
# A shell's background job ignores Ctrl-C, and the programs that it starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_BACKENDS = ["local", "inline"] if forks.HAS_WORKER_PROCESSES else ["inline"]
"""The backends of one host. The fixtures use the first, unless a test names another."""


def pytest_addoption(parser):
    parser.addoption("--part", choices=parts.PARTS, help="run only this part of the tests")


def pytest_configure(config):
    if part := config.getoption("part"):
        config.pluginmanager.register(parts.OnlyPart(part))
    if part == "integrations":
        from benchmarks.offline import go_offline

        go_offline()  # For root, this leaves the libraries no network but loopback.


def pytest_ignore_collect(collection_path):
    """The tests' helpers and programs have no doctests, and some take seconds to import."""
    if collection_path.suffix == ".py" and not collection_path.name.startswith("test_"):
        return True
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector from walking the imported libraries again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    quick_cases = item.get_closest_marker("slow_except")
    if quick_cases and item.callspec.id not in quick_cases.args:
        item.add_marker("slow")


def _may_leave_threads(item):
    return item.get_closest_marker("leaves_threads") or item.nodeid.startswith("tests/dashboard")


def pytest_collection_modifyitems(items):
    """Run last the tests that leave threads, after which each run would start a new interpreter."""
    items.sort(key=lambda item: bool(_may_leave_threads(item)))


@pytest.fixture(autouse=True)
def _later_runs_stay_cheap(request):
    """Fails a test that would slow down all the later tests of its part."""
    part = request.config.getoption("part")
    threads = set(threading.enumerate())
    had_torch = "torch" in sys.modules
    yield
    if part not in parts.THAT_FORK or _may_leave_threads(request.node):
        return
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
        assert not thread.is_alive(), f"{thread.name} still runs: end it, or mark leaves_threads"
    if part in parts.WITHOUT_TORCH and not had_torch:
        assert "torch" not in sys.modules, "import torch at the top of the test's file"


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and not forks.FORKS_CAN_RUN_ON:
        pytest.skip("needs Linux")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if request.path.name != "test_gpu.py":
        for name in gpus.VARIABLES:
            monkeypatch.delenv(name, raising=False)


@pytest.fixture
def tune(tmp_path):
    """bw.tune in a new folder: quiet, seeded, with no early stopping, minimizing "loss"."""
    preload()
    numbers = itertools.count()

    def call(fn, space=None, **options):
        defaults = {"quiet": True, "seed": 0, "scheduler": None, "backend": _BACKENDS[0]}
        defaults["path"] = tmp_path / f"run-{next(numbers)}"
        if "maximize" not in options:
            defaults["minimize"] = "loss"
        return bw.tune(fn, space, **defaults | options)

    return call


@pytest.fixture
def train(tmp_path):
    """bw.train in a new folder, quiet and seeded. The call returns the job, and not the run."""
    preload()
    numbers = itertools.count()

    def call(fn, config=None, **options):
        defaults = {"quiet": True, "seed": 0, "backend": _BACKENDS[0]}
        defaults["path"] = tmp_path / f"job-{next(numbers)}"
        return bw.train(fn, config, **defaults | options).best

    return call


@pytest.fixture(params=_BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def scripts(tmp_path):
    """Starts Python programs, and kills whatever is left of them after the test."""
    running = Scripts(tmp_path)
    yield running
    running.end_all()


@pytest.fixture
def two_cores():
    if len(allowed_cores()) < 2:
        pytest.skip("needs two cores")


@pytest.fixture
def skip():
    """A function that moves the clock of an inline run ahead by some seconds."""
    with skipping_time() as move_ahead:
        yield move_ahead
