"""The jobs whose mid-step checkpoints are the fixtures `format-N-mid-step/<kind>`.

To write the fixtures of a new format: `python -m tests.store.mid_step_jobs FOLDER`.
"""

import os
import random
import signal
import sys
import time
import types
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

import budwood as bw
from budwood.torch import Embedding, backward, evaluate, monitor
from tests.helpers import first_time

IDS = torch.arange(12)
INTERRUPTED_BATCH = 10
"""The second pass of the second step has the batches 9 to 11."""


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = Embedding(1, optimizer="sgd", std=0)
        self.top = nn.Linear(1, 1)
        self.double()

    def forward(self, ids):
        return (self.top(self.rows(ids))[:, 0] - ids / 12).square().mean()

    def score(self, ids):
        return {"loss": self(ids)}


def with_collective_calls(config, on_batch, on_monitor):
    """Before the interrupted pass, a step makes each kind of call whose result is recorded."""
    model = nn.Linear(1, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)

    def loss(ids):
        return (model(ids[:, None].double() / 12) - 1).square().mean()

    for _ in bw.steps(3, model=model, optimizer=optimizer):
        before = evaluate(model, lambda ids: {"loss": loss(ids)}, IDS)["loss"]
        shared = bw.broadcast((np.float64(random.random()), {1: "one"}))
        bw.report(before=before)
        for _pass in range(2):
            for batch in bw.batches(IDS, batch_size=4):
                on_batch(batch)
                backward(model, loss, batch)
                optimizer.step()
        bw.report(shared=shared[0], name=shared[1][1], noise=random.random(), again=before)


def with_server_calls(config, on_batch, on_monitor):
    """The step has an evaluation, a pass and a scheduler's step before the interrupted pass."""
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)

    def monitored_score(ids):
        on_monitor()
        return model.score(ids)

    monitor(model, monitored_score, IDS, versions=1)
    for _ in bw.steps(3, model=model, optimizer=optimizer, schedule=schedule):
        before = evaluate(model, model.score, IDS)["loss"]
        for _pass in range(2):
            for batch in bw.batches(IDS, batch_size=4):
                on_batch(batch)
                backward(model, model, batch)
                optimizer.step()
            schedule.step(before)
        bw.report(before=before, rate=optimizer.param_groups[0]["lr"])


def with_a_tensor_result(config, on_batch, on_monitor):
    """The servers keep a result of `evaluate` as a pickle, which names our code for a tensor."""
    model = nn.Linear(1, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def outputs(ids):
        return model(ids[:, None].double() / 12)

    for _ in bw.steps(2, model=model, optimizer=optimizer):
        median = evaluate(model, outputs, IDS, combine=torch.median)
        for batch in bw.batches(IDS, batch_size=2):
            on_batch(batch)
            backward(model, lambda ids: outputs(ids).square().mean(), batch)
            optimizer.step()
        bw.report(median=median)


def with_objects_of_ours(config, on_batch, on_monitor):
    """A user's plain object is pickled with all that it holds, and that may be Budwood's own."""
    np.save("records.npy", np.arange(12.0))
    held = types.SimpleNamespace(total=0.0)
    held.later = (
        Embedding(1, optimizer="adam", std=0),
        bw.batches(np.arange(4), batch_size=2, shuffle=False),
        bw.records("records.npy"),
        bw.ParameterServer(servers=2),
        bw.loguniform(1, 10),
        bw.Checkpoint(Path("elsewhere"), 3),
    )
    for _ in bw.steps(3, held=held):
        for _pass in range(2):
            for batch in bw.batches(np.arange(12), batch_size=4):
                on_batch(batch)
                held.total = 0.5 * held.total + batch.data[0]
        embedding, batches, records, strategy, distribution, checkpoint = held.later
        bw.report(
            total=held.total,
            row=embedding(torch.tensor([7])).item(),
            batches=sum(batch.data.sum() for batch in batches),
            records=len(records),
            settings=f"{strategy.servers} {distribution} {checkpoint.step}",
        )


JOBS = {
    "one-process": (with_collective_calls, {}),
    "elastic-group": (with_collective_calls, {"workers": (2, 2)}),
    "sync-servers": (with_server_calls, {"strategy": bw.ParameterServer(servers=2)}),
    "async-servers": (with_server_calls, {"strategy": bw.ParameterServer(mode="async")}),
    "pending-monitors": (
        with_server_calls,
        {"strategy": bw.ParameterServer(evaluators=1), "workers": 2},
    ),
    "tensor-result": (with_a_tensor_result, {"strategy": bw.ParameterServer()}),
    "held-objects": (with_objects_of_ours, {}),
}


def run_job(kind, path, on_batch, on_monitor=lambda: None):
    fn, options = JOBS[kind]
    arguments = {"on_batch": on_batch, "on_monitor": on_monitor}
    return bw.train(fn, args=arguments, path=path, seed=0, quiet=True, cpus=0.2, **options).best


def write_fixtures(folder):
    driver = os.getpid()
    for kind in JOBS:

        def interrupt(batch, kind=kind):
            if batch.index == INTERRUPTED_BATCH and first_time(f"interrupted-{kind}"):
                os.kill(driver, signal.SIGINT)
                time.sleep(1)

        with suppress(KeyboardInterrupt):
            run_job(kind, Path(folder, kind), interrupt, on_monitor=lambda: time.sleep(0.3))


if __name__ == "__main__":
    write_fixtures(sys.argv[1])
