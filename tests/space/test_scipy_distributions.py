"""The distributions of scipy.stats in a space."""

import subprocess
import sys
from random import Random

import numpy as np
import pytest
from scipy import stats

import budwood as bw
from budwood.schedule.mutation import perturb
from budwood.space.suggested import describe, rebuild, require_distribution
from budwood.space.tree import Space

QUICKLY = {"minimize": "loss", "backend": "inline", "quiet": True, "seed": 0}


def converted(distribution):
    return Space({"x": distribution}).parameters[0].distribution


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (stats.uniform(2, 3), bw.uniform(2, 5)),
        (stats.uniform(scale=4), bw.uniform(0, 4)),
        (stats.loguniform(1e-3, 1e3), bw.loguniform(1e-3, 1e3)),
        (stats.reciprocal(1, b=8, scale=2), bw.loguniform(2, 16)),
        (stats.randint(1, 5), bw.integer(1, 4)),
        (stats.randint(1, high=5, loc=10), bw.integer(11, 14)),
        (stats.norm(np.float32(1), scale=2), bw.normal(1, 2)),
        (stats.Normal(mu=1, sigma=2), bw.normal(1, 2)),
        (stats.Uniform(a=2, b=3), bw.uniform(2, 3)),
    ],
)
def test_the_common_ones_become_budwoods_own(theirs, ours):
    assert converted(theirs) == ours


@pytest.mark.parametrize(
    "theirs",
    [
        stats.expon(scale=100),
        stats.loguniform(1, 100, loc=5),
        stats.truncnorm(0, np.inf),
        stats.poisson(4, loc=1),
        stats.binom(5, 0.3),
    ],
)
def test_any_other_gives_scipys_quantiles_also_once_it_is_sent_to_the_driver(theirs):
    sent = rebuild(describe(require_distribution("x", theirs)))
    assert sent == converted(theirs)
    for unit in (0.01, 0.4, 0.99):
        value = sent.from_unit(unit)
        assert value == theirs.ppf(unit) == sent.locate(value)
        assert type(value) is (int if hasattr(theirs.dist, "pmf") else float)
        assert sent.from_unit(sent.to_unit(value)) == pytest.approx(value)
    assert None not in (sent.locate(sent.from_unit(0)), sent.locate(sent.from_unit(1)))
    assert sent.locate(-1) is None


def test_histograms_listed_values_and_random_variables_are_drawn_from():
    listed = stats.rv_discrete(values=([1, 5, 9], [0.9, 0, 0.1]))
    space = Space(
        {
            "histogram": stats.rv_histogram(([1, 0], [2, 3, 4])),
            "listed": listed,
            "variable": stats.truncate(stats.Normal(), 1, 2),
            "count": bw.choice([stats.Binomial(n=3, p=0.5)]),
        }
    )
    configs = [space.sample(Random(seed)) for seed in range(30)]
    assert all(2 <= each["histogram"] <= 3 and 1 <= each["variable"] <= 2 for each in configs)
    assert {repr(each["count"]) for each in configs} == set("0123")
    assert sorted(each["listed"] for each in configs)[20::9] == [1, 9]
    assert rebuild(describe(require_distribution("x", listed))).weights == [0.9, 0.1]


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (stats.loguniform, r"x is the whole family .* loguniform\(a, b\)"),
        (stats.norm, "call it"),
        (stats.dirichlet([1, 1]), "not a distribution of one number"),
        (stats.norm([0, 1]), "several numbers"),
        (stats.randint(3, 3), "not valid"),
        (stats.poisson(1, loc=0.5), "its loc must be"),
    ],
)
def test_what_is_not_one_distribution_of_one_number_is_refused(theirs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        converted(theirs)


def test_a_mutation_does_not_jump_into_an_endless_tail():
    distribution = converted(stats.expon())
    assert max(perturb(distribution, 3.0, 0.2, Random(seed)) for seed in range(10)) < 3


@pytest.mark.parametrize("searcher", ["auto", "tpe"])
def test_a_search_is_continued_and_is_read_without_scipy(searcher, tmp_path, capsys):
    for trials in (11, 13):
        space = {"C": stats.expon(scale=2), "k": stats.poisson(3)}
        how = {"trials": trials, "searcher": searcher, "first": [{"C": 1, "k": 0}], **QUICKLY}
        run = bw.tune(lambda c: abs(c["C"] - 1) + c["k"], space, path=tmp_path, **how)
    assert (len(run.trials), run.best.config) == (13, {"C": 1.0, "k": 0})
    assert capsys.readouterr().err == ""
    code = "import budwood, sys; budwood.load(sys.argv[1]).best; assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_a_space_as_code_takes_them_too(tmp_path):
    def train(config):
        return bw.suggest("depth", stats.randint(1, 3)) + bw.suggest("count", stats.binom(1, 0.5))

    run = bw.tune(train, searcher=bw.TPE(min_trials=2), path=tmp_path, **QUICKLY)
    assert sorted(trial.score for trial in run.trials) == [1, 2, 2, 3]
