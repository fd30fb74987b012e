"""Torch's objects come back with their links, also after they have changed their shape."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import budwood as bw
from budwood.torch import Embedding
from tests.helpers import column

X = torch.linspace(-1, 1, 4 * 64).reshape(4, 64)


def new_optimizer(model, optimizer):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def add_a_group(model, optimizer):
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.001})


def prune_a_layer(model, optimizer):
    prune.l1_unstructured(model[1], "weight", 0.5)


def replace_the_head(model, optimizer):
    model[1] = nn.Linear(64, 64)
    optimizer.add_param_group({"params": model[1].parameters()})


def add_a_layer(model, optimizer):
    model.append(nn.Linear(64, 3))
    optimizer.add_param_group({"params": model[2].parameters()})


def parametrize(model, optimizer):
    parametrizations.spectral_norm(model[1])


def mask_a_gradient(model, optimizer):
    mask = torch.rand(64) > 0.5
    model[1].bias.register_hook(lambda gradient: gradient * mask)


def swap_the_layers(model, optimizer):
    model[0], model[1] = model[1], model[0]


def give_new_data(model, optimizer):
    model[1].weight.data = model[1].weight.data * 2


@pytest.mark.parametrize("names_the_optimizer", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        *(new_optimizer, add_a_group, prune_a_layer, replace_the_head, add_a_layer),
        *(parametrize, mask_a_gradient, swap_the_layers, give_new_data),
    ],
)
def test_a_loop_may_change_the_shape_of_its_objects(continued, change, names_the_optimizer):
    def fn(config):
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        first_head = model[1]
        optimizer = torch.optim.Adam(model[1].parameters(), 0.01)
        group = optimizer.param_groups[0]
        named = {"optimizer": optimizer} if names_the_optimizer else {}
        for epoch in bw.steps(5, model=model, **named):
            if epoch == 1:
                optimizer = change(model, optimizer) or optimizer
            group["lr"] *= 0.9
            model.zero_grad()
            loss = (model(X) - 3).square().mean()
            loss.backward()
            optimizer.step()
            bw.report(loss=loss, first_head=first_head.bias.sum())

    assert len(set(column(continued(fn), "loss"))) == 5


def test_a_lazy_module_and_accumulated_gradients_come_back(continued):
    def fn(config):
        model = nn.Sequential(nn.LazyLinear(64), nn.LazyBatchNorm1d())
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for step in bw.steps(6, model=model):
            loss = (model(X + step) - X).square().mean()
            loss.backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
            bw.report(loss=loss, inputs=model[0].in_features)

    assert column(continued(fn), "inputs") == [64] * 6


def test_an_average_that_is_kept_through_data_is_found(continued):
    """A change through `.data` leaves no trace in the tensor's version."""

    def fn(config):
        model = nn.Linear(64, 64)
        average = copy.deepcopy(model)
        for _ in bw.steps(3, model=model):
            model.weight.data += 1
            average.weight.data.lerp_(model.weight.data, 0.5)
            bw.report(total=average.weight.sum())

    assert len(set(column(continued(fn), "total"))) == 3


class Tagged(torch.Tensor):
    pass


def in_inference_mode():
    with torch.inference_mode():
        return torch.ones(3)


def double(tensor):
    if tensor.dtype == torch.float8_e5m2:
        tensor.copy_(tensor.float() * 2)
    else:
        tensor.mul_(2)


TENSORS = {
    "sparse": lambda: torch.eye(3).to_sparse(),
    "compressed": lambda: torch.eye(3).to_sparse_csr(),
    "expanded": lambda: torch.ones(1).expand(3),
    "conjugate": lambda: torch.tensor([1 + 1j]).conj(),
    "bfloat16": lambda: torch.ones(3000, dtype=torch.bfloat16),
    "channels last": lambda: torch.rand(2, 16, 8, 8).to(memory_format=torch.channels_last),
    "inference": in_inference_mode,
    "subclass": lambda: torch.ones(3).as_subclass(Tagged),
    "float8": lambda: torch.ones(3, dtype=torch.float8_e5m2),
    "scalar": lambda: torch.tensor(1.0),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("place", ["named", "found", "new"])
@pytest.mark.parametrize("kind", TENSORS)
def test_every_kind_of_tensor_comes_back(continued, kind, place):
    def fn(config):
        tensor = TENSORS[kind]()
        held = [tensor]
        for step in bw.steps(3, state=tensor if place == "named" else {}):
            if place == "new" and step == 0:
                held[0] = tensor = TENSORS[kind]()
            with torch.inference_mode(kind == "inference"):
                double(tensor[:1] if kind == "expanded" else tensor)
            bw.report(total=held[0].to_dense().cfloat().abs().sum().item())

    first, second, third = column(continued(fn), "total")
    assert (second, third) == (2 * first, 4 * first)


def test_the_named_tensors_are_stored_once(train):
    def fn(config):
        model = nn.Linear(512, 512, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in bw.steps(2, model=model, optimizer=optimizer):
            model(torch.ones(512)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    size = sum(file.stat().st_size for file in train(fn).checkpoint.path.rglob("*"))
    assert size / (512 * 512 * 4) == pytest.approx(2, abs=0.1)


def test_a_backward_pass_through_a_graph_that_was_lost_marks_the_trial(paused):
    def fn(config):
        model = nn.Linear(1, 1)
        total = 0
        for step in bw.steps(2, model=model):
            total += model(torch.ones(1)).sum()
            if step == 1:
                total.backward()

    assert "autograd graph was not saved" in paused(fn).inexact


def test_a_mode_that_the_loop_switches_stays_switched(continued):
    def fn(config):
        for step in bw.steps(3, state={}):
            bw.report(size=torch.ones(1).element_size())
            if step == 0:
                torch.set_default_dtype(torch.float64)

    assert column(continued(fn, backend="local"), "size") == [4, 8, 8]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_named", [False, True])
def test_quantized_nested_and_meta_tensors_come_back(continued, is_named):
    def quantized(value):
        return torch.quantize_per_tensor(torch.full([2], float(value)), 0.5, 0, torch.qint8)

    def fn(config):
        tensors = {
            "quantized": quantized(0),
            "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
            "meta": torch.empty(2, device="meta"),
        }
        codes, rows, _ = tensors.values()
        for _ in bw.steps(3, state=tensors if is_named else {}):
            codes.copy_(quantized(codes.dequantize()[0] + 1))
            rows.mul_(2)
            bw.report(total=tensors["quantized"].dequantize()[0] + tensors["nested"][1][0])

    assert column(continued(fn), "total") == [3, 6, 11]


def test_an_embedding_does_not_get_its_hooks_twice(continued):
    def fn(config):
        table = Embedding(2)
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        for _ in bw.steps(4, table=table):
            loss = table(torch.tensor([7])).sum()
            loss.backward()
            optimizer.step()
            bw.report(loss=loss)

    assert len(set(column(continued(fn), "loss"))) == 4
