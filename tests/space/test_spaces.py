import collections
import enum
import fractions
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from tests.helpers import statuses

BRANCHES = {
    "optimizer": bw.choice([{"name": "adam"}, {"name": "sgd", "momentum": bw.uniform(0, 1)}]),
    "model": {"widths": [bw.integer(1, 3), 7], "kernel": (3, bw.choice([3, 5]))},
}


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize("searcher", ["random", "tpe"])
def test_nested_and_branching_spaces_keep_their_shape(tune, searcher):
    run = tune(
        lambda c: c["optimizer"].get("momentum", 0.5), BRANCHES, trials=40, searcher=searcher
    )
    shapes = {tuple(trial.config["optimizer"]) for trial in run.trials}
    assert shapes == {("name",), ("name", "momentum")}
    for trial in run.trials:
        assert trial.config["model"]["widths"] in ([1, 7], [2, 7], [3, 7])
        assert trial.config["model"]["kernel"] in ((3, 3), (3, 5))


def test_choices_come_back_as_the_very_type_given(tune, backend):
    options = [(1, 2), [1, 2], None, True, 1, 1.0, "1", fractions.Fraction, np.float32(0.5)]
    options += [Colour.RED, Path("a/b"), {1: "x", "$": ()}, float("inf"), b"raw", len]

    def fn(config):
        return {"loss": 0, "seen": f"{type(config['v'])} {config['v']!r}"}

    run = tune(fn, {"v": bw.grid(options)}, backend=backend)
    expected = [f"{type(option)} {option!r}" for option in options]
    assert [trial.history[0]["seen"] for trial in run.trials] == expected
    assert [f"{type(t.config['v'])} {t.config['v']!r}" for t in run.trials] == expected
    loaded = [trial.config["v"] for trial in bw.load(run.path).trials]
    assert loaded[:9] == [(1, 2), [1, 2], None, True, 1, 1.0, "1", "fractions.Fraction", 0.5]


def test_lambdas_in_a_choice_are_told_apart(tune):
    space = {"f": bw.choice([lambda: 1, lambda: 2, lambda: 3])}
    assert [trial.score for trial in tune(lambda c: c["f"](), space).trials] == [1, 2, 3]


def test_a_trial_cannot_change_another_trials_values(tune, backend):
    def fn(config):
        config["list"].append(1)
        config["counter"]["runs"] += 1
        return len(config["list"]) + config["counter"]["runs"]

    space = {"x": bw.grid([1, 2, 3]), "list": [], "counter": collections.Counter()}
    run = tune(fn, space, parallel=1, backend=backend)
    assert [(trial.score, trial.config["list"]) for trial in run.trials] == [(2, [])] * 3


def test_hand_picked_configurations_go_first_and_only_once(tune):
    space = {"x": bw.uniform(0, 1), **BRANCHES}
    first = [{"x": 1}, {"x": 0.25, "optimizer": {"name": "sgd"}}]
    options = {"first": first, "path": "run"}
    tune(lambda c: c["x"], space, trials=3, **options)
    first.append({"x": 0.75})
    run = tune(lambda c: c["x"], space, trials=8, **options)
    values = [trial.config["x"] for trial in run.trials]
    assert [values[0], values[1], values[3]] == [1.0, 0.25, 0.75]
    assert values.count(0.25) == 1
    assert "momentum" in run.trials[1].config["optimizer"]


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ([{"rate": 0.1, "lr ": 0.1}], "no 'lr '. Did you mean 'lr'"),
        ([{"lr": 5}], r"lr is 5, which is not in uniform\(0.0, 1.0\)"),
        ({"lr": 0.1}, "list of configurations"),
    ],
)
def test_a_hand_picked_configuration_must_fit_the_space(tune, first, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tune(lambda c: 0, {"lr": bw.uniform(0, 1)}, trials=2, first=first)


class Holder:
    def __init__(self, value):
        self.value = value


def test_a_distribution_that_would_never_be_drawn_is_refused(tune):
    with pytest.raises(TypeError, match="Holder that holds a distribution"):
        tune(lambda c: 0, {"a": Holder(bw.uniform(0, 1))}, trials=1)


def layered(config):
    layers = bw.suggest("layers", bw.integer(1, 2))
    widths = [bw.suggest(f"width{index}", bw.choice([8, (16,)])) for index in range(layers)]
    assert config["layers"] == layers == bw.suggest("layers", bw.integer(1, 2))
    return widths.count(8)


@pytest.mark.parametrize("options", [{}, {"trials": 50}, {"trials": 50, "searcher": "random"}])
def test_a_finite_space_written_as_code_is_used_up_with_no_repeat(tune, options):
    run = tune(layered, parallel=2, **options)
    assert statuses(run) == ["completed"] * 6
    assert len({repr(trial.config) for trial in run.trials}) == 6
    assert run.best.config["width0"] == (16,)


def test_a_space_as_code_combines_with_a_dict_and_continues(tune):
    space = {"k": bw.grid(["a", "b"])}
    tune(layered, space, trials=5, path="run")
    run = tune(layered, space, path="run")
    assert len({repr(trial.config) for trial in run.trials}) == len(run.trials) == 12


def test_suggested_values_can_be_given(tune, train):
    def fn(config):
        return bw.suggest("x", bw.uniform(0, 1)) + bw.suggest("kind", bw.choice([int, bool]))(2)

    run = tune(fn, trials=3, first=[{"x": 0.5}])
    assert run.trials[0].config["x"] == 0.5
    again = train(fn, bw.load(run.path).best.config, minimize="loss")
    assert again.score == run.best.score


def test_an_endless_space_as_code_needs_a_budget(tune):
    with pytest.raises(ValueError, match="needs a budget"):
        tune(lambda config: bw.suggest("x", bw.uniform(0, 1)))


def test_one_name_cannot_have_two_distributions(tune):
    def fn(config):
        return bw.suggest("x", bw.uniform(0, 1)) + bw.suggest("x", bw.uniform(2, 3))

    with pytest.raises(bw.RunFailed, match="use another name"):
        tune(fn, trials=1)
