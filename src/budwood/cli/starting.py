"""The commands that start or continue a run."""

from __future__ import annotations

import importlib
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from budwood.cli import options
from budwood.cli.reading import show_best
from budwood.errors import BudwoodError, did_you_mean

if TYPE_CHECKING:
    from budwood.driver.run import Request


class _WithCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """An option after the program's name might be meant for either."""
        parser = self.make_parser(ctx)
        parser.allow_interspersed_args = False
        rest = args[: args.index("--")] if "--" in args else args
        words = parser.parse_args(list(rest))[0].get("arguments")
        if isinstance(words, tuple) and words and words[0].lower().endswith(options.RUN_FILES):
            words = parser.parse_args(list(words[1:]))[0].get("arguments")
        for word in words if isinstance(words, tuple) else ():
            if word.startswith("-"):
                advice = "give Budwood's options first, and put -- before the command"
                raise click.UsageError(f"{word} might be the program's: {advice}", ctx)
        return super().parse_args(ctx, args)


def _conduct(request: Request, as_json: bool) -> None:
    from budwood.driver.hints import Hints
    from budwood.driver.run import execute

    root = request.job.layout.root
    shown = root.relative_to(os.getcwd()) if root.is_relative_to(os.getcwd()) else root
    path = shlex.quote(str(shown)).replace("{", "{{").replace("}", "}}")
    hints = Hints(
        f"give the same command with --path {path}",
        "--repeats",
        "--retry-failed",
        f"budwood log {path} {{trial}}",
        f"budwood best {path}",
    )
    notes = list(map(options.in_flag_words, request.notes))
    run = execute(replace(request, hints=hints, notes=notes, quiet=request.quiet or as_json))
    if as_json and run.best:
        show_best(run, as_json=True)
    elif as_json:
        click.echo("null")
    if run.best is None and request.plan.goal.objectives:
        raise BudwoodError("no trial has a score that counts")


@click.command(cls=_WithCommand, params=list(options.OF_RUN))
@click.argument("arguments", nargs=-1, metavar="[FILE] [-- COMMAND...]")
@click.option("--param", "-p", multiple=True, metavar="NAME=VALUE", help="An entry of the space.")
@options.as_json
def run(arguments: Sequence[str], param: Sequence[str], as_json: bool, **flags: Any) -> None:
    """Tune a program in any language.

    The program gets each value as --NAME=VALUE, or where the command says {NAME}. It gives results
    as JSON lines on its standard output, through --pattern, or by bw.report or wandb.log.

    A value is a constant, or one of uniform(LOW, HIGH), loguniform(LOW, HIGH), integer(LOW, HIGH),
    normal(MEAN, STD), choice(A, B, ...) and grid(A, B, ...).

    FILE is YAML or TOML with the keys command, space and any of the options; or a W&B sweep file.

    \b
    Examples:
      budwood run -p 'lr=loguniform(1e-4, 1)' -p 'opt=choice(adam, sgd)' \\
          --minimize loss --trials 30 -- python train.py --epochs 9
      budwood run sweep.yaml --parallel 4
    """
    from budwood.cli.search import request_for

    _conduct(request_for(arguments, param, options.set_ones(flags)), as_json)


def _imported(target: str) -> Any:
    name, _, path = target.rpartition(":")
    if not (name and path):
        raise ValueError(f"name the function as MODULE:FUNCTION, such as model:train; not {target}")
    folder = ""
    if name.endswith(".py"):
        folder, name = os.path.split(name.removesuffix(".py"))
    sys.path[:0] = dict.fromkeys([os.path.abspath(folder), os.getcwd()])
    try:
        module = importlib.import_module(name)
    except Exception as error:
        from budwood.trial.runner import describe

        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ValueError(f"there is no module {name!r} in {os.path.abspath(folder)}") from None
        reason, text = describe(error)
        raise click.ClickException(f"importing {name} failed:\n{text or reason}") from None
    try:
        return reduce(getattr, path.split("."), module)
    except AttributeError:
        known = (key for key, value in vars(module).items() if callable(value))
        raise ValueError(f"{name} has no {path!r}.{did_you_mean(path, known)}") from None


@click.command(params=list(options.OF_TRAIN))
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option("--param", "-p", multiple=True, metavar="NAME=VALUE", help="A value of config.")
@options.as_json
def train(function: str, param: Sequence[str], as_json: bool, **flags: Any) -> None:
    """Run a training function as a job that survives kills.

    \b
    Example:
      budwood train model:train -p lr=0.05 --workers 1:4 --path runs/job
    """
    from budwood.api.entry import job_request
    from budwood.cli.notation import to_config
    from budwood.cli.search import with_schedulers
    from budwood.strategies.settings import ParameterServer

    config = to_config(param)
    given = with_schedulers(options.set_ones(flags), "none")
    mode, servers = given.pop("strategy", "all-reduce"), given.pop("servers", None)
    if mode != "all-reduce":
        given["strategy"] = ParameterServer(mode=mode, servers=1 if servers is None else servers)
    elif servers is not None:
        raise ValueError("--servers needs --strategy sync or --strategy async")
    _conduct(job_request(given | {"fn": _imported(function), "config": config}), as_json)
