"""A table of embeddings in another process. Each step pulls rows, and pushes their gradient."""

import re
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import work

ROWS = 1_000_000
DIM = 16
IDS_A_STEP = 4096
STEPS = 600
LEARNING_RATE = 0.1
SPREAD = 0x9E3779B97F4A7C1
"""Multiplying by this makes ids of all sizes out of 0, 1, 2 and so on."""


def workload():
    """Return all the ids, with which the table is filled first, and the ids of the timed steps."""
    keys = np.arange(ROWS) * SPREAD
    return keys, keys[np.random.default_rng(0).integers(0, ROWS, STEPS * IDS_A_STEP)]


def write_figure(figure):
    Path(work.FOLDER, "figure").write_text(str(figure))


def train(config, passes):
    """Time the last pass of a whole training loop, torch's forward and backward included.

    Each of the `passes` is a pair of ids and a batch size.
    """
    import torch

    import budwood as bw
    from budwood.torch import Embedding, backward

    table = Embedding(DIM, optimizer="sgd")
    optimizer = torch.optim.SGD(table.parameters(), LEARNING_RATE)
    for _ in bw.steps(1, table=table, optimizer=optimizer):
        for ids, size in passes:
            began = time.perf_counter()
            for batch in bw.batches(ids, batch_size=size, shuffle=False):
                backward(table, lambda batch_ids: table(batch_ids).sum(), batch)
                optimizer.step()
        write_figure(len(ids) / (time.perf_counter() - began))


def _run(passes, *callbacks):
    import budwood as bw

    options = {"args": {"passes": passes}, "callbacks": callbacks, "quiet": True}
    return bw.train(train, strategy=bw.ParameterServer(), path=f"{work.FOLDER}/run", **options).best


def budwood():
    keys, timed = workload()
    _run([(keys, 50_000), (timed, IDS_A_STEP)])


def memory():
    import budwood as bw

    def status_bytes(pid, field):
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])

    class PeakMemory(bw.Callback):
        """Finds the most that any process of the job has grown by, which is the server's growth."""

        def __init__(self):
            self.bytes_at_start = {}

        def on_worker_start(self, worker):
            self.bytes_at_start[worker.pid] = status_bytes(worker.pid, "VmRSS")

        def on_trial_finish(self, trial):
            self.growth = max(
                status_bytes(pid, "VmHWM") - at_start
                for pid, at_start in self.bytes_at_start.items()
            )

    row_count = 10 * ROWS
    peak = PeakMemory()
    job = _run([(np.arange(row_count) * SPREAD, 20_000)], peak)
    assert job.checkpoint.load()["table"]["weight"].shape == (row_count, DIM)
    write_figure(peak.growth / (row_count * DIM * 4))


class DictTable:
    """A table as a user might first write it, with a Python dict of rows."""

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


def _ray(table_class, *arguments):
    """Time the same loop with the table in a Ray actor.

    A push goes on beside the next step, unless the command line has the word "waits".
    """
    from benchmarks import offline

    offline.require_offline()
    import ray
    import torch

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    table = ray.remote(table_class).remote(*arguments)
    for ids, size in zip(workload(), (50_000, IDS_A_STEP), strict=True):
        began = time.perf_counter()
        for start in range(0, len(ids), size):
            distinct_ids, inverse = np.unique(ids[start : start + size], return_inverse=True)
            rows = torch.tensor(ray.get(table.lookup.remote(distinct_ids)), requires_grad=True)
            rows.index_select(0, torch.from_numpy(inverse)).sum().backward()
            done = table.update.remote(distinct_ids, rows.grad.numpy(), LEARNING_RATE)
            if "waits" in sys.argv:
                ray.get(done)
        ray.get(done)
    write_figure(len(ids) / (time.perf_counter() - began))


def ray_dict():
    _ray(DictTable)


def ray_hash():
    """Put Budwood's own table into the actor."""
    from budwood.tables.rules import SGD
    from budwood.tables.table import Table, TableSpec

    _ray(Table, TableSpec(DIM, SGD(), 0.01, 0))


if __name__ == "__main__":
    globals()[sys.argv[2]]()
