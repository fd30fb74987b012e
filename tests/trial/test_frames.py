"""What Budwood reads from frames and bytecode, which differ in each version of Python."""

import sys
from contextlib import suppress

import numpy as np
from rich.progress import track

import budwood as bw
from budwood.api.function import returns_a_value
from budwood.trial import enumeration, later_pythons
from budwood.trial.bytecode import Bytecode, bytecode_of
from budwood.trial.frames import Frame, frame_of_the_for, is_a_plain_loop, is_breaking


def test_a_loop_may_be_kept_and_broken_off():
    loader, seen = bw.batches(np.arange(6), batch_size=2), []
    for _ in bw.steps(2):
        for batch in loader:
            seen.append((batch.index, batch.epoch))
            if batch.index == 0:
                break
    assert len(loader) == 3 and seen == [(0, 0), (1, 1), (2, 1), (3, 1)]


def test_only_a_loop_that_keeps_no_count_can_be_entered_midway():
    class Probe:
        def __iter__(self):
            return iter([is_a_plain_loop(sys._getframe(1))])

    def bar():
        return track(Probe(), total=1, auto_refresh=False, disable=True)

    def plain(make):
        for found in make():
            seen = found
        return seen

    def counted(make):
        for _, found in enumerate(make()):
            seen = found
        return seen

    assert plain(Probe) and plain(bar)
    assert not (counted(Probe) or counted(bar) or plain(lambda: (each for each in Probe())))
    assert [found for found in Probe()] == [found for found in bar()] == [False]  # noqa: C416


def test_the_for_over_a_generator_is_found_after_python_has_specialized_it():
    def numbers():
        for _ in range(100):
            yield frame_of_the_for(sys._getframe())

    for frame in numbers():
        assert frame is sys._getframe()


def test_a_break_is_told_from_an_error():
    verdicts = []

    def numbers():
        try:
            yield
        finally:
            verdicts.append(is_breaking(sys._getframe(1)))

    def by_return():
        for _ in numbers():
            return 1
        return 0

    for _ in numbers():
        break
    by_return()
    with suppress(KeyError):
        for _ in numbers():
            raise KeyError
    assert verdicts == [True, True, False]


def test_the_count_of_an_enumerate_can_be_set():
    module = {"__name__": "budwood.imitated", "enumeration": enumeration}
    source = "def letters():\n assert enumeration.set_count(7)\n yield 'a'\n yield 'b'"
    exec(source, module)
    assert list(enumerate(module["letters"]())) == [(7, "a"), (8, "b")]


def loop_with_comprehensions(rows, row, cell, state, value):
    for _ in range(3):
        try:
            sums = [sum(cell for cell in row) for row in rows]
            state.table = {cell: [lambda: cell] for cell in sums}  # noqa: B023
        except KeyError:
            print(value)


def test_the_variables_of_a_comprehension_are_not_those_of_its_function():
    bytecode = bytecode_of(loop_with_comprehensions.__code__)
    (head,) = bytecode.statement_loops()
    assert bytecode.live_variables(head) == {"rows", "state", "value"}


def test_an_exception_handler_lies_inside_its_loop():
    for _ in range(1):
        try:
            raise KeyError
        except KeyError:
            frame = Frame(sys._getframe(), "")
    assert frame.bytecode.loops_around(frame.first_position) == frame.bytecode.statement_loops()


def test_only_what_is_left_of_a_call_waits_for_it():
    def waiting():
        frame = Frame(sys._getframe(1), "")
        return [operand.name for operand in frame.bytecode.waiting_for(frame.position).operands]

    names = []
    names += waiting()
    assert names == ["names"]


def test_a_variable_that_is_reset_from_another_is_seen():
    def fn(state, table, value):
        state.rate = value
        table[0] = None
        for _ in range(3):
            pass

    bytecode = bytecode_of(fn.__code__)
    (head,) = bytecode.statement_loops()
    assert list(bytecode.resets_before(head)) == [("state", "rate"), ("table", 0)]


def test_a_constant_is_not_taken_for_a_returned_value():
    def constants(config):
        bw.report(loss=1)
        if config:
            return 0
        return None

    assert not returns_a_value(constants)
    assert returns_a_value(lambda config: bw.report(loss=1) or config)


def test_this_python_passes_the_checks_for_a_later_one(monkeypatch):
    assert later_pythons.passes_the_checks()
    monkeypatch.setattr(Bytecode, "is_starting_a_for", lambda bytecode, offset: False)
    assert not later_pythons.passes_the_checks()


def test_a_later_python_that_cannot_be_read_is_named(train, monkeypatch, capsys, request):
    def fn(config):
        for _ in bw.steps(4, state={}):
            bw.report(loss=0)

    monkeypatch.setattr(later_pythons, "NEWEST_KNOWN_PYTHON", (3, 0))
    monkeypatch.setattr(later_pythons, "_KNOWN_USES_OF_VARIABLES", frozenset())
    later_pythons.can_read_bytecode.cache_clear()
    request.addfinalizer(later_pythons.can_read_bytecode.cache_clear)
    options = {"path": "job", "backend": "inline"}
    train(fn, max_steps=2, **options)
    assert "cannot read the bytecode of Python 3." in " ".join(capsys.readouterr().err.split())
    assert "'its variables' could not be saved" in train(fn, max_steps=4, **options).inexact
