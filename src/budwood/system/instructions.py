"""The instructions of compiled code, in one vocabulary for every version of Python.

Later versions of Python have added many variants of a few instructions. Whatever reads bytecode
gets it from here, and so needs to know only the plain forms.
"""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
"""The opcodes of the instructions whose `argval` is the offset of a target."""
_CACHE = dis.opmap["CACHE"]
_CONSTANT_LOADS = ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_BITS_OF_A_JOINED_INDEX = 4


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Returns the instructions of the code, without those of the code that is nested in it.

    The two halves of an instruction that Python has joined come apart, and share one offset.
    """
    return [plain for each in dis.get_instructions(code) for plain in _plain_forms(each)]


def _plain_forms(instruction: dis.Instruction) -> Iterator[dis.Instruction]:
    opname = instruction.opname
    argument = instruction.arg or 0
    halves = re.findall("(?:LOAD|STORE)_FAST", opname) if "_FAST" in opname else []
    if len(halves) == 2:  # From Python 3.13 on, two of these are joined if they share a line.
        indexes = divmod(argument, 1 << _BITS_OF_A_JOINED_INDEX)
        for half, index, name in zip(halves, indexes, instruction.argval, strict=True):
            yield instruction._replace(opname=half, opcode=dis.opmap[half], arg=index, argval=name)
    elif opname in ("LOAD_FAST_BORROW", "LOAD_FAST_CHECK"):
        yield instruction._replace(opname="LOAD_FAST")
    elif opname in _CONSTANT_LOADS:
        yield instruction._replace(opname="LOAD_CONST")
    elif opname == "LOAD_ATTR" and sys.version_info >= (3, 12) and argument & 1:
        yield instruction._replace(opname="LOAD_METHOD")
    elif opname == "GET_ITER" and argument:  # Python 3.15 marks a `yield from` in this way.
        yield instruction._replace(opname="GET_YIELD_FROM_ITER")
    else:
        yield instruction


def running_opname(frame: FrameType) -> str:
    """Returns the name of the instruction that the frame is running, or has run last."""
    content = frame.f_code.co_code
    offset = frame.f_lasti
    # In Python 3.12, a frame may point at the cache entries that follow its instruction.
    while content[offset] == _CACHE:
        offset -= 2
    return dis.opname[content[offset]]


def has_the_layout_of_this_python(content: bytes) -> bool:
    """Whether each instruction in a `co_code` is known here, and has its number of cache entries.

    Code that another version of Python has compiled nearly always fails this check.
    """
    cache_sizes = dis._inline_cache_entries  # type: ignore[attr-defined]
    opcodes = content[::2]
    index = 0
    while index < len(opcodes):
        opcode = opcodes[index]
        opname = dis.opname[opcode]
        if opcode == _CACHE or opname not in dis.opmap or opname.startswith("INSTRUMENTED_"):
            return False
        size = cache_sizes[opcode] if isinstance(cache_sizes, list) else cache_sizes.get(opname, 0)
        if opcodes[index + 1 : index + 1 + size] != bytes(size):
            return False
        index += 1 + size
    return dis.opmap["RESUME"] in opcodes
