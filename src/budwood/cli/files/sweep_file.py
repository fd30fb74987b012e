"""Reading a sweep file of Weights & Biases."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from typing import Any

from budwood.api.options import Options
from budwood.cli.files.description import RunDescription, split_command
from budwood.cli.files.entry import Entry
from budwood.cli.files.sweep_space import to_group
from budwood.cli.settings import Settings
from budwood.core.view import RunView, TrialView
from budwood.schedule.asha import ASHA

KEYS = (
    "program",
    "command",
    "method",
    "metric",
    "metrics",
    "parameters",
    "early_terminate",
    "run_cap",
)
_LABEL_KEYS = ("name", "description", "project", "entity", "kind", "apiversion")
_SERVICE_KEYS = ("controller", "scheduler")
"""These keys say which of W&B's services chooses the trials."""
_LAUNCH_KEYS = ("job", "image_uri")
_IMPUTE_KEYS = ("impute", "impute_while_running")
_SEARCHER_OF_METHOD = {"grid": "grid", "random": "random", "bayes": "auto", "custom": "auto"}
_DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")

_DEFAULT_ETA = 3
_HIGHEST_RUNG_FACTOR = 1e9
"""Without `max_iter`, the rungs go up to this many times `min_iter`."""
_MOST_RUNGS = 100
_ROUNDING_ERROR = 1e-9


def read(document: Entry) -> RunDescription:
    """Returns the run that the content of a sweep file describes."""
    fields = document.as_fields((*KEYS, *_LABEL_KEYS, *_SERVICE_KEYS, *_LAUNCH_KEYS))
    for key in _LAUNCH_KEYS:
        if key in fields:
            fields[key].refuse(f"{key} needs W&B Launch: give program or command in its place")
    for key in ("method", "parameters"):
        if key not in fields:
            document.refuse(f"a sweep file needs the key {key}")
    method = fields["method"].as_keyword("method", _SEARCHER_OF_METHOD)

    description = RunDescription(is_sweep=True, has_sweep_command=True)
    description.space = to_group(fields["parameters"], is_grid=method == "grid")
    if "name" in fields:
        description.name = fields["name"].as_text()
    if "program" in fields:
        description.program = fields["program"].as_text()
    description.command = _command(fields)
    description.settings = _settings(fields, method, description.notes)
    for key in _SERVICE_KEYS:
        if key in fields:
            description.notes.append(_no_effect(fields[key], key, "Budwood chooses the trials"))
    if method == "custom":
        description.notes.append(f"{fields['method'].place}: custom is Budwood's default searcher.")
    if "run_cap" in fields:
        description.setting_entries["trials"] = fields["run_cap"]
    return description


def _command(fields: dict[str, Entry]) -> list[Entry]:
    if "command" in fields:
        return split_command(fields["command"])
    if "program" not in fields:
        return []  # The command line may still give a command.
    program = fields["program"]
    if not os.path.exists(program.as_text()):
        program.refuse(f"there is no {program.as_text()} in {os.getcwd()}, where programs are run")
    return [Entry(argument, program.place, written=argument) for argument in _DEFAULT_COMMAND]


def _settings(fields: dict[str, Entry], method: str, notes: list[str]) -> Settings:
    options = Options(searcher=_SEARCHER_OF_METHOD[method], scheduler=None)
    if "early_terminate" in fields:
        options = replace(options, scheduler=_hyperband(fields["early_terminate"], notes))
    if "run_cap" in fields:
        # A fraction stays as it is, and is refused with the other bad values of `trials`.
        run_cap = fields["run_cap"].as_number()
        options = replace(options, trials=int(run_cap) if run_cap % 1 == 0 else run_cap)
    settings = Settings(options=options)
    if "metric" in fields and "metrics" in fields:
        fields["metrics"].refuse("give metric or metrics, but not both")
    if "metric" in fields:
        return _with_metrics(settings, [fields["metric"]], notes)
    if "metrics" in fields:
        return _with_metrics(settings, fields["metrics"].as_list(), notes)
    return settings


