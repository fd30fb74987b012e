"""An object of bw.steps that trials share gets a warning if, and only if, the loop changes it."""

import functools
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import budwood as bw

WARNING = "was created outside your function, so a trial may begin with"
WEIGHTS = [5.0]


def add_one(weights):
    weights[0] += 1


KINDS = {
    "list": (lambda: [5.0], add_one),
    "dict": (lambda: {0: 5.0}, add_one),
    "array": (lambda: np.ones(2), add_one),
    "deque": (lambda: deque([5.0]), add_one),
    "nested": (lambda: {"layers": [np.ones(2)]}, lambda state: add_one(state["layers"][0])),
    "object": (lambda: SimpleNamespace(w=[5.0]), lambda model: add_one(model.w)),
    "rng": (lambda: random.Random(0), lambda rng: rng.random()),
}


@pytest.fixture
def warnings_of(tune, capsys):
    def run(fn, **options):
        search = tune(fn, {"x": bw.grid([1, 2])}, **{"backend": "inline"} | options)
        assert len(search.trials) == 2
        return " ".join(capsys.readouterr().err.split())

    return run


def changes_a_global(config):
    for _ in bw.steps(2, w=WEIGHTS):
        add_one(WEIGHTS)
        bw.report(loss=WEIGHTS[0])


def test_a_global_that_the_loop_changes_in_a_worker(warnings_of):
    assert warnings_of(changes_a_global, backend="local", parallel=1).count(f"w {WARNING}") == 1


@pytest.mark.parametrize("kind", KINDS)
def test_an_argument_gets_the_warning_only_if_it_changes(warnings_of, paused, capsys, kind):
    make, change = KINDS[kind]

    def fn(config, state, changes):
        for _ in bw.steps(2, state=state):
            if changes:
                change(state)
            bw.report(loss=1)

    assert f"state {WARNING}" in warnings_of(fn, args={"state": make(), "changes": True})
    assert paused(fn, args={"state": make(), "changes": False}).status == "completed"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("wrap", "name"),
    [(bw.private, "state"), (lambda w: w[:1], "state"), (lambda w: {"w": w}, "state['w']")],
)
def test_a_captured_array_behind_a_new_object(warnings_of, wrap, name):
    weights = np.ones(2)

    def fn(config):
        for _ in bw.steps(2, state=wrap(weights)):
            add_one(weights)
            bw.report(loss=1)

    assert f"{name} {WARNING}" in warnings_of(fn)


def test_a_trial_that_ends_before_any_save_leaves_its_changes_too(warnings_of):
    weights = [5.0]

    def fn(config):
        for _ in bw.steps(2, w=weights):
            if config["x"] == 1:
                add_one(weights)
                raise ValueError("diverged")
            bw.report(loss=1)

    assert f"w {WARNING}" in warnings_of(fn)


def test_a_copy_and_a_global_rng_are_harmless(warnings_of):
    def fn(config):
        weights = list(WEIGHTS)
        for _ in bw.steps(2, w=weights, rng=random.random.__self__):
            add_one(weights)
            bw.report(loss=random.random())

    assert warnings_of(fn) == ""


@pytest.mark.parametrize("find_state", [True, False])
@pytest.mark.parametrize(
    ("cache", "kind"), [(bw.once, "list"), (bw.once, "array"), (functools.cache, "array")]
)
def test_an_object_from_a_cache_gets_the_warning_only_if_it_changes(
    warnings_of, cache, kind, find_state
):
    make, change = KINDS[kind]
    load = cache(lambda changes: (make(), "more data"))

    def fn(config, changes):
        state, _ = load(changes)
        for _ in bw.steps(2, state=state):
            if changes:
                change(state)
            bw.report(loss=1)

    assert f"state {WARNING}" in warnings_of(fn, args={"changes": True}, find_state=find_state)
    assert warnings_of(fn, args={"changes": False}, find_state=find_state) == ""


def test_a_list_in_a_dict_that_once_returns(warnings_of):
    load = bw.once(lambda: {"weights": [5.0], "rows": range(9)})

    def fn(config):
        weights = load()["weights"]
        for _ in bw.steps(2, w=weights):
            add_one(weights)
            bw.report(loss=1)

    assert f"w {WARNING}" in warnings_of(fn)


def test_a_captured_array_with_the_search_for_state_off(warnings_of):
    weights = np.ones(2)

    def fn(config):
        own = np.ones(2)
        for _ in bw.steps(2, state={"w": weights}, own=own, rng=random.random.__self__):
            add_one(weights)
            add_one(own)
            bw.report(loss=random.random())

    warnings = warnings_of(fn, find_state=False)
    assert warnings.count(WARNING) == 1
    assert f"state['w'] {WARNING}" in warnings
