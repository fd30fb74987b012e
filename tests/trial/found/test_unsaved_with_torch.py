"""What cannot be saved in a loop with torch is named, and a trial that goes on is marked."""

import argparse
import itertools

import pytest
import torch

import budwood as bw
from budwood.torch import Embedding, backward

SHARED_OPTIONS = argparse.Namespace(rate=0.0, epoch=0)

SHARED_MODEL = torch.nn.Linear(1, 1)


class Annealed(torch.nn.Module):
    temperature = 1.0


def anneals_a_class_attribute(config):
    for _ in bw.steps(4, state={}):
        Annealed.temperature /= 2


def trains_a_global_model(config):
    optimizer = torch.optim.SGD(SHARED_MODEL.parameters(), 0.1)
    for _ in bw.steps(4, optimizer=optimizer):
        SHARED_MODEL(torch.ones(1)).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("fn", "name"),
    [(anneals_a_class_attribute, "Annealed"), (trains_a_global_model, "SHARED_MODEL")],
)
def test_a_shared_model_is_named_and_going_on_is_marked(named_as_unsaved, fn, name):
    named_as_unsaved(fn, name, "Make it inside the function")


def numbers():
    yield from itertools.count()


def test_what_does_not_carry_over_gets_no_warning(continued, capsys):
    def fn(config):
        model = torch.nn.Linear(1, 1)
        parameters = filter(None, model.parameters())
        optimizer = torch.optim.SGD(parameters, 0.1)
        SHARED_OPTIONS.rate = 0.25
        for _, epoch in enumerate(bw.steps(3, model=model)):
            SHARED_OPTIONS.epoch = epoch
            model.eval()  # This is no call of Python's `eval`, which could read any variable.
            stream = numbers()
            bw.report(value=next(stream), left=len(list(parameters)), groups=len(optimizer.state))

    continued(fn)
    assert "cannot be saved" not in capsys.readouterr().err


def test_under_a_parameter_server_a_variable_that_was_not_named_is_pointed_out(train, capsys):
    def fn(config):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        epochs = 0
        for _ in bw.steps(3, model=model, optimizer=optimizer):
            for batch in bw.batches(torch.ones(4, 1), batch_size=2):
                loss = backward(model, lambda x: model(x).mean(), batch)
                optimizer.step()
            epochs += 1
            bw.report(loss=loss, epochs=epochs)

    options = {"path": "run", "strategy": bw.ParameterServer(), "workers": 1}
    train(fn, max_steps=1, **options)
    assert capsys.readouterr().err.count("changes in the loop") == 1
    assert "'epochs' could not be saved" in train(fn, max_steps=3, **options).inexact


def test_gradients_that_wait_in_an_embedding_are_named(train, capsys):
    def fn(config):
        table = Embedding(2)
        for _ in bw.steps(2, table=table):
            table(torch.tensor([7])).sum().backward()

    train(fn)
    assert "table changes in the loop, and cannot be saved: it holds" in capsys.readouterr().err
