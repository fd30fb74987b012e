"""Two processes tell by a digest whether they hold equal values."""

import io
import logging
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from budwood.identity.comparison import digest_of


@pytest.mark.parametrize(
    "make",
    [
        lambda number: dict.fromkeys([number, 3 - number]),
        lambda number: io.BytesIO(bytes(number)),
        lambda number: logging.getLogger(str(number)),
        lambda number: SimpleNamespace(rate=number, lock=threading.Lock(), marker=object()),
        lambda number: [np.zeros(1)] * 2_999 + [np.full(1, number)],
        lambda number: number << 20_000,
    ],
)
def test_a_value_of_ordinary_size_is_read_whole(make):
    first, same, other = (digest_of(make(number)) for number in (1, 1, 2))
    assert first == same != other
    assert first.is_whole


@pytest.mark.parametrize("collection", [list, set, dict.fromkeys])
def test_a_digest_says_that_it_has_left_parts_out(collection):
    assert not digest_of(collection(range(60_000))).is_whole


def test_open_files_count_only_by_their_class():
    with open("one", "w") as one, open("other", "w") as other:
        assert digest_of(one) == digest_of(other)
