"""A score stays with the option that earned it, however the list of options is edited."""

import copy
import functools
import logging
import math
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from budwood.identity import digest
from tests.helpers import note, notes, statuses

RELEASED = Path(__file__).parents[1] / "store/fixtures/format-1-options"


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x

    def scale(self, x):
        return self.factor * x


def closure(factor):
    def scale(x):
        return factor * x

    return scale


def local_class(factor):
    class Scaled(float):
        def __new__(cls, x):
            return factor * x

    return Scaled


def long_array(factor):
    array = np.zeros(5000)
    array[2500] = factor
    return array


KINDS = {
    "lambda": lambda factor: eval(f"lambda x: {factor} * x"),
    "default": lambda factor: lambda x, factor=factor: factor * x,
    "closure": closure,
    "class": local_class,
    "instance": Scaler,
    "method": lambda factor: Scaler(factor).scale,
    "partial": lambda factor: functools.partial(Scaler.scale, Scaler(factor)),
    "array": long_array,
}


def worth(option):
    return option(1) if callable(option) else option.sum()


def score(config):
    note("calls", worth(config["f"]))
    return worth(config["f"])


@pytest.fixture
def search(tune):
    def call(options, **more):
        return tune(score, {"f": bw.grid(options)}, **{"path": "run", "backend": "inline"} | more)

    return call


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_options_can_be_added_moved_removed_and_brought_back(search, make):
    search(map(make, [10, 20]))
    run = search(map(make, [1, 20, 10]))
    assert [(trial.score, worth(trial.config["f"])) for trial in run.trials] == [
        (10, 10),
        (20, 20),
        (1, 1),
    ]
    run = search(map(make, [30]))
    assert [isinstance(trial.config["f"], str) for trial in run.trials] == [True] * 3 + [False]
    run = search(map(make, [20, 30, 10, 1]))
    assert [worth(trial.config["f"]) for trial in run.trials] == [10, 20, 1, 30]
    assert len(notes("calls")) == 4
    assert [trial.revisions for trial in run.trials] == [[1]] * 4


def test_objects_that_cannot_be_looked_into_are_not_taken_for_each_other(tune):
    loggers = [logging.getLogger(name) for name in ("a", "b")]
    options = [np.sin, np.cos, *map(re.compile, "ab"), *loggers, math.sin, math.cos]
    for option in options:
        run = tune(lambda c: 0, {"f": bw.grid([option])}, path="run", backend="inline")
    assert len(run.trials) == len(options)


def test_options_that_refer_to_each_other_can_be_reordered(search):
    options = [Scaler(1), Scaler(2)]
    options[0].other, options[1].other = options[::-1]
    search(options)
    assert [trial.outdated for trial in search(options[::-1]).trials] == [False, False]


def test_a_paused_trial_goes_on_with_its_own_option_in_a_new_process(scripts):
    def histories(factors, budget):
        return scripts.run(f"""
            def fn(config):
                for step in bw.steps(2, state={{}}):
                    bw.report(loss=config["f"](1))

            space = {{"f": bw.grid([lambda x, k=k: k * x for k in {factors}]), "s": {{"a", "b"}}}}
            run = bw.tune(fn, space, minimize="loss", path="run", parallel=1, scheduler=None,
                          total_steps={budget}, quiet=True)
            print([[entry["loss"] for entry in trial.history] for trial in run.trials])
        """)

    histories([10, 20], budget=3)
    assert "[[10, 10], [20, 20], [1, 1]]" in histories([1, 10, 20], budget=6)


def test_a_hand_picked_copy_stands_for_the_option_that_it_copies(search):
    options = [Scaler(1), Scaler(2)]
    assert search(options, first=[{"f": copy.copy(options[1])}], trials=1).best.score == 2
    with pytest.raises(ValueError, match="which is not in"):
        search(options, first=[{"f": Scaler(3)}], path="other")


def test_a_job_refuses_another_object_of_the_same_label(train):
    for _ in range(2):
        train(score, {"f": long_array(1)}, path="run", backend="inline")
    with pytest.raises(ValueError, match="another configuration"):
        train(score, {"f": long_array(2)}, path="run", backend="inline")


def test_objects_that_nothing_tells_apart_are_pointed_out(tune, capsys):
    for _ in range(2):
        run = tune(lambda c: 0, {"f": bw.grid([object(), object()])}, path="run", backend="inline")
    assert len(run.trials) == 2
    assert "nothing that Budwood can read tells them apart" in capsys.readouterr().err


