import dataclasses
import inspect
import os

import pytest

import budwood as bw
from budwood.api import request, tuner
from budwood.api.options import Options

BAD_CONSTRAINTS = ["size", "size = 3", "3 >= size", "1 < size < 3", "size <= nan", "size =< 3"]


async def coroutine(config):
    pass


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (lambda: 0, None, r"<lambda>\(\) cannot be called as <lambda>\(config\)"),
        (lambda config, data: 0, None, "missing a required argument: 'data'"),
        (lambda config: 0, {"data": 1}, "unexpected keyword argument 'data'"),
        (0.5, None, "without calling it"),
        (dict, None, "is a class"),
        (coroutine, None, "is async"),
        (lambda config, data: 0, [1], "args must be a dict"),
    ],
)
def test_a_wrong_signature_is_explained_at_once(tune, fn, args, message):
    with pytest.raises(TypeError, match=message):
        tune(fn, args=args, path="run")
    assert not os.path.exists("run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minimize": None}, "needs an objective"),
        ({"minimize": True}, "name of a metric"),
        ({"minimize": ["a", "b"], "maximize": "a"}, "'a' is given as an objective twice"),
        ({"minimize": ["a", "b"], "scheduler": "median"}, "Median judges trials by one number"),
        ({"minimize": ["a", "b"], "scheduler": "pbt"}, "PBT judges trials by one number"),
        ({"constraints": {"size": 3}}, "a constraint is text"),
        *(({"constraints": text}, "a constraint is a metric") for text in BAD_CONSTRAINTS),
        ({"minimize": "step"}, "Budwood's own field"),
        ({"score": "median"}, '"last" or "mean"'),
        ({"find_state": "no"}, "find_state must be True or False"),
        ({"trials": 0}, "trials must be at least 1"),
        ({"trials": 2.5}, "whole number"),
        ({"seconds": -1}, "seconds must be above 0"),
        ({"searcher": "TPE"}, "Did you mean 'tpe'"),
        ({"searcher": "grid", "space": {"x": bw.normal(0, 1)}, "trials": 1}, "cannot list"),
        ({"scheduler": bw.ASHA}, r"pass an instance, ASHA\(...\)"),
        ({"backend": "locale"}, "Did you mean 'local'"),
        ({"memory": "lots"}, "like .500MB"),
        ({"cpus": 0}, "cpus must be at least"),
        ({"callbacks": [print]}, "is not a callback"),
        ({"wrap": lambda: None}, "wrap must take the configuration"),
        ({"seed": "1"}, "seed must be a whole number"),
        ({"quiet": "no"}, "True or False"),
        ({"start_from": 3}, "checkpoint or its path"),
        ({"path": "s3://bucket/run"}, "on this machine"),
        ({"space": [1, 2]}, "must be a dict"),
        ({"first": [{"x": 1}, {"x": 2}], "trials": 1}, "first has 2 configurations"),
    ],
)
def test_a_bad_argument_is_explained_before_any_work(tune, tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tune(lambda config: 0, **options)
    assert not list(tmp_path.iterdir())


def test_train_refuses_a_space_and_a_scheduler_with_no_objective(train):
    with pytest.raises(TypeError, match="lr is a distribution"):
        train(lambda config: 0, {"lr": bw.uniform(0, 1)})
    with pytest.raises(ValueError, match="scheduler needs an objective"):
        train(lambda config: 0, scheduler=bw.Plateau())


def test_train_has_the_defaults_of_tune():
    tune, train = (inspect.signature(fn).parameters for fn in (bw.tune, bw.train))
    differing = {name for name in train if name not in tune or tune[name] != train[name]}
    assert differing == {"config", "schedule", "scheduler"}


def keyword_defaults(fn):
    parameters = inspect.signature(fn).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


def test_the_options_have_the_names_and_defaults_of_tune():
    assert dataclasses.asdict(Options()) == keyword_defaults(bw.tune)


@pytest.mark.parametrize("entry", [bw.tune, bw.train, bw.Tuner])
def test_every_argument_reaches_the_options(monkeypatch, entry):
    class Intercepted(Exception):
        pass

    def intercept(call):
        raise Intercepted(call.options)

    for module in (request, tuner):
        monkeypatch.setattr(module, "make_request", intercept)
    arguments = {name: object() for name in keyword_defaults(entry) if name != "schedule"}
    with pytest.raises(Intercepted) as caught:
        entry(None, **arguments)
    (options,) = caught.value.args
    assert {name: getattr(options, name) for name in arguments} == arguments


def test_importing_does_no_work_and_tuning_needs_nothing_heavy(scripts):
    output = scripts.run("""
        print([name for name in sys.modules if name.startswith("budwood")])
        bw.tune(lambda c: c["x"], {"x": bw.uniform(0, 1)}, minimize="y", trials=3, quiet=True)
        print({"numpy", "torch", "rich", "psutil"} & set(sys.modules))
    """)
    assert output == "['budwood']\nset()\n"


def test_every_public_name_is_there_and_documented():
    assert sorted(bw.__all__) == sorted(
        name for names in bw._NAMES_BY_MODULE.values() for name in names
    )
    assert [name for name in bw.__all__ if not getattr(bw, name).__doc__] == []


@pytest.mark.parametrize("name", ["rate", "raet"])
def test_a_name_in_first_that_the_function_never_asks_for_is_pointed_out(tune, capsys, name):
    def fn(config):
        return bw.suggest("rate", bw.uniform(0, 1)) + bw.suggest("decay", bw.uniform(0, 1))

    tune(fn, trials=1, first=[{name: 0.5}], backend="inline")
    warning = capsys.readouterr().err
    assert ("first gives 'raet'" in warning and "mean 'rate'?" in warning) == (name == "raet")
    assert bool(warning) == (name == "raet")
