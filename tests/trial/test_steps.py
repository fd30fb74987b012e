"""The loop over `bw.steps`: its range, its phases, and the ways to leave it early."""

import contextlib
import sys

import numpy as np
import pytest
from rich.progress import track
from tqdm import tqdm

import budwood as bw
from tests.helpers import PauseEveryStep, checkpoints_kept, checkpoints_on_disk, column


@pytest.mark.parametrize("epochs", [range(1, 4), range(0, 30, 10), range(3, 0, -1)])
def test_a_range_gives_its_values_through_pauses(tune, epochs):
    def fn(config):
        for epoch in bw.steps(epochs, state={}):
            bw.report(loss=0, epoch=epoch)

    trial = tune(fn, trials=1, scheduler=PauseEveryStep()).best
    assert column(trial, "epoch") == list(epochs) == list(bw.steps(epochs))
    assert column(trial, "step") == [1, 2, 3]
    assert len(bw.steps(epochs)) == 3


@pytest.mark.parametrize("n", [[1, 2], np.arange(3), enumerate("ab")])
def test_other_iterables_are_refused_with_the_cure(n):
    with pytest.raises(TypeError, match=r"a whole number or a range, not .* bw.steps\(len\(items"):
        bw.steps(n)


@pytest.mark.parametrize(("n", "error"), [(2.0, TypeError), ("2", TypeError), (-1, ValueError)])
def test_other_numbers_are_refused(n, error):
    with pytest.raises(error, match=r"bw\.steps: n"):
        bw.steps(n)


def in_a_generator(steps):
    for step in steps:
        yield step * 1


HOLDERS = {
    "the steps": lambda steps: steps,
    "tqdm": tqdm,
    "rich": lambda steps: track(steps, auto_refresh=False),
    "iter": iter,
    "enumerate": enumerate,
    "tqdm over enumerate": lambda steps: tqdm(enumerate(steps)),
    "a generator": in_a_generator,
}


def by_break(loop, state):
    for _ in loop:
        state["w"] += 1
        try:
            with contextlib.nullcontext():
                raise KeyError
        except KeyError:
            bw.report(loss=-state["w"])
        if state["w"] == 3:
            state["w"] = "at the exit"
            break
    state["w"] = "after the loop"


def by_return(loop, state):
    for _ in loop:
        state["w"] += 1
        bw.report(loss=-state["w"])
        if state["w"] == 3:
            state["w"] = "at the exit"
            return


def by_exception(loop, state):
    try:
        for _ in loop:
            state["w"] += 1
            bw.report(loss=-state["w"])
            if state["w"] == 3:
                state["w"] = "at the exit"
                raise StopAsyncIteration
    except StopAsyncIteration:
        state["w"] = "in the handler"


@pytest.mark.parametrize("leave", [by_break, by_return, by_exception])
def test_leaving_saves_the_state_of_that_moment_whoever_holds_the_iterator(tune, leave):
    def fn(config):
        state = {"w": 0}
        loop = HOLDERS[config["holder"]](bw.steps(9, state=state))
        leave(loop, state)
        state["w"] = "at the function's end"
        bw.report(is_traced=sys.gettrace() is not None)

    run = tune(fn, {"holder": bw.grid(list(HOLDERS))}, keep_checkpoints=len(HOLDERS))
    for trial in run.trials:
        assert trial.checkpoint.load() == {"state": {"w": "at the exit"}}, trial
        assert column(trial, "is_traced") == [None, None, False]


def test_a_function_that_yields_is_watched_and_leaves_no_tracing_behind(tune):
    def fn(config):
        assert sys.gettrace() is None
        state = {"w": 0}
        loop = iter(bw.steps(9, state=state))
        for step in loop:
            state["w"] += 1
            yield -step
            state["w"] += 1
            if step == 1:
                break
        state["w"] = "after the loop"

    trial = tune(fn, trials=1, scheduler=PauseEveryStep(), parallel=1).best
    assert trial.checkpoint.load() == {"state": {"w": 4}}


def test_only_an_iterator_in_a_variable_is_traced(train):
    def fn(config):
        bar = tqdm(bw.steps(1, state={}))
        for _ in in_a_generator(bar):
            bw.report(is_traced=sys.gettrace() is not None)

    assert column(train(fn), "is_traced") == [False]


@pytest.mark.parametrize("holder", ["the steps", "iter"])
def test_a_second_loop_takes_up_the_steps_with_a_warning(train, capsys, holder):
    def fn(config):
        state = {"seen": []}
        steps = HOLDERS[holder](bw.steps(5, state=state))
        for last in (1, 3):
            for step in steps:
                state["seen"].append(step)
                bw.report(loss=abs(step - 1))
                if step == last:
                    break
            state["seen"].append("between")

    job = train(fn, minimize="loss", path="job")
    assert job.checkpoint.load()["state"]["seen"] == [0, 1, "between"]
    assert job.latest_checkpoint.load()["state"]["seen"] == [0, 1, "between", 2, 3]
    assert set(checkpoints_on_disk("job")) == checkpoints_kept("job")
    assert "a later loop takes up its steps" in capsys.readouterr().err


def test_steps_can_be_counted_and_taken_one_by_one(train, capsys):
    def fn(config):
        state = {"seen": []}
        steps = bw.steps(4, state=state)
        state["seen"] += [len(steps), next(steps), next(iter(steps))]
        for step in steps:
            state["seen"].append(step)

    assert train(fn).checkpoint.load()["state"]["seen"] == [4, 0, 1, 2, 3]
    assert not capsys.readouterr().err


def test_a_group_saves_the_state_at_a_break(train):
    def fn(config):
        state = {"w": 0}
        by_break(bw.steps(9, state=state), state)

    assert train(fn, workers=2).checkpoint.load() == {"state": {"w": "at the exit"}}


def test_a_second_call_names_the_forms_that_work(train):
    def fn(config):
        for _ in range(2):
            list(bw.steps(1))

    with pytest.raises(bw.RunFailed, match=r"For phases, branch on the step.*divmod"):
        train(fn)
