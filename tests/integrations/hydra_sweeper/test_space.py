"""From Hydra's sweeps to distributions, and from a configuration back to overrides."""

import pytest

from budwood.integrations._hydra.space import read_space

GROUPS = {"db": ["mysql", "postgres", "50"], "model": ["a", "b"]}


def space_of(*arguments, params=None):
    return read_space(params or {}, list(arguments), lambda name: GROUPS.get(name, []))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("x=1,b,null,true,'2'", "choice([1, 'b', None, True, '2'])"),
        ("x=choice([1,'a b'],{k:'v'})", "choice([[1, 'a b'], {'k': 'v'}])"),
        ("x=sort(3,1,2)", "choice([1, 2, 3])"),
        ("x=shuffle(3,1,2)", "choice([3, 1, 2])"),
        ("x=str(choice(1,2))", "choice(['1', '2'])"),
        ("x=range(4)", "integer(0, 3)"),
        ("x=shuffle(range(0,10,4))", "integer(0, 8, step=4)"),
        ("x=range(5,0,-2)", "integer(1, 5, step=2)"),
        ("x=range(0,0.9,0.3)", "uniform(0.0, 0.6, step=0.3)"),
        ("x=range(1,2)", "integer(1, 1)"),
        ("x=tag(log,range(1,100))", "integer(1, 99, log=True)"),
        ("x=interval(0,1)", "uniform(0.0, 1.0)"),
        ("x=int(interval(1,5))", "integer(1, 5)"),
        ("x=tag(log,interval(1e-4,1))", "loguniform(0.0001, 1.0)"),
        ("x=int(tag(log,interval(1,64)))", "integer(1, 64, log=True)"),
        ("db=glob(*,exclude=my*)", "choice(['postgres', '50'])"),
    ],
)
def test_a_sweep_becomes_its_distribution(override, expected):
    (parameter,) = space_of(override).parameters
    assert repr(parameter.distribution) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("x=range(3,3)", "the range is empty"),
        ("x=range(0,3,0)", "the step must not be 0"),
        ("x=interval(2,1)", "low is above high"),
        ("x=tag(log,interval(0,1))", "a log scale needs low above 0"),
        ("x=tag(logs,interval(1,2))", "the only tag is 'log'"),
        ("x=tag(log,choice(1,2))", "not with a choice"),
        ("db=glob(ora*)", "matches none"),
        ("hydra.job.name=a,b", "the same for all trials"),
    ],
)
def test_a_bad_sweep_is_quoted_with_its_fault(override, message):
    with pytest.raises(ValueError, match=message) as raised:
        space_of(override)
    assert override in str(raised.value)


def test_a_range_says_that_it_leaves_out_its_stop_only_if_a_step_would_reach_it():
    assert "leaves out 4" in space_of("x=range(0,4,2)").notes[0]
    assert space_of("x=range(0,5,2)").notes == []


def test_the_command_line_has_the_last_word_and_overrides_keep_their_prefixes():
    params = {"a": "1,2", "b": 3, "+c": None, "net": {"depth": "1,2"}}
    space = space_of("++a=5", "~d", "+db@backup=glob(*)", "++e=1,2", "++e=x,'y,z'", params=params)
    configuration = {"net.depth": 2, "db@backup": "50", "e": "y,z"}
    assert [each.name for each in space.parameters] == list(configuration)
    expected = "b=3 +c=null net.depth=2 ++a=5 ~d +db@backup='50' ++e='y,z'"
    assert space.overrides_for(configuration) == expected.split()


def test_a_trial_from_before_a_change_of_the_space_keeps_its_values():
    assert space_of("old=1", "new=1,2").overrides_for({"old": 7}) == ["old=1", "old=7"]


def test_a_list_in_params_is_refused_as_ambiguous():
    with pytest.raises(ValueError, match=r"write choice\(a, b\)"):
        space_of(params={"x": [1, 2]})


def test_the_samples_have_every_combination_of_groups_and_both_ends_of_a_range():
    samples = list(space_of("db=glob(*)", "model=a,b", "x=interval(1,2)").sample_configurations())
    assert len({(each["db"], each["model"]) for each in samples}) == len(samples) == 6
    assert {each["x"] for each in samples} == {1, 2}


def test_a_sweep_of_nothing_is_pointed_out():
    (note,) = read_space({"x": 1}, ["y=2"], lambda group: []).notes
    assert note.startswith("Nothing is swept")
    assert read_space({"x": "1,2"}, [], lambda group: []).notes == []
