"""Each large tensor stays on its own server, and checkpoints are as they are without servers."""

import copy
import os
import pickle
import signal

import pytest
import torch
from torch import nn

import budwood as bw
from budwood.checkpoints.tensor_files import TensorSpec
from budwood.strategies.parameter_server import cpu_pickling, large_tensors
from budwood.strategies.parameter_server.coordinator.remote_tensor import Elements, RemoteTensor
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.torch import Embedding, backward, monitor
from budwood.trial.state.objects import Objects
from tests.helpers import first_time, wait_for
from tests.servers.recommender import SMALL

WIDTH = 400
IDS = torch.arange(8)


def build():
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
    layers[1].weight = nn.Parameter(layers[1].weight.detach().T)
    layers[2].requires_grad_(False)
    model = nn.Sequential(Embedding(WIDTH, optimizer="sgd", std=1), *layers).double()
    adam = torch.optim.Adam(model[:3].parameters(), 1e-3)
    return {"model": model, "adam": adam, "adagrad": torch.optim.Adagrad(model[3:].parameters())}


def wide(config, above=lambda model: None):
    state = build()
    model = state["model"]
    above(model)
    for _ in bw.steps(config["steps"], **state):
        for batch in bw.batches(IDS, batch_size=4):
            backward(model, lambda ids: model(ids).square().mean(), batch)
            state["adam"].step()
            state["adagrad"].step()


def dense_state(checkpoint):
    state = checkpoint.load()
    model = {key: value for key, value in state["model"].items() if not key.startswith("0.")}
    return model, state["adam"]["state"], state["adagrad"]["state"]


def tensor_files(checkpoint):
    return {path.name for path in checkpoint.path.glob("tensor-*")}


@pytest.fixture
def never_whole(monkeypatch):
    monkeypatch.setattr(large_tensors, "_PIECE_BYTES", 500_000)
    monkeypatch.setattr(Elements, "whole", lambda self: pytest.fail("a tensor was fetched whole"))


def test_a_large_model_is_restored_and_saved_in_pieces(train, never_whole):
    plain = train(wide, {"steps": 3}, backend="inline").checkpoint
    checkpoint = None
    for steps, servers in ((1, 3), (2, 2)):
        options = {"strategy": bw.ParameterServer(servers=servers), "start_from": checkpoint}
        checkpoint = train(wide, {"steps": steps}, **options, **SMALL).checkpoint
    # Four weights and six tensors of the optimizers have files of their own, as in a plain run.
    assert len(tensor_files(checkpoint) & tensor_files(plain)) == 10
    checkpoint = train(wide, {"steps": 3}, start_from=checkpoint, backend="inline").checkpoint
    torch.testing.assert_close(dense_state(checkpoint), dense_state(plain), rtol=0, atol=1e-10)


def test_a_held_version_of_a_large_model_outlives_the_servers(train, never_whole):
    def above(model):
        def score(ids):
            if has_servers and first_time("killed"):
                kill_coordinator()
            return {"mean": model(ids).mean()}

        monitor(model, score, IDS, versions=3)

    def kill_coordinator():
        wait_for(lambda: 3 in bw.load("job").trials[0].versions)
        members = bw.load("job").trials[0]._record.attempts[0].members
        os.kill(next(each.pid for each in members if each.number == 0), signal.SIGKILL)

    has_servers = False
    [plain] = train(wide, {"steps": 2}, args={"above": above}, backend="inline").evaluations
    has_servers = True
    strategy = bw.ParameterServer(servers=2, save_every=3)
    job = train(wide, {"steps": 2}, args={"above": above}, strategy=strategy, path="job", **SMALL)
    assert [each["mean"] for each in job.evaluations] == pytest.approx([plain["mean"]], abs=1e-12)


def test_a_server_is_sent_only_its_own_large_tensors():
    state = build()
    partition = ModelPartition(Objects(state), 4)
    sizes = [len(cpu_pickling.dump_for_shard(state, partition, shard)) for shard in range(4)]
    # Adagrad has built a sum for each of the last two layers.
    assert [round(size / (8 * WIDTH**2)) for size in sizes] == [1, 1, 2, 2]


def remote(values):
    return nn.Parameter(RemoteTensor(Elements(TensorSpec.of(values), lambda: [values.clone()])))


@pytest.mark.parametrize(
    "read",
    [
        lambda tensor: tensor * 1,
        lambda tensor: torch.cat([tensor.data]),
        lambda tensor: torch.from_numpy(tensor.detach().numpy()),
        lambda tensor: torch.tensor(tensor.tolist()),
        lambda tensor: pickle.loads(pickle.dumps(tensor)),
        copy.deepcopy,
    ],
)
def test_a_state_dict_of_the_users_own_reads_the_true_values(read):
    values = torch.rand(3, 2)
    assert read(remote(values)).tolist() == values.tolist()


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor.data.copy_(torch.zeros(3, 2)),
        lambda tensor: tensor.data.copy_(torch.zeros(2).double()),
        lambda tensor: tensor.data[1:].mul_(2),
        lambda tensor: setattr(tensor, "data", torch.zeros(3, 2)),
    ],
)
def test_what_a_load_state_dict_of_the_users_own_writes_is_kept(write):
    plain = nn.Parameter(torch.rand(3, 2))
    stand_in = remote(plain.detach().clone())
    write(plain)
    write(stand_in)
    assert torch.cat(list(stand_in.remote_pieces())).equal(plain)
