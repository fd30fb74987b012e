import numpy as np
import pytest

from budwood.tables.index import Index


@pytest.mark.parametrize("expected_count", [None, 500])
def test_the_index_agrees_with_a_set_as_ids_come_and_go(expected_count):
    rng, index, known = np.random.default_rng(0), Index(expected_count), set()
    for _ in range(60):
        ids = np.unique(rng.integers(-3000, 3000, 400) << rng.choice([0, 20, 50]))
        rows = index.find(ids)
        assert set(ids[rows >= 0].tolist()) == known & set(ids.tolist())
        assert (index.ids[rows[rows >= 0]] == ids[rows >= 0]).all()
        index.add(ids[rows < 0])
        known.update(ids.tolist())

        before = index.ids[: index.count].copy()
        removed = rng.permutation(index.count)[: rng.choice([0, 1, 200, index.count // 2])]
        moved, gaps = index.remove(removed)
        known -= set(before[removed].tolist())
        assert (index.ids[gaps] == before[moved]).all() and index.count == len(known)
        assert (index.find(index.ids[: index.count]) == np.arange(index.count)).all()
