"""A checkpoint says so if its weights are not those that its step has scored."""

import warnings

import numpy as np
import pytest
import torch
import torch._dynamo  # Each worker would otherwise spend seconds on this import.
from sklearn.linear_model import SGDRegressor

import budwood as bw
from budwood.trial.checkpointing import storage

CAVEAT = "changed after step 3 had reported its score"


def a_tensor():
    weights = torch.zeros(1)
    return weights, lambda: weights.add_(1)


def an_array_in_a_dict():
    state = {"w": np.zeros(2)}
    return state, lambda: state.update(w=state["w"] + 1)


def a_large_array():
    weights = np.zeros(1_500_000)  # Its checkpoints are written in the background.
    return weights, lambda: np.add(weights, 1, out=weights)


def a_middle_layer():
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(3)))
    return model, lambda: model[1].weight.detach().add_(1)


def a_module_through_data():
    model = torch.nn.Linear(1, 1)
    return model, lambda: model.bias.data.add_(1)


def an_estimator():
    model = SGDRegressor().partial_fit([[1.0]], [5.0])
    return model, lambda: model.partial_fit([[1.0]], [5.0])


def reports_first(config, build):
    weights, update = build()
    for step in bw.steps(5, weights=weights):
        bw.report(loss=abs(step - 2))
        update()


@pytest.mark.parametrize(
    "build",
    [
        a_tensor,
        an_array_in_a_dict,
        a_large_array,
        a_middle_layer,
        a_module_through_data,
        an_estimator,
    ],
)
def test_an_update_after_the_report_gives_a_warning(train, build):
    job = train(reports_first, minimize="loss", args={"build": build})
    with pytest.warns(UserWarning, match=f"'weights.*' {CAVEAT}"):
        assert job.checkpoint.step == 3
    with warnings.catch_warnings(action="error"):
        assert job.latest_checkpoint.step == 5


@pytest.mark.linux  # Only a fork inherits the patch.
def test_a_step_that_is_trained_again_keeps_the_warning(train, monkeypatch, capsys):
    monkeypatch.setattr(storage.CheckpointStorage, "fits_in", lambda self, allowance: False)
    job = train(reports_first, minimize="loss", args={"build": a_tensor})
    assert CAVEAT in capsys.readouterr().err
    with pytest.warns(UserWarning, match=CAVEAT):
        assert job.checkpoint.step == 3


def test_a_variable_that_is_rebound_after_the_report_gives_a_warning(train):
    def fn(config):
        weights = np.zeros(2)
        for step in bw.steps(5, weights=weights):
            bw.report(loss=abs(step - 2))
            weights = weights + 1

    job = train(fn, minimize="loss")
    with pytest.warns(UserWarning, match=CAVEAT):
        assert job.checkpoint.load()["weights"][0] == 3


def test_bookkeeping_after_the_report_is_harmless(train):
    def fn(config):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        losses = np.zeros(5)
        for step in bw.steps(5, model=model, optimizer=optimizer, schedule=schedule, losses=losses):
            bw.report(loss=9)
            model(torch.ones(1)).backward()
            optimizer.step()
            bw.report(loss=abs(step - 2))
            losses[step] = 1
            schedule.step()
            optimizer.zero_grad()
            model.weight.requires_grad_(step % 2 == 1)

    job = train(fn, minimize="loss")
    with warnings.catch_warnings(action="error"):
        assert job.checkpoint.step == 3
