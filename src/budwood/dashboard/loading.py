"""Where a trial's checkpoints are, and the Python code that loads one.

The kind of each saved value is read from the checkpoint's JSON, so nothing is unpickled here.
"""

from __future__ import annotations

import json
import keyword
import re
from typing import Any, NamedTuple

from budwood.checkpoints.manifest import STATE
from budwood.checkpoints.writer import ARRAY_NOTE_PREFIX
from budwood.protocol.records import CheckpointRecord
from budwood.results.trial import Trial

_NAMES_IN_USE = ("bw", "trial", "state", "xgboost", "lightgbm")
_NO_CHECKPOINT = (
    "this trial has no checkpoint. A run keeps the checkpoints of its best trials and of the "
    "trials that may resume, if the function names its state, as in bw.steps(10, model=model)"
)


class _Recipe(NamedTuple):
    """The line of the snippet for one saved value."""

    variable: str
    expression: str = "{value}"
    comment: str = ""
    library: str | None = None
    """The module that the expression needs."""


def checkpoint_facts(trial: Trial) -> dict[str, Any]:
    """Return where a trial's checkpoints are, any remarks, and a snippet that loads one."""
    record = trial._record
    own = trial._checkpoint_record
    places = []
    if own is not None:
        label = "which gave the score" if record.scores else "the latest"
        places.append([f"step {own.step}, {label}", place_of(trial, own)])
    if record.latest is not None and record.latest != own:
        places.append([f"step {record.latest.step}, the latest", place_of(trial, record.latest)])

    if own is not None:
        remarks = [own.caveat] if own.caveat and record.scores else []
        snippet = _snippet(trial, own, "checkpoint")
    elif record.latest is not None:
        lack = f"no checkpoint is kept of step {trial.step}, which gave the score"
        remarks = [lack] if record.scores else []
        snippet = _snippet(trial, record.latest, "latest_checkpoint")
    else:
        remarks = [_NO_CHECKPOINT]
        snippet = None
    return {"places": places, "remarks": remarks, "snippet": snippet}


def place_of(trial: Trial, checkpoint: CheckpointRecord) -> str:
    path = trial._layout.checkpoint(checkpoint.id)
    if trial._layout.remote and not path.exists():
        return f"{trial._layout.remote.rstrip('/')}/{checkpoint.id}.tar"
    return str(path)


def _snippet(trial: Trial, checkpoint: CheckpointRecord, attribute: str) -> str:
    libraries = set()
    taken = set(_NAMES_IN_USE)
    lines = [
        f"trial = bw.load({_literal(str(trial._layout.root))}).trials[{trial.id}]",
        f"state = trial.{attribute}.load()",
    ]
    for name, data in _saved_values(trial, checkpoint):
        recipe = _recipe(name, data)
        variable = _free_variable(recipe.variable, taken)
        taken.add(variable)
        line = f"{variable} = {recipe.expression.format(value=f'state[{_literal(name)}]')}"
        if recipe.comment:
            line += f"  # {recipe.comment.format(variable=variable)}"
        lines.append(line)
        if recipe.library:
            libraries.add(recipe.library)
    imports = ["import budwood as bw", *(f"import {library}" for library in sorted(libraries))]
    return "\n".join([*imports, "", *lines])


def _saved_values(trial: Trial, checkpoint: CheckpointRecord) -> list[tuple[str, Any]]:
    """Return the name and the JSON data of each value, or none if the checkpoint is not at hand."""
    try:
        state = json.loads((trial._layout.checkpoint(checkpoint.id) / STATE).read_text())
    except (OSError, ValueError):
        return []
    return [
        (name, data) for name, data in state["values"] if not name.startswith(ARRAY_NOTE_PREFIX)
    ]


def _recipe(name: str, data: Any) -> _Recipe:
    """Choose the line for a value. `checkpoints/encoder.py` describes the data and its tags."""
    tag = data.get("$") if isinstance(data, dict) else None
    if name == "xgboost":
        return _booster_recipe("xgboost", "xgboost.Booster(model_file={value})", data)
    if name == "lightgbm" and isinstance(data, str):
        if data.startswith("{"):  # `lightgbm.cv` saves the boosters of its folds as JSON.
            return _Recipe("model", "lightgbm.CVBooster().model_from_string({value})", library=name)
        return _Recipe("model", "lightgbm.Booster(model_str={value})", library=name)
    if name == "lightning" and tag == "file":
        return _Recipe("file", comment="Then: YourModule.load_from_checkpoint({variable})")
    if name == "transformers" and tag == "file":
        return _Recipe("folder", comment="Then: YourModelClass.from_pretrained({variable})")
    if tag == "file":
        return _Recipe(name, comment="The path of the stored copy")
    if _is_state_dict(data):
        comment = "Build the object, then call its load_state_dict({variable})"
        return _Recipe(f"{name}_state", comment=comment)
    return _Recipe(name)


def _booster_recipe(library: str, expression: str, data: Any) -> _Recipe:
    """Boosters are saved as bytes, which are pickled. After `cv` there is one for each fold."""
    is_per_fold = isinstance(data, list)
    items = data if is_per_fold else [data]
    if not all(isinstance(item, dict) and item.get("$") == "pickle" for item in items):
        return _Recipe(library)
    if is_per_fold:
        each = expression.format(value="fold")
        return _Recipe("models", f"[{each} for fold in {{value}}]", library=library)
    return _Recipe("model", expression, library=library)


def _is_state_dict(data: Any) -> bool:
    """Recognize the state dict of a torch module, of an optimizer, or of a rate's schedule."""
    if not isinstance(data, dict):
        return False
    if data.get("$") == "ordered":
        return "_metadata" in data["attributes"]
    return "param_groups" in data or "last_epoch" in data


def _free_variable(name: str, taken: set[str]) -> str:
    variable = re.sub(r"\W", "_", name, flags=re.ASCII)
    while not variable.isidentifier() or keyword.iskeyword(variable) or variable in taken:
        variable = f"saved_{variable}"
    return variable


def _literal(text: str) -> str:
    """Return Python's literal for a text, in double quotes where those need no escape."""
    literal = repr(text)
    return literal if '"' in literal else f'"{literal[1:-1]}"'
