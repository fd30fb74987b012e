import decimal
import functools
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import budwood as bw

THREE = {"x": bw.grid([1, 2, 3])}


def seen(run):
    return [trial.history[0]["seen"] for trial in run.trials]


def worker_count(run):
    return len({trial.history[0]["pid"] for trial in run.trials})


def python_settings():
    logger = logging.getLogger("training")
    return [
        sorted(os.environ.items()),
        os.getcwd(),
        sys.path,
        sys.argv,
        sys.getrecursionlimit(),
        warnings.filters,
        gc.isenabled(),
        signal.getsignal(signal.SIGTERM),
        signal.getitimer(signal.ITIMER_REAL),
        (logging.root.handlers, logging.root.level, logging.root.manager.disable),
        (logger.handlers, logger.level, logger.propagate),
        socket.getdefaulttimeout(),
        decimal.getcontext().prec,
        multiprocessing.get_start_method(allow_none=True),
    ]


def change_python_settings():
    os.environ["ADDED"] = "1"
    del os.environ["PATH"]
    os.chdir("/")
    sys.path.insert(0, "more")
    sys.argv = ["other"]
    sys.setrecursionlimit(5000)
    warnings.simplefilter("error")
    gc.disable()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.alarm(100)
    logging.basicConfig(filename=bw.context().dir / "own.log", level=logging.DEBUG, force=True)
    logging.disable(logging.INFO)
    logger = logging.getLogger("training")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.ERROR)
    logger.propagate = False
    socket.setdefaulttimeout(5)
    decimal.getcontext().prec = 3
    multiprocessing.set_start_method("spawn", force=True)


def test_a_reused_worker_keeps_none_of_pythons_switches(tune):
    def fn(config):
        settings = repr(python_settings())
        change_python_settings()
        return {"loss": 0, "seen": str(hash(settings))}

    run = tune(fn, THREE, parallel=1)
    assert len(set(seen(run))) == worker_count(run) == 1


def test_what_an_import_or_once_sets_is_there_for_every_trial(tune, monkeypatch):
    Path("sets_up.py").write_text(
        "import os, sys\nos.environ['BY_IMPORT'] = '1'\nsys.path.append('by-import')\nDONE = True\n"
    )
    monkeypatch.syspath_prepend(os.getcwd())

    @bw.once
    def set_up():
        os.environ["BY_ONCE"] = "1"

    def fn(config):
        os.environ[f"BY_TRIAL_{config['x']}"] = "1"
        sys.path.append(f"by-trial-{config['x']}")
        import sets_up  # noqa: F401

        set_up()
        names = [name for name in (*os.environ, *sys.path) if name.startswith(("BY_", "by-"))]
        return {"loss": 0, "seen": " ".join(sorted(names))}

    run = tune(fn, THREE, parallel=1)
    assert seen(run) == [f"BY_IMPORT BY_ONCE BY_TRIAL_{x} by-import by-trial-{x}" for x in "123"]
    assert worker_count(run) == 1


is_set_up = False


def test_a_switch_that_is_set_only_once_behind_a_flag_is_there_for_every_trial(tune):
    def fn(config):
        global is_set_up
        if not is_set_up:
            os.environ["SET_UP"] = "yes"
            is_set_up = True
        return {"loss": 0, "seen": os.environ.get("SET_UP")}

    assert seen(tune(fn, THREE, parallel=1)) == ["yes"] * 3


GUARDS = {
    "cache": "@functools.cache\ndef fn(): set_up()",
    "global": "x = None\ndef fn():\n global x\n if x is None: x = [set_up()]",
    "class": "class C: x = 0\ndef fn():\n if not C.x: set_up(); C.x = 1",
    "dict": "x = {'done': 0}\ndef fn():\n if not x['done']: set_up(); x['done'] = 1",
    "default": "def fn(x=set()):\n if not x: set_up(); x.add(1)",
    "function": "def fn():\n if not hasattr(fn, 'x'): set_up(); fn.x = 1",
    "object": "class C: x = 0\nc = C()\ndef fn():\n if not c.x: set_up(); c.x = 1",
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_switch_that_a_module_sets_only_once_is_there_for_every_trial(tune, monkeypatch, guard):
    preamble = "import functools, os\ndef set_up(): os.environ['SET_UP'] = 'yes'\n"
    Path("guarded.py").write_text(preamble + GUARDS[guard])
    monkeypatch.syspath_prepend(os.getcwd())

    def fn(config):
        import guarded

        guarded.fn()
        return {"loss": 0, "seen": os.environ.get("SET_UP")}

    assert seen(tune(fn, THREE, parallel=1)) == ["yes"] * 3


def test_a_switch_behind_a_variable_of_a_closure_is_there_for_every_trial(tune, backend, capsys):
    state = None

    def fn(config):
        nonlocal state
        if state is None:
            state = np.seterr(over="raise")
        return {"loss": 0, "seen": np.geterr()["over"]}

    with np.errstate():
        assert seen(tune(fn, THREE, parallel=1, backend=backend)) == ["raise"] * 3
    assert capsys.readouterr().err.count("later trials under") == (backend == "inline")


@functools.cache
def cached_data():
    return [1, 2, 3]


loaded = None


@bw.once
def load_into_global():
    global loaded
    loaded = [1, 2, 3]


def test_a_worker_is_kept_if_it_only_fills_a_cache_or_loads_under_once(tune):
    def fills_a_cache(config):
        return {"loss": len(cached_data())}

    def sets_a_switch(config):
        load_into_global()
        os.environ["TRIAL"] = str(config["x"])
        return {"loss": len(loaded)}

    for fn in (fills_a_cache, sets_a_switch):
        assert worker_count(tune(fn, THREE, parallel=1)) == 1
