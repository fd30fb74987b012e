"""Reading the objects that programs print."""

import json
import math

import pytest

from budwood.programs.output import compile_patterns, match_patterns, parse_object

VALUES = {"val/loss": -1e-09, "ok": True, "none": None, "net": {"sizes": [1, False]}}
TEXTS = ["it's", 'a "b"', "\\/", "\x1b\n", "é😀", "true", ": nan,"]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize(
    "show",
    [
        repr,
        json.dumps,
        lambda values: json.dumps(values, ensure_ascii=False),
        lambda values: json.dumps(values).replace("/", "\\/"),  # PHP escapes each slash.
    ],
)
def test_an_object_is_read_as_it_was_printed(show, text):
    values = VALUES | {"text": text}
    assert parse_object(show(values)) == values


def test_values_that_are_not_finite_do_not_hide_the_others():
    line = "{'loss': 1, 'a': -Infinity, 'b': -nan, 'c': [inf], 'd': ({'e': nan},)}"
    values = parse_object(line)
    assert (values["loss"], values["a"], values["b"]) == (1, -math.inf, "-nan")


@pytest.mark.parametrize(
    "line",
    ['{"loss": 0.1', "{loss: 1}", "{1, 2}", '{"a": 1} {"a": 2}', "{'a': exit()}", "{**a}", "[1]"],
)
def test_a_line_that_is_no_object_has_no_values(line):
    assert parse_object(line) == {}


WRAPPED = {
    "np.float64(0.25)": 0.25,
    "np.float32(1e-09)": 1e-9,
    "np.int64(-2)": -2,
    "np.longdouble('0.25')": 0.25,
    "np.float64(nan)": math.nan,
    "array([0.25], dtype=float32)": 0.25,
    "Array(2., dtype=float32, weak_type=True)": 2,
    "tensor(0.2500, device='cuda:0', grad_fn=<MeanBackward0>)": 0.25,
    "tensor([[-inf]], dtype=torch.float64)": -math.inf,
    "tf.Tensor(0.25, shape=(), dtype=float32)": 0.25,
}


@pytest.mark.parametrize(("text", "number"), WRAPPED.items())
def test_a_number_is_read_as_a_library_shows_it(text, number):
    expected = pytest.approx({"loss": number, "size": 3}, nan_ok=True, abs=0)
    assert parse_object(f"{{'loss': {text}, 'size': 3}}") == expected
    patterns = compile_patterns([r"loss: (\S+)", r"size (?P<size>\d+)"])
    assert match_patterns(f"loss: {text}, size 3", patterns, "loss") == expected


@pytest.mark.parametrize(
    ("pattern", "line", "number"),
    [
        (r"loss: ([\d.]+)", "loss: tensor(1.0000e-05)", 1e-5),
        (r"loss: ([\d.]+)", "loss: 1e-05", 1e-5),
        (r"loss: ([\d.]+)e-3", "loss: 2e-3", 2),
        (r"loss: tensor\(([\d.]+)", "loss: tensor(0.25)", 0.25),
        (r"loss\D*([\d.]+)", "loss: np.float64(0.25)", 0.25),
    ],
)
def test_a_pattern_for_digits_gets_the_whole_number(pattern, line, number):
    assert match_patterns(line, compile_patterns([pattern]), "loss") == {"loss": number}


def test_a_key_may_be_a_tuple():
    values = {"loss": 0.25, "confusion": {(0, 1): 3, ((0, 1), 2): 4}}
    assert parse_object(repr(values)) == values


def test_odd_objects_are_left_out_and_do_not_hide_the_numbers():
    line = (
        "{'many': tensor([1., 2.]), 'path': PosixPath('a'), 'net': <Net object at 0x7f>, "
        "'share': Fraction(1, 4), 'text': '<b>', "
        "'loss': <tf.Tensor: shape=(), dtype=float32, numpy=0.25>}"
    )
    assert parse_object(line) == {"text": "<b>", "loss": 0.25}
