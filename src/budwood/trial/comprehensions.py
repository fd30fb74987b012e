"""The comprehensions in a function's bytecode.

In Python 3.11 a comprehension is a function of its own. Later versions compile it into the function
around it: they put the outer variables of the same names on the stack, run the comprehension's
loop, and store those variables again. Neither that loop nor those stores are statements.
"""

from __future__ import annotations

from dis import Instruction
from types import CodeType

OWN_VARIABLE = "COMPREHENSION_VARIABLE"
"""The name that is given to each instruction which reads or writes a comprehension's variable."""
_OWN_FUNCTIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
_ENDS_OF_A_LOOP = ("END_FOR", "POP_ITER")
_KINDS_OF_VARIABLES = ("_FAST", "_DEREF", "_CLOSURE")


def positions_in_comprehensions(code: CodeType, instructions: list[Instruction]) -> set[int]:
    """Returns the positions of the instructions that belong to a comprehension.

    The comprehension's first iterable does not belong to it, as the function evaluates that.
    """
    if code.co_name in _OWN_FUNCTIONS:
        return set(range(len(instructions)))
    return {position for inlined in _inlined(instructions) for position in inlined.positions}


def without_own_variables(instructions: list[Instruction]) -> list[Instruction]:
    """Returns the instructions, where none names a variable of a comprehension any more."""
    result = list(instructions)
    for inlined in _inlined(instructions):
        for position in inlined.positions:
            instruction = instructions[position]
            is_about_a_variable = any(kind in instruction.opname for kind in _KINDS_OF_VARIABLES)
            if is_about_a_variable and instruction.argval in inlined.names:
                result[position] = instruction._replace(opname=OWN_VARIABLE)
    return result


class _Inlined:
    """One comprehension that has been compiled into its function."""

    def __init__(self, instructions: list[Instruction], start: int, head: int) -> None:
        setup = instructions[start:head]
        self.names = {each.argval for each in setup if each.opname == "LOAD_FAST_AND_CLEAR"}
        end = head
        while instructions[end].offset < instructions[head].argval:
            end += 1
        while instructions[end].opname in _ENDS_OF_A_LOOP:
            end += 1
        self.positions = list(range(start, end))
        # The compiler may put the store of the result among the stores of the outer variables.
        unrestored = set(self.names)
        for position in range(end, len(instructions)):
            if not unrestored:
                break
            instruction = instructions[position]
            if instruction.opname == "STORE_FAST" and instruction.argval in unrestored:
                unrestored.remove(instruction.argval)
                self.positions.append(position)


def _inlined(instructions: list[Instruction]) -> list[_Inlined]:
    found = []
    start = None
    for position, instruction in enumerate(instructions):
        if instruction.opname == "LOAD_FAST_AND_CLEAR" and start is None:
            start = position
        elif instruction.opname == "GET_ANEXT":  # An `async for` is never a loop of Budwood's.
            start = None
        elif instruction.opname == "FOR_ITER" and start is not None:
            found.append(_Inlined(instructions, start, position))
            start = None
    return found
