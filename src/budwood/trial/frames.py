"""All inspection of frames: how the function runs its loops, and what its variables hold."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator
from functools import cache
from inspect import CO_GENERATOR, CO_OPTIMIZED, getattr_static, isgeneratorfunction
from types import CellType, FrameType
from typing import Any

from budwood.system.instructions import running_opname
from budwood.trial.bytecode import Operand, bytecode_of

_COUNTING_WRAPPERS = frozenset({"enumerate", "islice", "zip", "iter", "takewhile"})
_PROGRESS_BARS = ("tqdm.", "rich.")
_NUMBERS = (int, float, bool, type(None))
_FUNCTION_RUNNER = "budwood.trial.function_process"
_HYDRAS_JOB_RUNNER = "hydra.core.utils"
"""Under the Hydra sweeper, this module calls the user's function, and holds none of its state."""


class Frame:
    """A running call of the user's code, whose variables can be read and written.

    Attributes:
        key: Tells the frame from the others on the stack, and is the same in every attempt.
        first_position: Where in its bytecode the frame was when this object was made.
    """

    def __init__(self, frame: FrameType, key: str) -> None:
        self._frame = frame
        self.key = key
        self.code = frame.f_code
        self.globals = frame.f_globals
        self.bytecode = bytecode_of(self.code)
        self.first_position = self.position
        self.skipped: tuple[str, ...] = ()
        """The variables that do not belong to this call, and that `read` leaves out."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frame) and other._frame is self._frame

    def __hash__(self) -> int:
        return id(self._frame)

    @property
    def position(self) -> int:
        return self.bytecode.position_of(self._frame.f_lasti)

    @property
    def line_in_function(self) -> int:
        return self._frame.f_lineno - self.code.co_firstlineno

    @property
    def is_a_function(self) -> bool:
        """Otherwise the frame runs a module's own code, whose variables are globals."""
        return bool(self.code.co_flags & CO_OPTIMIZED)

    @property
    def is_in_torch(self) -> bool:
        return _module_of(self._frame).startswith("torch.")

    def read(self) -> dict[str, Any]:
        """Returns the bound variables, without the globals."""
        if not self.is_a_function:
            return {}
        variables = self._frame.f_locals
        return {
            name: value
            for name, value in variables.items()
            if name not in self.skipped and value is not variables
        }

    def read_numbers(self, live: Container[str]) -> dict[str, Any]:
        """Returns those of the `live` variables that hold a plain number. This is quick."""
        if not self.is_a_function:
            return {}
        variables = self._frame.f_locals
        numbers = {}
        for name, value in list(variables.items()):
            if name in live and type(value) in _NUMBERS and name not in self.skipped:
                numbers[name] = value
            elif name not in live and name in self.code.co_varnames and type(variables) is dict:
                del variables[name]  # Before Python 3.13 this is a copy, which keeps tensors alive.
        return numbers

    def read_all(self) -> dict[str, Any]:
        """Returns all that a name can stand for here: the globals, and even skipped variables."""
        return {**self.globals, **self._frame.f_locals}

    def write(self, name: str, value: Any) -> None:
        """Bind a variable, as a debugger would."""
        self._frame.f_locals[name] = value
        if sys.version_info < (3, 13):
            import ctypes

            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))

    def take_cell(self, name: str) -> CellType:
        """Returns the cell through which closures see a variable. The caller must fill it anew.

        Python gives no access to a frame's cells, so the cell is found by what it holds.
        """
        marker = object()
        self.write(name, marker)
        return next(each for each in gc.get_referrers(marker) if isinstance(each, CellType))


