"""The mistakes of a new user get an error that says what to write."""

import inspect

import pytest

import budwood as bw


@pytest.mark.parametrize(
    ("entry", "keyword", "advice"),
    [
        ("tune", "n_trials", "Did you mean trials="),
        ("tune", "num_samples", "Did you mean trials="),
        ("tune", "direction", 'minimize="loss" or maximize='),
        ("tune", "maximise", "Did you mean maximize="),
        ("tune", "data", "args={'data': ...}"),
        ("train", "n_trials", "call bw.tune with trials="),
        ("train", "parallel", "call bw.tune with parallel="),
        ("train", "max_step", "Did you mean max_steps="),
    ],
)
def test_an_unknown_keyword(entry, keyword, advice):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'") as error:
        getattr(bw, entry)(print, {}, **{keyword: 3})
    assert advice in str(error.value)


def test_the_signatures_stay_in_sight():
    assert inspect.signature(bw.tune).parameters["trials"].default is None
    assert list(inspect.signature(bw.steps).parameters) == ["n", "objects"]


@pytest.mark.parametrize(("second", "advice"), [([1.0], "model=model"), (11, "range")])
def test_a_second_argument_of_steps_without_a_name(second, advice):
    with pytest.raises(TypeError, match=advice):
        bw.steps(3, second)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (
            "Errors in Net:\n\tMissing key: w. \n\tOther",
            "ValueError: Errors in Net: Missing key: w.",
        ),
        ("Errors: \r\n\nIn w:\n too large\nOther", "ValueError: Errors: In w: too large"),
        ("It is too large\nOther", "ValueError: It is too large"),
        ("", "ValueError"),
    ],
)
def test_a_reason_is_not_cut_at_a_colon(train, message, reason):
    def fail(config):
        raise ValueError(message)

    with pytest.raises(bw.RunFailed) as failure:
        train(fail, backend="inline")
    assert failure.value.run.trials[0].reason == reason
