"""Finding the training loops in a file."""

import ast
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

CORPUS = sorted(Path(__file__).parent.glob("*_loops.py"))
_DEFAULT_CONFIG = {"lr": 0.05}


@dataclass(frozen=True)
class Loop:
    function: Callable
    config: dict
    identifiers: set[str]
    """The names of the variables in the loop's file, by which a warning may refer to them."""


def loop_names(path):
    """Returns the functions of a file that take only `config`, and that no other code there uses.

    The file is not imported.
    """
    definitions = [
        node
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    ]
    used = {
        node.id
        for definition in definitions
        for node in ast.walk(definition)
        if isinstance(node, ast.Name)
    }
    return [
        definition.name
        for definition in definitions
        if isinstance(definition, ast.FunctionDef)
        and [argument.arg for argument in definition.args.args] == ["config"]
        and definition.name not in used
    ]


def load(path, name):
    """Import a loop. Its configuration is the file's `CONFIG`, if the file has one."""
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    module = importlib.import_module(path.stem)
    nodes = ast.walk(ast.parse(path.read_text()))
    identifiers = {node.id for node in nodes if isinstance(node, ast.Name)}
    return Loop(getattr(module, name), getattr(module, "CONFIG", _DEFAULT_CONFIG), identifiers)
