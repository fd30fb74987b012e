"""Reading a sweep file of Weights & Biases."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

from budwood.cli.document import Entry
from budwood.cli.recipe import Recipe, tokens_of
from budwood.cli.sweep_space import to_group
from budwood.core.view import RunView, TrialView
from budwood.schedule.asha import ASHA

KEYS = ("program", "command", "method", "metric", "parameters", "early_terminate", "run_cap")
KEYS_OF_LABELS = ("name", "description", "project", "entity")
_SEARCHERS = {"grid": "grid", "random": "random", "bayes": "auto"}
_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")


@dataclass(frozen=True, kw_only=True)
class _Bracket(ASHA):
    """With its rungs listed."""

    rungs: tuple[int, ...]

    def rung(self, step: int) -> int | None:
        return max((rung for rung in self.rungs if rung <= step), default=None)

    def next_look(self, run: RunView, trial: TrialView) -> float:
        return min((rung for rung in self.rungs if rung > trial.step), default=math.inf)


def _scheduler(entry: Entry) -> ASHA:
    fields = entry.fields(("type", "min_iter", "max_iter", "s", "eta", "strict"))
    if "type" in fields:
        fields.pop("type").word("type", ["hyperband"])
    fields.pop("strict", None)  # No trial passes a rung on the strength of an earlier step.
    numbers = {name: field.number for name, field in fields.items()}
    for name, number in numbers.items():
        if number < 1 or (name == "eta" and number == 1) or (name != "eta" and number % 1):
            wanted = "above 1" if name == "eta" else "a whole number from 1 on"
            fields[name].refuse(f"{name} must be {wanted}, not {number}")
    eta, most = numbers.get("eta", 3), numbers.get("max_iter")
    if "min_iter" in numbers:
        least = numbers["min_iter"]
        rungs = [least * eta**k for k in range(int(math.log(1e9, eta)) + 1)]
        rungs = [rung for rung in rungs if rung < (most or math.inf)][: numbers.get("s")]
    elif most and "s" in numbers:
        rungs = [most / eta**k for k in range(1, min(int(numbers["s"]), 100) + 1)]
    else:
        entry.refuse("early_terminate needs min_iter, or both max_iter and s")
    if not (steps := tuple(int(rung + 1e-9) for rung in rungs if rung >= 1)):
        entry.refuse(f"max_iter={most} leaves no rung")
    return _Bracket(rungs=steps, reduction=eta, pause=False)


def _read_metric(entry: Entry, recipe: Recipe) -> None:
    fields = entry.fields(("name", "goal", "target"))
    if not fields.get("name", Entry(None, "")).value:
        entry.refuse("metric needs a name")
    goal = fields["goal"].word("goal", ("minimize", "maximize")) if "goal" in fields else "minimize"
    recipe.options[goal] = (fields["name"].text,)
    if "target" in fields:
        recipe.options["target"] = fields["target"].number


def read(document: Entry) -> Recipe:
    fields = document.fields((*KEYS, *KEYS_OF_LABELS))
    recipe = Recipe(is_sweep=True, has_sweep_command=True)
    for name in ("method", "parameters"):
        if name not in fields:
            document.refuse(f"a sweep file needs the key {name}")
    method = fields["method"].word("method", _SEARCHERS)
    recipe.space = to_group(fields["parameters"], is_grid=method == "grid")
    recipe.options = {"searcher": _SEARCHERS[method], "scheduler": "none"}
    recipe.name = fields["name"].text if "name" in fields else None
    if program := fields.get("program"):
        recipe.program = program.text
        default = (Entry(token, program.place, token) for token in _COMMAND)
        recipe.command = list(default)
        if "command" not in fields and not os.path.exists(program.text):
            program.refuse(f"there is no {program.text} in {os.getcwd()}, where programs are run")
    if "command" in fields:
        recipe.command = tokens_of(fields["command"])
    if "metric" in fields:
        _read_metric(fields["metric"], recipe)
    if "early_terminate" in fields:
        recipe.options["scheduler"] = _scheduler(fields["early_terminate"])
    if cap := fields.get("run_cap"):
        recipe.options["trials"] = int(cap.number) if cap.number % 1 == 0 else cap.number
        recipe.sources["trials"] = cap
    return recipe
