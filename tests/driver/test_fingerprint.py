"""Run folders store a function's fingerprint, so it must come out as in every release."""

import sys

import pytest

from budwood.driver.fingerprint import fingerprint, has_changed
from budwood.trial.model import Adapter

SCRIPT = """
import functools, types
import budwood as bw

RATE = 0.1
SIZES = (1, 2)
results = []
helpers = types.ModuleType("helpers")
helpers.SCALE = 3

@bw.once
def load(name="digits"):
    return name

def outer():
    def inner():
        return RATE
    def nested(config, floor=0, *, ceiling=9):
        results.append([inner() * RATE * helpers.SCALE for size in SIZES if size in {1, 2}])
        return load(), RATE
    return nested

class Trainer:
    momentum = 0.9
    def __call__(self, config):
        return RATE

class Model(bw.Model):
    steps = 2
    def train(self):
        return load()

closure = outer()
partial = functools.partial(closure, floor=2)
instance = Trainer()
method = instance.__call__
"""
AS_RELEASED = {
    "closure": "python3.11:b3954f8eb6c4d5d1",
    "partial": "python3.11:fc226b5c3beaa997",
    "instance": "python3.11:76ede4e2ac024487",
    "method": "python3.11:746eda8c4acb5abd",
    "model": "python3.11:8e92cdb94ed6f288",
}


def fingerprints(source):
    names = {"__name__": "users_script"}
    exec(source, names)
    functions = {name: names[name] for name in ("closure", "partial", "instance", "method")}
    functions["model"] = Adapter(names["Model"], None)
    return {name: fingerprint(fn, {"folds": 5, "data": [1]}) for name, fn in functions.items()}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the digests are of 3.11's bytecode")
def test_fingerprints_are_those_of_the_released_version():
    assert fingerprints(SCRIPT) == AS_RELEASED


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("RATE = 0.1", "RATE = 0.2", True),
        ("SCALE = 3", "SCALE = 4", True),
        ("floor=0", "floor=1", True),
        ("return name", "return name * 2", True),
        ("results = []", "results = [1]", False),
        ("def outer():", "# A comment.\n\ndef outer():", False),
    ],
)
def test_only_an_edit_of_the_code_or_its_constants_counts(old, new, counts):
    before = fingerprints(SCRIPT)["closure"]
    after = fingerprints(SCRIPT.replace(old, new))["closure"]
    assert has_changed(before, after) == counts
