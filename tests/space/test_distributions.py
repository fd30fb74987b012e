import math
from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import budwood as bw

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def draws(distribution, count=4000):
    rng = Random(0)
    return [distribution.sample(rng) for _ in range(count)]


def test_integers_include_both_ends_equally():
    counts = Counter(draws(bw.integer(1, 4)))
    assert sorted(counts) == [1, 2, 3, 4]
    assert all(900 < count < 1100 for count in counts.values())
    assert {type(value) for value in counts} == {int}


def test_log_scales_give_each_decade_its_share():
    floats, integers = draws(bw.loguniform(1e-4, 1)), draws(bw.integer(1, 10_000, log=True))
    assert 0.47 < sum(value < 1e-2 for value in floats) / 4000 < 0.53
    assert 0.48 < sum(value <= 100 for value in integers) / 4000 < 0.58
    assert min(integers) == 1


def test_quantised_values_are_clean_decimals():
    assert sorted(set(draws(bw.uniform(0.1, 0.7, step=0.2)))) == [0.1, 0.3, 0.5, 0.7]
    assert all(value * 4 == round(value * 4) for value in draws(bw.normal(0, 1, step=0.25)))


def test_normal_has_its_mean_and_spread():
    values = draws(bw.normal(5, 2))
    mean = sum(values) / len(values)
    assert mean == pytest.approx(5, abs=0.1)
    assert math.sqrt(sum((v - mean) ** 2 for v in values) / len(values)) == pytest.approx(
        2, abs=0.1
    )


@seeded
@given(
    low=st.floats(1e-6, 100),
    width=st.floats(1e-3, 1e4),
    cells=st.none() | st.integers(1, 50),
    make=st.sampled_from([bw.uniform, bw.loguniform]),
    unit=st.floats(0, 1),
)
def test_every_draw_lies_in_its_distribution_and_maps_back(low, width, cells, make, unit):
    distribution = make(low, low + width, step=cells and width / cells)
    value = distribution.from_unit(unit)
    assert low <= value <= low + width
    assert distribution.locate(value) == value
    assert distribution.from_unit(distribution.to_unit(value)) == pytest.approx(value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bw.uniform(2, 1), "low is above high"),
        (lambda: bw.uniform(0, math.inf), "finite"),
        (lambda: bw.uniform("0", 1), "must be a number"),
        (lambda: bw.loguniform(0, 1), "above 0"),
        (lambda: bw.integer(1, 2.5), "whole number"),
        (lambda: bw.integer(0, 9, log=True), "above 0"),
        (lambda: bw.normal(0, 0), "std must be above 0"),
        (lambda: bw.choice([]), "at least one"),
        (lambda: bw.choice(range(10**10)), "more than 100,000 options"),
        (lambda: bw.choice("abc"), "list of options"),
        (lambda: bw.grid({1, 2}), "no fixed order"),
    ],
)
def test_bad_arguments_are_explained(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_range_whose_width_overflows_is_refused():
    with pytest.raises(ValueError, match="the width overflows a float"):
        bw.uniform(-1e308, 1e308)
