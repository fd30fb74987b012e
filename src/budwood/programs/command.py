"""A program's command line, with macros where a trial's values go."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from budwood.errors import did_you_mean
from budwood.results.table import flatten
from budwood.trial import program_client
from budwood.trial.calls import Context

ENV = "/usr/bin/env"
_STYLES: dict[str, Callable[[str, Any], list[str]]] = {
    "args": lambda name, value: [f"--{name}={value}"],
    "args_no_equals": lambda name, value: [f"--{name}", str(value)],
    "args_no_hyphens": lambda name, value: [f"{name}={value}"],
    "args_no_boolean_flags": lambda name, value: (
        [f"--{name}"] * value if isinstance(value, bool) else [f"--{name}={value}"]
    ),
    "args_append_hydra": lambda name, value: [f"+{name}={value}"],
    "args_override_hydra": lambda name, value: [f"++{name}={value}"],
}
"""The macros that stand for several arguments."""
_OF_THE_TRIAL: dict[str, Callable[[dict[str, Any], Context], object]] = {
    "args_json": lambda config, _: json.dumps(config),
    "args_json_file": lambda _, context: context.dir / program_client.CONFIG_FILE,
    "trial_dir": lambda _, context: context.dir,
    "trial_id": lambda _, context: context.trial_id,
    "trial_seed": lambda _, context: context.seed,
}
_NAME = r"[^\W\d][\w./-]*|envvar:\w+"
_OWN_MACRO = re.compile(rf"\{{(\{{(?:{_NAME})\}})\}}|\$?\{{({_NAME})\}}", re.IGNORECASE)
_SWEEP_MACRO = re.compile(r"()\$\{([^{}]*)\}")
"""The groups of both are text that was escaped, and a macro's name."""


@dataclass(frozen=True)
class _Macro:
    name: str
    is_parameter: bool = False


Token = tuple[str | _Macro, ...]


class Command:
    """Each token becomes one argument, or several. No shell ever reads them.

    >>> command = Command(["lr", "depth"])
    >>> for token in ("./train", "-r{lr}", "{args_no_equals}"):
    ...     command.add(token)
    >>> command.build({"lr": 0.1, "depth": 2}, Context())
    ['./train', '-r0.1', '--depth', '2']
    """

    def __init__(
        self, parameters: Collection[str], *, is_sweep: bool = False, program: str | None = None
    ) -> None:
        """A sweep's command is read as W&B's agent does."""
        self._parameters, self._is_sweep = () if is_sweep else parameters, is_sweep
        self._constants = {"env": ENV, "interpreter": sys.executable}
        self._constants |= {} if program is None else {"program": program}
        self._tokens: list[Token] = []

    def add(self, text: str) -> None:
        if "\0" in text:
            raise ValueError(f"an argument cannot hold a null character: {text!r}")
        pieces = (_SWEEP_MACRO if self._is_sweep else _OWN_MACRO).split(text)
        token = [self._macro(p) if n % 3 == 2 else p for n, p in enumerate(pieces) if p]
        if len(token) > 1 and any(map(self._style, token)):
            raise ValueError(f"in {text!r}, the macro for all values must be an argument by itself")
        self._tokens.append(tuple(token))

    def _macro(self, name: str) -> str | _Macro:
        if name in self._parameters:
            return _Macro(name, is_parameter=True)
        kind, colon, variable = name.strip().partition(":")
        if (kind := kind.lower()) == "envvar" and colon:
            if variable not in os.environ:
                raise ValueError(f"the command needs the variable {variable}, which is not set")
            return os.environ[variable]
        if not colon and kind in (*_STYLES, *_OF_THE_TRIAL, *self._constants):
            return self._constants.get(kind, _Macro(kind))
        form = "${{{}}}" if self._is_sweep else "{{{}}}"
        known = [*self._parameters, *_STYLES, *_OF_THE_TRIAL, *self._constants]
        hint = did_you_mean(name, [*known, f"envvar:{variable or 'NAME'}"], form)
        if kind == "program":
            hint = " No program is given."
        elif not self._is_sweep:
            hint += f" For the text itself, write {{{{{name}}}}}."
        raise ValueError(f"there is no macro {form.format(name)}.{hint}")

    def _style(self, piece: str | _Macro) -> Callable[[str, Any], list[str]] | None:
        is_macro = isinstance(piece, _Macro) and not piece.is_parameter
        return _STYLES.get(piece.name) if is_macro else None  # type: ignore[union-attr]

    @property
    def fixed(self) -> list[str | None]:
        """Each argument as it is in every trial, or None."""
        texts = ([piece for piece in token if isinstance(piece, str)] for token in self._tokens)
        pairs = zip(texts, self._tokens, strict=True)
        return ["".join(text) if len(text) == len(token) else None for text, token in pairs]

    def build(self, config: dict[str, Any], context: Context) -> list[str]:
        return list(self._arguments(config, context))

    def _arguments(self, config: dict[str, Any], context: Context) -> Iterator[str]:
        macros = [piece for token in self._tokens for piece in token if isinstance(piece, _Macro)]
        values: Mapping[str, Any] = config if self._is_sweep else dict(flatten(config))
        unplaced = [pair for pair in values.items() if _Macro(pair[0], True) not in macros]

        def text(piece: str | _Macro) -> object:
            if isinstance(piece, str):
                return piece
            if piece.is_parameter:
                return values[piece.name]
            return _OF_THE_TRIAL[piece.name](config, context)

        takes_all = any(not m.is_parameter and m.name.startswith("args") for m in macros)
        for token in [*self._tokens, *[(_Macro("args"),)] * (not takes_all and not self._is_sweep)]:
            if token and (style := self._style(token[0])):
                yield from (argument for pair in unplaced for argument in style(*pair))
            else:
                yield "".join(str(text(piece)) for piece in token)

    def __repr__(self) -> str:
        return repr(self._tokens)
