import os
import random
from functools import partial

import pytest

import budwood as bw
from tests.helpers import PauseEveryStep, notes


def test_a_script_loads_once_in_each_worker_and_draws_the_same(scripts):
    source = """
        import random

        @bw.once
        def load(size):
            import numpy
            with open("loads", "a") as file:
                print(os.getpid(), size, file=file)
            return random.random() + numpy.random.random()

        def train(config):
            data = load(config["size"])
            import numpy
            return {"loss": random.random() + numpy.random.random(), "data": data}

        space = {"size": bw.grid([1, 2]), "x": bw.grid(range(5))}
        for reuse in (False, True):
            Path("loads").write_text("")
            bw.tune(train, space, minimize="loss", path=f"run-{reuse}", reuse_workers=reuse, seed=0)
    """
    scripts.run(source)
    assert 2 <= len(notes("loads")) == len(set(notes("loads"))) < 10
    fresh, reused = bw.load("run-False").trials, bw.load("run-True").trials
    assert [trial.score for trial in fresh] == [trial.score for trial in reused]
    assert len({trial.history[0]["data"] for trial in fresh + reused}) == 1


def test_a_loader_inside_the_function_is_known_by_what_it_captures(tune):
    def fn(config):
        size = config["size"]
        data = bw.once(lambda: (size, os.urandom(4).hex()))()
        for _ in bw.steps(2, state={}):
            bw.report(loss=data[0], mark=data[1])

    space = {"size": bw.grid([1, 2]), "x": bw.grid([1, 2])}
    run = tune(fn, space, parallel=1, scheduler=PauseEveryStep())
    assert [trial.score for trial in run.trials] == [1, 1, 2, 2]
    assert len({entry["mark"] for trial in run.trials for entry in trial.history}) == 2


def test_what_cannot_be_told_apart_is_refused():
    config = {"size": 1}
    with pytest.raises(TypeError, match="unhashable type: 'dict'"):
        bw.once(lambda: config["size"])()


def test_a_failure_is_not_kept_and_leaves_the_streams_alone():
    state = random.getstate()
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            bw.once(lambda: random.random() / 0)()
    assert random.getstate() == state


def test_a_function_that_is_defined_again_runs_again():
    cell = "import budwood as bw\nNAME = {!r}\n@bw.once\ndef load(): return NAME\n"
    names = {}
    for name in "ab":
        exec(cell.format(name), names)
        assert names["load"]() == name


def test_partial_and_recursive_functions_are_known_again():
    @bw.once
    def count(n):
        return [*count(n - 1), n] if n else []

    assert count(3) is count(3)
    assert bw.once(partial(os.urandom, 8))() == bw.once(partial(os.urandom, 8))()
