"""What a function's bytecode says about its variables and its loops."""

from __future__ import annotations

import dis
import re
from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterator
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any, NamedTuple

from budwood.system.instructions import JUMPS, instructions_of
from budwood.trial import comprehensions

_NEVER_FALLS_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_")
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "YIELD_VALUE")
_READS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_DELETES = ("DELETE_FAST", "DELETE_DEREF")
_WRITES = ("STORE_FAST", "STORE_DEREF")
_READS_ANY_VARIABLE = frozenset({"locals", "eval", "exec"})
_BETWEEN_STATEMENTS = (
    *("STORE_", "DELETE_", "POP_", "JUMP_", "END_", "RETURN_", "RAISE_", "RERAISE"),
    *("RESUME", "NOP", "NOT_TAKEN"),
)
_MAKE_A_FIXED_KEY = ("LOAD_CONST", "BUILD_SLICE")
_RESETTING_METHOD = re.compile(r"clear|update|seed|fill_?|zero_|reset(_\w+)?")


class Operand(NamedTuple):
    """A variable that an expression loads, with the attributes that it then takes."""

    name: str
    attributes: list[str]


class Expression(NamedTuple):
    """A run of instructions, reduced to what it reads."""

    operands: list[Operand]
    has_call: bool


class _Edge(NamedTuple):
    """A way from one instruction to a position that may run next."""

    target: int
    stack_effect: int
    handler_depth: int | None = None
    """An exception first cuts the stack down to this depth."""