def test_a_tuner_knows_its_options_too():
    for factors in ([10, 20], [1, 10, 20]):
        with bw.Tuner({"f": bw.grid(map(Scaler, factors))}, minimize="loss", path="run") as tuner:
            while trial := tuner.ask():
                tuner.tell(trial, trial.config["f"](1))
            pairs = [(trial.score, trial.config["f"](1)) for trial in tuner.run.trials]
    assert pairs == [(10, 10), (20, 20), (1, 1)]


def test_another_python_keeps_the_order_and_says_so(search, monkeypatch, capsys):
    search(map(KINDS["lambda"], [10]))
    search(map(KINDS["lambda"], [1, 10]))
    monkeypatch.setattr(digest, "_PYTHON", "python3.0")
    run = search(map(KINDS["lambda"], [1, 10]))
    assert [(trial.score, trial.config["f"](1)) for trial in run.trials] == [(10, 10), (1, 1)]
    said = capsys.readouterr().err
    assert "in the same order" in said and "the code is taken to be the same" in said


@pytest.mark.parametrize("kind", ["lambda", "closure", "instance"])
def test_the_options_of_suggest_are_known_by_their_contents(tune, kind):
    def search(factors, **budget):
        def fn(config):
            option = bw.suggest("f", bw.choice(map(KINDS[kind], factors)))
            for _ in bw.steps(2, state={}):
                bw.report(loss=option(1))

        return tune(fn, path="run", backend="inline", searcher="grid", **budget)

    search([10, 20], total_steps=3)
    run = search([1, 10, 20])
    histories = [[entry["loss"] for entry in trial.history] for trial in run.trials]
    assert histories == [[10, 10], [20, 20], [1, 1]]


def test_what_each_trial_makes_anew_is_no_part_of_a_suggested_option(tune):
    def fn(config):
        data = np.random.default_rng().random(3)
        options = [lambda k=k: k + 0 * data.sum() for k in (1, 2)]
        return bw.suggest("f", bw.choice(options))()

    assert sorted(trial.score for trial in tune(fn, trials=5, backend="inline").trials) == [1, 2]


# The released version wrote the fixture with this code, `factors=[10, 20]` and `total_steps=3`.
RELEASED_SCRIPT = """
import fractions
import budwood as bw

def fn(config):
    bonus = bw.suggest("bonus", bw.choice([lambda: 0]))
    for step in bw.steps(2, state={}):
        bw.report(loss=config["f"](1) + bonus())

def search(factors, **options):
    space = {"f": bw.grid([lambda x, k=k: k * x for k in factors]), "kind": fractions.Fraction}
    return bw.tune(fn, space, minimize="loss", path="run", backend="inline", quiet=True,
                   scheduler=None, **options)
"""


@pytest.fixture
def released():
    shutil.copytree(RELEASED, "run")
    names = {"__name__": "users_script"}
    exec(RELEASED_SCRIPT, names)
    return names["search"]


def test_a_released_run_learns_its_options_from_an_unchanged_space(released, capsys):
    assert statuses(bw.load("run")) == ["completed", "paused"]
    run = released([10, 20])
    said = capsys.readouterr().err
    assert "are taken to be those of the last call, in the same order" in said
    assert "Fraction" not in said and "has changed" not in said
    assert [entry["loss"] for entry in run.trials[1].history] == [20, 20]

    run = released([1, 20, 10])
    pairs = [(trial.score, trial.config["f"](1)) for trial in run.trials]
    assert pairs == [(10, 10), (20, 20), (1, 1)]
    assert "same order" not in capsys.readouterr().err


def test_a_released_run_does_not_guess_among_edited_options(released, capsys):
    run = released([1, 10, 20])
    assert "it cannot be known which is which" in capsys.readouterr().err
    assert all(isinstance(trial.config["f"], str) for trial in run.trials[:2])
    assert "the space no longer holds" in run.trials[1].error
    pairs = [(trial.score, trial.config["f"](1)) for trial in run.trials[2:]]
    assert sorted(pairs) == [(1, 1), (10, 10), (20, 20)]


def test_an_edit_since_a_released_run_begins_a_revision(capsys):
    shutil.copytree(RELEASED, "run")
    names = {"__name__": "users_script"}
    exec(RELEASED_SCRIPT.replace("+ bonus()", "- bonus()"), names)
    run = names["search"]([10, 20])
    if sys.version_info[:2] != (3, 11):  # That Python has written the folder.
        assert "used another version of Python" in capsys.readouterr().err
        return
    assert [trial.revisions for trial in run.trials[:2]] == [[1], [1, 2]]
    assert "the function's code has changed" in capsys.readouterr().err
