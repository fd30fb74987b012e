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
    help="Whether to save the state that the function did not name as well. [yes]",
)
_GOAL = [
    _text(
        "--minimize",
        "METRIC",
        "A metric to minimize. Several objectives give a Pareto front.",
        multiple=True,
    ),
    _text("--maximize", "METRIC", "A metric to maximize.", multiple=True),
    _text(
        "--constraints",
        "TEXT",
        "What a trial's metrics must meet to count, as in 'ms<=20'.",
        multiple=True,
    ),
    _typed("--score", one_of("best", "last", "mean"), "Which steps give a trial's score. [best]"),
    _typed("--target", float, "End the run once the objective reaches this value."),
]
_TRIALS = _typed("--trials", WHOLE_NUMBER, "The budget of trials.")
_BUDGETS = [
    _typed("--total-steps", WHOLE_NUMBER, "The budget of steps, summed over all trials."),
    _typed("--seconds", float, "The budget of time."),
    _typed("--max-steps", WHOLE_NUMBER, "The most steps that one trial may take."),
]
_SEARCH = [
    _typed(
        "--searcher",
        one_of("auto", "random", "grid", "tpe"),
        "How configurations are chosen. [auto]",
    ),
    _typed(
        "--scheduler",
        one_of("auto", "asha", "median", "paired", "plateau", "none"),
        "How poor trials are stopped early. [auto, which needs --max-steps]",
    ),
    _text("--conditions", "TEXT", "What a configuration must meet, as in 'a<b'.", multiple=True),
    _text(
        "--known-results",
        "PATH",
        "A CSV file or a run whose results count as finished trials.",
        multiple=True,
    ),
    _text(
        "--related-results",
        "PATH",
        "A CSV file or a run of a related problem, which guides the first trials.",
        multiple=True,
    ),
    _typed("--repeats", WHOLE_NUMBER, "The number of trials for each configuration. [1]"),
    _typed("--confirm", float, "The share of the budget for running the leaders again. [0]"),
    _typed("--parallel", WHOLE_NUMBER, "The number of trials that run at once. [as many as fit]"),
    _switch("--retry-failed", "Run the trials that failed in earlier calls again."),
    _switch("--rerun-outdated", "Run the trials that ran other code again from their start."),
    _typed("--max-failures", WHOLE_NUMBER, "The number of failures in a row that end the run."),
    _switch("--ordered", "Make the run depend on its seed, and not on timing."),
]
_PROGRAM = [
    _text(
        "--pattern",
        "REGEX",
        r"A regular expression for the program's results, as in '\bloss: (\S+)'. [JSON lines]",
        multiple=True,
    ),
    _typed(
        "--results-from",
        one_of("stdout", "stderr", "tensorboard"),
        "Where the program logs the objective, so that it can be read at once.",
    ),
    _switch("--real-wandb", "Give the program the real wandb package, and not the stand-in."),
]
_JOB = [
    _typed(
        "--workers",
        _WorkerRange(),
        "The number of processes that train together, or a range such as 1:4. [1]",
    ),
    _typed(
        "--strategy",
        one_of("all-reduce", "sync", "async"),
        "How the workers train together. Sync and async use parameter servers. [all-reduce]",
    ),
    _typed("--servers", WHOLE_NUMBER, "The number of parameter servers. [1]"),
    _text("--start-from", "CHECKPOINT", "The path of a checkpoint to start from."),
    _typed(
        "--inherit",
        one_of("state", "weights", "weights+optimizer"),
        "What to take from --start-from. Only state resumes at the checkpoint's step. [state]",
    ),
    _typed("--checkpoint-every", float, "The seconds between saves. [30]"),
    _text("--checkpoint-url", "URL", "An fsspec URL at which to keep the checkpoints."),
    _FIND_STATE,
]
_RESOURCES = [
    _typed("--cpus", float, "The cores for each process. [1]"),
    _typed("--gpus", float, "The GPUs for each process. [0]"),
]
_EXECUTION = [
    *_RESOURCES,
    _text("--memory", "SIZE", "The most memory for each process, as in 4GB."),
    _typed("--timeout", float, "The seconds that a trial may run."),
    _typed("--step-timeout", float, "The seconds that a step may take."),
    _typed("--retries", WHOLE_NUMBER, "How many more times a failed trial is tried. [0]"),
    _typed("--restarts", WHOLE_NUMBER, "How many kills of its worker a trial survives. [3]"),
    _typed(
        "--grace",
        float,
        "The seconds that trials get to reach a step when the run is cut short. [10]",
    ),
    _typed("--backend", one_of("local", "ray", "mpi"), "Where the workers run. [local]"),
    _typed(
        "--working-dir",
        one_of("driver", "trial"),
        "Whether trials work in the current folder or each in its own. [driver]",
    ),
    _text("--path", "FOLDER", "The run folder. Give the same folder again to continue the run."),
    _typed(
        "--seed", WHOLE_NUMBER, "The seed for the searcher's draws and the trials' seeds. [random]"
    ),
    _switch("--quiet -q", "Show only warnings."),
]
RUN_FLAGS = [*_GOAL, _TRIALS, *_BUDGETS, *_SEARCH, *_PROGRAM, *_EXECUTION]
TRAIN_FLAGS = [*_JOB, *_GOAL, *_BUDGETS, *_EXECUTION]
VERIFY_FLAGS = [
    _typed("--steps", WHOLE_NUMBER, "How many steps to run. [3]"),
    _text("--ignore", "NAME", "A metric or a variable that may differ.", multiple=True),
    _FIND_STATE,
    *_RESOURCES,
    _typed("--seed", WHOLE_NUMBER, "The seed that all three runs share. [0]"),
]

folder_argument = click.argument("folder", metavar="RUN")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, for a script.")
where_flag = click.option(
    "--where",
    metavar="FILTER",
    help="Keep only the trials that match, as in 'lr < 0.01, status = completed'.",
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