class Bytecode:
    """The instructions of one code object. A *position* is an index into them."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        instructions = instructions_of(code)
        self._in_comprehensions = comprehensions.positions_in_comprehensions(code, instructions)
        self._instructions = comprehensions.without_own_variables(instructions)
        self._loop_insides: dict[int, set[int]] = {}
        self._offsets = [instruction.offset for instruction in self._instructions]

    def position_of(self, offset: int) -> int:
        """Returns the position of a frame's `f_lasti`. A `for` that is about to begin counts."""
        position = bisect_right(self._offsets, offset) - 1
        following = [each.opname for each in self._instructions[position + 1 : position + 4]]
        for start in (["GET_ITER", "FOR_ITER"], ["GET_ITER", "EXTENDED_ARG", "FOR_ITER"]):
            if following[: len(start)] == start:
                return position + len(start)
        return position

    def is_loop_head(self, position: int) -> bool:
        return self._instructions[position].opname == "FOR_ITER"

    def is_in_a_comprehension(self, position: int) -> bool:
        """A comprehension keeps its results so far on the stack, where nothing can save them."""
        return position in self._in_comprehensions

    def statement_loops(self) -> list[int]:
        """Returns the heads of all `for` statements."""
        heads = filter(self.is_loop_head, range(len(self._instructions)))
        return [head for head in heads if not self.is_in_a_comprehension(head)]

    def opname_at(self, offset: int) -> str:
        """Returns the name of the instruction at a frame's `f_lasti`."""
        return self._instructions[bisect_right(self._offsets, offset) - 1].opname

    def is_starting_a_for(self, offset: int) -> bool:
        """Whether a frame with this `f_lasti` is asking for the iterator of a `for` statement."""
        if self.opname_at(offset) != "GET_ITER":
            return False
        head = bisect_right(self._offsets, offset)
        while self._instructions[head].opname == "EXTENDED_ARG":
            head += 1
        return self.is_loop_head(head) and not self.is_in_a_comprehension(head)

    def live_variables(self, position: int) -> frozenset[str]:
        """Returns the variables whose present values the code may still read, from here on."""
        return self._live[position] | self._always_live

    def variables_live_in_the_body(self, loop_head: int) -> frozenset[str]:
        """Returns the variables that may be read if the loop's body runs at least once more."""
        return self.live_variables(loop_head + 1)

    def uses_its_first_target(self, loop_head: int) -> bool:
        """Whether the code reads `index`, in `for index, item in ...`."""
        unpack, store = self._instructions[loop_head + 1 : loop_head + 3]
        if unpack.opname != "UNPACK_SEQUENCE" or not store.opname.startswith(_WRITES):
            return True
        return store.argval in self.live_variables(loop_head + 3)

    def computed_from(self, keys: Container[str], loop_head: int) -> set[str]:
        """Returns the variables that the loop sets from `config["key"]`, for any of these keys.

        A statement that also reads its variable, such as an update of weights, does not count.
        """
        names = set()
        for position, instruction in enumerate(self._instructions):
            if position < loop_head or not instruction.opname.startswith(_WRITES):
                continue
            start = self._statement_start(position)
            statement = self._instructions[start:position]
            words = [each.argval for each in statement if isinstance(each.argval, str)]
            variables = [operand.name for operand in self._expression(start, position).operands]
            name = instruction.argval
            if name not in variables and any(word in keys for word in words):
                names.add(name)
        return names

    @cached_property
    def _always_live(self) -> frozenset[str]:
        code = self._code
        calls = {each.argval for each in self._instructions if each.opname == "LOAD_GLOBAL"}
        if not _READS_ANY_VARIABLE.isdisjoint(calls):
            return frozenset(code.co_varnames + code.co_cellvars + code.co_freevars)
        # A query of pandas reads its caller's variables, as in "age > @limit".
        texts = " ".join(each for each in code.co_consts if isinstance(each, str))
        return frozenset([*code.co_freevars, *re.findall(r"@(\w+)", texts)])

    def iterable_of(self, loop_head: int) -> Expression:
        """Returns the expression that follows `in`, in the `for` statement at this position."""
        get_iter = loop_head - 1
        while self._instructions[get_iter].opname == "EXTENDED_ARG":
            get_iter -= 1
        return self._expression(self._statement_start(get_iter), get_iter)

    def loop_of_the_statement(self, position: int) -> int | None:
        """Returns the loop's head, if the position is in the first line of a `for` statement."""
        for later in range(position, len(self._instructions)):
            if self.is_in_a_comprehension(later):
                break
            if self.is_loop_head(later):
                return later
            if self._instructions[later].opname.startswith(_BETWEEN_STATEMENTS):
                break
        return None

    def loops_around(self, position: int) -> list[int]:
        """Returns the heads of the loops in whose bodies the position lies, comprehensions too."""
        heads = filter(self.is_loop_head, range(len(self._instructions)))
        return [head for head in heads if head != position and position in self._inside(head)]

    def offsets_inside_loop(self, loop_head: int) -> set[int]:
        """Returns the offsets of the instructions that run while the loop holds its iterator."""
        return {self._offsets[position] for position in self._inside(loop_head)}

    def _inside(self, loop_head: int) -> set[int]:
        """The order of the instructions does not tell, as the compiler moves and copies blocks."""
        if loop_head not in self._depths:
            return set()
        if loop_head not in self._loop_insides:
            depth = self._depths[loop_head]
            self._loop_insides[loop_head] = set(self._depths_from(loop_head, depth, least=depth))
        return self._loop_insides[loop_head]

    def positions_that_may_reach(self, target: int) -> set[int]:
        """Returns the positions from which some way leads to the target."""
        return self._positions_before({target}, avoided=None)

    def positions_that_may_avoid(self, target: int) -> set[int]:
        """Returns the positions from which the code may return or raise, and miss the target."""
        exits = {
            position
            for position, instruction in enumerate(self._instructions)
            if instruction.opname.startswith(_EXITS)
        }
        return self._positions_before(exits, avoided=target)

    def _positions_before(self, ends: set[int], avoided: int | None) -> set[int]:
        """Returns `ends`, and all positions that lead to one of them without passing `avoided`."""
        found = set(ends)
        has_grown = True
        while has_grown:
            size = len(found)
            for position in reversed(range(len(self._instructions))):
                leads_on = any(edge.target in found for edge in self._edges[position])
                if leads_on and position != avoided:
                    found.add(position)
            has_grown = len(found) > size
        return found

    def waiting_for(self, call: int) -> Expression:
        """Returns what a statement has evaluated ahead of a call: `total` in `total += f()`.

        Those values are on the interpreter's stack, where nothing can save or restore them.
        """
        start = call
        while start > 0 and self._lies_within(start - 1, call):
            start -= 1
        # A joined instruction has the source text of its first half, so the stack has to tell.
        if self._instructions[call].opname.startswith("CALL") and call + 1 in self._depths:
            while self._depths.get(start, 0) >= self._depths[call + 1]:
                start -= 1
        return self._expression(self._statement_start(start), start)

    def resets_before(self, position: int) -> Iterator[tuple[str, Any]]:
        """Yield each variable whose object the code ahead of the position resets, with a key.

        The key is that of `x.key = ...` or `x["key"] = ...`. It is None if the whole object is
        reset, as by `x.clear()`, `x.reset()`, `del x[:]` or `setattr(x, ...)`.
        """
        instructions = self._instructions
        for start, instruction in enumerate(instructions[:position]):
            if not instruction.opname.startswith((*_READS, "LOAD_GLOBAL")):
                continue
            name = instruction.argval
            following = instructions[start + 1 : start + 6]
            use = next((each for each in following if each.opname not in _MAKE_A_FIXED_KEY), None)
            if use is None:
                continue
            key = following[0].argval
            has_a_fixed_key = use is not following[0]
            if use.opname == "STORE_ATTR" and not has_a_fixed_key:
                yield name, key
            elif use.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR") and has_a_fixed_key:
                yield name, key if isinstance(key, str | int) else None
            elif _calls_a_resetting_method(use) or instructions[start - 1].argval == "setattr":
                yield name, None

    def _lies_within(self, inner: int, outer: int) -> bool:
        """Whether the source text of one instruction is a part of the other's."""
        inner_span = self._span(inner)
        outer_span = self._span(outer)
        return outer_span[0] <= inner_span[0] and inner_span[1] <= outer_span[1]

    def _span(self, position: int) -> tuple[tuple[int, int], tuple[int, int]]:
        positions = self._instructions[position].positions or (0, 0, 0, 0)
        line, end_line, column, end_column = (number or 0 for number in positions)
        return (line, column), (end_line, end_column)

    def _statement_start(self, position: int) -> int:
        """An expression may have jumps and stores too, but it keeps its values on the stack."""
        if self._may_begin_a_statement(position):
            return position
        depth = self._depths.get(position, 0)
        for earlier in reversed(range(position)):
            if self._may_begin_a_statement(earlier) and self._depths.get(earlier, 0) < depth:
                return earlier
        return 0

    def _may_begin_a_statement(self, position: int) -> bool:
        for earlier in reversed(range(position)):
            opname = self._instructions[earlier].opname
            if opname != comprehensions.OWN_VARIABLE:
                return opname.startswith(_BETWEEN_STATEMENTS)
        return True

    def _expression(self, start: int, end: int) -> Expression:
        operands: list[Operand] = []
        has_call = False
        for position in range(start, end):
            instruction = self._instructions[position]
            opname = instruction.opname
            if self.is_in_a_comprehension(position) and not self.is_in_a_comprehension(end):
                has_call = True
            elif opname.startswith((*_READS, "LOAD_GLOBAL", "LOAD_NAME")):
                operands.append(Operand(instruction.argval, []))
            elif opname in ("LOAD_ATTR", "LOAD_METHOD") and operands:
                operands[-1].attributes.append(instruction.argval)
            elif opname.startswith("CALL"):
                has_call = True
        return Expression(operands, has_call)

    @cached_property
    def _live(self) -> list[frozenset[str]]:
        """The live variables ahead of each instruction, by the usual backward analysis."""
        effects = [_reads_and_writes(instruction) for instruction in self._instructions]
        live: list[frozenset[str]] = [frozenset()] * len(effects)
        has_grown = True
        while has_grown:
            has_grown = False
            for position in reversed(range(len(effects))):
                reads, writes = effects[position]
                edges = self._edges[position]
                afterwards = frozenset().union(*(live[edge.target] for edge in edges))
                before = afterwards.difference(writes).union(reads)
                if before != live[position]:
                    live[position] = before
                    has_grown = True
        return live

    @cached_property
    def _depths(self) -> dict[int, int]:
        """The stack's depth ahead of each position that can be reached."""
        return self._depths_from(0, 0, least=0)

    def _depths_from(self, start: int, depth: int, least: int) -> dict[int, int]:
        """Returns the stack's depth at each position that is reached with `least` values kept."""
        depths: dict[int, int] = {}
        pending = [(start, depth)]
        while pending:
            position, depth = pending.pop()
            if position in depths or depth < least:
                continue
            depths[position] = depth
            for edge in self._edges[position]:
                if edge.handler_depth is None:
                    pending.append((edge.target, depth + edge.stack_effect))
                elif edge.handler_depth >= least:
                    pending.append((edge.target, edge.handler_depth + edge.stack_effect))
        return depths

    @cached_property
    def _edges(self) -> list[list[_Edge]]:
        """The ways on from each instruction: falling through, a jump, and an exception."""
        handlers = dis.Bytecode(self._code).exception_entries  # type: ignore[attr-defined]
        all_edges = []
        for position, instruction in enumerate(self._instructions):
            edges = []
            is_last = position + 1 == len(self._instructions)
            if not (is_last or instruction.opname.startswith((*_NEVER_FALLS_THROUGH, "RERAISE"))):
                edges.append(_Edge(position + 1, _stack_effect(instruction, jump=False)))
            if instruction.opcode in JUMPS:
                target = bisect_left(self._offsets, instruction.argval)
                edges.append(_Edge(target, _stack_effect(instruction, jump=True)))
            for handler in handlers:
                if handler.start <= instruction.offset < handler.end:
                    target = bisect_left(self._offsets, handler.target)
                    edges.append(_Edge(target, 1 + handler.lasti, handler.depth))
            all_edges.append(edges)
        return all_edges


@lru_cache(maxsize=256)
def bytecode_of(code: CodeType) -> Bytecode:
    return Bytecode(code)


def _calls_a_resetting_method(instruction: dis.Instruction) -> bool:
    is_a_method = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
    return is_a_method and bool(_RESETTING_METHOD.fullmatch(instruction.argval))


def _stack_effect(instruction: dis.Instruction, jump: bool) -> int:
    if instruction.opname == "RETURN_GENERATOR":
        return 1  # The generator goes on with the value that is first sent to it.
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _reads_and_writes(instruction: dis.Instruction) -> tuple[set[str], set[str]]:
    if instruction.opname.startswith(_READS + _DELETES):
        return {instruction.argval}, set()
    if instruction.opname.startswith(_WRITES):
        return set(), {instruction.argval}
    return set(), set()
