import numpy as np
import pytest

from budwood.tables.distinct import distinct_ids


@pytest.mark.parametrize("size", [0, 1, 2, 255, 256])
@pytest.mark.parametrize("bases", [[0], [-9], [2**54], [-(2**63), -1, 2**40, 2**63 - 20]])
def test_it_agrees_with_numpy(size, bases):
    rng = np.random.default_rng(0)
    batch = rng.choice(np.array(bases), size) + rng.integers(20, size=size)
    found = distinct_ids(batch)
    ids, firsts, inverse = np.unique(batch, return_index=True, return_inverse=True)
    assert found.ids.tolist() == ids.tolist() and found.inverse.tolist() == inverse.tolist()
    assert found.firsts.tolist() == firsts.tolist()
    assert found.repeats.tolist() == [i for i in batch.argsort(kind="stable") if i not in firsts]
