"""Telling from the caller's frame how the function takes its batches."""

from __future__ import annotations

from dis import opmap, opname
from types import FrameType

_OURS = ("budwood.trial", "budwood.strategies.parameter_server")
_GENERATOR = 0x20
_FOR = [opmap["GET_ITER"], opmap["FOR_ITER"]]
_COUNTERS = frozenset({"enumerate", "islice", "zip", "iter", "takewhile"})


def is_a_plain_loop(caller: FrameType) -> bool:
    """Whether a `for` statement takes the batches, with nothing in between that keeps count.

    Only such a loop can begin at a later batch. `enumerate`, `islice` and generators cannot.
    """
    code = caller.f_code.co_code[caller.f_lasti :: 2][:4]
    is_a_for = [op for op in code if op != opmap["EXTENDED_ARG"]][:2] == _FOR
    if not (is_a_for or (is_a_bar(caller) and code[0] == opmap.get("GET_YIELD_FROM_ITER"))):
        return False
    if not caller.f_code.co_flags & _GENERATOR or (outer := caller.f_back) is None:
        return True
    if is_a_bar(caller):
        while outer.f_back and is_a_bar(outer):
            outer = outer.f_back
        # What is between a progress bar and its loop cannot be seen, so any mention rules it out.
        is_a_loop = outer.f_code.co_code[outer.f_lasti] == _FOR[1]
        is_a_loop &= not outer.f_code.co_flags & _GENERATOR or _is_the_trial(outer)
        return is_a_loop and _COUNTERS.isdisjoint(outer.f_code.co_names)
    return _is_the_trial(caller)


def is_a_bar(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("tqdm.", "rich."))


def _is_the_trial(generator: FrameType) -> bool:
    outer = generator.f_back
    return outer is not None and outer.f_globals.get("__name__") == "budwood.trial.runner"


def is_breaking(frame: FrameType) -> bool:
    """From a generator that is being closed: whether `break` or `return` does it, and no error."""
    while frame.f_back and (frame.f_globals.get("__package__") in _OURS or is_a_bar(frame)):
        frame = frame.f_back
    return opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
