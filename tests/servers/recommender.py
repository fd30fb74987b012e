"""A training function with dense, sparse and unbounded parameters, and ways to harm its run."""

import torch
from torch import nn

import budwood as bw
from budwood.torch import Embedding, backward, evaluate

_generator = torch.Generator().manual_seed(0)
USERS = torch.randint(0, 12, (103,), generator=_generator) * 2**59 - 2**62
ITEMS = torch.randint(0, 9, (103,), generator=_generator)
DATA = USERS, ITEMS, ((USERS > 0) ^ (ITEMS > 4)).double()
SMALL = {"cpus": 0.2}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users = Embedding(4, optimizer="adam", std=0.5)
        self.items = nn.Embedding(9, 4, sparse=True)
        self.top = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        self.double()

    def forward(self, data):
        both = torch.cat([self.users(data[0]), self.items(data[1])], 1)
        return nn.functional.binary_cross_entropy_with_logits(self.top(both)[:, 0], data[2])

    def score(self, data):
        return {"loss": self(data)}


def build(lr=0.05):
    model = Model()
    dense = torch.optim.Adam([*model.top.parameters(), *model.users.parameters()], lr)
    sparse = torch.optim.Adagrad(model.items.parameters(), 0.1)
    schedules = [
        torch.optim.lr_scheduler.CosineAnnealingLR(dense, 300),
        torch.optim.lr_scheduler.ReduceLROnPlateau(sparse, factor=0.9, patience=0, threshold=0.2),
    ]
    return {"model": model, "optimizers": [dense, sparse], "schedules": schedules}


def update(state):
    nn.utils.clip_grad_norm_(state["optimizers"][0].param_groups[0]["params"], 0.2)
    for optimizer in state["optimizers"]:
        optimizer.step()
    state["schedules"][0].step()


def recommender(config, each=lambda batch: None, above=lambda model: None):
    state = build(config.get("lr", 0.05))
    model = state["model"]
    above(model)
    for _ in bw.steps(config.get("steps", 3), **state):
        for batch in bw.batches(DATA, batch_size=10, count=config.get("count")):
            each(batch)
            backward(model, model, batch)
            update(state)
        loss = evaluate(model, model.score, DATA, batch_size=30)["loss"]
        state["schedules"][1].step(loss)
        bw.report(loss=loss, lr=state["schedules"][0].get_last_lr()[0])


def numbers(state_dict):
    """All of a model, with the rows of its table in order of id."""
    order = state_dict["users.ids"].argsort()
    rows = {"users.ids", "users.weight", "users.state"}
    tensors = (v[order] if k in rows else v for k, v in state_dict.items())
    return torch.cat([tensor.flatten().double() for tensor in tensors])


def distance(first, second):
    return (numbers(first) - numbers(second)).abs().max()


def weights(job):
    return job.latest_checkpoint.load()["model"]
