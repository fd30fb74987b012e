"""The flags of the commands.

A flag of `budwood run` or `budwood train` has the name of the field that it sets, either in
`api.options.Options` or in `cli.settings.Settings`. The flags of `run` are also a run file's keys.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import click

RUN_FILE_SUFFIXES = (".yaml", ".yml", ".toml", ".json")


class _WholeNumber(click.ParamType):  # type: ignore[type-arg]
    """An int, which may also be written like 1e6."""

    name = "n"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        with suppress(ValueError):
            number = float(value)
            if number.is_integer():
                # A float would round a long number, such as a seed.
                return int(value) if str(value).isdigit() else int(number)
        raise click.BadParameter(f"{value!r} is not a whole number", ctx, param)


class _WorkerRange(click.ParamType):  # type: ignore[type-arg]
    """A number of workers, or a range that is written 1:4, 1-4, 1,4 or 1..4."""

    name = "n[:most]"

    def convert(self, value: Any, param: Any, ctx: Any) -> int | tuple[int, int]:
        match = re.fullmatch(r"(?P<least>\d+)(?:(?:[-:,]|\.\.)(?P<most>\d+))?", value)
        if match is None:
            self.fail(f"{value!r} is neither a number nor a range such as 1:4", param, ctx)
        if match["most"] is None:
            return int(match["least"])
        return int(match["least"]), int(match["most"])


WHOLE_NUMBER = _WholeNumber()


def one_of(*words: str) -> click.Choice[str]:
    """Returns the type of a flag that takes one of these words, in any letter case."""
    return click.Choice(words, case_sensitive=False)


def _typed(name: str, kind: Any, help_text: str) -> click.Option:
    return click.Option([name], type=kind, help=help_text)


def _text(name: str, placeholder: str, help_text: str, multiple: bool = False) -> click.Option:
    return click.Option([name], metavar=placeholder, help=help_text, multiple=multiple)


def _switch(names: str, help_text: str) -> click.Option:
    return click.Option(names.split(), is_flag=True, default=None, help=help_text)


_FIND_STATE = click.Option(
    ["--find-state/--no-find-state"],
    default=None,
    help="Also save the state that the function did not name? [yes]",
)
_GOAL = [
    _text("--minimize", "METRIC", "An objective. Several give a Pareto front.", multiple=True),
    _text("--maximize", "METRIC", "The same, for a metric that should be high.", multiple=True),
    _text("--constraints", "TEXT", "What a score must meet, as in 'ms<=20'.", multiple=True),
    _typed("--score", one_of("best", "last", "mean"), "Which steps make a score. [best]"),
    _typed("--target", float, "End once the objective reaches this value."),
]
_TRIALS = _typed("--trials", WHOLE_NUMBER, "Trials in all.")
_BUDGETS = [
    _typed("--total-steps", WHOLE_NUMBER, "Steps in all."),
    _typed("--seconds", float, "Time in all."),
    _typed("--max-steps", WHOLE_NUMBER, "Steps of one trial."),
]
_SEARCH = [
    _typed("--searcher", one_of("auto", "random", "grid", "tpe"), "What to try. [auto]"),
    _typed(
        "--scheduler",
        one_of("auto", "asha", "median", "paired", "plateau", "none"),
        "When to stop a trial early. [auto, which needs --max-steps]",
    ),
    _text("--conditions", "TEXT", "What a configuration must meet, as in 'a<b'.", multiple=True),
    _text(
        "--known-results", "PATH", "A CSV file or run whose results count as done.", multiple=True
    ),
    _text("--related-results", "PATH", "The same, to guide only the first trials.", multiple=True),
    _typed("--repeats", WHOLE_NUMBER, "Trials for each configuration."),
    _typed("--confirm", float, "The share of the budget for running the leaders again. [0]"),
    _typed("--parallel", WHOLE_NUMBER, "Trials at once. [as many as fit]"),
    _switch("--retry-failed", "Run the trials that failed earlier again."),
    _switch("--rerun-outdated", "Start the trials that ran other code over."),
    _typed("--max-failures", WHOLE_NUMBER, "Failures in a row that end the run."),
    _switch("--ordered", "Make the run depend on its seed, and not on timing."),
]
_PROGRAM = [
    _text(
        "--pattern",
        "REGEX",
        r"Finds results in the program's output, as in '\bloss: (\S+)'. [JSON lines]",
        multiple=True,
    ),
    _typed(
        "--results-from",
        one_of("stdout", "stderr", "tensorboard"),
        "Where the objective is logged, so that it is read while the program runs.",
    ),
    _switch("--real-wandb", "Leave the program's wandb calls to W&B."),
]
_JOB = [
    _typed("--workers", _WorkerRange(), "Processes: a number, or least:most."),
    _typed(
        "--strategy",
        one_of("all-reduce", "sync", "async"),
        "How they train together; the last two use parameter servers. [all-reduce]",
    ),
    _typed("--servers", WHOLE_NUMBER, "How many parameter servers. [1]"),
    _text("--start-from", "CHECKPOINT", "The path of a checkpoint to start from."),
    _typed(
        "--inherit",
        one_of("state", "weights", "weights+optimizer"),
        "What to take from that checkpoint; the last two begin at step 0. [state]",
    ),
    _typed("--checkpoint-every", float, "Seconds between saves. [30]"),
    _text("--checkpoint-url", "URL", "Keep the checkpoints there."),
    _FIND_STATE,
]
_RESOURCES = [
    _typed("--cpus", float, "Cores for each process. [1]"),
    _typed("--gpus", float, "GPUs for each process. [0]"),
]
_EXECUTION = [
    *_RESOURCES,
    _text("--memory", "SIZE", "The most for each process, as in 4GB."),
    _typed("--timeout", float, "Seconds that a trial may run."),
    _typed("--step-timeout", float, "Seconds that a step may take."),
    _typed("--retries", WHOLE_NUMBER, "Further tries after a failure. [0]"),
    _typed("--restarts", WHOLE_NUMBER, "Kills of its worker that a trial survives. [3]"),
    _typed("--grace", float, "Seconds to reach a step when the run is cut short. [10]"),
    _typed("--backend", one_of("local", "ray", "mpi"), "Where the workers are. [local]"),
    _typed("--working-dir", one_of("driver", "trial"), "Where relative paths write. [driver]"),
    _text("--path", "FOLDER", "The run folder. The same one continues the run."),
    _typed("--seed", WHOLE_NUMBER, "Decides the searcher's draws and the trials' seeds."),
    _switch("--quiet -q", "Show only warnings."),
]
RUN_FLAGS = [*_GOAL, _TRIALS, *_BUDGETS, *_SEARCH, *_PROGRAM, *_EXECUTION]
TRAIN_FLAGS = [*_JOB, *_GOAL, *_BUDGETS, *_EXECUTION]
VERIFY_FLAGS = [
    _typed("--steps", WHOLE_NUMBER, "How many steps to run. [3]"),
    _text("--ignore", "NAME", "A metric or a variable that may differ.", multiple=True),
    _FIND_STATE,
    *_RESOURCES,
    _typed("--seed", WHOLE_NUMBER, "Decides the function's seed. [0]"),
]

folder_argument = click.argument("folder", metavar="RUN")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, for a script.")
where_flag = click.option(
    "--where", metavar="FILTER", help="As in 'lr < 0.01, status = completed'."
)


def only_given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that the user gave. Click has None or () for the others."""
    return {name: value for name, value in values.items() if value is not None and value != ()}


