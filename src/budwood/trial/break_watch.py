"""Saving the state at the moment that a `for` over `bw.steps` is left early.

Python closes an iterator at a `break` only if nothing else holds that iterator. If a variable does,
as after `bar = track(bw.steps(...))`, the function is traced as by a debugger, until it comes to a
line outside the loop.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from budwood.trial.bytecode import Operand, bytecode_of
from budwood.trial.parts import AttemptParts
from budwood.trial.step_loop import Phase
from budwood.trial.strategy import Strategy

_SECOND_LOOP = (
    "a loop over bw.steps was left, and a later loop takes up its steps. A trial that is paused or "
    "killed goes on in the first of those loops, whichever it was in. Use one loop, and branch on "
    "its step"
)
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NEVER_FALLS_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "RAISE_", "RERAISE")


class BreakWatch:
    """Saves the open step when its `for` is left, and takes that back if the steps go on.

    The loop itself stays open, since the function may still take its next step by other means.
    """

    def __init__(self, parts: AttemptParts, strategy: Strategy) -> None:
        self._parts = parts
        self._strategy = strategy
        self._is_in_a_for = False
        self._tracer: _Tracer | None = None
        self.is_left = False

    def begin(self, caller: FrameType) -> None:
        """An iterator gives its first step. `caller` is the frame that has asked for the step."""
        self.close()
        frame = _frame_of_the_for(caller)
        self._is_in_a_for = frame is not None
        # A debugger keeps its own trace function. The state is then saved as the function returns.
        if frame is not None and _is_iterator_held(frame) and sys.gettrace() is None:
            self._tracer = _Tracer(frame, self.leave)

    def leave(self) -> None:
        self.close()
        parts = self._parts
        if self.is_left or not self._is_in_a_for:
            return
        if parts.loop.phase is not Phase.IN_LOOP or parts.is_in_forked_child:
            return
        self.is_left = True
        parts.replay.stop_recording()  # Batches after the loop must not be saved as its own.
        if self._strategy.rank == 0:
            parts.policy.save_provisionally()

    def come_back(self) -> None:
        self.is_left = False
        self._is_in_a_for = False
        self._parts.policy.take_back_provisional_save()
        self._parts.driver.warn(_SECOND_LOOP)

    def close(self) -> None:
        if self._tracer is not None:
            self._tracer.stop()
            self._tracer = None


def _frame_of_the_for(caller: FrameType) -> FrameType | None:
    """Returns the frame whose `for` asks `caller` for an item, through any generators between."""
    found = None
    frame: FrameType | None = caller
    while frame is not None:
        if _opname(frame) == "FOR_ITER":
            found = frame
        is_a_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        frame = frame.f_back if is_a_generator else None
    return found


def _opname(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _is_iterator_held(frame: FrameType) -> bool:
    """Whether the `for` that the frame is at takes its items from an iterator in a variable."""
    bytecode = bytecode_of(frame.f_code)
    for operand in bytecode.iterable_of(bytecode.position_of(frame.f_lasti)).operands:
        value = _value_of(operand, frame)
        value = inspect.getattr_static(value, "iterable", value)  # This looks inside tqdm.
        # Such an iterator gives itself to the `for`. `Steps` gives a new one.
        if isinstance(value, Iterator) and not inspect.isgeneratorfunction(type(value).__iter__):
            return True
    return False


def _value_of(operand: Operand, frame: FrameType) -> Any:
    value = frame.f_locals.get(operand.name, frame.f_globals.get(operand.name))
    for name in operand.attributes:
        value = inspect.getattr_static(value, name, None)
    return value


class _Tracer:
    """Calls `on_leaving` before a frame runs any line beyond the `for` that it is at now."""

    def __init__(self, frame: FrameType, on_leaving: Callable[[], None]) -> None:
        self._frame = frame
        self._on_leaving = on_leaving
        self._inside = _offsets_inside_loop(frame.f_code, frame.f_lasti)
        frame.f_trace = self._on_event
        sys.settrace(_trace_no_other_frame)

    def stop(self) -> None:
        if self._frame.f_trace == self._on_event:
            self._frame.f_trace = None
        if sys.gettrace() is _trace_no_other_frame:
            sys.settrace(None)

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        if event == "line":
            has_left = frame.f_lasti not in self._inside
        else:
            # A generator also gives this event when it only pauses at a `yield`.
            has_left = event == "return" and _opname(frame) not in ("YIELD_VALUE", "RESUME")
        if has_left:
            self._on_leaving()


def _trace_no_other_frame(*_: object) -> None:
    """Python calls a frame's own trace function only while there is a global one."""


def _offsets_inside_loop(code: CodeType, loop_head: int) -> set[int]:
    """Returns the instructions that run while the loop's iterator is on the interpreter's stack.

    The order of the instructions does not tell, as the compiler moves and copies blocks of them.
    """
    instructions = list(dis.get_instructions(code))
    by_offset = {instruction.offset: instruction for instruction in instructions}
    following = dict(zip(by_offset, list(by_offset)[1:], strict=False))
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def successors(offset: int, depth: int) -> Iterator[tuple[int, int]]:
        """Yield each instruction that may run next, and the depth of the stack ahead of it."""
        instruction = by_offset[offset]
        opcode = instruction.opcode
        if instruction.opname == "RETURN_GENERATOR":
            yield following[offset], depth + 1
        elif not instruction.opname.startswith(_NEVER_FALLS_THROUGH):
            yield following[offset], depth + dis.stack_effect(opcode, instruction.arg, jump=False)
        if opcode in _JUMPS:
            yield instruction.argval, depth + dis.stack_effect(opcode, instruction.arg, jump=True)

    def reach(start: int, depth: int, least: int) -> dict[int, int]:
        """Returns the depth at each instruction that is reached with `least` values kept."""
        depths: dict[int, int] = {}
        pending = [(start, depth)]
        while pending:
            offset, depth = pending.pop()
            if offset in depths or depth < least:
                continue
            depths[offset] = depth
            pending += successors(offset, depth)
            pending += [
                (handler.target, handler.depth + 1 + handler.lasti)
                for handler in handlers
                if handler.start <= offset < handler.end and handler.depth >= least
            ]
        return depths

    loop_head = max(offset for offset in by_offset if offset <= loop_head)
    depth_in_loop = reach(0, 0, least=0)[loop_head]
    return set(reach(loop_head, depth_in_loop, least=depth_in_loop))
