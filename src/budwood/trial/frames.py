"""Telling from the caller's frame and bytecode how the function takes its batches."""

from __future__ import annotations

from dis import opmap, opname
from inspect import CO_GENERATOR
from types import FrameType

_START_OF_A_FOR = [opmap["GET_ITER"], opmap["FOR_ITER"]]
_COUNTING_WRAPPERS = frozenset({"enumerate", "islice", "zip", "iter", "takewhile"})
_FUNCTION_RUNNER = "budwood.trial.function_process"


def is_a_plain_loop(caller: FrameType) -> bool:
    """Whether a `for` statement takes the batches, with nothing in between that keeps count.

    Only such a loop can begin at a later batch. `enumerate`, `islice` and generators cannot.
    """
    if not _is_starting_a_loop(caller):
        return False
    if not _is_a_generator(caller) or caller.f_back is None:
        return True
    if _is_a_progress_bar(caller):
        return _is_a_plain_loop_over_a_bar(caller.f_back)
    return _is_the_trials_function(caller)


def is_breaking(frame: FrameType) -> bool:
    """In a generator that is being closed: whether `break` or `return` closes it, and no error."""
    while frame.f_back and (_module_of(frame).startswith("budwood.") or _is_a_progress_bar(frame)):
        frame = frame.f_back
    return opname[_current_opcode(frame)] in ("POP_TOP", "POP_ITER")


def _is_starting_a_loop(frame: FrameType) -> bool:
    # Each instruction has two bytes, of which the first is its opcode.
    upcoming = frame.f_code.co_code[frame.f_lasti :: 2][:4]
    opcodes = [opcode for opcode in upcoming if opcode != opmap["EXTENDED_ARG"]]
    if opcodes[:2] == _START_OF_A_FOR:
        return True
    return _is_a_progress_bar(frame) and upcoming[0] == opmap.get("GET_YIELD_FROM_ITER")


def _is_a_plain_loop_over_a_bar(frame: FrameType) -> bool:
    while frame.f_back and _is_a_progress_bar(frame):
        frame = frame.f_back
    if _current_opcode(frame) != opmap["FOR_ITER"]:
        return False
    if _is_a_generator(frame) and not _is_the_trials_function(frame):
        return False
    # A wrapper between the bar and the loop cannot be seen, so any mention of one rules it out.
    return _COUNTING_WRAPPERS.isdisjoint(frame.f_code.co_names)


def _current_opcode(frame: FrameType) -> int:
    return frame.f_code.co_code[frame.f_lasti]


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_a_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & CO_GENERATOR)


def _is_a_progress_bar(frame: FrameType) -> bool:
    return _module_of(frame).startswith(("tqdm.", "rich."))


def _is_the_trials_function(generator: FrameType) -> bool:
    return generator.f_back is not None and _module_of(generator.f_back) == _FUNCTION_RUNNER
