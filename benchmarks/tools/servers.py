"""A table of embeddings in another process. Each step pulls rows, and pushes their gradient."""

import re
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import work

ROWS, DIM, IDS, STEPS, RATE = 1_000_000, 16, 4096, 600, 0.1
SPREAD = 0x9E3779B97F4A7C1
"""Makes ids of all sizes out of 0, 1, 2..."""


def workload():
    """All the ids, with which the table is filled first, and those of the timed steps."""
    keys = np.arange(ROWS) * SPREAD
    return keys, keys[np.random.default_rng(0).integers(0, ROWS, STEPS * IDS)]


def tell(figure):
    Path(work.FOLDER, "figure").write_text(str(figure))


def train(config, passes):
    """The whole of a training loop, torch's forward and backward included."""
    import torch

    import budwood as bw
    from budwood.torch import Embedding, backward

    table = Embedding(DIM, optimizer="sgd")
    optimizer = torch.optim.SGD(table.parameters(), RATE)
    for _ in bw.steps(1, table=table, optimizer=optimizer):
        for ids, size in passes:
            began = time.perf_counter()
            for batch in bw.batches(ids, batch_size=size, shuffle=False):
                backward(table, lambda own: table(own).sum(), batch)
                optimizer.step()
        tell(len(ids) / (time.perf_counter() - began))


def _run(passes, *callbacks):
    import budwood as bw

    options = {"args": {"passes": passes}, "callbacks": callbacks, "quiet": True}
    return bw.train(train, strategy=bw.ParameterServer(), path=f"{work.FOLDER}/run", **options).best


def budwood():
    keys, timed = workload()
    _run([(keys, 50_000), (timed, IDS)])


def memory():
    import budwood as bw

    def status(pid, field):
        return 1024 * int(
            re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        )

    class Peaks(bw.Callback):
        def __init__(self):
            self.before = {}

        def on_worker_start(self, worker):
            self.before[worker.pid] = status(worker.pid, "VmRSS")

        def on_trial_finish(self, trial):
            self.most = max(status(pid, "VmHWM") - own for pid, own in self.before.items())

    count, peaks = 10 * ROWS, Peaks()
    job = _run([(np.arange(count) * SPREAD, 20_000)], peaks)
    assert job.checkpoint.load()["table"]["weight"].shape == (count, DIM)
    tell(peaks.most / (count * DIM * 4))


class Dict:
    def __init__(self):
        self.rows = {}

    def lookup(self, ids):
        for key in ids.tolist():
            if key not in self.rows:
                self.rows[key] = np.random.normal(0, 0.01, DIM).astype(np.float32)
        return np.array([self.rows[key] for key in ids.tolist()])

    def update(self, ids, gradient, rate):
        for key, step in zip(ids.tolist(), rate * gradient, strict=True):
            self.rows[key] -= step


def _ray(kind, *arguments):
    """The same loop by hand. Unless it is to wait, a push goes on beside the next step."""
    from benchmarks import offline

    offline.require_offline()
    import ray
    import torch

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    table = ray.remote(kind).remote(*arguments)
    for ids, size in zip(workload(), (50_000, IDS), strict=True):
        began = time.perf_counter()
        for start in range(0, len(ids), size):
            own, places = np.unique(ids[start : start + size], return_inverse=True)
            rows = torch.tensor(ray.get(table.lookup.remote(own)), requires_grad=True)
            rows.index_select(0, torch.from_numpy(places)).sum().backward()
            done = table.update.remote(own, rows.grad.numpy(), RATE)
            if "waits" in sys.argv:
                ray.get(done)
        ray.get(done)
    tell(len(ids) / (time.perf_counter() - began))


def ray_dict():
    _ray(Dict)


def ray_hash():
    """With Budwood's own table."""
    from budwood.tables.rules import SGD
    from budwood.tables.table import Table, TableSpec

    _ray(Table, TableSpec(DIM, SGD(), 0.01, 0))


if __name__ == "__main__":
    globals()[sys.argv[2]]()
