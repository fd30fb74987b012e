"""Where the modules and classes of earlier releases are now.

A pickle names each class and function by its module. A checkpoint holds such names of ours if the
user's state holds one of our objects, such as an `Embedding` or `bw.records`. Whatever a user can
hold needs an entry here when it moves, and must keep the names of its attributes.
"""

from __future__ import annotations

_MOVED_MODULES = {
    "budwood.parallel.files.binary": "budwood.data.files.binary",
    "budwood.parallel.files.blocks": "budwood.data.files.blocks",
    "budwood.parallel.files.cells": "budwood.data.files.cells",
    "budwood.parallel.files.delimited": "budwood.data.files.delimited",
    "budwood.parallel.files.records": "budwood.data.files.records",
    "budwood.parallel.ledger": "budwood.data.position",
    "budwood.parallel.order": "budwood.data.order",
    "budwood.parallel.sources": "budwood.data.sources",
    "budwood.parallel.strategy": "budwood.strategies.settings",
    "budwood.search.warm": "budwood.search.warm_start",
    "budwood.servers.parts": "budwood.strategies.parameter_server.cpu_pickling",
    "budwood.space.shapes": "budwood.space.wandb_distributions",
    "budwood.trial.objects": "budwood.trial.state.objects",
    "budwood.trial.ranks": "budwood.trial.collective_calls",
    "budwood.trial.schedules": "budwood.trial.inherit.lr_schedules",
    "pathlib._local": "pathlib",  # Only Python 3.13 defines its paths there.
}
_MOVED_BY_THEMSELVES = {("budwood.parallel.files.records", "records"): "budwood.trial.records"}
"""The new module of a class or a function that has not gone with the rest of its old module."""
_RENAMED_CLASSES = {
    ("budwood.servers.parts", "_rebuild"): "rebuild_tensor",
    ("budwood.space.values", "Named"): "ObjectName",
    ("budwood.space.values", "Names"): "ConfigCodec",
    ("budwood.space.values", "ResultNames"): "ResultConfigCodec",
    ("budwood.tables.rules", "Rule"): "SGD",
    ("budwood.tables.table", "Form"): "TableSpec",
}
"""The new name of a class or a function, by its old module and its old name."""


def current_name(module: str, name: str) -> tuple[str, str]:
    """The module and the name under which a class or function of any release is found today."""
    if module.startswith("numpy._core"):  # numpy 2 has written this pickle.
        import numpy

        if numpy.__version__.startswith("1."):
            return module.replace("._core", ".core"), name
    new_module = _MOVED_BY_THEMSELVES.get((module, name)) or _MOVED_MODULES.get(module, module)
    return new_module, _RENAMED_CLASSES.get((module, name), name)
