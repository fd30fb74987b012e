"""A program's command line, with macros where a trial's values go."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from budwood.errors import did_you_mean
from budwood.programs.hydra_overrides import is_override_value, to_override_value
from budwood.results.table import flatten
from budwood.trial import program_client
from budwood.trial.calls import Context

ENV = "/usr/bin/env"


def _flag_without_boolean(name: str, value: Any) -> list[str]:
    if value is True:
        return [f"--{name}"]
    if value is False:
        return []
    return [f"--{name}={value}"]


def _flag(name: str, value: Any) -> list[str]:
    """Write a value as argparse takes it with `store_true` or `nargs`. None is left out."""
    if value is None:
        return []
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    return _flag_without_boolean(name, value)


def _toggle(name: str, value: Any) -> list[str]:
    """Write a value as argparse takes it with `BooleanOptionalAction`."""
    return [f"--no-{name}"] if value is False else _flag(name, value)


def _override(name: str, value: Any) -> str:
    """Text in Hydra's own grammar, such as "[1, 2]", keeps the meaning that Hydra gives it."""
    if isinstance(value, str) and is_override_value(value):
        return f"{name}={value}"
    return f"{name}={to_override_value(value)}"


_Style = Callable[[str, Any], list[str]]
"""A function that writes the name and the value of one parameter as arguments."""

_HYDRA_MACROS: dict[str, _Style] = {
    "args_hydra": lambda name, value: [_override(name, value)],
    "args_append_hydra": lambda name, value: ["+" + _override(name, value)],
    "args_override_hydra": lambda name, value: ["++" + _override(name, value)],
}
_STYLE_MACROS: dict[str, _Style] = {
    "args": lambda name, value: [f"--{name}={value}"],
    "args_no_equals": lambda name, value: [f"--{name}", str(value)],
    "args_no_hyphens": lambda name, value: [f"{name}={value}"],
    "args_no_boolean_flags": _flag_without_boolean,
    **_HYDRA_MACROS,
}
"""The macros that stand for all parameters that have no macro of their own in the command."""
_FLAG_MACROS: dict[str, _Style] = {"flag": _flag, "toggle": _toggle}
"""The macros that stand for one parameter with its name, as in {flag:amp}."""
_TRIAL_MACROS: dict[str, Callable[[dict[str, Any], Context], object]] = {
    "args_json": lambda config, _: json.dumps(config),
    "args_json_file": lambda _, context: context.dir / program_client.CONFIG_FILE,
    "trial_dir": lambda _, context: context.dir,
    "trial_id": lambda _, context: context.trial_id,
    "trial_seed": lambda _, context: context.seed,
}
"""The macros that stand for one value, which differs from trial to trial."""
_WHOLE_CONFIG_MACROS = (*_STYLE_MACROS, "args_json", "args_json_file")

_NAME = r"[^\W\d][\w./-]*|envvar:\w+"
_FLAG_MACRO = re.compile(r"\$?\{(?P<style>flag|toggle):(?P<name>[\w./-]+)\}", re.IGNORECASE)
"""Matches a whole word. Inside a longer word, the same text may be a dict of the program's."""
_OWN_MACRO = re.compile(
    rf"\{{(?P<escaped>\{{(?:{_NAME})\}})\}}|\$?\{{(?P<name>{_NAME})\}}", re.IGNORECASE
)
"""Matches the escape {{name}}, or else the macro {name} or ${name}."""
_SWEEP_MACRO = re.compile(r"\$\{(?P<name>[^{}]*)\}")


@dataclass(frozen=True)
class _Macro:
    """A place in an argument that is filled anew for each trial."""

    name: str
    is_parameter: bool = False
    """True if the name is that of a parameter. A parameter hides a built-in macro of its name."""


@dataclass(frozen=True)
class _FlagMacro(_Macro):
    """A word that is replaced by the arguments for the parameter `name`, if a trial has that."""

    style: str = "flag"


_Token = tuple[str | _Macro, ...]
"""One word of the command as the user wrote it, cut into plain text and macros."""


