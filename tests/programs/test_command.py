"""The arguments that the macros for argparse and for Hydra give."""

import argparse

import pytest

from budwood.programs.command import CommandTemplate
from budwood.trial.calls import Context


def build(words, config, is_sweep=False):
    command = CommandTemplate(list(config), flags=[*config, "absent"], is_sweep=is_sweep)
    for word in words:
        command.add(word)
    return command.build(config, Context())


@pytest.mark.parametrize("is_sweep", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"hidden": [8, -4], "balanced": True, "amp": True, "clip": 0.5, "lr": 0.1},
        {"hidden": [], "balanced": False, "amp": False, "clip": None, "lr": 0.1},
    ],
)
def test_argparse_reads_the_values_of_flags(config, is_sweep):
    parser = argparse.ArgumentParser()
    parser.add_argument("--hidden", type=int, nargs="*", default=[1])
    parser.add_argument("--balanced", action="store_true")
    parser.add_argument("--amp", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--clip", type=float)
    parser.add_argument("--lr", type=float)
    macros = ["flag:hidden", "flag:balanced", "Toggle:amp", "flag:clip", "flag:absent", "args"]
    arguments = build([f"${{{macro}}}" for macro in macros], config, is_sweep)
    assert vars(parser.parse_args(arguments)) == config


def test_other_macros_pass_a_list_and_a_boolean_as_one_value():
    arguments = build(["{args_no_equals}", "+x={flag:amp}"], {"hidden": [8, 8], "amp": False})
    assert arguments == ["--hidden", "[8, 8]", "--amp", "False", "+x={flag:amp}"]


def test_a_flag_needs_a_parameter():
    with pytest.raises(ValueError, match="Did you mean 'hidden'"):
        build(["{flag:hiden}"], {"hidden": [8]})


@pytest.mark.parametrize("is_sweep", [False, True])
@pytest.mark.parametrize("macro", ["args_append_hydra", "args_override_hydra"])
def test_hydra_composes_the_configuration_of_the_trial(macro, is_sweep):
    hydra = pytest.importorskip("hydra")
    config = {"clip": None, "tags": "a,b", "sizes": [1, None, "it's"], "net": {"act": "f(x)"}}
    with hydra.initialize(version_base=None):
        overrides = build([f"${{{macro}}}"], config | {"typed": "[1, 2]"}, is_sweep)
        assert hydra.compose(overrides=overrides) == config | {"typed": [1, 2]}
