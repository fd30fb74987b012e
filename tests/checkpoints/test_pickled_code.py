"""Code in a checkpoint is never run by another version of Python, and the run loses nothing."""

import pickle
import sys
from types import FunctionType

import cloudpickle
import pytest

import budwood as bw
from budwood.checkpoints import code_pickler, pickled_code, pickling
from budwood.system.instructions import has_the_layout_of_this_python
from tests.helpers import column

COMPILED = {
    (3, 11): "97007401000000000000000000007c00a6010000ab0100000000000000005300",
    (3, 12): "9700740100000000000000007c00ab010000000000005300",
    (3, 13): "95005b010000000000000000550035010000000000002400",
    (3, 14): "80005c010000000000000000560034010000000000002300",
    (3, 15): "800000005b010000000000000000550032010000000000002100",
}
"""The bytecode of `lambda x: abs(x)`, as each version of Python has compiled it."""


def with_a_named_lambda(config):
    state = {"rule": lambda x: x + 1, "x": 0}
    for _ in bw.steps(4, state=state):
        state["x"] = state["rule"](state["x"])
        bw.report(x=state["x"])


def with_a_found_lambda(config):
    x = 0
    for step in bw.steps(4, state={}):
        if step == 0:
            rule = lambda x: x + 1  # noqa: E731
        x = rule(x)
        bw.report(x=x)


@pytest.mark.parametrize("fn", [with_a_named_lambda, with_a_found_lambda])
def test_another_python_ends_the_run_and_the_first_can_go_on(train, monkeypatch, backend, fn):
    def train_in_another_python(max_steps):
        with monkeypatch.context() as patch:
            for module in (code_pickler, pickled_code):
                patch.setattr(module, "THIS_PYTHON", "Python 3.99")
            return train(fn, path="job", max_steps=max_steps, backend="inline")

    history = train_in_another_python(max_steps=2).history
    with pytest.raises(bw.StorageError, match=r"cannot run the code .* Python 3\.99 has compiled"):
        train(fn, path="job", max_steps=4, backend=backend)
    assert bw.load("job").trials[0].history == history
    job = train_in_another_python(max_steps=4)
    assert (column(job, "x"), job.inexact) == ([1, 2, 3, 4], None)


def test_loading_names_the_python_that_can_read_the_checkpoint(train, monkeypatch):
    checkpoint = train(with_a_named_lambda, backend="inline").checkpoint
    monkeypatch.setattr(pickled_code, "THIS_PYTHON", "Python 3.99")
    with pytest.raises(bw.StorageError, match=r"<lambda> from .* Python 3\.\d+ has compiled"):
        checkpoint.load()


@pytest.mark.parametrize("python", COMPILED)
def test_the_unmarked_code_of_an_earlier_release_is_told_by_its_layout(python):
    class Foreign:
        def __reduce__(self):
            code = (lambda x: abs(x)).__code__
            kind, arguments = cloudpickle.Pickler.dispatch_table[type(code)](code)
            content = bytes.fromhex(COMPILED[python])
            return kind, tuple(content if each == code.co_code else each for each in arguments)

    pickled = cloudpickle.dumps(Foreign())
    if python == sys.version_info[:2]:
        assert FunctionType(pickling.loads(pickled), {})(-3) == 3
    else:
        with pytest.raises(bw.StorageError, match="another version of Python has compiled"):
            pickling.loads(pickled)


def test_a_name_that_only_another_python_has_is_refused_with_the_cure():
    with pytest.raises(bw.StorageError, match=r"lacks dataclasses\._GONE, .* Use that version"):
        pickling.loads(b"cdataclasses\n_GONE\n.")
    with pytest.raises(AttributeError):
        pickling.loads(b"c__main__\nNet\n.")


def test_all_code_of_this_python_has_its_layout():
    pending = [pickle.__spec__.loader.get_code("pickle")]
    for code in pending:
        assert has_the_layout_of_this_python(code.co_code), code
        pending += [each for each in code.co_consts if isinstance(each, type(code))]
    assert len(pending) > 100
