"""The one reader of what a function refers to: its globals, its closure and its defaults."""

from __future__ import annotations

from types import CodeType, FunctionType
from typing import Any, NamedTuple


class Variable(NamedTuple):
    """A name that a function can use, with the value that the name has at present."""

    name: str
    value: Any


def names_in(code: CodeType) -> list[str]:
    """Returns the names of the globals, attributes and imports in the code and its nested code.

    A name is listed once for each code object that uses it. Stored fingerprints depend on these
    repeats and on their order.
    """
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_in(constant)
    return names


def global_variables(function: FunctionType) -> list[Variable]:
    """Returns the globals that the function may use, in the order of `names_in`.

    A global is also listed if the function merely uses an attribute of the same name.
    """
    namespace = function.__globals__
    names = names_in(function.__code__)
    return [Variable(name, namespace[name]) for name in names if name in namespace]


def closure_variables(function: FunctionType) -> list[Variable]:
    """Returns the variables of enclosing functions that the function uses."""
    variables = []
    cells = function.__closure__ or ()
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        try:
            variables.append(Variable(name, cell.cell_contents))
        except ValueError:
            continue  # The enclosing function has not assigned the variable yet.
    return variables


def positional_defaults(function: FunctionType) -> list[Variable]:
    """Returns the defaults of the arguments that can be given by position."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    values = function.__defaults__ or ()
    # The defaults belong to the last arguments.
    last_first = [Variable(*pair) for pair in zip(reversed(names), reversed(values), strict=False)]
    return last_first[::-1]


def defaults(function: FunctionType) -> list[Variable]:
    """Returns the defaults of all arguments, including the keyword-only arguments."""
    keyword_only = function.__kwdefaults__ or {}
    return positional_defaults(function) + [Variable(*pair) for pair in keyword_only.items()]
