import json
import math
import os
import random
import signal
import time
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

import budwood as bw
from budwood.core.trials import stall_detector
from tests.helpers import (
    checkpoints_kept,
    checkpoints_on_disk,
    column,
    essence,
    first_time,
    note,
    notes,
    query,
    trials_at,
    wait_for,
)

SPACE = {"rate": bw.uniform(0, 1), "width": bw.choice([1, 2, 3], mutable=False)}
RATES = [{"rate": rate, "width": 1 + index % 3} for index, rate in enumerate([0.1, 0.3, 0.5, 0.7])]


def climb(config, steps=6, mishap=None):
    state = {"height": 0.0}
    for step in bw.steps(steps, state=state):
        state["height"] += config["rate"]
        bw.report(loss=(mishap and mishap(step)) or -state["height"])


def by_hand(config, steps=6):
    state = bw.last_checkpoint() or {"step": 0, "height": 0.0}
    while state["step"] < steps:
        state = {"step": state["step"] + 1, "height": state["height"] + config["rate"]}
        bw.report(loss=-state["height"], checkpoint=lambda state=state: state)


@pytest.fixture
def evolve(tune):
    def call(fn=climb, space=SPACE, pbt=(), **options):
        pbt = bw.PBT(**{"population": 4, "interval": 2, "synchronous": True} | dict(pbt))
        return tune(
            fn, space, scheduler=pbt, **{"first": RATES if space is SPACE else ()} | options
        )

    return call


def members(run):
    replaced = {trial.replaces for trial in run.trials}
    return [trial for trial in run.trials if trial.id not in replaced]


def copies(run):
    return [trial for trial in run.trials if trial.parent is not None]


def start_of(trial):
    return trial.schedule[-1][0]


def assert_whole(run, size=4, steps=6):
    ends = [(trial.status, trial.history[-1]["step"]) for trial in members(run)]
    assert ends == [("completed", steps)] * size


@pytest.mark.parametrize("fn", [climb, by_hand])
@pytest.mark.parametrize("synchronous", [True, False])
def test_a_copy_goes_on_from_its_donors_state_with_other_values(evolve, backend, fn, synchronous):
    run = evolve(fn, pbt={"synchronous": synchronous}, backend=backend, max_steps=6)
    assert_whole(run)
    assert copies(run)
    for child in copies(run):
        parent, step = run.trials[child.parent], start_of(child)
        [at_copy] = [entry["loss"] for entry in parent.history if entry["step"] == step]
        assert step in (2, 4) and child.history[0]["step"] == step + 1
        assert child.history[0]["loss"] == pytest.approx(at_copy - child.config["rate"])
        assert child.config["rate"] != parent.config["rate"]
        assert child.config["width"] == parent.config["width"]
        assert child.schedule == [*parent.schedule, (step, child.config)]
        assert run.trials[child.replaces].reason.startswith(f"replaced by trial {child.id}")
    assert [t.schedule for t in bw.load(run.path).trials] == [t.schedule for t in run.trials]


@pytest.mark.parametrize("parallel", [1, 2, 8])
def test_the_weakest_quarter_copies_the_strongest(evolve, parallel):
    first = [{"rate": (index + 1) / 10} for index in range(8)]
    run = evolve(pbt={"population": 8}, first=first, parallel=parallel)
    assert Counter(map(start_of, copies(run))) == {2: 2, 4: 2}
    early = [child for child in copies(run) if start_of(child) == 2]
    assert {child.replaces for child in early} == {0, 1}
    assert {child.parent for child in early} <= {6, 7}


def test_members_are_ranked_by_their_latest_score(evolve):
    def peak_then_fall(step):
        return [-100, 100][step] if bw.context().trial_id == 3 and step < 2 else None

    run = evolve(args={"mishap": peak_then_fall})
    assert (run.trials[4].replaces, run.trials[4].parent) == (3, 2)
    assert (run.best.id, run.best.checkpoint.step) == (3, 1)


