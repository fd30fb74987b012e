"""A worker that joins a group between two batches gets the found state."""

import os
import signal

import torch

import budwood as bw
from budwood.torch import backward
from tests.helpers import column, first_time, note, notes


def test_a_worker_that_joins_gets_the_optimizer_and_the_totals(train):
    def fn(config):
        model = torch.nn.Linear(1, 1).double()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        data = torch.linspace(0, 1, 16, dtype=torch.float64)[:, None]
        is_new = not first_time(f"rank-{bw.context().world_rank}")
        for epoch in bw.steps(10_000, model=model):
            total = 0.0
            for batch in bw.batches(data, batch_size=2):
                if batch.index == 3 and bw.context().world_rank == 1 and first_time("killed"):
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                total += float(backward(model, lambda x: (model(x) - 3).square().mean(), batch))
                optimizer.step()
            bw.report(loss=total)
            if is_new:
                note("joined", f"{epoch} {total!r}")
            if bw.broadcast(len(notes("joined")) >= 3):
                break

    job = train(fn, workers=(1, 2))
    leaders = column(job, "loss")
    joined = [line.split() for line in notes("joined")]
    assert len(joined) >= 3
    assert [float(total) for _, total in joined] == [leaders[int(epoch)] for epoch, _ in joined]
    assert job.inexact is None