def frames_of_the_trial(thread: int | None = None) -> list[Frame]:
    """Returns the user's frames, from the trial's function down to the caller of Budwood.

    Give the trial's `thread` if this call may come from another, as in a backward pass on a GPU.
    """
    stack = []
    frame: FrameType | None = sys._getframe(1) if thread is None else sys._current_frames()[thread]
    while frame is not None and _module_of(frame) != _FUNCTION_RUNNER:
        is_hydras = _module_of(frame) == _HYDRAS_JOB_RUNNER
        if not (_is_budwoods(frame) or _is_a_progress_bar(frame) or is_hydras):
            stack.append(frame)
        frame = frame.f_back
    calls: Counter[str] = Counter()
    frames = []
    for frame in reversed(stack):
        name = frame.f_code.co_name
        calls[name] += 1
        frames.append(Frame(frame, name if calls[name] == 1 else f"{name}#{calls[name]}"))
    return frames


def variable_of_a_caller(module: str, name: str) -> Any:
    """Returns a variable of the innermost running function of the module, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module_of(frame) != module:
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get(name)


@cache
def can_write_variables() -> bool:
    """Whether this interpreter lets `Frame` write a variable, a cell and an unbound variable."""
    plain = 0
    in_cell = 0
    unbound = 0
    del unbound
    frame = Frame(sys._getframe(), "")
    try:
        for name in ("plain", "in_cell", "unbound"):
            frame.write(name, 1)
        return [plain, (lambda: in_cell)(), unbound] == [1, 1, 1]  # noqa: F821
    except Exception:
        return False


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


def is_an_enumerated_loop(caller: FrameType) -> bool:
    """Whether a `for` statement takes the batches through one `enumerate`, and any progress bars.

    `caller` is the frame that asks for the iterator.
    """
    frame = caller
    while frame.f_back and _is_a_progress_bar(frame):
        frame = frame.f_back
    if _is_a_generator(frame) and not _is_the_trials_function(frame):
        return False
    bytecode = bytecode_of(frame.f_code)
    head = bytecode.loop_of_the_statement(bytecode.position_of(frame.f_lasti))
    if head is None:
        return False
    operands = bytecode.iterable_of(head).operands
    words = [word for operand in operands for word in (operand.name, *operand.attributes)]
    if [word for word in words if word in _COUNTING_WRAPPERS] != ["enumerate"]:
        return False
    outermost = operands[0]
    if outermost.name != "enumerate":
        module = getattr(_value_of(outermost, frame), "__module__", None) or ""
        is_a_bar_around_it = module.startswith(_PROGRESS_BARS) and operands[1].name == "enumerate"
        if not is_a_bar_around_it:
            return False
    return not any(_is_a_held_iterator(_value_of(operand, frame)) for operand in operands)


def is_on_the_way_to_the_for(generator: FrameType | None) -> bool:
    """Whether this is the frame of one of Budwood's running generators, or of a bar over one."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (_is_budwoods(frame) or _is_a_progress_bar(frame)):
        if frame is generator:
            # A bar over `filter(..., loader)` may give another number of items than the loader.
            modules = (type(value).__module__ for value in frame.f_locals.values())
            return _is_budwoods(frame) or any(name.startswith("budwood.") for name in modules)
        frame = frame.f_back
    return False


def is_breaking(frame: FrameType) -> bool:
    """In a generator that is being closed: whether `break` or `return` closes it, and no error."""
    while frame.f_back and (_is_budwoods(frame) or _is_a_progress_bar(frame)):
        frame = frame.f_back
    return running_opname(frame) in ("POP_TOP", "POP_ITER")


def frame_of_the_for(caller: FrameType) -> FrameType | None:
    """Returns the frame whose `for` asks `caller` for an item, through any generators between."""
    found = None
    frame: FrameType | None = caller
    while frame is not None:
        if running_opname(frame) == "FOR_ITER":
            found = frame
        frame = frame.f_back if _is_a_generator(frame) else None
    return found


def is_iterator_held(frame: FrameType) -> bool:
    """Whether the `for` that the frame is at takes its items from an iterator in a variable."""
    bytecode = bytecode_of(frame.f_code)
    operands = bytecode.iterable_of(bytecode.position_of(frame.f_lasti)).operands
    return any(_is_a_held_iterator(_value_of(operand, frame)) for operand in operands)