def test_the_four_modes(evolve):
    def pairs(run):
        return [(child, run.trials[child.parent]) for child in copies(run)]

    exploited = pairs(evolve(pbt={"explore": False}))
    assert len(exploited) == 2
    assert all(c.config == parent.config and c.replaces != parent.id for c, parent in exploited)
    explored = pairs(evolve(pbt={"exploit": False}))
    assert len(explored) == 8
    assert all(c.config != parent.config and c.replaces == parent.id for c, parent in explored)
    neither = evolve(pbt={"exploit": False, "explore": False})
    assert [trial.config for trial in neither.trials] == RATES
    assert_whole(neither)


def test_weights_alone_leave_a_member_its_own_mutable_values(evolve):
    first = [*RATES[:3], {"rate": 0.7, "width": 3}]
    child = evolve(pbt={"copy_values": False, "explore": False}, first=first).trials[4]
    assert (child.parent, child.config) == (3, {"rate": 0.1, "width": 3})


def test_a_hook_mutates(evolve):
    run = evolve(pbt={"explore": lambda config, rng: config | {"rate": config["rate"] * 2}})
    assert run.trials[4].config == {"rate": 1.4, "width": 1}
    with pytest.raises(TypeError, match="must return the configuration, not None"):
        evolve(pbt={"explore": lambda config, rng: None})


def test_suggested_values_are_inherited_and_mutated(evolve):
    def fn(config):
        kind = bw.suggest("kind", bw.choice([int, float], mutable=False))
        assert isinstance(kind, type)
        climb({"rate": bw.suggest("rate", bw.uniform(0, 1))}, steps=8)

    run = evolve(fn, None, pbt={"exploit": False})
    assert_whole(run, steps=8)
    for trial in members(run):
        rates = [config["rate"] for _, config in trial.schedule]
        # A value may come back to a bound, so only neighbours are sure to differ.
        assert [before != after for before, after in pairwise(rates)] == [True] * 3
        assert len({config["kind"] for _, config in trial.schedule}) == 1


def test_a_small_space_still_fills_the_population(evolve):
    assert_whole(evolve(space={"rate": bw.choice([0.1, 0.2])}))


def test_with_no_known_length_a_copy_at_the_end_runs_nothing(evolve):
    run = evolve(by_hand)
    assert not [trial for trial in run.trials if trial.status == "failed"]
    assert [t.reason for t in copies(run) if start_of(t) == 6] == ["no step was left to run"]
    assert max(entry["step"] for trial in run.trials for entry in trial.history) == 6


@pytest.mark.slow_except(
    "raises-0-True",
    "raises-5-False",
    "nan-2-True",
    "nan-0-False",
    "inf-5-True",
    "inf-2-False",
    "aborts-0-True",
    "aborts-2-False",
    "gives up-2-True",
    "gives up-5-False",
)
@pytest.mark.parametrize("synchronous", [True, False])
@pytest.mark.parametrize("at", [0, 2, 5])
@pytest.mark.parametrize("how", ["raises", "nan", "inf", "aborts", "gives up"])
def test_a_member_that_dies_is_replaced_from_a_good_one(evolve, synchronous, at, how):
    def mishap(step):
        if bw.context().trial_id != 3 or step != min(at, 4 if how in ("nan", "inf") else 5):
            return None
        if how in ("nan", "inf"):
            return {"nan": math.nan, "inf": -math.inf}[how]
        return {"raises": lambda: 1 / 0, "aborts": os.abort}.get(how, lambda: bw.stop("no"))()

    run = evolve(pbt={"synchronous": synchronous}, args={"mishap": mishap}, ordered=True)
    assert_whole(run)
    [heir] = [trial for trial in run.trials if trial.replaces == 3]
    assert heir.parent not in (None, 3) and all(map(math.isfinite, column(heir, "loss")))


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("exploit", [True, False])
def test_a_step_that_nobody_survives_ends_the_run(evolve, exploit):
    with pytest.raises(bw.RunFailed, match="ZeroDivisionError"):
        evolve(pbt={"exploit": exploit}, args={"mishap": lambda step: step == 3 and 1 / 0})
    run = evolve(pbt={"exploit": exploit}, args={"mishap": lambda step: step == 3 and math.nan})
    assert run.reason.startswith("no copy gets any further")


