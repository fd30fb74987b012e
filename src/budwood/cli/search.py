"""From the arguments of `budwood run` to a request."""

from __future__ import annotations

import math
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from budwood.api.entry import search_request
from budwood.cli import document, notation, sweep
from budwood.cli import recipe as own_file
from budwood.cli.document import Entry, folded
from budwood.cli.options import RUN_FILES
from budwood.cli.recipe import Recipe
from budwood.driver.run import Request
from budwood.programs.command import Command
from budwood.programs.listener import compile_patterns
from budwood.programs.program import Program
from budwood.results.table import flatten
from budwood.schedule.auto import AutoScheduler
from budwood.schedule.target import Target
from budwood.space.tree import Space

_OBJECTIVES = {"minimize", "maximize"}
_ENDLESS = "The sweep has no run_cap: it goes on until Ctrl-C, or budwood stop."
_NO_LENGTH = "Tip: with --max-steps, the steps of one trial, poor trials are stopped early."


def _read(name: str) -> Recipe:
    """The kind of file whose keys it has most of."""
    entry = document.read(name)
    keys = set(map(folded, entry.named))
    is_sweep = len(keys.intersection(sweep.KEYS)) > len(keys.intersection(own_file.KEYS))
    return sweep.read(entry) if is_sweep else own_file.read(entry)


def _recipe(arguments: Sequence[str], parameters: Sequence[str], flags: dict[str, Any]) -> Recipe:
    """The flags win over the file."""
    recipe = Recipe()
    if arguments and arguments[0].lower().endswith(RUN_FILES):
        recipe, arguments = _read(arguments[0]), arguments[1:]
    if arguments:
        recipe.command = [Entry(token, "the command", token) for token in arguments]
        recipe.has_sweep_command = False
    if not recipe.command:
        raise ValueError("there is no command to run: give it after --, or in a YAML or TOML file")
    notation.add_to_space(recipe.space, parameters)
    for name in flags.keys() | ({*_OBJECTIVES, "target"} if _OBJECTIVES & flags.keys() else set()):
        recipe.options.pop(name, None)
        recipe.sources.pop(name, None)
    recipe.options |= flags
    return recipe


def _program(recipe: Recipe, space: Space) -> Program:
    rng, first = Random(0), recipe.command[0]
    names = [dict(flatten(space.sample(rng))) for _ in range(100)]
    always = [name for name in names[0] if all(name in others for others in names)]
    command = Command(always, is_sweep=recipe.has_sweep_command, program=recipe.program)
    if first.text.endswith(".py") and Path(first.text).is_file() and not shutil.which(first.text):
        command.add("${interpreter}")
    for token in recipe.command:
        with token.blamed():
            command.add(token.text)
    with recipe.sources.get("pattern", Entry(None, "--pattern")).blamed():
        patterns = compile_patterns(recipe.options.pop("pattern", ()))
    scripts = (token for token in command.fixed[::-1] if token and token.endswith((".py", ".sh")))
    name = re.sub(r"\W+", "_", recipe.name or Path(next(scripts, first.text)).stem)[:40]
    with first.blamed():
        return Program(name, command, patterns, recipe.options.pop("real_wandb", False))


def with_schedulers(options: dict[str, Any], default: str) -> dict[str, Any]:
    scheduler, target = options.pop("scheduler", default), options.pop("target", None)
    if target is None:
        return options | {"scheduler": None if scheduler == "none" else scheduler}
    return options | {"scheduler": [*[scheduler] * (scheduler != "none"), Target(target)]}


def request_for(arguments: Sequence[str], parameters: Sequence[str], flags: Any) -> Request:
    recipe = _recipe(arguments, parameters, flags)
    program = _program(recipe, space := Space(recipe.space))
    given, notes = with_schedulers(recipe.options, "auto"), []
    if recipe.is_sweep:  # These two are allowed there.
        given["needs_objective"] = given["searcher"] == "auto"
        if space.size == math.inf and not given.keys() & {"trials", "total_steps", "seconds"}:
            given["trials"], notes = sys.maxsize, [_ENDLESS]
    given |= {"fn": program, "space": recipe.space, "args": {"version": program.version()}}
    try:
        request = search_request(given | {"reuse_workers": False})
    except (ValueError, TypeError) as error:
        if source := recipe.sources.get(re.split(r"\W", str(error))[0]):
            source.refuse(str(error))
        raise
    plan = request.plan
    if plan.max_steps is None and any(isinstance(s, AutoScheduler) for s in plan.schedulers):
        notes.append(_NO_LENGTH)
    return replace(request, notes=[*request.notes, *notes])
