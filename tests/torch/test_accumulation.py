"""`backward` adds to gradients that no update has used, and replaces all others."""

import warnings

import pytest
import torch
from torch import nn

import budwood as bw
from budwood.torch import Embedding, backward
from tests.helpers import PauseEveryStep, column

ONES = torch.ones(8, 1)


def zero_model():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def push_up(model, batch, **options):
    """Give the weight a gradient of -1."""
    return backward(model, lambda x: -model(x).mean(), batch, **options)


def every_fourth_batch(config):
    model = zero_model()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for _ in bw.steps(4, model=model, optimizer=optimizer):
        for batch in bw.batches(torch.ones(6, 1), batch_size=2):
            push_up(model, batch, accumulate=config["accumulate"])
            if batch.index % 4 == 3:
                optimizer.step()
        bw.report(weight=model.weight.item())


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("accumulate", "weights"),
    [(None, [0, 4, 8, 12]), (True, [0, 4, 8, 12]), (False, [0, 1, 2, 3])],
)
def test_a_step_at_every_fourth_batch(train, capsys, workers, accumulate, weights):
    job = train(every_fourth_batch, {"accumulate": accumulate}, workers=workers)
    assert column(job, "weight") == weights
    assert capsys.readouterr().err.count("Pass accumulate=True") == (accumulate is None)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_pause_keeps_unused_gradients_and_no_used_ones(train, workers):
    def fn(config):
        model = zero_model()
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for step in bw.steps(4, model=model):
            for batch in bw.batches(ONES, batch_size=2, count=1):
                push_up(model, batch, accumulate=True)
            if step % 2 == 1:
                optimizer.step()
            bw.report(weight=model.weight.item())

    job = train(fn, maximize="weight", scheduler=PauseEveryStep(), workers=workers)
    assert len(job._record.attempts) == 4
    assert column(job, "weight") == [0, 2, 2, 4]


def update_through_data(model):
    model.weight.data.sub_(model.weight.grad)


@torch.no_grad()
def update_in_place(model):
    model.weight -= model.weight.grad


UPDATES = {
    "through data": update_through_data,
    "in place": update_in_place,
    "at a rate of 0": lambda model: torch.optim.Adam(model.parameters(), 0, fused=True).step(),
    "zero_grad": lambda model: model.zero_grad(),
    "zero_grad in place": lambda model: model.zero_grad(set_to_none=False),
    "skipped for NaN": lambda model: model.weight.grad.fill_(torch.nan),
}


@pytest.mark.parametrize("accumulate", [None, True])
@pytest.mark.parametrize("update", UPDATES)
def test_used_gradients_are_replaced_without_a_warning(update, accumulate):
    model = zero_model()
    with warnings.catch_warnings(action="error"):
        for batch in bw.batches(ONES, batch_size=2):
            push_up(model, batch, accumulate=accumulate)
            assert model.weight.grad == -1
            UPDATES[update](model)


def test_a_loop_that_reads_the_gradients_gets_those_of_each_batch(train, capsys):
    def fn(config):
        model = zero_model()
        total = 0.0
        for batch in bw.batches(ONES, batch_size=2):
            backward(model, lambda x: -model(x).mean(), batch)
            total += model.weight.grad.item()
        return total

    assert train(fn, minimize="total").score == -4
    assert "It replaces them, since fn reads .grad" in capsys.readouterr().err


def test_a_second_call_for_one_batch_replaces_the_gradients(train, capsys):
    def fn(config):
        model = zero_model()
        for batch in bw.batches(ONES, batch_size=8):
            push_up(model, batch)
            push_up(model, batch)
        return model.weight.grad

    assert train(fn, minimize="gradient").score == -1
    assert "they are of the same batch" in capsys.readouterr().err


def test_an_overflow_skips_the_update_of_all_its_batches():
    model = zero_model()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scaler = torch.amp.GradScaler("cpu", 8)
    data = torch.tensor([[torch.inf], [1.0], [1.0], [1.0]])
    for number, batch in enumerate(bw.batches(data, batch_size=1, shuffle=False)):
        push_up(model, batch, scaler=scaler, accumulate=True)
        if number % 2 == 1:
            scaler.step(optimizer)
            scaler.update()
    assert (scaler.get_scale(), model.weight.item()) == (4, 2)


def test_a_batch_that_raises_leaves_the_earlier_gradients():
    def too_large(data):
        raise MemoryError

    model = zero_model()
    for batch in bw.batches(ONES, batch_size=4):
        with pytest.raises(MemoryError):
            backward(model, too_large, batch, accumulate=True)
        push_up(model, batch, accumulate=True)
    assert model.weight.grad == -2


@pytest.mark.parametrize("workers", [1, 2])
def test_sparse_gradients_and_rows_add_up(train, workers):
    def fn(config):
        tables = nn.ModuleList([nn.Embedding(3, 1, sparse=True), Embedding(1, optimizer="sgd")])
        optimizer = torch.optim.SGD(tables.parameters(), 1.0)
        ids = torch.tensor([0, 0, 0, 1])
        before = [table(torch.arange(2)).detach() for table in tables]
        for batch in bw.batches(ids, batch_size=2, shuffle=False):
            backward(
                tables, lambda x: -(tables[0](x) + tables[1](x)).mean(), batch, accumulate=True
            )
        optimizer.step()
        for table, old in zip(tables, before, strict=True):
            assert (table(torch.arange(2)) - old).flatten().tolist() == pytest.approx([1.5, 0.5])

    assert train(fn, workers=workers).status == "completed"


def test_a_parameter_server_warns_of_a_batch_without_a_step(train, capsys):
    train(every_fourth_batch, {"accumulate": None}, strategy=bw.ParameterServer())
    assert "that gradient is lost" in capsys.readouterr().err
