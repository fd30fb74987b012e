"""A tiny recommender that keeps a ledger of its own training.

The ledger is a parameter, so it is pulled, saved and restored together with the weights. It tells
which records met in which update, from which `reference.py` works out what the weights must be.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from budwood.tables.table import Table
from budwood.torch import Embedding

MOMENTUM = 0.5
RATE_DECAY = 0.8
"""After each step, a scheduler multiplies the learning rate by this."""
_DISTINCT_IDS = 11


def id_of(records):
    """Returns the id that each record looks up. Some ids are frequent, and others rare."""
    return records * records % 23 % _DISTINCT_IDS


def target_of(records):
    return np.sin(records + 1)


class Ledger(NamedTuple):
    """Each field has a row for each epoch, and a column for each record."""

    times: np.ndarray
    """How often the record was trained on."""
    version: np.ndarray
    """The version that the record's update made, or 0."""
    version_seen: np.ndarray
    """The version on which the record's gradient was computed."""

    @property
    def latest_version(self):
        return int(self.version.max())


class Model(torch.nn.Module):
    """Predicts a record's target as its row plus a bias.

    The ledger is the largest parameter, and so is on shard 0. With several servers, the bias is
    on another. The one row of `clock` counts the updates, and so shows how old a fetched row is.
    """

    def __init__(self, function):
        super().__init__()
        shape = len(Ledger._fields), function.steps, function.records
        self.entries = torch.nn.Parameter(torch.zeros(shape))
        self.bias = torch.nn.Parameter(torch.zeros(1))
        self.rows = Embedding(1, optimizer={"name": "momentum", "momentum": MOMENTUM}, std=0)
        self.clock = Embedding(1, optimizer="sgd", lr=1, std=0)
        self.double()
        # An `Embedding` itself refuses a `max_memory` that is small enough for this table.
        self.rows.table = Table(replace(self.rows.table.spec, limits=function.limits))

    @property
    def ledger(self):
        return Ledger(*self.entries.detach().numpy())

    def predict(self, ids):
        distinct, inverse = np.unique(ids, return_inverse=True)
        return self.rows.table.lookup(distinct)[inverse, 0] + self.bias.item()


class Bookkeeper(torch.optim.Optimizer):
    """Gradient descent with momentum for the bias, which also enters each update in the ledger."""

    def __init__(self, model, lr):
        super().__init__(model.parameters(), {"lr": lr})

    def step(self):
        [group] = self.param_groups
        entries, bias, *_ = group["params"]
        if entries.grad is not None:
            _enter(Ledger(*entries.detach().numpy()), Ledger(*entries.grad.numpy()))
        if bias.grad is not None:
            state = self.state[bias]
            state["velocity"] = MOMENTUM * state.get("velocity", 0) + bias.grad
            bias.detach().sub_(group["lr"] * state["velocity"])

    # This keeps torch's global hooks away. Virtual processes share them, so a worker's hook would
    # take a server's step for its own.
    step.hooked = True


def _enter(ledger, gradient):
    """A worker's gradient has a 1 in `times` for each of its records. The shard has scaled it."""
    trained = gradient.times != 0
    ledger.times[trained] += 1
    ledger.version[trained] = ledger.latest_version + 1
    ledger.version_seen[trained] = np.rint(gradient.version_seen[trained] / gradient.times[trained])
