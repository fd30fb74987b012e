"""State that no variable holds: it is on the interpreter's stack, where nothing can save it."""

from __future__ import annotations

import builtins
import inspect
import types
from collections.abc import Iterator
from typing import Any

from budwood.trial.bytecode import Operand
from budwood.trial.found import facets
from budwood.trial.found.baseline import Baseline
from budwood.trial.found.changes import is_same
from budwood.trial.found.graph import MISSING
from budwood.trial.found.obstacles import WRAPS_THE_STEPS, Problem
from budwood.trial.frames import Frame

_COUNTERS = frozenset({"enumerate", "zip", "zip_longest", "islice", "accumulate"})
_STEADY_ITERABLES = (dict, list, tuple, type, types.FunctionType)


def wrappers_around_the_loop(baseline: Baseline) -> Iterator[Problem]:
    """Yield a problem for each wrapper that keeps a count beside `bw.steps`."""
    for frame in baseline.frames:
        if not frame.bytecode.is_loop_head(frame.first_position):
            continue
        for name, attributes in frame.bytecode.iterable_of(frame.first_position).operands:
            for wrapper in _COUNTERS.intersection([name, *attributes]):
                if wrapper != "enumerate" or frame.bytecode.uses_its_first_target(
                    frame.first_position
                ):
                    yield Problem(f"{wrapper}(...)", WRAPS_THE_STEPS)


def obstacle_in_mid_step(baseline: Baseline, frames: list[Frame]) -> str | None:
    """Returns why a replay of the step could not get back to this very moment, or None.

    A replay runs the top of the step with the state of the middle. So a value that waits on the
    stack, for a call or as the iterator of a `for`, comes out right only if it is a fixed one.
    """
    for frame in frames:
        bytecode = frame.bytecode
        position = frame.position
        is_in_baseline = frame in baseline.frames
        if is_in_baseline and position == frame.first_position:
            continue
        where = f"{frame.code.co_name} has"
        if not bytecode.is_loop_head(position):
            waiting = bytecode.waiting_for(position)
            values = [_fixed_value(baseline, frame, operand) for operand in waiting.operands]
            if waiting.has_call or any(value is MISSING for value in values):
                return f"{where} a statement that is half done while the batches run"
        for head in bytecode.loops_around(position):
            if is_in_baseline and head <= frame.first_position:
                continue
            if bytecode.is_in_a_comprehension(head):
                return f"{where} a comprehension around the batches"
            for operand in bytecode.iterable_of(head).operands:
                if not _is_steady(baseline, _fixed_value(baseline, frame, operand)):
                    return f"{where} a loop over {operand.name} around the batches"
    return None


def _is_steady(baseline: Baseline, value: Any) -> bool:
    if isinstance(value, _STEADY_ITERABLES):
        return True
    return value is not MISSING and baseline.graph.layouts.of(value) is None


def _fixed_value(baseline: Baseline, frame: Frame, operand: Operand) -> Any:
    """Returns the operand's value if the loop has not rebound any step to it, or else `MISSING`."""
    graph = baseline.graph
    value = _fixed_variable(baseline, frame, operand.name)
    for name in operand.attributes:
        if value is MISSING:
            break
        attribute = inspect.getattr_static(value, name, MISSING)
        node = graph.nodes.get(id(value))
        first = node.parts.get(facets.ATTRIBUTES) if node else None
        if isinstance(first, dict) and name in vars(value):
            value = attribute if is_same(first.get(name, MISSING), attribute) else MISSING
        elif isinstance(value, types.ModuleType):
            value = attribute
        else:
            return value  # The attribute is a method, and only its object can have changed.
    return value


def _fixed_variable(baseline: Baseline, frame: Frame, name: str) -> Any:
    graph = baseline.graph
    variables = frame.read()
    if name not in variables:
        value = frame.globals.get(name, getattr(builtins, name, None))
        namespace = graph.nodes.get(id(frame.globals))
        first = namespace.parts.get(facets.GLOBALS, {}) if namespace else {}
        is_rebound = isinstance(first, dict) and not is_same(first.get(name, value), value)
        return MISSING if is_rebound else value
    value = variables[name]
    if frame in baseline.frames:
        first = graph.roots["frame", frame.key].parts[facets.VARIABLES]
        return value if is_same(dict(facets.pairs(first)).get(name, MISSING), value) else MISSING
    return value if id(value) in graph.nodes else MISSING