class CommandTemplate:
    """A command line to be filled in. Each word becomes one argument, or several.

    No shell ever reads the arguments.

    >>> command = CommandTemplate(["lr", "depth"])
    >>> for word in ("./train", "-r{lr}", "{args_no_equals}"):
    ...     command.add(word)
    >>> command.build({"lr": 0.1, "depth": 2}, Context())
    ['./train', '-r0.1', '--depth', '2']
    """

    def __init__(
        self,
        parameters: Collection[str],
        *,
        flags: Collection[str] = (),
        is_sweep: bool = False,
        program: str | None = None,
    ) -> None:
        """`parameters` are the names that {name} may have, and `flags` those of {flag:name}.

        With `is_sweep`, the command is read as W&B's agent reads it. The macros are then written
        ${name}, no parameter is a macro, a group of parameters is one value, and the values are
        passed only where a macro asks for them.
        """
        self._is_sweep = is_sweep
        self._parameters = () if is_sweep else parameters
        self._flags = flags
        self._constants = {"env": ENV, "interpreter": sys.executable}
        if program is not None:
            self._constants["program"] = program
        self._tokens: list[_Token] = []

    def add(self, word: str) -> None:
        """Append a word to the command. Raises ValueError if a macro in the word is wrong."""
        if "\0" in word:
            raise ValueError(f"an argument cannot hold a null character: {word!r}")
        if match := _FLAG_MACRO.fullmatch(word):
            name = match["name"]
            if name not in self._flags:
                hint = did_you_mean(name, self._flags)
                raise ValueError(f"in {word}, there is no parameter {name!r}.{hint}")
            self._tokens.append(
                (_FlagMacro(name, is_parameter=True, style=match["style"].lower()),)
            )
            return
        token = self._split(word)
        if len(token) > 1 and any(_style_of(piece) for piece in token):
            raise ValueError(f"in {word!r}, the macro for all values must be an argument by itself")
        self._tokens.append(token)

    @property
    def fixed(self) -> list[str | None]:
        """The text of each word if that text is the same in every trial, and otherwise None."""
        return [_fixed_text(token) for token in self._tokens]

    def build(self, config: dict[str, Any], context: Context) -> list[str]:
        """Returns the arguments for one trial."""
        values = self._values(config)
        tokens = list(self._tokens)
        if not self._is_sweep and not any(_passes_whole_config(macro) for macro in self._macros()):
            tokens.append((_Macro("args"),))

        def fill(piece: str | _Macro) -> str:
            if isinstance(piece, str):
                return piece
            if piece.is_parameter:
                return str(values[piece.name])
            return str(_TRIAL_MACROS[piece.name](config, context))

        arguments = []
        for token in tokens:
            style = _style_of(token[0]) if token else None
            if token and isinstance(token[0], _FlagMacro):
                name = token[0].name
                arguments += _FLAG_MACROS[token[0].style](name, values.get(name))
            elif style is None:
                arguments.append("".join(fill(piece) for piece in token))
            else:
                for name, value in self.unplaced_values(config).items():
                    arguments += style(name, value)
        return arguments

    def unplaced_values(self, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the parameters that have no macro of their own in the command."""
        placed = {macro.name for macro in self._macros() if macro.is_parameter}
        return {name: value for name, value in self._values(config).items() if name not in placed}

    @property
    def is_for_hydra(self) -> bool:
        return any(macro.name in _HYDRA_MACROS for macro in self._macros())

    def spell(self, macro: str) -> str:
        """Returns a macro as the user would write it in this command."""
        return f"${{{macro}}}" if self._is_sweep else f"{{{macro}}}"

    def _values(self, config: dict[str, Any]) -> Mapping[str, Any]:
        return config if self._is_sweep else dict(flatten(config))

    def _macros(self) -> list[_Macro]:
        return [piece for token in self._tokens for piece in token if isinstance(piece, _Macro)]

    def __repr__(self) -> str:
        # This text, with that of `_Macro`, goes into the fingerprint that a run folder stores.
        return repr(self._tokens)

    def _split(self, word: str) -> _Token:
        pattern = _SWEEP_MACRO if self._is_sweep else _OWN_MACRO
        pieces: list[str | _Macro] = []
        position = 0
        for match in pattern.finditer(word):
            if match.start() > position:
                pieces.append(word[position : match.start()])
            if match["name"] is None:
                pieces.append(match["escaped"])
            elif match["name"]:  # An empty ${} stands for nothing.
                pieces.append(self._resolve(match["name"]))
            position = match.end()
        if position < len(word):
            pieces.append(word[position:])
        return tuple(pieces)

    def _resolve(self, name: str) -> str | _Macro:
        """Returns the text of a macro if that text is known already, and otherwise the macro."""
        if name in self._parameters:
            return _Macro(name, is_parameter=True)
        keyword, colon, variable = name.strip().partition(":")
        keyword = keyword.lower()
        if colon:
            if keyword == "envvar":
                return _environment_variable(variable)
        elif keyword in self._constants:
            return self._constants[keyword]
        elif keyword in _STYLE_MACROS or keyword in _TRIAL_MACROS:
            return _Macro(keyword)
        raise ValueError(self._describe_unknown_macro(name, keyword, variable))

    def _describe_unknown_macro(self, name: str, keyword: str, variable: str) -> str:
        form = "${{{}}}" if self._is_sweep else "{{{}}}"
        problem = f"there is no macro {form.format(name)}."
        if keyword == "program":
            return f"{problem} No program is given."
        known = [*self._parameters, *_STYLE_MACROS, *_TRIAL_MACROS, *self._constants]
        known.append(f"envvar:{variable or 'NAME'}")
        hint = did_you_mean(name, known, form)
        if not self._is_sweep:
            hint += " For the text itself, write {{" + name + "}}."
        return problem + hint


def _environment_variable(name: str) -> str:
    if name not in os.environ:
        raise ValueError(f"the command needs the variable {name}, which is not set")
    return os.environ[name]


def _style_of(piece: str | _Macro) -> _Style | None:
    """Returns the style of a macro such as {args}, or None for any other piece of a word."""
    if isinstance(piece, str) or piece.is_parameter:
        return None
    return _STYLE_MACROS.get(piece.name)


def _passes_whole_config(macro: _Macro) -> bool:
    return not macro.is_parameter and macro.name in _WHOLE_CONFIG_MACROS


def _fixed_text(token: _Token) -> str | None:
    if any(isinstance(piece, _Macro) for piece in token):
        return None
    return "".join(str(piece) for piece in token)
