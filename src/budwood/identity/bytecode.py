"""What compiled code does, and what it reads from outside, apart from how its text is laid out."""

from __future__ import annotations

import dis
from bisect import bisect_left
from functools import lru_cache
from hashlib import blake2b
from types import CodeType
from typing import NamedTuple

from budwood.system.instructions import JUMPS, instructions_of

_PADDING = frozenset({"NOP", "EXTENDED_ARG", "NOT_TAKEN"})
_NOTES_IN_A_BODY = frozenset(
    {"__doc__", "__firstlineno__", "__qualname__", "__static_attributes__"}
)
"""The body of a class or a module stores these, although they do nothing."""
_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME"})
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_REBINDINGS = frozenset({"STORE_GLOBAL", "STORE_DEREF"})
_STORES_INSIDE = frozenset({"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR"})
_CHANGING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "put", "setdefault"}
    | {"update", "write"}
)


class Use(NamedTuple):
    """A variable that the code reads from outside, as `options` in `options.model.depth`."""

    name: str
    attributes: tuple[str, ...]
    """The attributes that the code takes from the variable, one from the other."""
    is_global: bool
    """False for a variable of an enclosing function."""


class CodeSummary(NamedTuple):
    """The facts about a piece of code, and about the code that is nested in it."""

    digest: str
    """Comments, docstrings, line numbers and the file's name do not count."""
    uses: tuple[Use, ...]
    written: frozenset[str]
    """The outer variables that the code assigns, or adds to. They hold results, not settings."""
    imports: tuple[str, ...]
    """The names of the modules that the code may import. A relative name begins with dots."""


@lru_cache(maxsize=4096)
def summarize(code: CodeType) -> CodeSummary:
    instructions = [each for each in instructions_of(code) if each.opname not in _PADDING]
    uses = _uses(instructions)
    written = _written(instructions)
    imports = _imports(instructions)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested = summarize(constant)
            uses += nested.uses
            written |= nested.written
            imports += nested.imports
    outer_uses = (use for use in uses if use.is_global or use.name in code.co_freevars)
    return CodeSummary(
        _digest(code, _without_notes(instructions)),
        tuple(dict.fromkeys(outer_uses)),
        frozenset(written),
        tuple(dict.fromkeys(imports)),
    )


def _without_notes(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    kept: list[dis.Instruction] = []
    for instruction in instructions:
        if instruction.opname == "STORE_NAME" and instruction.argval in _NOTES_IN_A_BODY:
            kept.pop()  # This instruction has loaded the note.
        else:
            kept.append(instruction)
    return kept


def _digest(code: CodeType, instructions: list[dis.Instruction]) -> str:
    offsets = [instruction.offset for instruction in instructions]
    argument_count = code.co_argcount + code.co_kwonlyargcount
    facts: list[object] = [code.co_varnames[:argument_count]]
    for instruction in instructions:
        operand = instruction.argval
        if instruction.opcode in JUMPS:
            operand = bisect_left(offsets, operand)
        elif isinstance(operand, CodeType):
            operand = summarize(operand).digest
        elif isinstance(operand, frozenset):
            operand = sorted(map(repr, operand))  # A set's own order differs between processes.
        elif "_FAST" in instruction.opname:
            operand = instruction.arg  # The name of a local variable does not matter.
        elif callable(operand):
            operand = instruction.arg
        facts.append((instruction.opname, operand))
    for handler in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        places = (handler.start, handler.end, handler.target)
        facts.append([bisect_left(offsets, place) for place in places])
    return blake2b(ascii(facts).encode(), digest_size=12).hexdigest()


def _is_outer_load(instruction: dis.Instruction) -> bool:
    return instruction.opname in _GLOBAL_LOADS or instruction.opname == "LOAD_DEREF"


def _uses(instructions: list[dis.Instruction]) -> list[Use]:
    uses = []
    for index, instruction in enumerate(instructions):
        if not _is_outer_load(instruction):
            continue
        end = index + 1
        while instructions[end].opname in _ATTRIBUTE_LOADS:
            end += 1
        attributes = tuple(each.argval for each in instructions[index + 1 : end])
        uses.append(Use(instruction.argval, attributes, instruction.opname in _GLOBAL_LOADS))
    return uses


def _written(instructions: list[dis.Instruction]) -> set[str]:
    """A target such as `cache[key]` begins at the same place in the text as its variable."""
    written = set()
    variable_at: dict[tuple[int | None, int | None], str] = {}
    for instruction in instructions:
        position = instruction.positions or dis.Positions()
        start = (position.lineno, position.col_offset)
        is_changing_method = (
            instruction.opname in _ATTRIBUTE_LOADS and instruction.argval in _CHANGING_METHODS
        )
        if _is_outer_load(instruction):
            variable_at[start] = instruction.argval
        elif instruction.opname in _REBINDINGS:
            written.add(instruction.argval)
        elif start in variable_at and (is_changing_method or instruction.opname in _STORES_INSIDE):
            written.add(variable_at[start])
    return written


def _imports(instructions: list[dis.Instruction]) -> list[str]:
    names = []
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[index - 2 : index])
            module = "." * level + instruction.argval
            separator = "." if instruction.argval else ""
            names += [module, *(f"{module}{separator}{member}" for member in members or ())]
    return names
