"""The core's indexes give what a look at everything would."""

from random import Random

import pytest

from budwood.core import sorted_index
from budwood.core.ranking.front import Front
from budwood.core.ranking.pareto import front
from budwood.core.resources.pool import Pool
from budwood.protocol.goal import Goal, Objective
from budwood.protocol.hosts import Host
from budwood.protocol.records import Resources


def test_a_sorted_index_of_many_blocks_is_a_sorted_list(monkeypatch):
    monkeypatch.setattr(sorted_index, "_LONGEST_BLOCK", 4)
    rng = Random(0)
    keys = {entry_id: rng.randrange(20) for entry_id in range(10)}
    index = sorted_index.SortedIndex(dict(keys))
    for turn in range(1200):
        entry_id = rng.randrange(40)
        is_emptying = turn % 400 > 150
        keys[entry_id] = None if is_emptying else rng.randrange(20)
        index.set(entry_id, keys[entry_id])
        entries = sorted((key, each) for each, key in keys.items() if key is not None)
        assert list(index) == index[:] == entries
        assert index[2::3] == entries[2::3]
        assert index.count_below(9) == sum(key < 9 for key, _ in entries)
        assert index.ids_up_to(9) == [each for key, each in entries if key <= 9]
        if entries:
            assert index[-1] == entries[-1]
            assert (index.lowest_key(-1), index.highest_key(-1)) == (entries[0][0], entries[-1][0])
        with pytest.raises(IndexError):
            index[len(entries)]


@pytest.mark.parametrize("objectives", [2, 3])
def test_a_front_follows_trials_that_come_and_go(objectives):
    rng = Random(0)
    live = Front(Goal((Objective("loss", "minimize"),) * objectives, "best"))
    points = {}
    expected = set()
    for _ in range(300):
        trial_id = rng.randrange(30)
        point = tuple(float(rng.randrange(6)) for _ in range(objectives))
        is_dominated = 99 not in front(points | {99: point})
        assert live.is_dominated(99, point) == is_dominated
        points.pop(trial_id, None)
        if rng.random() < 0.8:
            points[trial_id] = point
        live.set(trial_id, points.get(trial_id))
        before = expected
        expected = set(front(points))
        assert live.ids == expected
        assert live.take_changed_ids() >= before ^ expected


def test_the_pool_counts_its_room_for_any_number_of_needs():
    rng = Random(0)
    hosts = [Host(str(number), 8, (1, 1)) for number in range(4)]
    needs = [Resources(cpus / 2, gpus) for cpus in range(1, 8) for gpus in (0, 0.5, 1)]
    pool = Pool(hosts)
    for trial_id in range(400):
        pool.take(trial_id, rng.choice(needs), workers=rng.randint(1, 2))
        pool.release(trial_id - rng.randrange(4))
        pool.release(trial_id - 12)
        if trial_id % 50 == 0:
            host = rng.choice(hosts)
            pool.remove_host(host.name)
            pool.resize(host)
        need = rng.choice(needs)
        assert pool.room_for(need) == sum(free.room_for(need) for free in pool.free.values())