def _with_metrics(settings: Settings, metrics: list[Entry], notes: list[str]) -> Settings:
    names_of_direction: dict[str, list[str]] = {}
    for metric in metrics:
        fields = metric.as_fields(("name", "goal", "target", *_IMPUTE_KEYS))
        if "name" not in fields or not fields["name"].value:
            metric.refuse("metric needs a name")
        direction = "minimize"
        if "goal" in fields:
            direction = fields["goal"].as_keyword("goal", ("minimize", "maximize"))
        names_of_direction.setdefault(direction, []).append(fields["name"].as_text())
        if "target" in fields:
            if len(metrics) > 1:
                fields["target"].refuse("a target needs a sweep with one metric")
            settings = replace(settings, target=fields["target"].as_number())
        for key in _IMPUTE_KEYS:
            if key in fields:
                reason = "Budwood's searcher has its own way with failed and running trials"
                notes.append(_no_effect(fields[key], key, reason))
    return settings.updated(names_of_direction)


def _no_effect(entry: Entry, key: str, reason: str) -> str:
    return f"{entry.place}: {key} has no effect, as {reason}."


@dataclass(frozen=True, kw_only=True)
class HyperbandBracket(ASHA):
    """ASHA with the rungs that a sweep file's `early_terminate` gives."""

    rungs: tuple[int, ...]
    """The steps at which trials are compared."""

    def rung(self, step: int) -> int | None:
        return max((rung for rung in self.rungs if rung <= step), default=None)

    def next_look(self, run: RunView, trial: TrialView) -> float:
        last_scored = trial.steps[-1] if trial.steps else 0
        return min((rung for rung in self.rungs if rung > last_scored), default=math.inf)


def _hyperband(early_terminate: Entry, notes: list[str]) -> HyperbandBracket:
    numbers = _hyperband_numbers(early_terminate)
    eta = numbers.get("eta", _DEFAULT_ETA)
    max_iter = numbers.get("max_iter")
    rung_count = numbers.get("s")

    can_go_down = max_iter is not None and rung_count is not None
    if can_go_down and (numbers["max_iter"] >= eta or "min_iter" not in numbers):
        powers = range(1, min(int(numbers["s"]), _MOST_RUNGS) + 1)
        rungs = [max_iter / eta**power for power in powers]
        if "min_iter" in numbers:
            reason = "the rungs go down from max_iter when s is given too"
            notes.append(_no_effect(early_terminate, "min_iter", reason))
    elif "min_iter" in numbers:  # The rungs go up from min_iter.
        powers = range(int(math.log(_HIGHEST_RUNG_FACTOR, eta)) + 1)
        rungs = [numbers["min_iter"] * eta**power for power in powers]
        if max_iter is not None:
            rungs = [rung for rung in rungs if rung < max_iter]
        if rung_count is not None:
            rungs = rungs[: int(rung_count)]
    else:
        early_terminate.refuse("early_terminate needs min_iter, or both max_iter and s")

    steps = tuple(int(rung + _ROUNDING_ERROR) for rung in rungs if rung >= 1)
    if not steps:
        early_terminate.refuse(f"max_iter={max_iter} leaves no rung")
    return HyperbandBracket(rungs=steps, reduction=eta, pause=False)


def _hyperband_numbers(early_terminate: Entry) -> dict[str, Any]:
    """Returns those of `min_iter`, `max_iter`, `s` and `eta` that are given, checked."""
    fields = early_terminate.as_fields(("type", "min_iter", "max_iter", "s", "eta", "strict"))
    if "type" in fields:
        fields.pop("type").as_keyword("type", ["hyperband"])
    # ASHA is always strict: no trial passes a rung on the strength of an earlier step.
    fields.pop("strict", None)

    numbers = {name: entry.as_number() for name, entry in fields.items()}
    for name, number in numbers.items():
        if name == "eta":
            if number <= 1:
                fields[name].refuse(f"eta must be above 1, not {number}")
        elif number < 1 or number % 1 != 0:
            fields[name].refuse(f"{name} must be a whole number from 1 on, not {number}")
    return numbers
