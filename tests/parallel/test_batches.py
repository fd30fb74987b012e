import os
import random

import numpy as np
import pandas as pd
import pytest
import torch

import budwood as bw
from tests.helpers import PauseEveryStep, column, note, notes


def order(config):
    data, other = np.arange(7), np.arange(7) + 10
    for _ in bw.steps(4, state={"a": 1}):
        passed = [batch.ids.tolist() for batch in bw.batches(data, batch_size=3, **config)]
        bw.report(
            ids=str(passed), other=str([b.data.tolist() for b in bw.batches(other, batch_size=7)])
        )


def flat_ids(job):
    return [int(digit) for text in column(job, "ids") for digit in text if digit.isdigit()]


def test_the_order_depends_on_the_seed_and_the_epoch_alone(train):
    passes, counted = flat_ids(train(order)), flat_ids(train(order, {"count": 2}))
    assert all(sorted(passes[at : at + 7]) == list(range(7)) for at in range(0, 28, 7))
    assert passes[:7] != passes[7:14] and passes != flat_ids(train(order, seed=1))
    assert counted == passes[:20] and flat_ids(train(order, {"shuffle": False}))[:7] == [*range(7)]


def test_the_position_survives_a_pause(train):
    def fn(config):
        order(config)
        return 0

    class Always(PauseEveryStep):
        needs_score = False

    assert flat_ids(train(fn, {"count": 2}, scheduler=Always())) == flat_ids(
        train(fn, {"count": 2})
    )


@pytest.mark.parametrize("strategy", [None, bw.ParameterServer()])
def test_drop_last_leaves_out_the_short_batch_of_each_pass(train, strategy):
    def fn(config):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        calls = [{"batch_size": 3}, {"batch_size": 3, "count": 3}, {"batch_size": 5, "count": 1}]
        for step in bw.steps(3, model=model, optimizer=optimizer):
            for batch in bw.batches(np.arange(7), shuffle=False, drop_last=True, **calls[step]):
                note("batches", f"{batch.epoch}:{''.join(map(str, batch.data))}")

    train(fn, strategy=strategy, cpus=0.5)
    assert notes("batches") == ["0:012", "0:345", "1:012", "1:345", "2:012", "3:01234"]


def test_drop_last_counts_and_prefetches_whole_batches():
    assert len(bw.batches(np.arange(7), batch_size=3, drop_last=True)) == 2
    for batch in bw.batches(Augmented(), batch_size=12, count=8, drop_last=True):
        values, pids = batch.data
        assert os.getpid() not in pids
        assert all(0 <= noise <= 3 for noise in values.numpy() - batch.ids)
    with pytest.raises(ValueError, match="batch_size is 8, and the data has only 7 samples"):
        bw.batches(np.arange(7), batch_size=8, drop_last=True)


def test_a_pass_that_goes_on_with_another_batch_size_comes_to_its_end():
    data = np.arange(10)
    for _ in bw.steps(1):
        next(iter(bw.batches(data, batch_size=1, shuffle=False)))
        rest = [
            batch.data.tolist() for batch in list(bw.batches(data, batch_size=4, shuffle=False))
        ]
    assert rest == [[1, 2, 3, 4], [5, 6, 7, 8], [9]]


def test_data_is_known_by_its_contents():
    a, b, seen = np.arange(16), np.arange(16) + 100, []
    for step in bw.steps(4):
        for _ in range(2):
            view = (b if step % 2 else a)[:16]
            seen += [int(x.data[0]) for x in bw.batches(view, batch_size=2, count=1, shuffle=False)]
    assert seen == [0, 2, 104, 106, 4, 6, 108, 110]


def test_data_comes_back_in_its_own_form():
    def first(data):
        return next(iter(bw.batches(data, batch_size=2, shuffle=False))).data

    x = torch.arange(3)
    assert first({"x": x, "y": np.arange(3)})["y"].tolist() == [0, 1]
    assert first(torch.utils.data.TensorDataset(x, -x))[1].tolist() == [0, -1]
    assert first(pd.DataFrame({"a": [5, 6, 7]}, index=[2, 1, 0]))["a"].tolist() == [5, 6]
    assert first([{"a": 1.0}, {"a": 2.0}])["a"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.zeros(2), np.zeros(3)), r"equally long, but have \[2, 3\]"),
        (np.zeros(0), "no samples"),
        (iter([1]), "not list_iterator"),
        (torch.utils.data.DataLoader([1]), "not DataLoader"),
    ],
)
def test_what_is_no_data_is_refused(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bw.batches(data, batch_size=1)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index + torch.rand(()) + random.random() + np.random.rand(), os.getpid()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_data_set_is_loaded_ahead_with_the_same_result(train, workers):
    def fn(config):
        for _ in bw.steps(2, state={"a": 1}):
            loaded = [batch.data for batch in bw.batches(Augmented(), batch_size=4, **config)]
            helped = all(os.getpid() not in pids for _, pids in loaded)
            bw.report(total=sum(x.sum() for x, _ in loaded), helped=helped, draw=torch.rand(()))

    ahead, direct = (train(fn, {"prefetch": count}, workers=workers) for count in (2, 0))
    assert (column(ahead, "helped"), column(direct, "helped")) == ([True] * 2, [False] * 2)
    assert [column(ahead, key) for key in ("total", "draw")] == [
        column(direct, key) for key in ("total", "draw")
    ]
