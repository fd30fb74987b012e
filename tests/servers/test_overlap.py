"""A push that is in flight while the next batch is computed."""

import os

import pytest
import torch
from torch import nn

import budwood as bw
from budwood.torch import Embedding, backward
from tests.helpers import note, notes
from tests.servers.recommender import SMALL
from tests.servers.test_faults import counting, counts

PS = bw.ParameterServer


def versions(config):
    """Each update adds 1 to a weight and to a row, so both show the version that a batch sees."""
    model = nn.ModuleList([nn.Linear(1, 1, bias=False), Embedding(1, optimizer="sgd", std=0)])
    nn.init.zeros_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def loss(ids):
        row = model[1](ids).mean()
        note("seen", (batch.index, int(model[0].weight.item()), int(row.item())))
        return -row - model[0].weight.sum()

    for _ in bw.steps(1, model=model, optimizer=optimizer):
        for batch in bw.batches(torch.zeros(24).long(), batch_size=2):
            backward(model, loss, batch)
            optimizer.step()
            if batch.index == 5:
                optimizer.param_groups[0]["weight_decay"] = 1e-30
            if batch.index == 9:
                break


@pytest.mark.parametrize("servers", [1, 2])
def test_the_staleness_that_overlap_adds_is_counted(train, servers):
    job = train(versions, strategy=PS(mode="async", max_staleness=1, servers=servers), **SMALL)
    [row] = job.history
    seen = list(map(eval, notes("seen")))
    staleness = [index - weight for index, weight, _ in seen]
    # The batch after a change of settings waits for that change, and is not overlapped.
    assert staleness == [0, 1, 1, 1, 1, 1, 0, 0, 1, 1]
    assert all(weight <= rows <= index for index, weight, rows in seen)
    assert (row["version"], row["refused"], row["staleness"]) == (10, 0, 0.7)


def test_a_failure_is_blamed_on_its_own_batch_and_not_on_one_in_flight(train, capsys):
    models = []

    def each(batch):
        note("batches", batch.ids.tolist())
        if batch.index == 5:
            models[-1][0].weight.grad *= torch.nan
        if batch.index == 6:
            raise KeyError("a bad record")
        if batch.index == 12:
            os.abort()

    strategy = PS(mode="async", max_staleness=1, batch_retries=0, skip_failed=True)
    args = {"each": each, "above": models.append}
    job = train(counting, {"steps": 1}, strategy=strategy, args=args, **SMALL)
    batches = list(map(eval, dict.fromkeys(notes("batches"))))
    failed = {*batches[5], *batches[6], *batches[12]}
    assert counts(job) == [int(record not in failed) for record in range(103)]
    warnings = capsys.readouterr().err.splitlines()
    for index, cause in ((5, "holds NaN"), (6, "a bad record"), (12, "death of its worker")):
        records = ", ".join(map(str, sorted(batches[index])))
        assert any(records in line and cause in line for line in warnings)
