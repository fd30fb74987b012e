import time

import pytest

import budwood as bw
from tests.helpers import statuses

PROGRAM = """
    def fn(config):
        return {name}["x"] * 2

    bw.tune(fn, {{"x": bw.uniform(0, 1)}}, minimize="loss", trials=60, path="run")
"""


def test_a_misspelt_name_stops_the_run_and_a_fix_mends_it(scripts):
    output = scripts.run(PROGRAM.format(name="confg"), code=1)
    assert statuses(bw.load("run")) == ["failed"] * 10
    assert output.count('return confg["x"] * 2') == 1
    scripts.run(PROGRAM.format(name="config"))
    assert statuses(bw.load("run")) == ["completed"] * 60


def test_a_short_run_in_which_all_fail_raises_too(tune):
    with pytest.raises(bw.RunFailed, match="all 3 trials failed") as failure:
        tune(lambda config: 1 / 0, {"x": bw.grid([1, 2, 3])})
    assert statuses(failure.value.run) == ["failed"] * 3


@pytest.mark.parametrize(("setting", "failures"), [("auto", 50), (4, 4)])
def test_many_failures_in_a_row_stop_the_run(tune, setting, failures):
    def fn(config):
        return 1 / (bw.context().trial_id < 5)

    with pytest.raises(bw.RunFailed, match=f"{failures} trials in a row failed") as failure:
        tune(fn, {"x": bw.uniform(0, 1)}, trials=500, parallel=1, max_failures=setting)
    assert len(failure.value.run.trials) == 5 + failures


def test_the_limit_can_be_lifted(tune):
    run = tune(lambda c: 1 / (bw.context().trial_id > 60), trials=70, max_failures=None)
    assert statuses(run).count("completed") == 9


@pytest.mark.slow_except("tpe")
@pytest.mark.parametrize("searcher", ["random", "grid", "tpe"])
def test_a_bad_region_that_fails_fast_does_not_stop_the_run(tune, searcher):
    def fn(config):
        assert config["a"] >= 4
        time.sleep(0.3 if bw.context().trial_id < 12 else 0)
        return config["a"]

    space = {"a": bw.integer(0, 9), "b": bw.integer(0, 19)}
    assert statuses(tune(fn, space, trials=200, searcher=searcher)).count("completed") == 120
