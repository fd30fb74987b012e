"""The training function of the workloads that have several workers."""

import time

import torch

import budwood as bw
from benchmarks.chaos.injected import allow_io_errors, mistake
from benchmarks.chaos.workloads import BATCHES
from budwood.torch import backward

STEPS = 30


def training(config):
    """Each batch adds the same amount to the weight, however the batch is split."""
    allow_io_errors()
    mistake("at-the-top")
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / BATCHES)
    data = torch.ones(BATCHES * 6, 1, dtype=torch.float64)
    for _ in bw.steps(STEPS, model=model, optimizer=optimizer):
        mistake("above-the-batches")
        for batch in bw.batches(data, batch_size=6):
            mistake("in-a-batch")
            time.sleep(0.06)
            backward(model, lambda rows: -model(rows).mean(), batch)
            optimizer.step()
        counted = model.weight.item()
        bw.report(loss=abs(counted - 0.6 * STEPS), counted=counted)
    mistake("after-the-loop")
