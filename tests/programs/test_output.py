"""Reading the objects that programs print."""

import json
import math

import pytest

from budwood.programs.output import parse_object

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
