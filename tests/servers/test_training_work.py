"""The leases of one loop over batches, under any order of events."""

import random
from collections import Counter

import budwood as bw
from budwood.data.order import Order
from budwood.data.position import Cursor
from budwood.strategies.parameter_server.coordinator.training_work import (
    TrainingProgress,
    TrainingWork,
)


def strategy_for(rng):
    if rng.random() < 0.5:
        return bw.ParameterServer(
            gradients_per_update=rng.randint(1, 5), task_size=rng.randint(1, 30)
        )
    return bw.ParameterServer(mode="async", max_staleness=rng.choice([None, 0, 2]))


def test_each_record_is_in_one_update_of_each_pass():
    for seed in range(500):
        rng = random.Random(seed)
        length, size, passes = rng.randint(1, 90), rng.randint(1, 12), rng.randint(1, 3)
        order = Order((0, *sorted(rng.sample(range(1, length), min(3, length - 1))), length), seed)
        batches = -(-length // size)
        training = TrainingWork(
            TrainingProgress("", order, size, passes * batches, Cursor()), strategy_for(rng)
        )
        updates, indexes, holding, ahead, now = [], [], {}, {}, 0
        while not training.is_over:
            worker, draw, now = rng.randrange(4), rng.random(), now + rng.expovariate(1)
            assert now < 1e5, f"seed {seed} is stuck"
            if draw < 0.01:  # A server is killed, just after a checkpoint.
                training, holding = TrainingWork(training.progress_to_save(), strategy_for(rng)), {}
                ahead = {}
            elif draw < 0.1:
                training.tasks.release(worker)
                holding.pop(worker, None)
                ahead.pop(worker, None)
            elif worker not in holding:
                if lease := training.lease(worker, now):
                    lease.version, holding[worker] = len(updates), training.progress.epoch
                    training.tasks.likely_after(lease)
                else:
                    training.tasks.release_overdue(now + 100 * (draw < 0.2))
            elif worker not in ahead and draw < 0.5 and training.may_lease_ahead(1):
                lease = training.lease(worker, now, is_ahead=True)
                lease.version, ahead[worker] = len(updates), training.progress.epoch
            else:
                epoch, lease = holding.pop(worker), training.tasks.finish_lease(worker, now)
                if worker in ahead and draw < 0.9:
                    holding[worker] = ahead.pop(worker)
                else:
                    ahead.pop(worker, None)
                    training.tasks.revoke(worker)
                if lease and not training.accepts(lease, len(updates)):
                    training.tasks.give_back(lease)
                elif lease and (update := training.stage(lease, epoch)):
                    indexes.append(lease.batch_index)
                    updates.append([(e, i) for own, e in update for i in order.ids(e, *own.ranges)])
        assert sorted(indexes) == list(range(passes * batches)), seed
        applied = Counter(record for update in updates for record in update)
        assert applied == Counter((e, i) for e in range(passes) for i in range(length)), seed
        sizes = Counter([size] * (length // size) + [length % size] * bool(length % size))
        assert Counter(map(len, updates)) == Counter(list(sizes.elements()) * passes), seed
