"""What Hydra's own parser reads from the overrides that Budwood writes."""

import math

import pytest

from budwood.programs.hydra_overrides import is_override_value, to_override_value

overrides_parser = pytest.importorskip("hydra.core.override_parser.overrides_parser")

SPECIAL_TEXTS = [
    *("a,b", "a=b", "f(x)", "it's", 'say "hi"', "größe", "#1", "a;b", "a\nb", "", " a ", "~"),
    *("\\\\host\\share", "ends\\", "\\'", "[CLS] a [SEP]", "{name} and", '{"a": 1}', "range(1,3)"),
]
TYPED_VALUES = {
    "[1, [2, 'a,b']]": [1, [2, "a,b"]],
    "{a: 1, b: {c: null}}": {"a": 1, "b": {"c": None}},
    "null": None,
    "1e-3": 0.001,
    "'a,b'": "a,b",
    "a\\,b": "a,b",
    "str(1)": "1",
    "${oc.env:HOME,x}/data": "${oc.env:HOME,x}/data",
    "s3://bucket/a b": "s3://bucket/a b",
}


def read(text):
    override = overrides_parser.OverridesParser.create().parse_override(f"x={text}")
    assert not override.is_sweep_override()
    return override.value()


@pytest.mark.parametrize(
    "value", [None, True, -3, 1e-9, 1e22, -math.inf, [], {}, "adam", *SPECIAL_TEXTS, *TYPED_VALUES]
)
def test_hydra_reads_exactly_the_value(value):
    for whole in (value, [value, [value]], {"a b:c": value, "group": {"key": value}}):
        assert repr(read(to_override_value(whole))) == repr(whole)


@pytest.mark.parametrize(("text", "value"), TYPED_VALUES.items())
def test_text_in_hydras_grammar_is_recognised(text, value):
    assert is_override_value(text)
    assert read(text) == value


@pytest.mark.parametrize("text", SPECIAL_TEXTS)
def test_text_that_hydra_would_refuse_or_change_is_not(text):
    assert not is_override_value(text)
