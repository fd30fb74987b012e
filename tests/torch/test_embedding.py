import copy

import numpy as np
import pytest
import torch
from torch import nn

import budwood as bw
from budwood.torch import Embedding, backward
from tests.servers.recommender import distance, recommender, weights

IDS = torch.tensor([-(2**63), 2**63 - 1, 0, -1, 2**40])
PICKS = torch.tensor([0, 1, 2, 3, 4, 4, 0])


def twins(**options):
    layer = Embedding(3, std=1, **options).double()
    return layer, nn.Embedding.from_pretrained(layer(IDS).detach(), freeze=False)


@pytest.mark.parametrize(
    ("optimizer", "reference"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, 0.1)),
        ({"name": "momentum", "momentum": 0.5}, lambda p: torch.optim.SGD(p, 0.1, 0.5)),
        ("adagrad", lambda p: torch.optim.Adagrad(p, 0.1)),
        ("adam", lambda p: torch.optim.Adam(p, 0.1)),
        ({"name": "ftrl", "beta": 0.5}, lambda p: torch.optim.Adagrad(p, 0.1, eps=0.5)),
    ],
)
def test_it_trains_like_torch_with_accumulation_clipping_and_scaling(optimizer, reference):
    ours, theirs = twins(optimizer=optimizer)
    optimizers = torch.optim.SGD(ours.parameters(), 0.1), reference(theirs.parameters())
    for layer, ids, own in zip((ours, theirs), (IDS[PICKS], PICKS), optimizers, strict=True):
        scaler = torch.amp.GradScaler("cpu", 4)
        for step in range(6):
            layer(ids).sum().backward()
            own.zero_grad(set_to_none=bool(step % 2))
            scaler.scale((layer(ids) * layer(ids.flip(0))).sum()).backward()
            scaler.scale(layer(ids).sin().sum() * (torch.inf if step == 2 else 1)).backward()
            scaler.unscale_(own)
            nn.utils.clip_grad_norm_(layer.parameters(), 3)
            scaler.step(own)
            scaler.update()
    assert (ours(IDS) - theirs.weight).abs().max() < 1e-12


def test_ftrl_sets_rows_to_zero():
    layer = Embedding(2, optimizer={"name": "ftrl", "l1": 2}, lr=0.1, std=0)
    optimizer = torch.optim.SGD(layer.parameters(), 0)
    (layer([5]) * torch.tensor([1.0, 3.0])).sum().backward()
    optimizer.step()
    assert layer([5]).tolist() == [[0, pytest.approx(-0.1 * (3 - 2) / (1 + 3))]]


def test_rows_are_stored_by_training_alone_and_do_not_depend_on_who_asks_first():
    layer = Embedding(16, std=0.5)
    other, many = copy.deepcopy(layer), torch.arange(5000)
    assert layer(many.flip(0)).flip(0).equal(other(many)) and not Embedding(16)(many).equal(
        other(many)
    )
    assert layer(many).std().item() == pytest.approx(0.5, rel=0.02)
    assert layer(np.array([2**64 - 1], np.uint64)).equal(layer([-1]))
    assert len(layer.state_dict()["ids"]) == 0
    optimizer = torch.optim.SparseAdam(other.parameters())
    other(many).sum().backward()
    optimizer.step()
    assert other.state_dict()["ids"].equal(many) and len(layer.state_dict()["ids"]) == 0


@pytest.mark.parametrize(("bag", "power"), [("sum", 0), ("mean", 1), ("sqrt", 0.5)])
def test_bags(bag, power):
    layer = Embedding(3, bag=bag)
    rows = layer(IDS[:, None])
    expected = torch.stack([rows[:3].sum(0) / 3**power, 0 * rows[0], rows[3:].sum(0) / 2**power])
    assert layer(IDS, [0, 3, 3]).allclose(expected)
    padded, mask = IDS[torch.tensor([[0, 1, 2], [0, 0, 0], [3, 4, 0]])], torch.ones(3, 3)
    mask[1], mask[2, 2] = 0, 0
    assert layer(padded, weights=mask).allclose(expected)


def test_all_reduce_gives_the_rows_of_one_process(train):
    assert (
        distance(weights(train(recommender, workers=3, cpus=0.5)), weights(train(recommender)))
        < 1e-9
    )


def test_micro_batches_give_the_same_rows():
    layers = [layer := Embedding(2, optimizer="sgd").double(), copy.deepcopy(layer)]
    for own, size in zip(layers, (None, 2), strict=True):
        for batch in bw.batches(IDS[PICKS], batch_size=7):
            backward(own, lambda ids, own=own: own(ids).exp().mean(), batch, micro_batch_size=size)
            torch.optim.SGD(own.parameters(), 1).step()
    assert layers[0](IDS).allclose(layers[1](IDS), atol=1e-14) and layers[0](IDS).max() < -0.01


def test_mistakes_are_explained():
    for options, message in [
        ({"optimizer": "adamw"}, "'sgd' or 'momentum'"),
        ({"optimizer": {"name": "adam", "beta": 0.9}}, "no setting 'beta'"),
        ({"bag": "max"}, "'sum' or 'mean' or 'sqrt'"),
    ]:
        with pytest.raises(ValueError, match=message):
            Embedding(2, **options)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        Embedding(2).load_state_dict(Embedding(3).state_dict())


def stored(layer):
    state = layer.state_dict()
    return dict(zip(state["ids"].tolist(), state["weight"][:, 0].tolist(), strict=True))


def test_only_what_a_step_should_apply_is_applied():
    layer, scaler = Embedding(1, optimizer="sgd", bag="sum", std=0), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(layer.parameters(), 1, fused=True, maximize=True)
    torch.autograd.grad(layer([[9]]).sum(), layer.anchor)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(layer([[1, 7]], weights=[[1, 0]]).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    optimizer.step(lambda: layer([[2]]).sum().backward())
    assert stored(layer) == {1: 1, 2: 1}


def test_the_state_of_another_rule_is_left_behind():
    first, second = Embedding(1, optimizer="momentum", std=1), Embedding(1, optimizer="adagrad")
    first([3]).neg().backward()
    torch.optim.SGD(first.parameters(), 1).step()
    second.load_state_dict(first.state_dict())
    assert second([3, 4]).equal(first([3, 4])) and not second.state_dict()["state"].any()


def test_backward_finds_the_rows_behind_a_list_of_parameters(train):
    def fn(config):
        layer = Embedding(1, optimizer="sgd", std=0)
        for batch in bw.batches(torch.arange(2), batch_size=2):
            backward(list(layer.parameters()), lambda ids: layer(ids).mean(), batch)
        torch.optim.SGD(layer.parameters(), 2).step()
        return stored(layer) == {0: -1, 1: -1}

    assert train(fn, workers=3, cpus=0.5).returned == {n: {"result": True} for n in range(3)}
