"""A stream goes on from its position, in any process and with any number of workers."""

import itertools
import os
import random
import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import budwood as bw
from budwood.torch import backward
from tests.helpers import PauseEveryStep, column, first_time, note, notes


class Noisy(IterableDataset):
    """Eleven samples, which depend on the epoch and on the global generators."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for number in range(11):
            value = number + 20 * self.epoch + random.random() + torch.rand(()).item()
            yield torch.tensor([value], dtype=torch.float64)


class Seekable:
    """A stream with a state of its own, which notes each sample that is read."""

    __slots__ = ("start",)

    def __init__(self):
        self.start = 0

    def __iter__(self):
        while self.start < 11:
            self.start += 1
            note("read", self.start)
            yield torch.tensor([self.start], dtype=torch.float64)
        self.start = 0

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


class Repeating:
    def __init__(self, make_iterator):
        self.make_iterator = make_iterator

    def __iter__(self):
        return self.make_iterator()


def fit(config, make_stream=Noisy):
    model = nn.Linear(1, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    stream = make_stream()
    for _ in bw.steps(3, model=model):
        for batch in bw.batches(stream, batch_size=4, count=config.get("count")):
            if batch.index == config.get("kill") and first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            backward(model, lambda x: model(x).square().mean(), batch)
            optimizer.step()
        bw.report(weight=model.weight.item())


def paused(train, fn, config=None):
    return train(fn, config, minimize="weight", scheduler=PauseEveryStep())


@pytest.mark.parametrize("count", [None, 2])
def test_a_stream_goes_on_after_a_pause_or_a_kill_with_any_workers(train, count):
    expected = pytest.approx(column(train(fit, {"count": count}), "weight"), abs=1e-12)
    config = {"count": count, "kill": 4}
    for options in ({"checkpoint_every": 1e-6}, {"workers": (1, 2), "cpus": 0.5}):
        job = train(fit, config, **options)
        os.remove("killed")
        assert (column(job, "weight"), job.inexact) == (expected, None)
    assert column(paused(train, fit, {"count": count}), "weight") == expected


def test_a_stream_with_a_state_is_not_read_again(train):
    fn = partial(fit, make_stream=Seekable)
    job = paused(train, fn, {"count": 2})
    assert notes("read") == [str(number) for number in range(1, 12)] * 2
    assert column(job, "weight") == column(train(fn, {"count": 2}), "weight")


def test_a_stream_that_gives_other_samples_is_named(train):
    def unseeded():
        while True:
            yield torch.tensor([random.SystemRandom().random()], dtype=torch.float64)

    fn = partial(fit, make_stream=partial(Repeating, unseeded))
    assert "the stream Repeating does not give" in paused(train, fn, {"count": 1}).inexact
    with pytest.raises(bw.RunFailed, match="the stream gives each worker other samples"):
        train(fn, {"count": 1}, workers=2, cpus=0.5)


def test_an_iterator_of_the_users_own_is_exact_or_named(train):
    class Counting(IterableDataset):
        def __iter__(self):
            yield from itertools.count()

    def fn(config):
        samples = iter(DataLoader(Counting()))
        for _ in bw.steps(2, state={}):
            bw.report(sample=next(samples))

    train(fn, path="job", max_steps=1)
    assert "samples" in train(fn, path="job", max_steps=2).inexact


def taken(batches):
    return [(batch.epoch, batch.data.tolist()) for batch in batches]


@pytest.mark.parametrize("length", [4, 5])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [None, 4])
def test_a_stream_gives_the_batches_of_a_list(length, drop_last, count):
    def three_loops(data):
        options = {"batch_size": 2, "shuffle": False, "count": count, "drop_last": drop_last}
        loops = []
        for _ in bw.steps(3):
            loops.append(taken(bw.batches(data, **options)))
            loops.append(taken(itertools.islice(bw.batches(data, **options), 9)))
        return [[samples for _, samples in loop] for loop in loops] if count is None else loops

    samples = list(range(length))
    assert three_loops(Repeating(samples.__iter__)) == three_loops(samples)


def test_streams_keep_their_own_positions():
    training, checking = Repeating(itertools.count), Repeating([7].__iter__)
    kept = iter(bw.batches(training, batch_size=1))
    seen = []
    for step in bw.steps(3):
        if step == 1:
            for batch in bw.batches(checking, batch_size=1):
                seen.append(batch.data.item())
        seen.append(next(kept).data.item())
    assert seen == [0, 7, 1, 2]

    with pytest.raises(RuntimeError, match="read them in the same order"):
        for step in bw.steps(2):
            for stream in [checking, training][step:]:
                list(bw.batches(stream, batch_size=1, count=1))


def test_mistakes_are_explained(train):
    with pytest.raises(ValueError, match="cannot shuffle the stream Noisy"):
        bw.batches(Noisy(), batch_size=2, shuffle=True)
    with pytest.raises(ValueError, match="has only 11 samples"):
        list(bw.batches(Noisy(), batch_size=12, drop_last=True))
    used_up = iter([1, 2])
    with pytest.raises(ValueError, match="must begin anew"):
        for _ in bw.steps(1):
            list(bw.batches(Repeating(lambda: used_up), batch_size=2, count=2))

    def on_servers(config):
        model = nn.Linear(1, 1)
        for _ in bw.steps(1, model=model, optimizer=torch.optim.SGD(model.parameters(), 1)):
            list(bw.batches(Noisy(), batch_size=2))

    with pytest.raises(bw.RunFailed, match="cannot take the stream Noisy"):
        train(on_servers, strategy=bw.ParameterServer(), cpus=0.5)
