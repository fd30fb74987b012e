"""A table admits and evicts just what a plain reading of its limits says."""

import pickle

import numpy as np
import pytest

from budwood.tables.eviction import Stamps
from budwood.tables.index import hash64
from budwood.tables.row_limits import RowLimits
from budwood.tables.rules import SGD
from budwood.tables.table import Table, TableSpec


def spec_with(**limits):
    """A row takes 44 bytes, as does a waiting id. Its value counts its updates."""
    return TableSpec(1, SGD(), std=0, seed=0, limits=RowLimits(**limits))


def update(table, ids):
    ids = np.asarray(ids)
    table.lookup(ids)
    table.update(ids, np.full((len(ids), 1), -1, np.float32), lr=1)


def rows_of(table):
    arrays = table.dump()
    return dict(zip(arrays["ids"].tolist(), arrays["weight"][:, 0].tolist(), strict=True))


class Reference:
    def __init__(self, spec):
        self.limits = spec.limits
        self.capacities = [section.capacity for section in spec.sections().values()]
        self.rows, self.waiting, self.last_update, self.now = {}, {}, {}, 0

    def update(self, ids):
        self.now += 1
        for each, hashed in zip(ids.tolist(), hash64(ids).tolist(), strict=True):
            self.last_update[each] = (self.now, hashed)
            if each not in self.rows:
                self.waiting[each] = self.waiting.get(each, 0) + 1
            if each in self.rows or self.waiting[each] >= self.limits.min_count:
                self.waiting.pop(each, None)
                self.rows[each] = self.rows.get(each, 0) + 1
        for entries, capacity in zip((self.rows, self.waiting), self.capacities, strict=False):
            for each in sorted(entries, key=self.last_update.get):
                is_too_old = self.now - self.last_update[each][0] >= (self.limits.max_age or 1e9)
                if is_too_old or len(entries) > (capacity or 1e9):
                    del entries[each]


@pytest.mark.parametrize(
    "limits",
    [
        {"min_count": 3},
        {"max_age": 1},
        {"max_age": 40},
        {"max_memory": 44 * 5},
        {"max_memory": 44 * 200},
        {"min_count": 2, "max_age": 25, "max_memory": 44 * 160},
    ],
    ids=str,
)
def test_it_keeps_the_rows_of_the_reference_through_saves_in_any_order(limits):
    rng, spec = np.random.default_rng(0), spec_with(**limits)
    table, reference = Table(spec), Reference(spec)
    for step in range(150):
        ids = np.unique(rng.zipf(1.2, rng.choice([1, 10, 60])) % 500 + step)
        update(table, ids)
        reference.update(ids)
        assert rows_of(table) == reference.rows
        if step % 50 == 20:
            table.load(spec, **{key: array[::-1] for key, array in table.dump().items()})
        elif step % 50 == 45:
            table = pickle.loads(pickle.dumps(table))


@pytest.mark.parametrize("limits", [{"max_memory": 44 * 1600}, {"max_age": 160}], ids=str)
def test_few_updates_search_the_whole_table(monkeypatch, limits):
    table = Table(spec_with(**limits))
    for step in range(160):
        update(table, np.arange(10) + 10 * step)
    searches, oldest = [], Stamps.oldest
    monkeypatch.setattr(Stamps, "oldest", lambda *args: searches.append(1) or oldest(*args))
    for step in range(160, 210):
        update(table, np.arange(10) + 10 * step)
    assert len(rows_of(table)) == 1600 and len(searches) <= 7


def test_a_load_keeps_what_the_new_limits_allow():
    table = Table(spec_with(min_count=2))
    for ids in ([1, 2, 3], [1, 2, 3], [2, 3], [3], [4]):
        update(table, ids)
    saved = table.dump()
    for limits, expected in [
        ({}, {1: 1, 2: 2, 3: 3}),
        ({"min_count": 9}, {1: 1, 2: 2, 3: 3}),
        ({"max_age": 3}, {2: 2, 3: 3}),
        ({"max_memory": 44}, {3: 3}),
    ]:
        table.load(spec_with(**limits), **saved)
        assert rows_of(table) == expected


def test_rows_without_ages_count_as_just_updated():
    table = Table(spec_with())
    update(table, [1, 2, 3])
    saved = table.dump()
    table.load(spec_with(max_age=2), **saved)
    update(table, [1])
    assert rows_of(table) == {1: 2, 2: 1, 3: 1}
    update(table, [1])
    assert rows_of(table) == {1: 3}
    with pytest.warns(UserWarning, match="1 of the 3 rows .* do not fit its max_memory"):
        table.load(spec_with(max_memory=88), **saved)
    assert len(rows_of(table)) == 2
