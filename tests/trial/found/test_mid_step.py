"""Found state holds between two batches: after a kill, and for a worker that joins."""

import os
import signal

import numpy as np
import pytest

import budwood as bw
from tests.helpers import first_time, note, notes
from tests.trial.found.conftest import plain_history

DATA = np.arange(6.0)


def train_on(batch):
    """Returns the batch's sum. The process is killed at the trial's ninth batch, once."""
    note("batches", batch.index)
    if batch.index == 9 and first_time("killed"):
        os.kill(os.getpid(), signal.SIGKILL)
    return batch.data.sum()


def one_pass(size=1):
    total = 0
    for batch in bw.batches(DATA, batch_size=size):
        total += train_on(batch)
    return total


def running_total(config):
    epochs = 0
    for _ in bw.steps(3, state={}):
        epochs += 1
        losses = []
        for batch in bw.batches(DATA, batch_size=1):
            losses.append(train_on(batch))
        bw.report(loss=np.mean(losses), epochs=epochs)


def total_in_a_helper(config):
    history = []
    for _ in bw.steps(3, state={}):
        history.append(one_pass())
        bw.report(loss=sum(history))


def flag_that_turns_back(config):
    is_odd = False
    for _ in bw.steps(3, state={}):
        is_odd = not is_odd
        bw.report(loss=one_pass(), is_odd=is_odd)


def total_waiting_on_the_stack(config):
    total = 0
    for _ in bw.steps(3, state={}):
        total *= 2
        total += one_pass()
        bw.report(loss=total)


def list_waiting_on_the_stack(config):
    for _ in bw.steps(3, state={}):
        totals = []
        totals.append(one_pass())
        bw.report(loss=len(totals))


def shuffled_loop_around_the_batches(config):
    rng = np.random.default_rng(0)
    for _ in bw.steps(2, state={}):
        total = 0
        for weight in rng.permutation(100)[:3]:
            for batch in bw.batches(DATA, batch_size=3):
                total += weight * train_on(batch)
        bw.report(loss=total)


def batch_size_from_the_state(config):
    size = 0
    for _ in bw.steps(3, state={}):
        size += 1
        firsts = []
        for batch in bw.batches(DATA, batch_size=size, count=6):
            firsts.append(train_on(batch))
        bw.report(loss=sum(firsts[::2]))


def generator_beside_the_batches(config):
    for _ in bw.steps(3, state={}):
        weights = (number for number in range(6))
        total = 0
        for batch in bw.batches(DATA, batch_size=1):
            total += next(weights) * train_on(batch)
        bw.report(loss=total)


def comprehension_over_the_batches(config):
    for _ in bw.steps(3, state={}):
        losses = [train_on(batch) for batch in bw.batches(DATA, batch_size=1)]
        bw.report(loss=sum(losses))


def comprehension_around_the_batches(config):
    sizes = (3, 3)
    for _ in bw.steps(3, state={}):
        totals = [one_pass(size) for size in sizes]
        bw.report(first=totals[0], second=totals[1])


def total_waiting_beside_a_comprehension(config):
    total = 0
    for _ in bw.steps(3, state={}):
        total *= 2
        total = sum((total, [n for n in (0, 1)][1], one_pass()))  # noqa: C416
        bw.report(loss=total)


@pytest.mark.parametrize(
    ("fn", "goes_on_at_the_batch"),
    [
        (running_total, True),
        (total_in_a_helper, True),
        (flag_that_turns_back, True),
        (total_waiting_on_the_stack, False),
        (list_waiting_on_the_stack, False),
        (shuffled_loop_around_the_batches, False),
        (batch_size_from_the_state, False),
        (generator_beside_the_batches, False),
        (comprehension_over_the_batches, False),
        (comprehension_around_the_batches, False),
        (total_waiting_beside_a_comprehension, False),
    ],
)
def test_a_kill_between_batches_changes_no_number(train, fn, goes_on_at_the_batch):
    killed = train(fn, checkpoint_every=0)
    times_at_batch_eight = notes("batches").count("8")
    assert plain_history(killed) == plain_history(train(fn))
    assert killed.inexact is None
    assert times_at_batch_eight == (1 if goes_on_at_the_batch else 2)
