import ctypes
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

import budwood as bw
from tests.helpers import note, notes, statuses, wait_for
from tests.marks import needs_torch

GRID = {"x": bw.grid(range(6))}
# Another thread makes the driver unsafe to fork, so the fork server is a new interpreter.
both_fork_servers = pytest.mark.parametrize(
    "preamble",
    ["", "import threading; threading.Thread(target=time.sleep, args=(999,), daemon=True).start()"],
    ids=["forked", "spawned"],
)


def pids(run):
    return {trial.history[0]["pid"] for trial in run.trials}


def test_workers_are_reused_unless_asked_otherwise(tune):
    assert len(pids(tune(lambda c: 0, GRID, parallel=2)) - {os.getpid()}) == 2
    assert len(pids(tune(lambda c: 0, GRID, parallel=2, reuse_workers=False))) == 6


def test_trials_really_run_at_once(tune):
    def fn(config):
        note("here", 1)
        wait_for(lambda: len(notes("here")) == 3, seconds=20)
        return 0

    assert statuses(tune(fn, {"x": bw.grid(range(3))}, parallel=3)) == ["completed"] * 3


def test_each_trial_has_its_own_log(tune, capfd):
    def fn(config):
        x = config["x"]
        print(f"print {x}")
        print(f"stderr {x}", file=sys.stderr)
        logging.getLogger("some.library").info("logging %s", x)
        subprocess.run(["echo", f"child {x}"], check=True)
        ctypes.CDLL(None).printf(b"native %d\n", x)
        return 0

    for trial in tune(fn, GRID).trials:
        lines = [line.rpartition(":")[2] for line in trial.log.splitlines()]
        assert lines == [
            f"{way} {trial.id}" for way in ("print", "stderr", "logging", "child", "native")
        ]
    assert capfd.readouterr() == ("", "")


@both_fork_servers
def test_an_ordinary_script_works_unchanged(scripts, preamble):
    Path("data.txt").write_text("40")
    Path("sibling.py").write_text("def add(a, b):\n    return a + b\n")
    output = scripts.run(f"""
        {preamble}
        import logging, sibling
        logging.basicConfig(level=logging.DEBUG)
        print("top of the script")

        class Offset:
            value = 1

        def fn(config):
            logging.debug("detail")
            (bw.context().dir / "out.txt").write_text(str(config["x"]))
            base = int(open("data.txt").read())
            os.chdir("/")
            return sibling.add(base, config["x"]) + config["offset"].value

        space = {{"x": bw.grid([1, 2, 3]), "offset": Offset}}
        run = bw.tune(fn, space, minimize="loss", path="run")
        assert run.best.config["offset"] is Offset
    """)
    assert output.count("top of the script") == 1
    run = bw.load("run")
    assert [(t.score, (t.dir / "out.txt").read_text()) for t in run.trials] == [
        (42, "1"),
        (43, "2"),
        (44, "3"),
    ]
    assert (run.best.config["offset"], run.best.log) == ("Offset", "DEBUG:root:detail\n")
    assert not scripts.alive()


PROGRAM = """
import budwood as bw
scale = 3
def fn(config):
    return scale * config["x"]

bw.tune(fn, {"x": bw.grid([2, 1])}, minimize="loss", path="run")
"""


def test_a_function_from_standard_input(scripts):
    scripts.finish(scripts.start("-", stdin=subprocess.PIPE), text=PROGRAM)
    assert bw.load("run").best.score == 3


def test_a_function_from_a_notebook(scripts):
    import nbformat

    cells = list(map(nbformat.v4.new_code_cell, [PROGRAM, 'bw.load("run").plot("best")']))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "book.ipynb")
    scripts.run("""
        import nbformat
        from nbclient import NotebookClient
        from traitlets.config import Config
        config = Config(KernelManager={"transport": "ipc"})
        book = NotebookClient(nbformat.read("book.ipynb", 4), config=config).execute()
        assert "<table>" in book.cells[0].outputs[-1]["data"]["text/html"]
        figure = book.cells[1].outputs[-1]["data"]["application/vnd.plotly.v1+json"]
        assert figure["layout"]["title"]["text"] == "Best so far"
    """)
    assert bw.load("run").best.score == 3


def test_runs_can_be_driven_from_threads(tune):
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(tune, lambda c: c["x"], GRID, path=name) for name in "ab"]
    assert [statuses(run.result()) for run in runs] == [["completed"] * 6] * 2


def test_a_trial_can_hold_a_run_of_its_own(tune):
    def outer(config):
        options = {"minimize": "y", "path": bw.context().dir / "inner"}
        return bw.tune(lambda c: c["x"] + config["x"], GRID, **options).best.score

    assert [trial.score for trial in tune(outer, {"x": bw.grid([5, 7])}).trials] == [5, 7]


@pytest.mark.slow_except("forked")
@pytest.mark.linux
@both_fork_servers
@needs_torch
def test_torch_works_after_the_driver_has_used_its_threads(scripts, two_cores, preamble):
    output = scripts.run(f"""
        {preamble}
        import threadpoolctl, torch
        data = (torch.ones(1500, 1500) @ torch.ones(1500, 1500)).relu()

        def fn(config):
            assert "torch._dynamo" in sys.modules and torch.get_num_threads() == 2
            forked = "-c" not in sys.orig_argv
            return {{"loss": (data @ data).relu()[0, 0], "forked": forked}}

        run = bw.tune(fn, minimize="loss", cpus=2, timeout=60, quiet=True)
        print(run.best.history[0]["forked"])
        if any(pool["prefix"] == "libomp" for pool in threadpoolctl.threadpool_info()):
            print("LLVM")
    """)
    if "LLVM" in output:
        pytest.skip("the threads of LLVM's OpenMP, which conda's torch has, cannot be stopped")
    assert output.strip() == str(not preamble)


