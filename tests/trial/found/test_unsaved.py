"""What cannot be saved is named, and a trial that goes on without it is marked."""

import argparse
import ctypes
import itertools
import sqlite3

import numpy as np
import pandas as pd
import pytest

import budwood as bw
from budwood.trial import frames
from tests.helpers import column

SHARED_RNG = np.random.default_rng(0)
SHARED_HISTORY = []
SHARED_OPTIONS = argparse.Namespace(rate=0.0, epoch=0)
SHARED_ROWS = np.arange(100.0)
SHARED_CYCLE = itertools.cycle("ab")


def numbers():
    yield from itertools.count()


def draws_from_a_generator(config):
    stream = numbers()
    for _ in bw.steps(4, state={}):
        bw.report(value=next(stream))


def makes_a_generator_in_the_loop(config):
    streams = {}
    for _ in bw.steps(4, state={}):
        bw.report(value=next(streams.setdefault("a", numbers())))


def keeps_native_state(config):
    pointer = ctypes.pointer(ctypes.c_int())
    for _ in bw.steps(4, state={}):
        pointer[0] += 1
        bw.report(value=pointer[0])


def counts_its_steps_in_a_wrapper(config):
    for number, _ in enumerate(bw.steps(4, state={})):
        bw.report(value=number)


def zips_its_steps_ahead_of_the_loop(config):
    pairs = zip(bw.steps(4, state={}), "abcd", strict=False)
    for _, letter in pairs:
        bw.report(value=letter)


def zips_its_steps_with_a_comprehension(config):
    for _, rate in zip(bw.steps(4, state={}), [2**-n for n in range(4)], strict=False):
        bw.report(value=rate)


def zips_its_steps_with_a_generator_expression(config):
    for _, rate in zip(bw.steps(4, state={}), tuple(2**-n for n in range(4)), strict=False):
        bw.report(value=rate)


def resets_a_global_list(config):
    SHARED_HISTORY.clear()
    for step in bw.steps(4, state={}):
        SHARED_HISTORY.append(step)


def decays_a_global_option(config):
    vars(SHARED_OPTIONS).update(rate=0.5)
    for _ in bw.steps(4, state={}):
        SHARED_OPTIONS.rate /= 2


def shuffles_global_data(config):
    for _ in bw.steps(4, state={}):
        np.random.shuffle(SHARED_ROWS)


def advances_a_global_iterator(config):
    for _ in bw.steps(4, state={}):
        bw.report(value=next(SHARED_CYCLE))


def reads_from_a_cursor(config):
    cursor = sqlite3.connect(":memory:").execute("values (1), (2), (3), (4)")
    for _ in bw.steps(4, state={}):
        bw.report(value=cursor.fetchone()[0])


def draws_from_a_global_rng(config):
    for _ in bw.steps(4, state={}):
        bw.report(value=SHARED_RNG.random())


@pytest.mark.parametrize(
    ("fn", "name", "cure"),
    [
        (draws_from_a_generator, "stream", "that each step sets anew"),
        (makes_a_generator_in_the_loop, "streams['a']", "that each step sets anew"),
        (keeps_native_state, "pointer", "state_dict and load_state_dict"),
        (counts_its_steps_in_a_wrapper, "enumerate(...)", "Use the step that bw.steps gives"),
        (zips_its_steps_ahead_of_the_loop, "pairs", "Use the step that bw.steps gives"),
        (zips_its_steps_with_a_comprehension, "zip(...)", "Use the step that bw.steps gives"),
        (zips_its_steps_with_a_generator_expression, "zip(...)", "Use the step that bw.steps"),
        (resets_a_global_list, "SHARED_HISTORY", "Make it inside the function"),
        (decays_a_global_option, "SHARED_OPTIONS", "Make it inside the function"),
        (shuffles_global_data, "SHARED_ROWS", "Make it inside the function"),
        (advances_a_global_iterator, "SHARED_CYCLE", "Make it inside the function"),
        (reads_from_a_cursor, "cursor", "state_dict and load_state_dict"),
        (draws_from_a_global_rng, "SHARED_RNG", "Make it inside the function"),
    ],
)
def test_it_is_named_with_its_cure_and_going_on_is_marked(named_as_unsaved, fn, name, cure):
    named_as_unsaved(fn, name, cure)


