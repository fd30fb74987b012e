"""Models whose tensors are spread over the ranks, as under FSDP2."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import budwood as bw
from budwood.checkpoints.manifest import DamagedCheckpoint
from budwood.trial import calls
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


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 cannot train on a CPU in torch 2.6")
def test_a_sharded_model_goes_on_with_any_number_of_workers_and_loads_whole(train):
    options = {"path": "job", "checkpoint_every": 0, "minimize": "output", "score": "last"}
    for workers, max_steps in ((2, 3), (1, 4), (3, 6)):
        job = train(sharded, workers=workers, max_steps=max_steps, **options)
    assert not first_time("killed") and job.inexact is None
    assert not list(Path("job/scratch").glob("*/*"))

    plain = network()
    optimizer = torch.optim.Adam(plain.parameters(), 0.1)
    for _ in range(6):
        update(plain, optimizer, X)
    torch.testing.assert_close(
        job.checkpoint.load()["model"], plain.state_dict(), atol=1e-9, rtol=0
    )

    # Each of the three ranks has a file with its own rows of the first layer's five.
    files = [load_file(job.checkpoint.path / f"shards-{rank}.safetensors") for rank in range(3)]
    assert [len(file["model.0.weight#0"]) for file in files] == [2, 2, 1]


def test_any_placement_is_restored_and_a_damaged_file_of_shards_is_found(train):
    def fn(config):
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:  # It sends its file in pieces, as it would from another host.
            calls.current().strategy._sender._shares_leaders_disk = False
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        state = {
            "columns": distribute_tensor(X.clone(), mesh, [Shard(1)]),
            "replicas": distribute_tensor(X.clone(), mesh, [Replicate()]),
            "scalar": distribute_tensor(X.sum(), mesh, [Replicate()]),
        }
        for _ in bw.steps(3, state=state):
            for tensor in state.values():
                tensor.mul_(2)
            bw.report(corner=state["columns"].full_tensor()[-1, -1])

    train(fn, workers=3, path="job", max_steps=1)
    checkpoint = train(fn, workers=2, path="job", max_steps=2).checkpoint
    expected = {"columns": 4 * X, "replicas": 4 * X, "scalar": 4 * X.sum()}
    torch.testing.assert_close(checkpoint.load()["state"], expected, atol=0, rtol=0)
    file = checkpoint.path / "shards-1.safetensors"
    assert [key.partition("#")[0] for key in load_file(file)] == ["state.columns"]

    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    with pytest.raises(DamagedCheckpoint, match=r"shards-1\.safetensors"):
        checkpoint.load()


def test_a_single_shard_is_never_saved_as_if_it_were_the_model(train):
    def fn(config):
        dist.init_process_group("gloo")
        bw.report(checkpoint={"model": fully_shard(network()).state_dict()})

    with pytest.raises(bw.RunFailed, match=r"only a shard\. Give the sharded model itself"):
        train(fn, workers=2)