def test_workers_start_cold_if_the_users_module_cannot_be_forked(scripts):
    Path("threaded.py").write_text(
        "import threading, time\n"
        "thread = threading.Thread(target=time.sleep, args=(999,), daemon=True)\n"
        "thread.start()\n"
        "def fn(config):\n    return int(thread.is_alive())\n"
    )
    scripts.run("""
        import threaded
        bw.tune(threaded.fn, {"x": bw.grid([1, 2, 3])}, minimize="loss", path="run")
    """)
    assert [trial.score for trial in bw.load("run").trials] == [1, 1, 1]
    assert not scripts.alive()


def test_workers_do_not_share_the_position_in_a_modules_file(scripts):
    Path("data.txt").write_text("0123456789")
    Path("reader.py").write_text(
        "file = open('data.txt', 'rb', 0)\ndef fn(config):\n    return int(file.read(1))\n"
    )
    scripts.run("""
        import reader
        bw.tune(reader.fn, {"x": bw.grid([1, 2])}, minimize="y", reuse_workers=False, path="run")
    """)
    assert [trial.score for trial in bw.load("run").trials] == [0, 0]


def test_exit_functions_run_once_and_where_they_were_registered(scripts):
    scripts.run("""
        import atexit
        say = lambda text: print(text, file=open("said", "a"), flush=True)
        atexit.register(say, "driver")
        bw.tune(lambda config: atexit.register(say, "worker") and 0, minimize="loss")
    """)
    assert notes("said") == ["worker", "driver"]


@pytest.mark.linux
@both_fork_servers
def test_args_are_sent_once(scripts, preamble):
    scripts.run(f"""
        {preamble}
        def rebuild():
            print("loaded", file=open("loads", "a"), flush=True)
            return Big()

        class Big:
            def __reduce__(self):
                return rebuild, ()

        bw.tune(lambda c, big: 0, {{"x": bw.grid(range(8))}}, args={{"big": Big()}}, minimize="y")
    """)
    assert len(notes("loads")) == bool(preamble)


def test_what_cannot_be_sent_is_named_before_any_trial(tune):
    guard = threading.Lock()

    class Holder:
        def __init__(self, thing):
            self.thing = thing

        def __call__(self, config):
            return 0

    def helper():
        return guard

    with open(__file__) as source:
        cases = {
            "the variable 'guard' that helper uses is a lock": (lambda c: helper(), {}),
            "the variable 'source' that <lambda> uses is a TextIOWrapper": (lambda c: source, {}),
            "the attribute 'thing' of the function is a lock": (Holder(guard), {}),
            "the partial's argument 'k' is a lock": (partial(lambda c, k: 0, k=guard), {}),
            r"item 0 of args\['k'\] is a lock": (lambda c, k: 0, {"k": [guard]}),
        }
        for message, (fn, args) in cases.items():
            with pytest.raises(TypeError, match=message):
                tune(fn, GRID, args=args, path="run")
    assert not os.path.exists("run")


def test_wrap_runs_around_every_trial_inside_its_worker(tune, backend):
    @contextmanager
    def wrap(config):
        note("calls", f"enter {config['x']} {os.getpid()}")
        try:
            yield
        finally:
            note("calls", f"exit {bw.context().trial_id}")

    def fn(config):
        yield 1 / config["x"]

    run = tune(fn, {"x": bw.grid([1, 0])}, wrap=wrap, parallel=1, backend=backend)
    pid = run.best.history[0]["pid"]
    assert notes("calls") == [f"enter 1 {pid}", "exit 0", f"enter 0 {pid}", "exit 1"]


def test_a_trial_does_not_pass_for_one_of_the_tasks_of_a_slurm_job(tune, monkeypatch):
    names = {"SLURM_NTASKS", "SLURM_PROCID", "SLURM_STEP_ID", "SLURM_CPUS_PER_TASK"}
    for name in names:
        monkeypatch.setenv(name, "2")

    def fn(config):
        seen = names & os.environ.keys()
        return {"loss": 0, "seen": " ".join(seen)}

    run = tune(fn, {"x": bw.grid([1, 2, 3])})
    assert [trial.history[0]["seen"] for trial in run.trials] == ["SLURM_CPUS_PER_TASK"] * 3
    assert os.environ["SLURM_NTASKS"] == "2"


@pytest.mark.parametrize("is_a_rank", [False, True])
def test_a_trial_gets_the_variables_of_mpi_only_outside_a_job(train, monkeypatch, is_a_rank):
    monkeypatch.setenv("OMPI_MCA_btl", "tcp")
    if is_a_rank:
        monkeypatch.setenv("PMI_RANK", "0")
    job = train(lambda config: {"seen": len({"PMI_RANK", "OMPI_MCA_btl"} & os.environ.keys())})
    assert job.history[0]["seen"] == (0 if is_a_rank else 1)


@pytest.mark.parametrize("setting", ["", "gc.set_threshold(123)"], ids=["default", "own"])
def test_loading_the_job_leaves_the_collectors_threshold_as_it_was(scripts, setting):
    Path("mine.py").write_text(
        f"import gc\n{setting}\ndef fn(config):\n    return gc.get_threshold()[0]\n"
    )
    output = scripts.run("""
        import gc, mine, threading
        threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
        print(gc.get_threshold()[0], bw.train(mine.fn, quiet=True).best.history[0]["result"])
    """)
    in_the_driver, in_the_worker = output.split()
    assert in_the_worker == in_the_driver
