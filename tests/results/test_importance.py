import math

import pytest

import budwood as bw

SPACE = {
    "lr": bw.loguniform(1e-6, 1),
    "idle": bw.uniform(0, 1),
    "fixed": 3,
    "rule": bw.choice([{"name": "a"}, {"name": "b", "spare": bw.uniform(0, 1)}]),
    "widths": [bw.integer(1, 99), bw.integer(1, 99)],
}


def fn(config):
    loss = abs(math.log10(config["lr"]) + 4) + (config["rule"]["name"] == "a")
    return {"loss": loss, "size": config["widths"][1]}


@pytest.mark.parametrize("searcher", ["random", "auto"])
def test_what_matters_comes_first(tune, searcher):
    tune(fn, SPACE, trials=60, searcher=searcher, constraints="size < 999", path="run", parallel=1)
    run = bw.load("run")
    shares = run.importance()
    assert list(shares)[:2] == ["lr", "rule.name"]
    assert set(shares) == {"lr", "idle", "rule.name", "rule.spare", "widths[0]", "widths[1]"}
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["idle"] + shares["rule.spare"] < 0.05
    assert run.importance("size")["widths[1]"] > 0.9


def test_what_matters_only_together_is_seen(tune):
    space = {name: bw.uniform(-1, 1) for name in "abc"}
    shares = tune(lambda c: c["a"] * c["b"], space, trials=60, searcher="random").importance()
    assert min(shares["a"], shares["b"]) > 0.3


def test_too_few_trials_or_another_metric_are_refused(tune):
    run = tune(fn, SPACE, trials=3)
    with pytest.raises(ValueError, match="at least 5 trials"):
        run.importance()
    with pytest.raises(ValueError, match=r"\['loss'\]\), not 'size'"):
        run.importance("size")
