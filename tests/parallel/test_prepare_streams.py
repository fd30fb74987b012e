"""A prepared loader over an iterable data set trains like the plain loop, whoever dies."""

import random

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, IterableDataset, default_collate

import budwood as bw
from budwood.torch import prepare
from tests.helpers import column
from tests.parallel.test_prepare import SMALL, X, die_once, distance, network


class Rows(IterableDataset):
    def __init__(self, count):
        self.count = count
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for index in random.Random(self.epoch).sample(range(self.count), self.count):
            yield {"index": index}


def take_the_indexes(samples):
    return default_collate([sample.pop("index") for sample in samples])


def over_a_stream(config):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    rows = Rows(config["rows"])
    drop_last = config.get("drop_last", False)
    loader = DataLoader(rows, 5, collate_fn=take_the_indexes, drop_last=drop_last)
    if config.get("prepares", True):
        loader = prepare(model, loader)
    batches = 0
    for epoch in bw.steps(3, model=model):
        rows.set_epoch(10 * epoch)
        for ids in loader:
            if (batches, bw.context().world_rank) in config.get("kills", ()):
                die_once(batches)
            optimizer.zero_grad()
            mse_loss(model(X[ids]), X[ids, :1]).backward()
            optimizer.step()
            batches += 1
        bw.report(batches=batches)


def assert_like_the_plain_loop(train, job, config):
    plain = train(over_a_stream, config | {"prepares": False, "kills": ()})
    assert distance(job, plain) < 1e-9
    assert column(job, "batches") == column(plain, "batches")
    assert job.inexact is None


def test_the_worker_that_is_left_goes_on_in_the_stream(train):
    config = {"rows": 21, "kills": [(6, 0)]}
    job = train(over_a_stream, config, workers=(1, 2), **SMALL)
    assert len(job._record.attempts) == 1
    assert_like_the_plain_loop(train, job, config)


def test_a_job_goes_on_in_the_middle_of_a_stream_with_other_workers(train):
    config = {"rows": 23, "drop_last": True, "kills": [(6, 0)]}
    options = {"path": "job", "checkpoint_every": 0, **SMALL}
    with pytest.raises(bw.RunFailed):
        train(over_a_stream, config, restarts=0, **options)
    assert bw.load("job").trials[0]._record.latest.position.batch == 2
    assert_like_the_plain_loop(train, train(over_a_stream, config, workers=2, **options), config)