def test_an_earlier_run_with_no_state_hides_nothing_from_a_later_run(tune, named_as_unsaved):
    tune(lambda config: 1, {"x": bw.grid(range(5))}, backend="inline")
    named_as_unsaved(decays_a_global_option, "SHARED_OPTIONS", "Make it inside the function")


def test_a_generator_that_each_step_makes_anew_is_no_state(continued, capsys):
    def fn(config):
        stream = numbers()
        next(stream)
        for _ in bw.steps(3, state={}):
            stream = numbers()
            bw.report(value=next(stream))

    continued(fn)
    assert "cannot be saved" not in capsys.readouterr().err


def test_an_object_that_restores_its_own_generator_is_trusted_with_it(continued):
    class Stream:
        def __init__(self):
            self.load_state_dict({"position": 0})

        def take(self):
            self.position += 1
            return next(self.items)

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]
            self.items = (number for number in itertools.count(self.position))

    def fn(config):
        stream = Stream()
        for _ in bw.steps(4, stream=stream):
            bw.report(value=stream.take())

    assert column(continued(fn), "value") == [0, 1, 2, 3]


def test_an_ignored_variable_is_neither_saved_nor_named(continued, capsys):
    def fn(config):
        spinner = numbers()
        cache = {}
        bw.ignore("spinner", "cache", "spiner")
        for step in bw.steps(3, state={}):
            next(spinner)
            cache[step] = np.zeros(100_000)

    job = continued(fn)
    assert sum(file.stat().st_size for file in job.checkpoint.path.rglob("*")) < 100_000
    warnings = capsys.readouterr().err
    assert "cannot be saved" not in warnings
    assert "bw.ignore('spiner') names no variable" in warnings


def test_ignore_refuses_the_object_in_place_of_its_name():
    with pytest.raises(TypeError, match="takes the names of variables"):
        bw.ignore(numbers())


@pytest.mark.parametrize(
    "build",
    [np.array, pd.Series, lambda rows: pd.Series(rows).to_numpy(), lambda rows: list(zip(rows))],
    ids=["array", "series", "read-only array", "tuples"],
)
def test_data_that_is_built_differently_the_second_time_marks_the_trial(train, build):
    def fn(config):
        order = build(np.random.default_rng().permutation(100).tolist())
        for step in bw.steps(4, state={}):
            bw.report(value=str(order[step]))

    train(fn, path="run", max_steps=2)
    assert "has built order differently" in train(fn, path="run", max_steps=4).inexact


def test_a_variable_that_an_edit_has_renamed_marks_the_trial(train):
    def fn(config):
        seen = []
        for step in bw.steps(4, state={}):
            seen.append(step)

    train(fn, path="run", max_steps=2)

    def fn(config):
        history = []
        for step in bw.steps(4, state={}):
            history.append(step)

    assert "seen was not restored" in train(fn, path="run", max_steps=4).inexact


def test_a_checkpoint_with_no_found_state_marks_a_trial_that_needed_some(train):
    def fn(config):
        total = 0
        for _ in bw.steps(4, state={}):
            total += 1

    train(fn, path="run", max_steps=2, find_state=False)
    assert "saved without total" in train(fn, path="run", max_steps=4).inexact


def test_an_interpreter_that_defeats_the_writing_of_variables_is_noticed(monkeypatch):
    assert frames.can_write_variables.__wrapped__()
    monkeypatch.setattr(frames.Frame, "write", lambda frame, name, value: None)
    assert not frames.can_write_variables.__wrapped__()


def test_an_object_that_defeats_the_search_fails_no_trial_and_is_reported(train, capsys):
    class Unhashable(type):
        __hash__ = None

    def fn(config):
        odd = Unhashable("Odd", (), {})()
        for step in bw.steps(4, state={}):
            odd.step = step

    assert train(fn, path="run", max_steps=2).step == 2
    assert "could not look through the loop's variables" in capsys.readouterr().err
    assert "'its variables' could not be saved" in train(fn, path="run", max_steps=4).inexact
