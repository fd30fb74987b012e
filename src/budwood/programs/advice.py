"""What the user is told when a program's results or arguments do not get through."""

from __future__ import annotations

import json
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from budwood.programs.command import CommandTemplate
from budwood.programs.sources import CHOICES, Source
from budwood.protocol.goal import Goal

_QUOTED_CHARACTERS = 200
"""How much of a line a message shows."""
_USAGE_EXIT_CODE = 2
"""argparse and Click exit with this code when they refuse an argument."""
_REFUSAL = re.compile(r"^(?:.*: error|Error): (?P<reason>.*)", re.MULTILINE)
_MISSING_MODULE = re.compile(r"^ModuleNotFoundError: (?P<reason>.*)", re.MULTILINE)
_NUMBER = re.compile(r"\d+(\.\d*)?(e[-+]?\d+)?")
_CHOICE_OF_SOURCE = {source: choice for choice, source in CHOICES.items()}

NO_STATE = (
    "a program's state is not saved, so its trials are never paused or continued midway. For that, "
    "call bw.tune in the program itself"
)
SEVERAL_RUNS = (
    "the program logs {objective!r} to several W&B runs, and each value counts as a step. If they "
    "are folds, give --score mean; or log their mean to the program's first run, after the folds"
)


def form_of(line: str) -> str:
    """Returns a line without its numbers. A run shows a warning once, if its text is the same."""
    return " ".join(_NUMBER.sub("#", line[:_QUOTED_CHARACTERS]).split())


def unreadable(name: str, line: str) -> str:
    return (
        f"a line like {form_of(line)!r} is left out, because {name!r} cannot be read from it as "
        "one number. Print one plain number, or give a --pattern that finds it"
    )


def found_twice(name: str, line: str) -> str:
    return (
        f"the pattern finds {name} twice in a line like {form_of(line)!r}; "
        r"a \b at its start may help"
    )


def several_prefixes(objective: str, prefixes: Sequence[str]) -> str:
    return (
        f"lines that begin like {prefixes[0]!r} and like {prefixes[1]!r} both count as steps of "
        f"{objective!r}. If only one kind is the result, give a --pattern that finds it"
    )


def read_at_exit(objective: str, source: Source) -> str:
    text = f"{objective!r} is taken from {source.value}, as the program gives it in no other way"
    if source in _CHOICE_OF_SOURCE:
        text += (
            ". That is known only when the program exits; to have poor trials stopped early, "
            f"give --results-from {_CHOICE_OF_SOURCE[source]}"
        )
    return text


def too_late_for_the_loop(objective: str, source: Source) -> str:
    text = (
        f"the program gives {objective!r} only through {source.value}, which is read after its "
        "loop over bw.steps has ended. Call bw.report in the loop"
    )
    if source in _CHOICE_OF_SOURCE:
        text += f", or give --results-from {_CHOICE_OF_SOURCE[source]}"
    return text


def still_held(objective: str, source: Source) -> str:
    return (
        f"the program has given {objective!r} more than --max-steps times through {source.value}, "
        "which is read only when it exits. If those are its results, give "
        f"--results-from {_CHOICE_OF_SOURCE[source]}"
    )


def other_results(objective: str, counted: Source, other: Source) -> str:
    text = (
        f"{objective!r} is taken from {counted.value}, and the program gives another value "
        f"through {other.value}. To count that instead, "
    )
    if other is Source.HYDRA_RETURN:
        return text + "name an objective that the program does not print, with no --pattern"
    return text + f"give --results-from {_CHOICE_OF_SOURCE[other]}"


def unusable_return(value: float | dict[str, Any] | str, goal: Goal) -> str:
    """Returns the error of a Hydra app that has returned no score. Text is the name of a type."""
    if isinstance(value, dict):
        returned = f"a dict of {', '.join(value) or 'no numbers'}"
    else:
        returned = f"a {value}" if isinstance(value, str) else "one number"
    example = json.dumps({objective.metric: 0.25 for objective in goal.objectives})
    cure = f"a dict like {example}" if goal.has_front else f"a number, or a dict like {example}"
    return f"the Hydra app returned {returned}. Let it return {cure}"


