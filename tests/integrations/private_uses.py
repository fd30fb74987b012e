"""Finds the private names of other libraries that the source uses."""

import ast
import functools
import re
import sys
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2] / "src"
_PRIVATE = re.compile(r"_[A-Za-z]\w*")
_DOTTED_NAME = re.compile(r"[\w.]+")
_ABOUT_PYTHON_ALONE = (
    "budwood/backends/isolation/python_switches.py",
    "budwood/identity/bytecode.py",
    "budwood/system/",
    "budwood/trial/bytecode.py",
    "budwood/trial/comprehensions.py",
    "budwood/trial/frames.py",
)
_WITH_SHARED_PRIVATE_NAMES = (
    "budwood/results/run.py",
    "budwood/results/trial.py",
    "budwood/torch/embedding.py",
    "budwood/trial/batch_loop.py",
)
"""Users hold these objects, so what only Budwood may use of them has a private name."""


_CLOSE_TO_A_LIBRARY = ("budwood/integrations/", "budwood/torch/")
"""These often give an attribute the library's own name, so `self._x` does not explain `y._x`."""


@functools.cache
def _texts():
    files = sorted(SOURCE.rglob("*.py"))
    return {file.relative_to(SOURCE).as_posix(): file.read_text() for file in files}


def modules_naming(name):
    word = re.compile(rf"\b{re.escape(name)}\b")
    return [module for module, text in _texts().items() if name in text and word.search(text)]


def private_uses(texts=None):
    """Returns the modules that use each private name which may be another library's."""
    files = {module: _File(text) for module, text in (texts or _texts()).items()}
    defined = set().union(*(file.defined for file in files.values()))
    read = set().union(*(file.on_self | file.on_others | file.variables for file in files.values()))
    shared = [files[module].defined for module in _WITH_SHARED_PRIVATE_NAMES if module in files]
    uses = defaultdict(list)
    for module, file in files.items():
        if module.startswith(_ABOUT_PYTHON_ALONE):
            continue
        inherited = file.on_self - defined
        overridden = file.methods - read  # We never call these, so a base class must.
        on_others = file.on_others.difference(*shared)
        if not module.startswith(_CLOSE_TO_A_LIBRARY):
            on_others -= file.defined | file.variables
        for name in on_others | inherited | overridden:
            uses[name].append(module)
    return uses


class _File:
    """The private names in one file, by the way in which the file uses them."""

    def __init__(self, text):
        self.defined = set()
        self.methods = set()
        self.on_self = set()
        self.on_others = set()
        """Attributes of other objects, imports, and names in strings."""
        self.variables = set()
        for node in ast.walk(ast.parse(text)):
            self._note(node)

    def _note(self, node):
        if isinstance(node, ast.Attribute):
            self._note_attribute(node)
        elif isinstance(node, ast.Name):
            self.variables.add(node.id)
        elif isinstance(node, ast.ClassDef):
            self._note_class(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            self._note_dotted_name(node.value)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                self._note_dotted_name(alias.name)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                self._note_dotted_name(f"{node.module}.{alias.name}")

    def _note_attribute(self, node):
        if not _PRIVATE.fullmatch(node.attr):
            return
        owner = ast.unparse(node.value)
        if owner == "self" and isinstance(node.ctx, ast.Store):
            self.defined.add(node.attr)
        elif owner == "self":
            self.on_self.add(node.attr)
        elif owner != "super()" and owner not in sys.stdlib_module_names:
            self.on_others.add(node.attr)

    def _note_class(self, node):
        for member in node.body:
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                self.defined.add(member.name)
                if _PRIVATE.fullmatch(member.name):
                    self.methods.add(member.name)
            elif isinstance(member, ast.AnnAssign):
                self.defined.add(ast.unparse(member.target))
            elif isinstance(member, ast.Assign):
                self.defined.update(map(ast.unparse, member.targets))

    def _note_dotted_name(self, text):
        parts = text.split(".")
        is_ours_or_pythons = parts[0] == "budwood" or parts[0] in sys.stdlib_module_names
        if _DOTTED_NAME.fullmatch(text) and not is_ours_or_pythons:
            self.on_others.update(filter(_PRIVATE.fullmatch, parts))
