"""The commands that run the user's code: `run`, `train` and `verify`."""

from __future__ import annotations

import importlib
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import click

from budwood.cli import flags
from budwood.cli.commands.results import show_best
from budwood.errors import BudwoodError, did_you_mean
from budwood.system.forks import require_worker_processes

if TYPE_CHECKING:
    from budwood.driver.hints import Hints
    from budwood.driver.run import RunRequest
    from budwood.strategies.settings import ParameterServer


class _RunCommand(click.Command):
    """Refuses a flag that follows the program's name with no `--`, as it might be the program's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        before_separator = args[: args.index("--")] if "--" in args else args
        words = self._skip_flags(ctx, before_separator)
        if words and words[0].lower().endswith(flags.RUN_FILE_SUFFIXES):
            words = self._skip_flags(ctx, words[1:])  # Flags after a file can only be Budwood's.
        for word in words:
            if word.startswith("-"):
                advice = "give Budwood's options first, and put -- before the command"
                raise click.UsageError(f"{word} might be the program's: {advice}", ctx)
        return super().parse_args(ctx, args)

    def _skip_flags(self, ctx: click.Context, words: Sequence[str]) -> Sequence[str]:
        """Returns all words from the first that is neither a flag nor the value of a flag."""
        parser = self.make_parser(ctx)
        parser.allow_interspersed_args = False
        values, _, _ = parser.parse_args(list(words))
        rest = values.get("arguments")
        return rest if isinstance(rest, tuple) else ()


@click.command(cls=_RunCommand, params=flags.RUN_FLAGS)
@click.argument("arguments", nargs=-1, metavar="[FILE] [-- COMMAND...]")
@click.option(
    "--param", "-p", multiple=True, metavar="NAME=VALUE", help="A parameter of the search space."
)
@flags.json_flag
def run(arguments: Sequence[str], param: Sequence[str], as_json: bool, **flag_values: Any) -> None:
    """Tune a program in any language.

    The program gets each value as --NAME=VALUE, or where the command says {NAME}. It gives results
    as JSON lines that it prints or logs, through --pattern, or by bw.report or wandb.log.

    A value is a constant, or one of uniform(LOW, HIGH), loguniform(LOW, HIGH), integer(LOW, HIGH),
    normal(MEAN, STD), choice(A, B, ...) and grid(A, B, ...).

    FILE is a YAML, TOML or JSON file with the keys command, space and any of the options. It may
    also be a W&B sweep file.

    \b
    Examples:
      budwood run -p 'lr=loguniform(1e-4, 1)' -p 'opt=choice(adam, sgd)' \\
          --minimize loss --trials 30 -- python train.py --epochs 9
      budwood run sweep.yaml --parallel 4
    """
    require_worker_processes("budwood run")
    from budwood.cli.program_search import program_request

    request = program_request(arguments, param, flags.only_given(flag_values))
    _execute(request, as_json)


@click.command(params=list(flags.TRAIN_FLAGS))
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option(
    "--param", "-p", multiple=True, metavar="NAME=VALUE", help="A value of the configuration."
)
@flags.json_flag
def train(
    function: str,
    param: Sequence[str],
    as_json: bool,
    strategy: Literal["all-reduce", "sync", "async"] | None,
    servers: int | None,
    **flag_values: Any,
) -> None:
    """Run a training function as a job that survives kills.

    The function may also be named as FILE.py:FUNCTION. Dots in the NAME of a parameter make a
    nested configuration. A VALUE may be a number, text, a list, a tuple or None.

    \b
    Example:
      budwood train model:train -p lr=0.05 --workers 1:4 --path runs/job
    """
    require_worker_processes("budwood train")
    from budwood.api.options import Options
    from budwood.api.request import job_request
    from budwood.cli.params import to_config
    from budwood.cli.settings import Settings

    config = to_config(param)
    base = Options(scheduler=None, strategy=_parameter_server(strategy, servers))
    options = Settings(options=base).updated(flags.only_given(flag_values)).to_options()
    _execute(job_request(_import_function(function), config, options), as_json)


@click.command(params=list(flags.VERIFY_FLAGS))
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option(
    "--param", "-p", multiple=True, metavar="NAME=VALUE", help="A value of the configuration."
)
@flags.json_flag
def verify(function: str, param: Sequence[str], as_json: bool, **flag_values: Any) -> None:
    """Test whether a training function resumes exactly after a restart.

    The exit code is 0 only if the function does.

    \b
    Example:
      budwood verify model:train -p lr=0.05 --steps 5
    """
    require_worker_processes("budwood verify")
    from budwood.api.verify import entry
    from budwood.cli.params import to_config
    from budwood.results.export import to_json

    config = to_config(param)
    options = flags.only_given(flag_values)
    result = entry.verify(_import_function(function), config, quiet=as_json, **options)
    if as_json:
        click.echo(to_json(asdict(result), indent=2))
    if not result:
        raise click.exceptions.Exit(1)


def _parameter_server(
    strategy: Literal["all-reduce", "sync", "async"] | None, servers: int | None
) -> ParameterServer | None:
    """Returns the parameter server that the flags ask for, or None for the default strategy."""
    from budwood.strategies.settings import ParameterServer

    if strategy is None or strategy == "all-reduce":
        if servers is not None:
            raise ValueError("--servers needs --strategy sync or --strategy async")
        return None
    return ParameterServer(mode=strategy, servers=1 if servers is None else servers)


def _import_function(target: str) -> Any:
    """Returns the function that MODULE:FUNCTION or FILE.py:FUNCTION names."""
    module_name, _, function_name = target.rpartition(":")
    if not (module_name and function_name):
        raise ValueError(f"name the function as MODULE:FUNCTION, such as model:train; not {target}")
    folder = ""
    if module_name.endswith(".py"):
        folder, module_name = os.path.split(module_name.removesuffix(".py"))
    module = _import_module(module_name, os.path.abspath(folder))
    try:
        return attrgetter(function_name)(module)
    except AttributeError:
        callables = [name for name, value in vars(module).items() if callable(value)]
        hint = did_you_mean(function_name, callables)
        raise ValueError(f"{module_name} has no {function_name!r}.{hint}") from None


def _import_module(name: str, folder: str) -> ModuleType:
    """Import the user's module. Python looks first in `folder`, and then in the current folder."""
    sys.path.insert(0, os.getcwd())
    if folder != os.getcwd():
        sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except Exception as error:
        from budwood.trial.tracebacks import describe_error

        # The missing module may also be a library that the user's module imports.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ValueError(f"there is no module {name!r} in {folder}") from None
        reason, traceback = describe_error(error)
        raise click.ClickException(f"importing {name} failed:\n{traceback or reason}") from None


def _execute(request: RunRequest, as_json: bool) -> None:
    """Carry out the run, with all advice in the words of the command line."""
    from budwood.driver.run import execute

    request = replace(
        request,
        hints=_command_line_hints(request.job.layout.root),
        notes=[flags.with_flag_names(note) for note in request.notes],
        quiet=request.quiet or as_json,
    )
    result = execute(request)
    if as_json:
        if result._best is None:
            click.echo("null")
        else:
            show_best(result, as_json=True)
    if result._best is None and request.plan.goal.objectives:
        raise BudwoodError("the run has no winner. `budwood trials` shows why")


def _command_line_hints(folder: Path) -> Hints:
    from budwood.driver.hints import Hints
    from budwood.files import shortest_form

    # A hint is a format string, so any braces in the path are doubled.
    path = shlex.quote(str(shortest_form(folder))).replace("{", "{{").replace("}", "}}")
    return Hints(
        go_on=f"give the same command with --path {path}",
        repeats="--repeats",
        retry="--retry-failed",
        rerun="--rerun-outdated",
        error=f"budwood log {path} {{trial}}",
        front=f"budwood best {path}",
        save_model=None,
        reword=flags.with_flag_names,
    )