def _is_a_held_iterator(value: Any) -> bool:
    value = getattr_static(value, "iterable", value)  # This looks inside tqdm.
    # Such an iterator gives itself to the `for`. `Steps` gives a new one.
    return isinstance(value, Iterator) and not isgeneratorfunction(type(value).__iter__)


def _value_of(operand: Operand, frame: FrameType) -> Any:
    value = frame.f_locals.get(operand.name, frame.f_globals.get(operand.name))
    for name in operand.attributes:
        value = getattr_static(value, name, None)
    return value


class LoopTracer:
    """Calls `on_leaving` before a frame runs any line beyond the `for` that it is at now."""

    def __init__(self, frame: FrameType, on_leaving: Callable[[], None]) -> None:
        self._frame = frame
        self._on_leaving = on_leaving
        bytecode = bytecode_of(frame.f_code)
        self._inside = bytecode.offsets_inside_loop(bytecode.position_of(frame.f_lasti))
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
            is_paused = running_opname(frame) in ("YIELD_VALUE", "RESUME")
            has_left = event == "return" and not is_paused
        if has_left:
            self._on_leaving()


def watch_for_another_report(caller: FrameType, on_certain: Callable[[], None]) -> None:
    """Call `on_certain` before the first line from which `caller` is bound to report again.

    `caller` is in a call of `bw.report`. Only a way back to that same call counts, as in a loop.
    """
    # A caller that does not name `report` may use the same line to call other functions.
    names_the_call = "report" in caller.f_code.co_names
    # A debugger keeps its own trace function.
    if not names_the_call or _is_budwoods(caller) or sys.gettrace() is not None:
        return
    bytecode = bytecode_of(caller.f_code)
    call = bytecode.position_of(caller.f_lasti)
    may_report = bytecode.positions_that_may_reach(call)
    may_not_report = bytecode.positions_that_may_avoid(call)

    def on_event(frame: FrameType, event: str, _: object) -> None:
        position = bytecode.position_of(frame.f_lasti)
        is_over = event == "return" or position not in may_report
        is_certain = event == "line" and position not in may_not_report
        if is_over or is_certain:
            frame.f_trace = None
            sys.settrace(None)
        if is_certain and not is_over:
            on_certain()

    caller.f_trace = on_event
    sys.settrace(_trace_no_other_frame)


def _trace_no_other_frame(*_: object) -> None:
    """Python calls a frame's own trace function only while there is a global one."""


def _is_starting_a_loop(frame: FrameType) -> bool:
    bytecode = bytecode_of(frame.f_code)
    if bytecode.is_starting_a_for(frame.f_lasti):
        return True
    return _is_a_progress_bar(frame) and bytecode.opname_at(frame.f_lasti) == "GET_YIELD_FROM_ITER"


def _is_a_plain_loop_over_a_bar(frame: FrameType) -> bool:
    while frame.f_back and _is_a_progress_bar(frame):
        frame = frame.f_back
    if running_opname(frame) != "FOR_ITER":
        return False
    bytecode = bytecode_of(frame.f_code)
    if bytecode.is_in_a_comprehension(bytecode.position_of(frame.f_lasti)):
        return False
    if _is_a_generator(frame) and not _is_the_trials_function(frame):
        return False
    # A wrapper between the bar and the loop cannot be seen, so any mention of one rules it out.
    return _COUNTING_WRAPPERS.isdisjoint(frame.f_code.co_names)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_budwoods(frame: FrameType) -> bool:
    return _module_of(frame).startswith("budwood.")


def _is_a_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & CO_GENERATOR)


def _is_a_progress_bar(frame: FrameType) -> bool:
    return _module_of(frame).startswith(_PROGRESS_BARS)


def _is_the_trials_function(generator: FrameType) -> bool:
    return generator.f_back is not None and _module_of(generator.f_back) == _FUNCTION_RUNNER
