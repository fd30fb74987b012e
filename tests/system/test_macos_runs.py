"""Whole runs on macOS, whose workers are new interpreters and talk over small sockets."""

import json
import os
import signal
from pathlib import Path

import pytest

import budwood as bw
from tests.helpers import WITHOUT_COMPILER, notes, statuses, wait_for
from tests.marks import needs_torch

OPTIONS = 'dict(minimize="loss", searcher="random", scheduler=None, quiet=True, path="run")'
NOTICES_A_FORK = """
import os, sys

os.register_at_fork(after_in_child=lambda: setattr(sys, "was_forked", True))

def is_in_a_fork():
    return hasattr(sys, "was_forked")
"""


def test_a_search_forks_no_worker_keeps_to_its_memory_and_leaves_no_process(macos):
    Path("framework.py").write_text(NOTICES_A_FORK)
    macos.run(f"""
        import subprocess
        import framework

        def fn(config):
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            if config["greedy"]:
                held = b"x" * 150_000_000
                time.sleep(600)
            return {{"loss": 0, "is_no_fork": not framework.is_in_a_fork(), "long": "x" * 9000}}

        space = {{"greedy": bw.grid([False, True]), "long": "x" * 20_000}}
        bw.tune(fn, space, memory="100MB", parallel=1, **{OPTIONS})
    """)
    trials = {trial.config["greedy"]: trial for trial in bw.load("run").trials}
    assert trials[False].history[-1]["is_no_fork"]
    assert trials[True].status == "failed"
    assert "over memory=100 MB" in trials[True].reason
    assert wait_for(lambda: not macos.alive())


HANGS_ONCE = f"""
    import subprocess

    def fn(config):
        state = {{"total": 0}}
        for step in bw.steps(3, state=state):
            state["total"] += 1
            if state["total"] == 3 and not os.path.exists("hung"):
                subprocess.Popen(["sleep", "600"])
                Path("hung").write_text(f"{{os.getppid()}}\\n")
                time.sleep(600)
            bw.report(loss=state["total"])

    bw.tune(fn, trials=1, checkpoint_every=0, **{OPTIONS})
"""


def test_no_process_outlives_a_kill_of_driver_and_fork_server_and_the_run_goes_on(macos):
    driver = macos.start(macos.write(HANGS_ONCE))
    (fork_server,) = map(int, wait_for(lambda: notes("hung")))
    os.kill(fork_server, signal.SIGSTOP)  # It must not get to clear up.
    os.kill(driver.pid, signal.SIGKILL)
    os.kill(fork_server, signal.SIGKILL)
    wait_for(lambda: not macos.alive())
    macos.run(HANGS_ONCE)
    run = bw.load("run")
    assert statuses(run) == ["completed"]
    assert [entry["loss"] for entry in run.best.history] == [1, 2, 3]


def test_ranks_exchange_more_than_a_socket_holds(macos):
    macos.run("""
        from budwood.trial import calls

        def fn(config):
            for step in bw.steps(1):
                communicator = calls.current().strategy.communicator
                own_part = os.urandom(300_000)
                parts = communicator.run(lambda: communicator.gather("a test", own_part))
                bw.report(bytes=sum(map(len, set(parts))))

        bw.train(fn, workers=2, timeout=120, quiet=True, path="run")
    """)
    assert bw.load("run").best.history[-1]["bytes"] == 600_000


TRAINS = """
    import json, torch
    import budwood.torch as bt

    def fn(config):
        torch.manual_seed(0)
        x = torch.randn(64, 300)
        model = torch.nn.Linear(300, 100)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in bw.steps(2, model=model, optimizer=optimizer):
            for batch in bw.batches(x, batch_size=16):
                optimizer.zero_grad()
                bt.backward(model, lambda rows: model(rows).square().mean(), batch)
                optimizer.step()
            bw.report(size=model.weight.norm().item())

    ways = [
        dict(backend="inline"),
        dict(workers=2),
        dict(workers=2, strategy=bw.ParameterServer(mode="sync")),
    ]
    print(json.dumps([bw.train(fn, quiet=True, **way).best.history[-1]["size"] for way in ways]))
"""


@pytest.mark.slow
@needs_torch
def test_all_reduce_and_a_parameter_server_train_as_one_process_does(macos):
    output = macos.run(TRAINS, env=WITHOUT_COMPILER)
    alone, *in_groups = json.loads(output.splitlines()[0])
    assert in_groups == pytest.approx([alone, alone], rel=1e-4)
