"""A training function in which every limit of an `Embedding` is at work."""

import os
import signal

import torch
from torch.utils.data import DataLoader

import budwood as bw
from budwood.torch import Embedding, backward, prepare
from tests.helpers import first_time

_generator = torch.Generator().manual_seed(0)
IDS = torch.randint(40, (160,), generator=_generator) + torch.arange(160) // 4
"""The ids drift, so that early ones grow old. The sums of their gradients are exact."""


def build(max_memory="1MB"):
    """The first layer has room for 9 rows. The second has few ids, and so misses some shards."""
    torch.manual_seed(0)
    return torch.nn.ModuleList(
        [
            Embedding(20_000, optimizer="sgd", std=0, min_count=2, max_memory=max_memory),
            Embedding(1, optimizer="momentum", std=0, max_age=3),
        ]
    )


def loss_of(model, ids):
    return model[0](ids)[:, 0].mean() + model[1](ids // 30).mean()


def limited(config, above=lambda model: None):
    model = build(config.get("max_memory", "1MB"))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    above(model)
    loader = prepare(model, DataLoader(IDS, batch_size=8)) if config.get("prepared") else None
    for _ in bw.steps(config["steps"], model=model, optimizer=optimizer):
        if loader is None:
            for batch in bw.batches(IDS, batch_size=8, shuffle=False):
                _kill_once(config, batch.index)
                backward(model, lambda ids: loss_of(model, ids), batch)
                optimizer.step()
        else:
            for index, ids in enumerate(loader):
                _kill_once(config, index)
                optimizer.zero_grad()
                loss_of(model, ids).backward()
                optimizer.step()


def _kill_once(config, index):
    if config.get("kill") and index == 11 and first_time("kill"):
        os.kill(os.getpid(), signal.SIGKILL)


def contents(state_dict):
    """The first value of each array for each id, whatever the order of the entries."""
    found = {}
    for key, ids in state_dict.items():
        if key.endswith("ids"):
            for field in ("weight", "state", "count", "last_update"):
                name = key.removesuffix("ids") + field
                if name in state_dict:
                    values = [each.flatten()[:1].tolist() for each in state_dict[name]]
                    found[name] = dict(zip(ids.tolist(), values, strict=True))
    return found


def saved_contents(job):
    return contents(job.latest_checkpoint.load()["model"])
