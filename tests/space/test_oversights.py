"""Values that were meant to be searched, and ranges that have only one value."""

import pytest
from scipy import stats

import budwood as bw

QUICKLY = {"minimize": "loss", "backend": "inline", "quiet": True, "seed": 0}
RATE = bw.uniform(0, 1)


@pytest.mark.parametrize(
    ("space", "warning"),
    [
        ({"depth": [2, 4]}, "tried. depth is the constant [2, 4]: to search it, write bw.choice(["),
        ({"net": {"depth": range(2, 9)}}, "net.depth is the constant range(2, 9)"),
        ({"depth": {"values": [2, 4]}}, "write bw.choice([2, 4])"),
        ({"lr": {"min": 0, "max": 1}}, "bw.uniform(low, high)"),
        ({"lr": 0.1}, "nothing to search"),
        ({"lr": RATE, "depth": {"values": [2, 4]}}, "write bw.choice([2, 4])"),
        ({"lr": stats.uniform(), "depth": [2, 4]}, "write bw.choice([2, 4])"),
        ({"depth": bw.integer(1, 4, step=8)}, "has only the value 1"),
        ({"lr": RATE, "widths": [64, 64], "clip": {"min": 0, "max": 1}}, None),
        ({"widths": [stats.randint(1, 9), 64]}, None),
    ],
)
def test_even_a_quiet_run_points_out_what_is_not_searched(space, warning, tmp_path, capsys):
    bw.tune(lambda config: 0, space, trials=2, path=tmp_path, **QUICKLY)
    shown = capsys.readouterr().err
    assert warning in shown if warning else not shown


@pytest.mark.parametrize(
    ("fn", "space", "advice"),
    [
        (lambda c: 1 - c["lr"], {"lr": [1, 2]}, "bw.choice([1, 2]), or bw.grid([1, 2])"),
        (lambda c: 1 / 0, {"lr": (1, 2)}, "nothing to search"),
        (lambda c: 1 - c["n"]["lr"], {"x": RATE, "n": {"lr": (1, 2)}}, "n.lr is the constant"),
        (lambda c: 1 / 0, {"x": RATE, "widths": [64, 64]}, None),
        (lambda c: c["widths"][2], {"x": RATE, "widths": [64, 64]}, None),
        (lambda c: bw.suggest("x", RATE) / 0, {"widths": [64, 64]}, None),
    ],
)
def test_a_failed_search_points_out_a_list_that_may_be_the_cause(fn, space, advice, tmp_path):
    with pytest.raises(bw.RunFailed) as failure:
        bw.tune(fn, space, trials=2, path=tmp_path, **QUICKLY)
    assert advice in str(failure.value) if advice else "bw.choice" not in str(failure.value)


def test_constants_are_no_oversight_in_a_job_or_in_a_space_as_code(tmp_path, capsys):
    config = {"widths": [32, 64]}
    bw.train(lambda c: 0, config, path=tmp_path / "job", **QUICKLY)
    bw.tune(
        lambda c: bw.suggest("n", bw.choice(c["widths"])), config, path=tmp_path / "run", **QUICKLY
    )
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("distribution", "value"),
    [
        (bw.integer(64, 72, step=16), 64),
        (bw.integer(64, 72, step=16, log=True), 64),
        (bw.uniform(0.9, 1, step=0.25), 0.9),
        (bw.loguniform(0.5, 1, step=2), 0.5),
        (bw.uniform(3 * 0.1, 0.3), 0.3),
    ],
)
def test_a_range_that_is_narrower_than_its_step_has_one_value(distribution, value):
    assert list(distribution.positions()) == [value]
    assert distribution.from_unit(0) == distribution.from_unit(1) == value


def test_a_range_that_depends_on_another_value_is_searched_to_its_corner(tmp_path):
    def train(config):
        first = bw.suggest("first", bw.integer(32, 64, step=16))
        return bw.suggest("second", bw.integer(first, 72, step=16))

    run = bw.tune(train, searcher=bw.TPE(min_trials=2), path=tmp_path, **QUICKLY)
    assert sorted(trial.score for trial in run.trials) == [32, 48, 48, 64, 64, 64]
