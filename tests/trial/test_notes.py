"""Notes on a trial: what they may hold, and that they are right however the trial was run."""

import datetime
import json
import math
from pathlib import Path

import numpy as np
import pytest

from budwood.trial.notes import to_notes

HOLDS_ITSELF = []
HOLDS_ITSELF.append(HOLDS_ITSELF)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (("a", None, True, 2**70), ["a", None, True, 2**70]),
        ({np.int64(1): np.float32(0.5), "b": np.True_}, {"1": 0.5, "b": True}),
        (np.eye(2, dtype=int), [[1, 0], [0, 1]]),
        (np.array(["age", "größe"]), ["age", "größe"]),
        (np.array([1], dtype=np.longdouble), [1.0]),
        ([Path("data/v7"), math.inf, "\udc80"], ["data/v7", math.inf, "\\udc80"]),
    ],
)
def test_a_note_holds_plain_nested_data(value, expected):
    assert repr(json.loads(to_notes({"x": value})["x"])) == repr(expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"x": [{1}]}, "the note 'x' holds a set, but"),
        ({"x": datetime.date(2020, 1, 1)}, "holds a date"),
        ({"x": np.array([1], dtype="datetime64[ns]")}, "holds a ndarray"),
        ({"x": np.clongdouble(1)}, "holds a clongdouble"),
        ({"x": {(1, 2): 3}}, "keys must be text or numbers"),
        ({"x": {1: 1, "1": 2}}, "two keys that read '1'"),
        ({"x": HOLDS_ITSELF}, "holds itself"),
        ({"x": range(10**12)}, "'x' is too large"),
        ({"x": np.broadcast_to(0, (10**6, 10**6))}, "'x' is too large"),
        ({"x": "a" * 50_000, "y": "a" * 60_000}, r"'y' is too large.*bw\.context\(\)\.dir"),
        (dict.fromkeys(map(str, range(1001))), "1,000 notes at most"),
        ({1: 2}, "name must be text"),
    ],
)
def test_anything_else_is_refused_with_the_cause(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_notes(values)
