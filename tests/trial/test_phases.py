"""One loop over `bw.steps` serves for several phases or folds of training."""

import pytest
import torch

import budwood as bw
from tests.helpers import PauseEveryStep, essence


def update(model, optimizer):
    optimizer.zero_grad()
    loss = (model(torch.ones(2)) - 3).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def two_phases(config):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[1].parameters(), 0.1)
    for epoch in bw.steps(range(1, 6), model=model):
        if epoch == 3:
            model.requires_grad_(True)
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
        bw.report(loss=update(model, optimizer), bias=model[1].bias)


def a_model_for_each_fold(config):
    model = torch.nn.Sequential()
    for step in bw.steps(6, model=model):
        fold, epoch = divmod(step, 3)
        if epoch == 0:
            model = torch.nn.Sequential(torch.nn.Linear(2, 2 + fold), torch.nn.Linear(2 + fold, 1))
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
        bw.report(loss=update(model, optimizer), bias=model[1].bias)


@pytest.mark.parametrize("fn", [two_phases, a_model_for_each_fold])
def test_one_loop_for_several_phases_is_exact(tune, fn):
    paused = tune(fn, trials=1, scheduler=PauseEveryStep(), reuse_workers=False)
    assert essence(paused) == essence(tune(fn, trials=1))
    trial = paused.best
    assert len(trial._record.attempts) == len(trial.history)
    assert trial.latest_checkpoint.load()["model"]["1.bias"] == trial.history[-1]["bias"]
