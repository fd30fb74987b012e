import logging
import os
import random
import subprocess
import sys
import threading

import pytest

import budwood as bw


def test_the_function_is_called_as_it_is(tune):
    lock, seen = threading.Lock(), []

    def fn(config):
        with lock:
            seen.append((os.getpid(), threading.current_thread()))
        return 0

    tune(fn, {"x": bw.grid([1, 2])}, backend="inline")
    assert seen == [(os.getpid(), threading.main_thread())] * 2


def test_a_debugger_works(scripts):
    name = scripts.write("""
        def fn(config):
            breakpoint()
            return 0

        bw.tune(fn, {"x": 21}, minimize="loss", backend="inline", path="run")
    """)
    process = scripts.start(name, stdin=subprocess.PIPE)
    assert "(Pdb) 42" in scripts.finish(process, text="p config['x'] * 2\ncontinue\n")
    assert bw.load("run").best.status == "completed"


def test_output_goes_to_the_terminal_and_to_the_log(tune, capsys):
    def fn(config):
        print("said")
        logging.getLogger("library").warning("logged")
        bw.report(loss=0)

    assert tune(fn, backend="inline", quiet=False).best.log == "said\nlogged\n"
    assert "said" in capsys.readouterr().out


def test_the_process_is_left_as_it_was(tune):
    environment, stream = dict(os.environ), random.getstate()
    tune(lambda config: random.random(), backend="inline")
    assert (dict(os.environ), random.getstate()) == (environment, stream)


@pytest.mark.parametrize(
    "option", [{"timeout": 1}, {"parallel": 2}, {"memory": "1GB"}, {"reuse_workers": False}]
)
def test_what_needs_a_process_is_refused(tune, option):
    with pytest.raises(ValueError, match="inline"):
        tune(lambda config: 0, backend="inline", **option)


def test_runs_that_overlap_in_threads_keep_their_logs_apart_and_put_the_streams_back(tune):
    streams = sys.stdout, sys.stderr
    has_begun = {name: threading.Event() for name in ("first", "second")}

    def fn(config):
        has_begun[config["name"]].set()
        has_begun["second"].wait()
        if config["name"] == "second":
            threads["first"].join()
        print(config["name"])
        return 0

    def run(name):
        tune(fn, {"name": name}, backend="inline", path=name)

    threads = {name: threading.Thread(target=run, args=[name]) for name in has_begun}
    for name, thread in threads.items():
        thread.start()
        has_begun[name].wait()
    threads["second"].join()
    assert (sys.stdout, sys.stderr) == streams
    assert [bw.load(name).best.log for name in threads] == ["first\n", "second\n"]
