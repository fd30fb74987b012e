"""Finding out whether Budwood can read the bytecode of a Python that is newer than it knows."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from functools import cache

from budwood.trial import frames
from budwood.trial.bytecode import bytecode_of

NEWEST_KNOWN_PYTHON = (3, 15)
UNREADABLE_BYTECODE = (
    "this Budwood cannot read the bytecode of Python {}.{}. It may not find all the state of a "
    "loop, and saves only at the ends of steps. Upgrade Budwood, or use Python {}.{}"
).format(*sys.version_info[:2], *NEWEST_KNOWN_PYTHON)
_KNOWN_USES_OF_VARIABLES = frozenset(
    {"LOAD_FAST", "LOAD_FAST_AND_CLEAR", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "DELETE_FAST"}
    | {"LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW", "STORE_FAST_MAYBE_NULL"}
    | {"STORE_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST", "MAKE_CELL", "LOAD_CLOSURE"}
    | {"LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
)


@cache
def can_read_bytecode() -> bool:
    """The tests answer this for the known Pythons. A later Python is tried on a few loops."""
    return sys.version_info[:2] <= NEWEST_KNOWN_PYTHON or passes_the_checks()


def passes_the_checks() -> bool:
    try:
        opcodes = {*dis.haslocal, *dis.hasfree}
        uses = {name for name, opcode in dis.opmap.items() if opcode in opcodes}
        return uses <= _KNOWN_USES_OF_VARIABLES and _tells_loops_apart() and _reads_a_loop()
    except Exception:  # Unknown bytecode may break the analysis in any way.
        return False


class _Probe:
    """Gives one item: whether the loop over this object counts as plain."""

    def __iter__(self) -> Iterator[bool]:
        return iter([frames.is_a_plain_loop(sys._getframe(1))])


def _tells_loops_apart() -> bool:
    verdicts = [is_plain for is_plain in _Probe()]  # noqa: C416
    for _, is_plain in enumerate(_Probe()):
        verdicts.append(is_plain)
    for is_plain in _Probe():
        verdicts.append(is_plain)
    return verdicts == [False, False, True]


def _sample(rates: list[int], total: int, last: int) -> int:
    for step, rate in zip(range(3), [each for each in rates if each], strict=True):
        last = step * rate
        total += last
    return total


def _reads_a_loop() -> bool:
    bytecode = bytecode_of(_sample.__code__)
    (head,) = bytecode.statement_loops()
    operands = [operand.name for operand in bytecode.iterable_of(head).operands]
    return operands == ["zip", "range", "rates"] and bytecode.live_variables(head) == {"total"}