def test_a_hung_member_does_not_block_the_round(evolve, monkeypatch):
    monkeypatch.setattr(stall_detector, "LEAST_SECONDS", 1)

    def hang(step):
        if bw.context().trial_id == 1 and step == 1:
            time.sleep(1000)

    run = evolve(args={"mishap": hang}, parallel=2)
    assert_whole(run)
    assert "far longer than any other member" in run.trials[1].reason
    assert "time.sleep(1000)" in run.trials[1].error


def test_with_a_worker_each_nobody_pauses_but_to_be_replaced(evolve):
    def fn(config):
        note("starts", bw.context().trial_id)
        climb(config)

    run = evolve(fn, pbt={"synchronous": False}, parallel=4, ordered=True)
    assert copies(run) and sorted(map(int, notes("starts"))) == list(range(len(run.trials)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda config: 1,
        lambda config: [bw.report(loss=1) for _ in range(1000)],
        lambda config: [bw.report(loss=1) for _ in bw.steps(9)],
        lambda config: bw.last_checkpoint() or bw.report(loss=1),
    ],
)
def test_a_function_with_no_state_is_refused(evolve, fn):
    with pytest.raises(bw.RunFailed, match="the function has no state") as caught:
        evolve(fn, parallel=1, path="run")
    assert len(caught.value.run.trials) == 1
    assert_whole(evolve(path="run"))


def test_private_state_is_resumed_but_never_copied(evolve):
    def fn(config):
        state, buffer = {"height": 0.0}, []
        for _ in bw.steps(6, state=state, buffer=bw.private(buffer)):
            state["height"] += config["rate"]
            buffer.append(1)
            bw.report(loss=-state["height"], held=len(buffer))

    def fn_by_hand(config):
        saved = bw.last_checkpoint() or {}
        buffer = saved.get("buffer", [])
        for step in range(saved.get("step", 0), 6):
            buffer.append(1)
            state = {"step": step + 1, "buffer": bw.private(buffer)}
            bw.report(loss=-config["rate"], held=len(buffer), checkpoint=state)

    for function in (fn, fn_by_hand):
        run = evolve(function, parallel=1, max_steps=6)
        assert column(run.trials[3], "held") == [1, 2, 3, 4, 5, 6]
        assert column(run.trials[4], "held")[:2] == [1, 2]
        explorers = members(evolve(function, pbt={"exploit": False}, max_steps=6))
        assert [column(trial, "held") for trial in explorers] == [[5, 6]] * 4


def noisy(config):
    split, weights = random.random(), np.random.rand(3)
    for _ in bw.steps(8, weights=weights):
        weights -= config["rate"] * weights * np.random.rand(3)
        bw.report(loss=weights.sum() + random.random() / 100, split=split)


def test_a_family_shares_its_set_up_but_not_its_later_draws(evolve):
    run = evolve(noisy, pbt={"explore": False})
    child = run.trials[4]
    parent = run.trials[child.parent]
    assert set(column(child, "split")) == set(column(parent, "split"))
    assert child.history[0]["loss"] != parent.history[2]["loss"]


@pytest.mark.slow_except("pbt0")
@pytest.mark.parametrize("pbt", [{}, {"synchronous": False}, {"exploit": False}])
def test_a_replay_gives_the_same_numbers(evolve, train, pbt):
    run = bw.load(evolve(noisy, pbt=pbt).path)
    for trial in (run.best, *copies(run)[:3], run.trials[-1]):
        job = train(noisy, schedule=trial.schedule, seed=None)
        assert (job.score, column(job, "loss")) == (trial.score, column(trial, "loss"))
        assert job.schedule == trial.schedule and job.checkpoint.step == trial.step
    assert train(noisy, schedule=run.best.schedule, seed=5).score != run.best.score