def no_result(
    objective: str, has_patterns: bool, chosen: Source | None, command: CommandTemplate
) -> str:
    """Returns the error of a program that has exited well, and given no metric."""
    if chosen is not None:
        text = f"the program gave no result through --results-from {_CHOICE_OF_SOURCE[chosen]}"
    elif has_patterns:
        text = "the pattern found no result in the program's output"
    else:
        text = (
            f"the program gave no result. It may print a line like {json.dumps({objective: 0.25})}"
            ", or call bw.report or wandb.log; or --pattern may find the number in its output"
        )
    if command.is_for_hydra and chosen is None:
        text += (
            ". A function under @hydra.main may also return a number or a dict, if nothing "
            "replaces its PYTHONPATH"
        )
    return text


def on_hydra_values(values: Mapping[str, Any], arguments: Sequence[str]) -> Iterator[str]:
    """Yield a warning for each parameter that has reached a Hydra app as another type."""
    overrides = {argument.lstrip("+") for argument in arguments}
    for name, value in values.items():
        if value is None and any(override.endswith("=None") for override in overrides):
            yield (
                f"{name} is null, but Hydra gets the text 'None'. Let the macro args_hydra pass "
                "it, which writes values as Hydra reads them"
            )
        elif isinstance(value, str) and f"{name}={value}" in overrides and _is_respelt(value):
            yield (
                f"Hydra reads the text {value!r} of {name} as the number {float(value)}. "
                f"If it is to stay text, put Hydra's quotes inside yours: \"'{value}'\""
            )


def _is_respelt(text: str) -> bool:
    """Returns True for text such as the version "1.10", whose end is lost in a number."""
    return re.fullmatch(r"(0|[1-9]\d*)\.\d+0", text) is not None


def on_failure(
    exit_code: int, error_output: str, command: CommandTemplate, config: dict[str, Any]
) -> str:
    """Returns the cause and the cure that the end of a program's standard error shows, or ""."""
    if exit_code == _USAGE_EXIT_CODE and (refusals := _REFUSAL.findall(error_output)):
        reason = refusals[-1][:_QUOTED_CHARACTERS]
        cures = _cures_for_arguments(reason, error_output, command, config)
        return ". ".join([f": {reason}", *cures])
    if (missing := _MISSING_MODULE.search(error_output)) and sys.executable in command.fixed:
        on_path = shutil.which("python")
        if on_path and Path(on_path).parent != Path(sys.executable).parent:
            return (
                f": {missing['reason']}. It was run by Budwood's own Python, {sys.executable}. "
                f"For {on_path}, give a command that begins with python"
            )
    return ""


def _cures_for_arguments(
    reason: str, error_output: str, command: CommandTemplate, config: dict[str, Any]
) -> Iterator[str]:
    """argparse refuses only one argument, but its usage text shows how it takes the others."""
    usage = " ".join(error_output.split())
    if "[--hydra-help]" in usage:
        if not command.is_for_hydra:
            macro = command.spell("args_hydra")
            yield f"A Hydra app takes overrides, so pass the values with '{macro}'"
        return
    macros = []
    for name, value in command.unplaced_values(config).items():
        option = re.escape(f"--{name}") + r"(?![\w.-])"
        is_refused = re.search(option, reason) is not None
        with_hyphens = name.replace("_", "-")
        if with_hyphens != name and f"--{with_hyphens}" in usage and is_refused:
            yield f"Name the parameter {with_hyphens}, as the program does"
        elif isinstance(value, bool):
            if f"| --no-{name}]" in usage:
                macros.append(f"toggle:{name}")
            elif f"[--{name}]" in usage or (is_refused and _takes_no_value(reason)):
                macros.append(f"flag:{name}")
        elif isinstance(value, list):
            if re.search(rf"{option} (\S+ \[\S+|\[\S+) \.\.\.\]", usage) or _shows(reason, option):
                macros.append(f"flag:{name}")
        elif value is None and is_refused and "None" in reason and "unrecognized" not in reason:
            macros.append(f"flag:{name}")
        elif isinstance(value, float) and is_refused and "invalid int value" in reason:
            yield f"Write the values of {name} as whole numbers, with no decimal point"
    if macros:
        words = " ".join(f"'{command.spell(macro)}'" for macro in macros)
        yield f"To pass lists, booleans and null as argparse takes them, add {words} to the command"


def _takes_no_value(reason: str) -> bool:
    return "ignored explicit argument" in reason or "does not take a value" in reason


def _shows(reason: str, option: str) -> bool:
    """Returns True if argparse knows the option, and has refused its value."""
    return re.match(rf"argument \S*{option}", reason) is not None
