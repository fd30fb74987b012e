"""Rows that a worker fetches ahead, with the shards in this process."""

import pickle
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from budwood.data.order import Order
from budwood.data.sources import Source
from budwood.strategies.parameter_server.messages import BatchJob, Push
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.shard.model_shard import Commit, Shard
from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.strategies.parameter_server.sharded_tables import ShardedTable
from budwood.strategies.parameter_server.worker.row_prefetcher import RowPrefetcher
from budwood.strategies.parameter_server.worker.worker_table import WorkerTable
from budwood.tables.table import SparseGradient
from budwood.torch import Embedding
from budwood.trial.state.objects import Objects

BATCHES = 12
SIZE = 20
IDS = np.random.default_rng(0).integers(-40, 40, (BATCHES * SIZE, 3))
ORDER = Order((0, len(IDS)), None)


class Remote:
    """A shard that answers each call as it is sent, and counts the calls."""

    def __init__(self, shard, calls):
        self.shard = shard
        self.calls = calls

    def ask(self, call):
        self.calls[call.method] += 1
        answer = pickle.dumps(call.on(self.shard))
        return SimpleNamespace(wait=lambda: pickle.loads(answer))


def run(data, lookups, updates_between=1, **settings):
    """Check each lookup against the shards' own rows. Returns the lookups that were not guessed."""
    table = Embedding(2, optimizer="sgd", std=1, **settings)
    objects = Objects({"table": table, "optimizer": torch.optim.SGD(table.parameters(), 1)})
    partition = ModelPartition(objects, 2)
    shards = [Shard(partition, number) for number in range(2)]
    calls = Counter()
    client = ShardClient([Remote(shard, calls) for shard in shards])
    prefetcher = RowPrefetcher(client)
    workers_table = WorkerTable("table", table.table.spec, client, prefetcher, lambda: None)
    true_table = ShardedTable("table", table.table.spec, ShardClient(shards))

    def update(ids):
        for number, shard in enumerate(shards):
            own = ids[client.split(ids).get(number, [])]
            shard.stage(0, Push(rows={"table": SparseGradient(own, np.ones((len(own), 2), "f"))}))
            shard.commit(Commit({0: 1}, [0], partition.settings(), 1, set()))

    source, missed = Source(data), []
    prefetcher.begin_loop("data")
    for index in range(BATCHES):
        positions = range(index * SIZE, (index + 1) * SIZE)
        upcoming = range(positions.stop, positions.stop + SIZE)
        job = BatchJob(0, index, 0, 0, [positions], upcoming, False)
        loaded = source.load(ORDER.ids(0, positions))
        prefetcher.begin_batch(SimpleNamespace(_loaded={0: loaded}), job, shards[0].version)
        prefetcher.prefetch(job, source, ORDER)  # The last one raises, as it is beyond the data.
        for asked in lookups(loaded, index):
            ids = np.unique(np.asarray(asked).astype(np.int64))
            calls.clear()
            rows = workers_table.lookup(ids)
            assert np.array_equal(rows, true_table.lookup(ids))
            missed += [index] * bool(calls)
        prefetcher.end_batch()
        for _ in range(updates_between):
            update(ids)
            ids = ids + 1
    return sorted(set(missed))


@pytest.mark.parametrize(
    ("data", "lookups"),
    [
        (IDS, lambda data, _: [data]),
        (torch.tensor(IDS), lambda data, _: [data[:, 1]]),
        (torch.tensor(IDS).float(), lambda data, _: [data[:, 2]]),
        ((IDS[:, 0] % 2, IDS[:, 1]), lambda data, _: [data[1][:10], data[1][10:]]),
        ({"good": IDS[:, 0], "bad": IDS[:, 1]}, lambda data, _: [data["good"], data["bad"]]),
        (pd.DataFrame(IDS, columns=list("abc")), lambda data, _: [data["b"]]),
    ],
)
def test_the_field_with_the_ids_is_learned_from_the_first_batch(data, lookups):
    assert run(data, lookups) == [0, 1]


@pytest.mark.parametrize("updates_between", [0, 2, 3, 40])
def test_rows_that_have_changed_since_they_were_fetched_are_fresh(updates_between):
    assert run(IDS, lambda data, _: [data[:, 0]], updates_between) == [0, 1]


@pytest.mark.parametrize("limits", [{"max_age": 2}, {"max_age": 3, "min_count": 2}])
def test_rows_that_were_evicted_since_they_were_fetched_are_fresh(limits):
    assert run(IDS, lambda data, _: [data[:, 0]], **limits) == [0, 1]


def test_a_wrong_guess_costs_only_a_lookup():
    assert run(IDS, lambda data, _: [data[:, 0] * 1000]) == list(range(BATCHES))
    assert run(IDS, lambda data, index: [data[:, int(index >= 5)]]) == [0, 1, 5, 6, 7]
