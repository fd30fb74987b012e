"""Conditions between the parameters of a space."""

from argparse import Namespace
from enum import Enum

import numpy as np
import optuna
import pytest

import budwood as bw
from budwood.cli.program_search import program_request
from budwood.space import conditioned
from budwood.space.conditioned import ConditionedSpace

PAIRS = {"low": bw.integer(1, 4), "high": bw.integer(1, 4)}
SQUARE = {"low": bw.uniform(0, 1), "high": bw.uniform(0, 1)}


@pytest.fixture
def search(tmp_path):
    def search(space, conditions, fn=lambda config: config["high"], **options):
        options |= {"minimize": "loss", "backend": "inline", "quiet": True, "seed": 0}
        return bw.tune(fn, space, conditions=conditions, path=tmp_path / "run", **options)

    return search


def pairs_of(run):
    return [(trial.config["low"], trial.config["high"]) for trial in run.trials]


class Unaware(bw.Searcher):
    def suggest(self, run, count):
        return [bw.Suggestion(run.space.draw(run.rng), "a guess")]


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("searcher", ["grid", "random", bw.TPE(min_trials=2), Unaware()])
def test_a_finite_space_ends_when_its_allowed_part_is_used_up(
    search, monkeypatch, searcher, is_listed
):
    if not is_listed:
        monkeypatch.setattr(conditioned, "_MOST_DRAWS", 15)
    run = search(PAIRS, "low < high", searcher=searcher)
    assert sorted(pairs_of(run)) == [(1, 2), (1, 3), (1, 4), (2, 3), (2, 4), (3, 4)]
    assert run.reason == "the space is used up"


def test_tpe_chooses_the_trials_even_under_a_tight_condition(search):
    def is_close(config):
        return abs(config["high"] - config["low"]) < 0.002

    run = search(SQUARE, is_close, searcher=bw.TPE(min_trials=5), trials=30)
    assert np.median([trial.score for trial in run.trials[-15:]]) < 0.2


def test_a_text_may_give_a_range(search):
    assert sorted(pairs_of(search(PAIRS, "2 < low <= high"))) == [(3, 3), (3, 4), (4, 4)]


def test_a_text_names_the_member_of_an_enum(search):
    size = Enum("Size", ["SMALL", "LARGE"])
    run = search({"size": bw.choice(list(size)), "high": 1}, "size != SMALL")
    assert [trial.config["size"].name for trial in run.trials] == ["LARGE"]


def test_a_function_that_returns_a_text_is_refused(search):
    with pytest.raises(ValueError, match="must return True or False, not 'low < high'"):
        search(PAIRS, lambda config: "low < high")


@pytest.mark.parametrize("searcher", ["auto", optuna.samplers.RandomSampler(), Unaware()])
def test_a_thousandth_of_the_space_is_enough(search, searcher):
    run = search(SQUARE, lambda c: 0 < c["high"] - c["low"] < 0.001, searcher=searcher, trials=8)
    assert [0 < high - low < 0.001 for low, high in pairs_of(run)] == [True] * 8


def test_a_huge_grid_does_not_wade_through_what_is_not_allowed(search):
    space = {"low": bw.integer(1, 10**6), "high": bw.integer(1, 10**6)}
    run = search(space, "low > 500000", searcher="grid", trials=2)
    assert [low > 500000 for low, _ in pairs_of(run)] == [True] * 2


def test_a_searcher_that_insists_on_a_forbidden_configuration_ends_the_run(search):
    class Stubborn(bw.Searcher):
        def suggest(self, run, count):
            return [bw.Suggestion({"low": 1 + len(run.trials), "high": 2}, "again")]

    run = search(PAIRS, "low < high", searcher=Stubborn())
    assert pairs_of(run) == [(1, 2)]
    assert "meets the conditions" in run.reason


def test_first_is_completed_within_the_conditions_or_refused(search):
    with pytest.raises(ValueError, match=r"first\[0\]: it breaks the condition 'low < high'"):
        search(PAIRS, "low < high", first=[{"low": 3, "high": 2}])
    [(low, high)] = pairs_of(search(SQUARE, "low < high", first=[{"low": 0.99}], trials=1))
    assert low == 0.99 < high


def test_copies_in_a_population_meet_the_conditions(search):
    def train(config):
        state = {"loss": 0.0}
        for _ in bw.steps(4, state=state):
            state["loss"] += config["high"]
            bw.report(loss=state["loss"])

    scheduler = bw.PBT(population=4, interval=1, synchronous=True)
    run = search(SQUARE, lambda c: abs(c["high"] - c["low"]) < 0.02, train, scheduler=scheduler)
    assert len(set(pairs_of(run))) > 4
    assert all(abs(high - low) < 0.02 for low, high in pairs_of(run))


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("sizes[0] < sizes[1]", 18),
        ("2 <= sizes[0] and sizes[1] == 3", 12),
        ("sizes[0] != sizes[1]", 36),
        ("act != relu", 27),
        ("act = relu|abs", 54),
        ("optimizer.momentum > 0.5", 36),
    ],
)
def test_a_text_names_values_as_the_tables_do(text, size):
    space = {
        "sizes": [bw.choice(np.arange(1, 4)), bw.integer(1, 3)],
        "act": bw.choice(["relu", abs]),
        "optimizer": bw.choice(["adam", Namespace(momentum=bw.choice([0, 0.9]))]),
    }
    assert ConditionedSpace(space, [text]).size == size


@pytest.mark.parametrize(
    ("space", "condition", "message"),
    [
        (PAIRS, "low > 4", "none of the space's 16 configurations meets the condition 'low > 4'"),
        (SQUARE, ["low > high", "low < high"], "none of 300 configurations drawn"),
        (PAIRS, "low < hihg", "Did you mean 'high'.*no value of bw.suggest"),
        (PAIRS, lambda c: c["hihg"] > 1, "raised KeyError.*Did you mean 'high'"),
        (PAIRS, lambda c: 1 / (c["low"] - 4), "ZeroDivisionError.*'low': 4"),
        (PAIRS, lambda c: None, "must return True or False"),
        (PAIRS, "low + high < 5", "not a comparison of two values"),
        (PAIRS, "low*2 < 5", "give a function"),
        (PAIRS, "low < 2 or high < 2", "cannot be read"),
        (PAIRS, "1 = low < 3", "cannot be read"),
        ({"act": bw.choice(["relu", "tanh"])}, "act != rleu", "Did you mean 'relu'"),
        (None, "low < high", "values of bw.suggest"),
        (PAIRS, True, "conditions takes functions"),
    ],
)
def test_a_bad_condition_is_refused_before_any_work(
    search, tmp_path, monkeypatch, space, condition, message
):
    monkeypatch.setattr(conditioned, "_MOST_DRAWS", 300)
    with pytest.raises((TypeError, ValueError), match=message):
        search(space, condition, trials=3)
    assert not (tmp_path / "run").exists()


def test_a_run_file_has_conditions(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(
        "command: echo\nminimize: loss\nconditions: low < high\n"
        "space:\n  low: integer(1, 4)\n  high: integer(1, 4)\n"
    )
    assert program_request([str(file)], [], {}).plan.space.size == 6