def test_a_schedule_by_hand_needs_no_objective_and_survives_a_failure(train):
    def fn(config):
        seen = []
        for step in bw.steps(5, seen=seen):
            assert step != 3 or not first_time("failed")
            seen.append((config["a"], config["b"], config["c"]))

    schedule = json.loads(json.dumps([(0, {"a": 1, "b": 1}), (2, {"a": 2}), (3, {"b": 3})]))
    with pytest.raises(bw.RunFailed, match="the job failed"):
        train(fn, {"c": 0}, schedule=schedule, path="job")
    seen = train(fn, {"c": 0}, schedule=schedule, path="job").checkpoint.load()["seen"]
    assert seen == [(1, 1, 0), (1, 1, 0), (2, 1, 0), (2, 3, 0), (2, 3, 0)]
    with pytest.raises(ValueError, match="the schedule from step 3 was removed"):
        train(fn, {"c": 0}, schedule=schedule[:2], path="job")


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([], "list of .from_step, config."),
        ([{"a": 1}], "list of .from_step, config."),
        ([(2, {"a": 1})], "begins at step 2, but the job at step 0"),
        ([(0, {"a": 1}), (0, {"a": 2})], "must go up"),
        ([(0, {"a": 1}), (1, {"a": bw.uniform(0, 1)})], "plain values"),
        ([(0, {"c": 1})], "config has c=0"),
    ],
)
def test_a_bad_schedule_is_refused(train, schedule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(climb, {"c": 0}, schedule=schedule)


def test_budgets_end_a_population_and_can_be_raised(evolve):
    run = evolve(trials=5)
    assert len(run.trials) == 5
    assert_whole(run)
    options = {"ordered": True, "parallel": 2}
    assert sum(len(t.history) for t in evolve(total_steps=11, path="a", **options).trials) == 11
    assert essence(evolve(path="a", **options)) == essence(evolve(**options))
    assert_whole(evolve(max_steps=3, path="b"), steps=3)
    assert_whole(evolve(path="b"))
    with pytest.raises(ValueError, match="has 4 members"):
        evolve(pbt={"population": 2}, first=(), path="b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 4}, "each copy is a new trial"),
        ({"repeats": 2}, "raise population"),
        ({"max_paused": 2}, "may be paused at once"),
        ({"warm_start": bw.WarmStart()}, "start from each other"),
        ({"pbt": {"population": 1}}, "at least 2"),
        ({"pbt": {"population": 3}}, "only 3 members"),
        ({"pbt": {"share": 0.75}}, "from 0 to 0.5"),
        ({"pbt": {"explore": "PB2"}}, "explore must be"),
        ({"pbt": {"exploit": False, "copy_values": False}}, "copy_values has no effect"),
        ({"space": {"width": SPACE["width"]}}, "nothing to explore"),
    ],
)
def test_what_cannot_work_is_refused_at_once(evolve, options, message):
    with pytest.raises(ValueError, match=message):
        evolve(path="run", **options)
    assert not os.path.exists("run")


def test_other_schedulers_may_stop_but_not_resume(tune):
    with pytest.raises(ValueError, match="PBT and ASHA would both decide"):
        tune(climb, SPACE, scheduler=[bw.PBT(), bw.ASHA()])
    run = tune(climb, SPACE, scheduler=[bw.PBT(population=4), bw.Target(-2)], first=RATES)
    assert "reached the target" in run.reason


@pytest.mark.slow
def test_the_model_finds_the_best_rate_for_each_time(evolve):
    def fn(config):
        state = {"loss": 0.0}
        for step in bw.steps(30, state=state):
            state["loss"] += abs(config["rate"] - (0.85 if step < 15 else 0.3)) - 1
            bw.report(state)

    first = [{"rate": rate} for rate in (0.0, 0.05, 0.1, 0.15)]
    options = {"space": {"rate": bw.uniform(0, 1)}, "first": first, "backend": "inline"}

    def mean_miss(explore):
        pbt = {"explore": explore, "interval": 1}
        runs = [evolve(fn, pbt=pbt, seed=seed, **options) for seed in range(4)]
        chosen = [(start_of(trial), trial.config["rate"]) for run in runs for trial in copies(run)]
        return np.mean([abs(rate - (0.85 if step < 15 else 0.3)) for step, rate in chosen])

    assert mean_miss("pb2") < 0.8 * mean_miss(True)


