"""The options of the commands. Each has the name of its argument in Python."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import click


class Mistake(ValueError):
    """In a file or a value. Its message says where."""


class _Whole(click.ParamType):  # type: ignore[type-arg]
    name = "n"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        with suppress(ValueError):
            if (number := float(value)).is_integer():
                return int(value) if str(value).isdigit() else int(number)
        raise click.BadParameter(f"{value!r} is not a whole number", ctx, param)


class _Workers(click.ParamType):  # type: ignore[type-arg]
    name = "n[:most]"

    def convert(self, value: Any, param: Any, ctx: Any) -> int | tuple[int, int]:
        if not (match := re.fullmatch(r"(\d+)(?:(?:[-:,]|\.\.)(\d+))?", value)):
            self.fail(f"{value!r} is neither a number nor a range such as 1:4", param, ctx)
        return (int(match[1]), int(match[2])) if match[2] else int(match[1])


WHOLE = _Whole()
RUN_FILES = (".yaml", ".yml", ".toml", ".json")


def words(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def _option(flags: str, kind: Any, text: str, many: bool = False) -> click.Option:
    """`kind` is a type, or for text the word that stands for it."""
    if kind is bool:
        return click.Option(flags.split(), is_flag=True, help=text)
    metavar = kind if isinstance(kind, str) else None
    kind = None if metavar else kind
    return click.Option(flags.split(), type=kind, metavar=metavar, help=text, multiple=many)


GOAL = [
    _option("--minimize", "METRIC", "An objective. Several give a Pareto front.", many=True),
    _option("--maximize", "METRIC", "The same, for a metric that should be high.", many=True),
    _option("--constraints", "TEXT", "What a score must meet, as in 'ms<=20'.", many=True),
    _option("--score", words("best", "last"), "The step by which a trial counts. [best]"),
    _option("--target", float, "End once the objective reaches this value."),
]
BUDGETS = [
    _option("--total-steps", WHOLE, "Steps in all."),
    _option("--seconds", float, "Time in all."),
    _option("--max-steps", WHOLE, "Steps of one trial."),
]
SEARCH = [
    _option("--trials", WHOLE, "Trials in all."),
    _option("--searcher", words("auto", "random", "grid", "tpe"), "What to try. [auto]"),
    _option(
        "--scheduler",
        words("auto", "asha", "median", "plateau", "none"),
        "When to stop a trial early. [auto, which needs --max-steps]",
    ),
    _option("--repeats", WHOLE, "Trials for each configuration."),
    _option("--parallel", WHOLE, "Trials at once. [as many as fit]"),
    _option("--retry-failed", bool, "Run the trials that failed earlier again."),
    _option("--max-failures", WHOLE, "Failures in a row that end the run."),
    _option("--ordered", bool, "Make the run depend on its seed, and not on timing."),
]
PROGRAM = [
    _option(
        "--pattern",
        "REGEX",
        r"Finds results in the standard output, as in '\bloss: (\S+)'. [JSON lines]",
        many=True,
    ),
    _option("--real-wandb", bool, "Leave the program's wandb calls to W&B."),
]
JOB = [
    _option("--workers", _Workers(), "Processes: a number, or least:most."),
    _option(
        "--strategy",
        words("all-reduce", "sync", "async"),
        "How they train together; the last two use parameter servers. [all-reduce]",
    ),
    _option("--servers", WHOLE, "How many parameter servers. [1]"),
    _option("--start-from", "CHECKPOINT", "The path of a checkpoint to start from."),
    _option("--checkpoint-every", float, "Seconds between saves. [30]"),
    _option("--checkpoint-url", "URL", "Keep the checkpoints there."),
]
PLACE = [
    _option("--cpus", float, "Cores for each process. [1]"),
    _option("--gpus", float, "GPUs for each process. [0]"),
    _option("--memory", "SIZE", "The most for each process, as in 4GB."),
    _option("--timeout", float, "Seconds that a trial may run."),
    _option("--step-timeout", float, "Seconds that a step may take."),
    _option("--retries", WHOLE, "Further tries after a failure. [0]"),
    _option("--restarts", WHOLE, "Kills of its worker that a trial survives. [3]"),
    _option("--grace", float, "Seconds to reach a step when the run is cut short. [10]"),
    _option("--backend", words("local", "ray", "mpi"), "Where the workers are. [local]"),
    _option("--path", "FOLDER", "The run folder. The same one continues the run."),
    _option("--seed", WHOLE, "Decides the searcher's draws and the trials' seeds."),
    _option("--quiet -q", bool, "Show only warnings."),
]
OF_RUN = [*GOAL, *SEARCH[:1], *BUDGETS, *SEARCH[1:], *PROGRAM, *PLACE]
OF_TRAIN = [*JOB, *GOAL, *BUDGETS, *PLACE]

folder = click.argument("folder", metavar="RUN")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for a script.")
where = click.option("--where", metavar="FILTER", help="As in 'lr < 0.01, status = completed'.")

_NAMES = "|".join({str(option.name) for option in (*OF_RUN, *OF_TRAIN)})
_ARGUMENT = re.compile(rf"""\b({_NAMES})=(?:["']([^"']*)["'])?|^({_NAMES})(?= must| is| \()""")


def set_ones(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if v is not None and v is not False and v != ()}


def in_flag_words(message: str) -> str:
    """A message of the Python interface, for someone at the command line.

    >>> in_flag_words('give trials= or minimize="loss"; max_steps=3 is too few')
    'give --trials or --minimize loss; --max-steps 3 is too few'
    """

    def flag(match: re.Match[str]) -> str:
        has_value = match[2] or (match[1] and match.string[match.end() :][:1].isalnum())
        return (
            f"--{(match[1] or match[3]).replace('_', '-')}{' ' * bool(has_value)}{match[2] or ''}"
        )

    return _ARGUMENT.sub(flag, message)