_ANY_NAME = "|".join({str(flag.name) for flag in (*RUN_FLAGS, *TRAIN_FLAGS, *VERIFY_FLAGS)})
_KEYWORD_ARGUMENT = re.compile(rf"""\b(?P<name>{_ANY_NAME})=(?:["'](?P<text>[^"']*)["'])?""")
_NAME_AS_SUBJECT = re.compile(rf"^(?P<name>{_ANY_NAME})(?= must| is| \()")


def with_flag_names(message: str) -> str:
    """Rewrite a message of the Python interface so that it names flags, not keyword arguments.

    >>> with_flag_names('give trials= or minimize="loss"; max_steps=3 is too few')
    'give --trials or --minimize loss; --max-steps 3 is too few'
    >>> with_flag_names("max_steps must be at least 1")
    '--max-steps must be at least 1'
    """
    message = _NAME_AS_SUBJECT.sub(_flag_name, message)
    return _KEYWORD_ARGUMENT.sub(_flag_with_value, message)


def _flag_name(match: re.Match[str]) -> str:
    return "--" + match["name"].replace("_", "-")


def _flag_with_value(match: re.Match[str]) -> str:
    flag = _flag_name(match)
    if match["text"]:
        return f"{flag} {match['text']}"
    next_character = match.string[match.end() : match.end() + 1]
    if next_character.isalnum():  # A value without quotes follows the match.
        return f"{flag} "
    return flag
