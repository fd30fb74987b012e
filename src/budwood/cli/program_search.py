"""Turning the arguments of `budwood run` into the request for a search over a program."""

from __future__ import annotations

import math
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from budwood.api.request import search_request
from budwood.cli.files import run_file, sweep_file
from budwood.cli.files.description import RunDescription
from budwood.cli.files.document import read_document
from budwood.cli.files.entry import Entry, SourceLocation, normalize_keyword
from budwood.cli.flags import RUN_FILE_SUFFIXES
from budwood.cli.params import add_to_space
from budwood.driver.run import RunRequest
from budwood.errors import argument_of
from budwood.programs.command import CommandTemplate
from budwood.programs.output import compile_patterns
from budwood.programs.program import Program
from budwood.results.table import flatten
from budwood.schedule.auto import AutoScheduler
from budwood.space.tree import Space

_ENDLESS_NOTE = "The sweep has no run_cap: it runs until you press Ctrl-C or use budwood stop."
_MAX_STEPS_NOTE = "Tip: with --max-steps, the steps of one trial, poor trials are stopped early."
_SAMPLED_CONFIGS = 100
_LONGEST_NAME = 40


def program_request(
    arguments: Sequence[str], params: Sequence[str], flags: Mapping[str, Any]
) -> RunRequest:
    """Returns the request for `budwood run [FILE] [COMMAND...]`, with its params and flags."""
    description = _describe_run(arguments, params, flags)
    space = Space(description.space)
    program = _make_program(description, space)
    options = replace(
        description.settings.to_options(),
        # As an argument of the function, the version lets a continued run notice an edit.
        args={"version": program.version()},
        # The exit of a trial's worker ends whatever the program has left running.
        reuse_workers=False,
    )

    notes = list(description.notes)
    needs_objective = True
    if description.is_sweep:  # W&B allows a sweep with no metric, and a sweep with no end.
        needs_objective = options.searcher == "auto"
        if space.size == math.inf and not options.has_budget:
            options = replace(options, trials=sys.maxsize)
            notes.append(_ENDLESS_NOTE)

    try:
        request = search_request(program, description.space, options, needs_objective)
    except (ValueError, TypeError) as error:
        option = argument_of(error)
        if option in description.setting_entries:  # The file has given this option.
            description.setting_entries[option].refuse(str(error))
        raise

    has_auto_scheduler = any(isinstance(each, AutoScheduler) for each in request.plan.schedulers)
    if has_auto_scheduler and request.plan.max_steps is None:
        notes.append(_MAX_STEPS_NOTE)
    return replace(request, notes=[*request.notes, *notes])


def _describe_run(
    arguments: Sequence[str], params: Sequence[str], flags: Mapping[str, Any]
) -> RunDescription:
    """Merge the file, if there is one, with the command line. The command line wins."""
    description = RunDescription()
    if arguments and arguments[0].lower().endswith(RUN_FILE_SUFFIXES):
        description = _read_file(arguments[0])
        arguments = arguments[1:]
    if arguments:
        place = SourceLocation("the command")
        description.command = [Entry(argument, place, written=argument) for argument in arguments]
        description.has_sweep_command = False
    if not description.command:
        raise ValueError("there is no command to run: give it after --, or in a YAML or TOML file")
    add_to_space(description.space, params)

    overridden = set(flags)
    if "minimize" in flags or "maximize" in flags:
        description.settings = description.settings.without_objectives()
        overridden |= {"minimize", "maximize", "target"}
    description.settings = description.settings.updated(flags)
    for name in overridden:
        description.setting_entries.pop(name, None)
    return description


def _read_file(name: str) -> RunDescription:
    """Read a file as a sweep file or as a run file, whichever kind has more of the file's keys."""
    document = read_document(name)
    keys = {normalize_keyword(key) for key in document.as_dict()}
    if len(keys.intersection(sweep_file.KEYS)) > len(keys.intersection(run_file.KEYS)):
        return sweep_file.read(document)
    return run_file.read(document)


def _make_program(description: RunDescription, space: Space) -> Program:
    command = _make_command(description, space)
    pattern_entry = description.setting_entries.get(
        "pattern", Entry(None, SourceLocation("--pattern"))
    )
    with pattern_entry.locating_errors():
        patterns = compile_patterns(description.settings.pattern)
    name = _program_name(description, command)
    with description.command[0].locating_errors():
        settings = description.settings
        return Program(name, command, patterns, settings.real_wandb, settings.results_from)


def _make_command(description: RunDescription, space: Space) -> CommandTemplate:
    rng = Random(0)
    samples = [dict(flatten(space.sample(rng))) for _ in range(_SAMPLED_CONFIGS)]
    names = {name for sample in samples for name in sample}
    command = CommandTemplate(
        # A name inside a branch is not in every sample, so only a flag can stand for it.
        [name for name in samples[0] if all(name in sample for sample in samples)],
        flags=list(description.space) if description.has_sweep_command else sorted(names),
        is_sweep=description.has_sweep_command,
        program=description.program,
    )
    first = description.command[0].as_text()
    is_script = first.endswith(".py") and Path(first).is_file()
    if is_script and not shutil.which(first):
        command.add("${interpreter}")
    for argument in description.command:
        with argument.locating_errors():
            command.add(argument.as_text())
    return command


def _program_name(description: RunDescription, command: CommandTemplate) -> str:
    """Returns what the default run folder is named after: the sweep, the script or the program."""
    scripts = [text for text in command.fixed if text and text.endswith((".py", ".sh"))]
    file = scripts[-1] if scripts else description.command[0].as_text()
    name = description.name or Path(file).stem
    return re.sub(r"\W+", "_", name)[:_LONGEST_NAME]
