"""A 784-128-10 network for Fashion-MNIST, in 30 short steps. All tools train it alike."""

import torch
from torch import nn

STEPS, SAMPLES_A_STEP, BATCH = 30, 12_800, 128
RANGES = {
    "lr": (1e-3, 1, "log"),
    "momentum": (0, 0.95, "linear"),
    "decay": (1e-6, 1e-2, "log"),
    "dropout": (0, 0.6, "linear"),
}


def space(tool):
    """For a module that has `uniform` and `loguniform`."""
    kinds = {"log": tool.loguniform, "linear": tool.uniform}
    return {name: kinds[scale](low, high) for name, (low, high, scale) in RANGES.items()}


def make(config):
    layers = nn.Linear(784, 128), nn.ReLU(), nn.Dropout(config["dropout"]), nn.Linear(128, 10)
    model = nn.Sequential(*layers)
    settings = config["lr"], config["momentum"]
    return model, torch.optim.SGD(model.parameters(), *settings, weight_decay=config["decay"])


@torch.no_grad()
def accuracy(model, data):
    return (model.eval()(data[0]).argmax(1) == data[1]).double().mean().item()


def step(model, optimizer, data):
    """Returns the accuracy on the validation set."""
    (x, y), valid = data
    model.train()
    for batch in torch.randperm(len(y))[:SAMPLES_A_STEP].split(BATCH):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return accuracy(model, valid)
