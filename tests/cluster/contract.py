"""What every backend must do. Each of these is a program, given the backend's name."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import budwood as bw
from tests.cluster.trials import go_on_as_the_driver_alone
from tests.helpers import checkpoints_on_disk, column, first_time, note, notes, statuses, wait_for

BACKEND = sys.argv[-1]
HOSTS = 1 if BACKEND == "local" else 2
OPTIONS = {"backend": BACKEND, "path": "run", "seed": 0, "quiet": True}


def hosts_of(*trials):
    return {entry["host"] for trial in trials for entry in trial.history}


def all_hosts_are_at_work():
    """Also notes which folder stands for the run's here."""
    note("roots", bw.context().dir.parent.parent)
    wait_for(lambda: len(set(notes("roots"))) == HOSTS)


def search():
    os.environ["SET_BY_THE_SCRIPT"] = str(mark := os.getpid())

    def fn(config, big):
        assert os.environ["SET_BY_THE_SCRIPT"] == str(mark)
        if config["x"] < 5:
            all_hosts_are_at_work()
        state, own = {"sum": np.zeros(3)}, bw.context().dir
        print("starting", config["x"])
        for step in bw.steps(3, state=state):
            state["sum"] += config["x"] * big[-1]
            (own / "last").mkdir(exist_ok=True)
            (own / f"last/{step}.txt").write_text(str(step))
            (own / f"last/{step - 1}.txt").unlink(missing_ok=True)
            if step == 1 and config["x"] == 2 and first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            if config["x"] > 4:
                os.abort() if config["x"] == 5 else time.sleep(1000)
            bw.report(loss=(config["x"] - 2) ** 2 - step)

    class Workers(bw.Callback):
        def on_worker_start(self, worker):
            note("started", worker)

        def on_worker_stop(self, worker):
            note("stopped", worker)

    options = {"args": {"big": np.ones(1_000_000)}, "callbacks": [Workers()], "parallel": 4}
    options |= {"checkpoint_every": 0, "keep_checkpoints": 1, "step_timeout": 4}
    run = bw.tune(fn, {"x": bw.grid([6, 0, 1, 2, 3, 4, 5])}, minimize="loss", **options | OPTIONS)
    best, hung, crashed = run.best, run.trials[0], run.trials[-1]
    assert statuses(run) == ["failed", *["completed"] * 5, "failed"]
    assert "SIGABRT" in crashed.reason and "time.sleep(1000)" in hung.error
    assert column(best, "loss") == [0, -1, -2] and best.log.count("starting 2") == 2
    assert best.checkpoint.load()["state"]["sum"].tolist() == [6, 6, 6]
    assert checkpoints_on_disk("run") == [best.checkpoint.path.name]
    assert [file.name for file in best.dir.glob("last/*")] == ["2.txt"]
    assert len(hosts_of(*run.trials)) <= HOSTS == len(set(notes("roots")))
    assert sorted(notes("started")) == sorted(notes("stopped"))
    assert HOSTS == 1 or not any(map(os.path.exists, notes("roots"))), "a scratch folder is left"


def population():
    def fn(config):
        all_hosts_are_at_work()
        state = {"x": 0.0, "bulk": np.zeros(1_200_000), "hosts": []}
        for _ in bw.steps(8, state=state):
            state["x"] += config["rate"]
            state["bulk"] += 1
            state["hosts"].append(str(bw.context().dir.parent.parent))
            note("families", len(set(state["hosts"])))
            bw.report(x=state["x"], bulk=state["bulk"].mean())

    pbt = bw.PBT(population=6, interval=2, synchronous=True)
    options = {"maximize": "x", "scheduler": pbt, "parallel": 4, "ordered": True}
    run = bw.tune(fn, {"rate": bw.uniform(0, 1)}, **options | OPTIONS)
    assert all(column(trial, "bulk") == column(trial, "step") for trial in run.trials)
    assert run.best.checkpoint.load()["state"]["x"] == run.best.score
    assert len(hosts_of(*run.trials)) == max(map(int, notes("families"))) == HOSTS
    Path("lineage").write_text(repr([(t.parent, t.config, t.score) for t in run.trials]))


def group():
    """Elastic, with a kill; and then code for torchrun, at a fixed size."""
    go_on_as_the_driver_alone(BACKEND)
    # The plain loop needs this module anyway, and a local run's fork server then inherits it.
    import torch._dynamo

    from tests.parallel import training

    def fn(config):
        context = bw.context()
        note("places", f"{context.dir} {context.local_rank}")
        if config["style"] == "elastic":
            return training.classifier({"steps": 3}, training.strike([15], rank=0))
        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.tensor([1.0 + int(os.environ["RANK"])]))
        assert int(os.environ["LOCAL_RANK"]) == context.local_rank
        bw.barrier()
        return {"total": total, "near": int(os.environ["LOCAL_WORLD_SIZE"])}

    job = bw.train(fn, {"style": "elastic"}, workers=(3, 4), cpus=0.5 * HOSTS, **OPTIONS).best
    training.assert_like_a_plain_loop(training.classifier, {"steps": 3}, job)
    assert len({line.split()[0] for line in notes("places")}) == HOSTS
    assert len(set(notes("places")[:4])) == 4 and len(job._record.attempts) == 1

    job = bw.train(fn, {"style": "torchrun"}, workers=4, **OPTIONS | {"path": "fixed"}).best
    assert job.returned == {rank: {"total": 10, "near": 4 // HOSTS} for rank in range(4)}


def servers():
    go_on_as_the_driver_alone(BACKEND)
    from tests.servers.test_faults import RECORDS, counting, counts

    def each(batch):
        note("roots", bw.context().dir)
        if batch.index == 30 and first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    strategy = bw.ParameterServer(mode="async", servers=2)
    options = {"args": {"each": each}, "workers": 2, "strategy": strategy}
    job = bw.train(counting, {"steps": 3}, **options | OPTIONS).best
    assert counts(job) == [3] * RECORDS and Path("killed").exists()
    assert len({member.host for member in job._record.attempts[-1].members}) == HOSTS


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    note("done", os.getpid())
