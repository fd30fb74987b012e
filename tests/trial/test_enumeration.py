"""A prepared loop under `enumerate` can be saved between batches only if its count can be set."""

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import budwood as bw
from budwood.torch import prepare
from tests.parallel.test_prepare import die_once


def see(seen, count, batch):
    if batch.item() == 3:
        die_once("once")
    seen.append((count, batch.item()))


def around_a_bar(loader, seen):
    for count, batch in enumerate(tqdm(loader, disable=True), start=len(seen) + 1):
        see(seen, count, batch)


def inside_a_bar(loader, seen):
    for count, batch in tqdm(enumerate(loader, 1), disable=True):
        see(seen, count, batch)


def around_a_filter(loader, seen):
    for count, batch in enumerate(tqdm(filter(len, loader), disable=True), 1):
        see(seen, count, batch)


def around_a_kept_enumerate(loader, seen):
    kept = enumerate(loader)
    for count, (_, batch) in enumerate(kept, 1):
        see(seen, count, batch)


@pytest.mark.parametrize(
    ("loop", "is_saved_midway"),
    [
        (around_a_bar, True),
        (inside_a_bar, True),
        (around_a_filter, False),
        (around_a_kept_enumerate, False),
    ],
)
def test_the_count_is_right_after_a_kill(train, loop, is_saved_midway):
    def fn(config):
        loader = prepare(torch.nn.Linear(1, 1), DataLoader(range(5)))
        seen = []
        for _ in bw.steps(1):
            loop(loader, seen)
            bw.report(seen=str(seen))

    options = {"path": "job", "checkpoint_every": 0, "restarts": 0}
    with pytest.raises(bw.RunFailed):
        train(fn, **options)
    assert (bw.load("job").trials[0]._record.latest is not None) == is_saved_midway
    assert train(fn, **options).history[0]["seen"] == str(list(enumerate(range(5), 1)))
