"""A table of embeddings in another process. Each step pulls rows, and pushes their gradient."""

import re
import sys
import time
from collections import deque
from itertools import chain, islice, pairwise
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
DENSE_LAYERS = 24
DENSE_WIDTH = 1536
DENSE_SERVERS = 4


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


def _run(function, args, *callbacks, name="run", start_from=None, **settings):
    import budwood as bw

    options = {"args": args, "callbacks": callbacks, "start_from": start_from, "quiet": True}
    if settings.get("servers", 1) > 1:
        options["cpus"] = 0.25
    strategy = bw.ParameterServer(**settings)
    return bw.train(function, strategy=strategy, path=f"{work.FOLDER}/{name}", **options).best


def budwood():
    """The command line's last word is the mode."""
    keys, timed = workload()
    settings = {"mode": "async", "max_staleness": 1} if sys.argv[-1] == "async" else {}
    _run(train, {"passes": [(keys, 50_000), (timed, IDS_A_STEP)]}, **settings)


def _status_bytes(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def _peak_memory():
    import budwood as bw

    class PeakMemory(bw.Callback):
        """Finds how much each process of the job has grown by at its peak."""

        def __init__(self):
            self.bytes_at_start = {}

        def on_worker_start(self, worker):
            self.bytes_at_start[worker.pid] = _status_bytes(worker.pid, "VmRSS")

        def on_trial_finish(self, trial):
            self.growth = {
                pid: _status_bytes(pid, "VmHWM") - at_start
                for pid, at_start in self.bytes_at_start.items()
            }

    return PeakMemory()


def memory():
    row_count = 10 * ROWS
    peak = _peak_memory()
    job = _run(train, {"passes": [(np.arange(row_count) * SPREAD, 20_000)]}, peak)
    assert job.checkpoint.load()["table"]["weight"].shape == (row_count, DIM)
    # The process that has grown the most is the server.
    write_figure(max(peak.growth.values()) / (row_count * DIM * 4))


def train_dense(config, steps):
    import torch

    import budwood as bw
    from budwood.torch import backward

    layers = [torch.nn.Linear(DENSE_WIDTH, DENSE_WIDTH, bias=False) for _ in range(DENSE_LAYERS)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in bw.steps(steps, model=model, optimizer=optimizer):
        for batch in bw.batches(torch.ones(4, DENSE_WIDTH), batch_size=2):
            backward(model, lambda inputs: model(inputs).sum(), batch)
            optimizer.step()


def dense_memory():
    """Start a job and save it, and then restore it in another job and save that.

    The figures are each server's higher peak of the two jobs, over the bytes of the model with
    Adam's state.
    """
    peaks = [0] * DENSE_SERVERS
    checkpoint = None
    for steps in (1, 2):
        peak = _peak_memory()
        options = {"name": f"run-{steps}", "start_from": checkpoint, "servers": DENSE_SERVERS}
        job = _run(train_dense, {"steps": steps}, peak, **options)
        checkpoint = job.checkpoint
        for member in job._record.attempts[0].members:
            if member.number < DENSE_SERVERS:
                peaks[member.number] = max(peaks[member.number], peak.growth[member.pid])
    state_bytes = 3 * DENSE_LAYERS * DENSE_WIDTH**2 * 4
    write_figure("\n".join(str(each / state_bytes) for each in peaks))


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


def _start_actor(table_class, *arguments):
    from benchmarks import offline

    offline.require_offline()
    import ray

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    return ray.remote(table_class).remote(*arguments)


def _time_actor(run_pass, table):
    """Time the last pass of the same loop as Budwood's, with the table in a Ray actor."""
    for ids, size in zip(workload(), (50_000, IDS_A_STEP), strict=True):
        began = time.perf_counter()
        starts = range(0, len(ids), size)
        batches = (np.unique(ids[start : start + size], return_inverse=True) for start in starts)
        run_pass(table, batches)
    write_figure(len(ids) / (time.perf_counter() - began))


def _gradient_of(values, inverse):
    import torch

    rows = torch.tensor(values, requires_grad=True)
    rows.index_select(0, torch.from_numpy(inverse)).sum().backward()
    return rows.grad.numpy()


def _pass_with_two_calls(table, batches):
    """Each step calls the actor to pull, and again to push. The push is not waited for.

    The actor takes its calls in order, so the rows are fresh. With the word "async" on the command
    line, each step's rows are fetched during the step before, and lack its update.
    """
    import ray

    lookups = ((ids, inverse, table.lookup.remote(ids)) for ids, inverse in batches)
    if "async" in sys.argv:
        lookups = (lookup for lookup, _ in pairwise(chain(lookups, [None])))
    for ids, inverse, fetched in lookups:
        done = table.update.remote(ids, _gradient_of(ray.get(fetched), inverse), LEARNING_RATE)
    ray.get(done)


def _pass_with_one_call(table, batches):
    """Each step's push also pulls the rows of the next step, or with "async" of the one after it.

    The ids of a later step are made distinct while the actor works.
    """
    import ray

    no_ids = np.empty(0, np.int64)
    first_batches = islice(batches, 2 if "async" in sys.argv else 1)
    pending = deque((ids, inverse, table.lookup.remote(ids)) for ids, inverse in first_batches)
    while pending:
        later_ids, later_inverse = next(batches, (no_ids, None))
        ids, inverse, fetched = pending.popleft()
        gradient = _gradient_of(ray.get(fetched), inverse)
        done = table.update_and_lookup.remote(ids, gradient, LEARNING_RATE, later_ids)
        if later_ids.size:
            pending.append((later_ids, later_inverse, done))
    ray.get(done)


def ray_dict():
    _time_actor(_pass_with_two_calls, _start_actor(DictTable))


def ray_hash():
    """Put Budwood's own table into the actor."""
    from budwood.tables.rules import SGD
    from budwood.tables.table import Table, TableSpec

    class HashTable(Table):
        def update_and_lookup(self, ids, gradient, rate, later_ids):
            self.update(ids, gradient, rate)
            return self.lookup(later_ids)

    run_pass = _pass_with_one_call if "one_call" in sys.argv else _pass_with_two_calls
    _time_actor(run_pass, _start_actor(HashTable, TableSpec(DIM, SGD(), 0.01, 0)))


if __name__ == "__main__":
    globals()[sys.argv[2]]()
