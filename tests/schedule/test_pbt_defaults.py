import random
from collections import Counter

import pytest

import budwood as bw
from budwood.schedule.evidence import Evidence
from tests.helpers import checkpoints_kept
from tests.schedule.test_pbt import assert_whole, climb, copies, start_of

SPACE = {"rate": bw.uniform(0, 1)}


@pytest.fixture
def evolve(tune):
    def call(pbt, fn=climb, space=SPACE, **options):
        defaults = {"backend": "inline", "searcher": "random", "seed": 0, "ordered": True}
        return tune(fn, space, scheduler=pbt, **defaults | options)

    return call


def steps_taken(run):
    return sum(len(trial.history) for trial in run.trials)


def test_by_default_8_members_run_ten_rounds(evolve, train):
    most_kept = []

    def fn(config):
        most_kept.append(len(checkpoints_kept("run")))
        climb(config, steps=20)

    pbt = bw.PBT(synchronous=True)
    assert (pbt.population, pbt.interval) == (8, 3)
    run = evolve(pbt, fn, path="run")
    assert_whole(run, size=8, steps=20)
    assert Counter(map(start_of, copies(run))) == dict.fromkeys(range(2, 20, 2), 2)
    assert steps_taken(run) == 8 * 20
    assert max(most_kept) <= 2 * 8 + 4
    job = train(climb, args={"steps": 20}, schedule=run.best.schedule, backend="inline")
    assert job.score == run.best.score


def test_a_budget_of_steps_is_shared_out_so_that_the_members_finish(evolve):
    run = evolve(bw.PBT(synchronous=True), args={"steps": 10}, total_steps=55)
    assert_whole(run, size=5, steps=10)
    assert steps_taken(run) == 50


def test_a_small_budget_leaves_out_none_of_the_first_configurations(evolve):
    first = [{"rate": index / 10} for index in range(7)]
    run = evolve(bw.PBT(), total_steps=32, first=first)
    assert [trial.config for trial in run.trials[:7]] == first


def test_the_default_searcher_gives_each_eighth_of_each_range_one_member(evolve):
    space = SPACE | {"decay": bw.loguniform(1, 256), "kind": bw.choice(list("abcd"))}
    configs = [trial.config for trial in evolve(bw.PBT(), space=space, searcher="auto").trials[:8]]
    assert sorted(int(8 * config["rate"]) for config in configs) == list(range(8))
    assert sorted(int(config["decay"]).bit_length() for config in configs) == list(range(1, 9))
    assert sorted(config["kind"] for config in configs) == list("aabbccdd")


def noisy(config, gain):
    for step in bw.steps(30, state={}):
        bw.report(loss=random.gauss(0, 1) - gain(bw.context().trial_id, step))


def test_nothing_is_copied_while_the_scores_are_only_noise(evolve):
    def gain(trial_id, step):
        return 10 if trial_id == 5 and step >= 18 else 0

    run = evolve(bw.PBT(synchronous=True), noisy, args={"gain": gain}, minimize="loss")
    assert (start_of(copies(run)[0]), run.trials[8].parent) == (21, run.trials[5].id)


class StandIn:
    """Takes the place of a view. Unlike a namespace, it can be a key."""

    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_members_are_compared_even_if_their_first_ancestor_has_no_score():
    ancestor = StandIn(id=0, parent=None, steps=[], first_step=0)
    run = StandIn(trials=[ancestor])

    def member(losses):
        trial = StandIn(id=len(run.trials), parent=ancestor, first_step=1, steps=[2, 3, 4])
        trial.losses = losses
        run.trials.append(trial)
        return trial

    strong, close, weak = member([0, 1, 0]), member([1, 0, 1]), member([9, 10, 9])
    evidence = Evidence(run, [strong, close, weak])
    assert evidence.clearly_better_donors([strong], weak, step=4) == [strong]
    assert evidence.clearly_better_donors([strong], close, step=4) == []


def test_a_run_says_if_no_member_stood_out(evolve):
    run = evolve(bw.PBT(), noisy, args={"gain": lambda trial_id, step: 0}, minimize="loss")
    assert not copies(run)
    assert "no member stood out from the noise" in run.reason


def test_a_member_that_is_clearly_behind_is_replaced_before_any_has_learnt(evolve):
    def gain(trial_id, step):
        return -20 if trial_id == 2 else 0

    run = evolve(bw.PBT(synchronous=True), noisy, args={"gain": gain}, minimize="loss")
    assert [(trial.replaces, start_of(trial)) for trial in copies(run)] == [(2, 3)]


@pytest.mark.parametrize(
    ("steps", "options", "interval"),
    [
        (4, {}, 1),
        (400, {}, 40),
        (400, {"max_steps": 70}, 7),
        (400, {"total_steps": 100}, 5),
        (400, {"seconds": 1000}, 10),
        (10**9, {}, 10),
    ],
)
def test_a_round_is_a_tenth_of_what_a_member_can_be_expected_to_run(
    evolve, steps, options, interval
):
    class EndAtFirstCopy(bw.Scheduler):
        def end_reason(self, run):
            return "a copy was made" if len(run.trials) > 2 else None

    schedulers = [bw.PBT(population=2), EndAtFirstCopy()]
    run = evolve(schedulers, args={"steps": steps}, **options)
    assert start_of(run.trials[2]) == interval


def test_a_run_goes_on_under_longer_rounds_with_no_copy_before_their_end(evolve):
    options = {"args": {"steps": 100}, "path": "run"}
    before = evolve(bw.PBT(population=2, interval=3), total_steps=12, **options)
    run = evolve(bw.PBT(population=2, synchronous=True), **options)
    assert_whole(run, size=2, steps=100)
    assert list(map(start_of, run.trials[len(before.trials) :])) == list(range(10, 100, 10))
