"""Models whose tensors are spread over the ranks, as under FSDP2."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import budwood as bw
from tests.helpers import first_time

X = torch.linspace(-1, 1, 36, dtype=torch.float64).view(12, 3).sin()


def network():
    """The last layer has one row, so that some ranks hold none of it."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)]
    return torch.nn.Sequential(*layers).double()


def update(model, optimizer, samples):
    optimizer.zero_grad()
    (model(samples) - samples.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()


def sharded(config):
    dist.init_process_group("gloo")
    model = network()
    fully_shard(model[0])
    fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for step in bw.steps(6, model=model):
        update(model, optimizer, bw.shard(X))
        if step == 1 and dist.get_rank() == 1 and first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        with torch.no_grad():
            bw.report(output=model(X).sum())


def test_a_sharded_model_goes_on_with_any_number_of_workers_and_loads_whole(train):
    options = {"path": "job", "checkpoint_every": 0, "minimize": "output", "score": "last"}
    for workers, max_steps in ((2, 3), (1, 4), (3, 6)):
        job = train(sharded, workers=workers, max_steps=max_steps, **options)
    assert not first_time("killed") and job.inexact is None

    plain = network()
    optimizer = torch.optim.Adam(plain.parameters(), 0.1)
    for _ in range(6):
        update(plain, optimizer, X)
    torch.testing.assert_close(
        job.checkpoint.load()["model"], plain.state_dict(), atol=1e-9, rtol=0
    )


def test_a_single_shard_is_never_saved_as_if_it_were_the_model(train):
    def fn(config):
        dist.init_process_group("gloo")
        bw.report(checkpoint={"model": fully_shard(network()).state_dict()})

    with pytest.raises(bw.RunFailed, match=r"only a shard\. Give the sharded model itself"):
        train(fn, workers=2)