def test_the_run_says_where_its_time_went(evolve, capsys):
    class Slow:
        def state_dict(self):
            time.sleep(0.01)

        def load_state_dict(self, state):
            time.sleep(0.02)

    def fn(config):
        for _ in bw.steps(4, slow=Slow()):
            time.sleep(0.03)
            bw.report(loss=config["rate"])

    began = time.monotonic()
    run = evolve(fn, parallel=2, quiet=False)
    spent = bw.load(run.path).time_spent
    assert list(spent) == ["training", "saving", "restoring", "deciding", "waiting"]
    assert spent["training"] >= 16 * 0.03 and spent["saving"] >= 8 * 0.01
    assert spent["restoring"] >= 4 * 0.02 and spent["deciding"] > 0
    assert sum(spent.values()) <= 2 * (time.monotonic() - began)
    assert "% training, " in capsys.readouterr().out


KILLED = """
import numpy as np

def train(config):
    weights = np.random.rand(4)
    for step in bw.steps(16, weights=weights):
        weights -= config["rate"] * weights * np.random.rand(4)
        if step >= 7 and Path("hold").exists():
            Path("held").touch()
            time.sleep(1000)
        time.sleep(float.fromhex(os.urandom(1).hex()) / 50_000)
        bw.report(loss=weights.sum())

scheduler = bw.PBT(population=4, interval=2, synchronous=True)
bw.tune(train, {"rate": bw.loguniform(0.01, 1)}, minimize="loss", scheduler=scheduler,
        parallel=2, seed=3, ordered=True, path=sys.argv[1])
"""


def test_a_killed_population_ends_like_an_unbroken_one(scripts, tmp_path):
    scripts.run(KILLED, "unbroken")
    (tmp_path / "hold").touch()
    process = scripts.start("script.py", "killed")
    wait_for((tmp_path / "held").exists)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert max(e["step"] for trial in trials_at("killed") for e in trial.history) in (6, 7)
    (tmp_path / "hold").unlink()
    scripts.run(KILLED, "killed")
    ours, theirs = bw.load("killed"), bw.load("unbroken")
    assert len(copies(ours)) == 7 and essence(ours) == essence(theirs)
    assert [(t.parent, t.replaces) for t in ours.trials] == [
        (t.parent, t.replaces) for t in theirs.trials
    ]


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("synchronous", [True, False])
def test_no_restore_fails_and_the_disk_does_not_fill(evolve, synchronous):
    def fn(config):
        state = {"steps": 0}
        for step in bw.steps(30, state=state):
            assert state["steps"] == step
            state["steps"] += 1
            time.sleep(0.001 * config["width"] ** 2)
            note("disk", len(checkpoints_kept("run")))
            bw.report(loss=random.random() - step * config["rate"])

    pbt = {"population": 6, "interval": 1, "synchronous": synchronous}
    run = evolve(fn, pbt=pbt, parallel=2, keep_checkpoints=1, path="run")
    assert_whole(run, 6, 30)
    assert len(copies(run)) >= 20 and not [t for t in run.trials if t.status == "failed"]
    assert query("run", "SELECT count(*) FROM reports WHERE superseded") == [(0,)]
    assert max(map(int, notes("disk"))) <= 2 * 6 + 4
    assert set(checkpoints_on_disk("run")) == checkpoints_kept("run")
    assert run.best.checkpoint.load()["state"]["steps"] == run.best.step


def test_a_last_step_with_no_score_fails_nobody(evolve):
    def fn(config):
        for step in bw.steps(7, state={"a": 1}):
            bw.report({"loss": config["rate"]} if step % 3 == 2 else {})

    run = evolve(fn, pbt={"interval": 3})
    assert_whole(run, steps=7)
    assert len(run.trials) == 6


def test_rounds_that_never_end_are_pointed_out(evolve):
    with pytest.warns(UserWarning, match="PBT copied nothing"):
        evolve(pbt={"interval": 6})


def test_a_replay_tells_a_class_the_length_that_it_had(evolve, train):
    class Told(bw.Model):
        def train(self):
            return self.config["rate"] / self.steps

        def get_state(self):
            return {}

        def set_state(self, state):
            pass

    replaced = evolve(Told, max_steps=6).trials[3]
    assert replaced.status == "stopped"
    assert train(Told, schedule=replaced.schedule).score == replaced.score
