import math
import time

import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPRegressor

import budwood as bw
from tests.helpers import checkpoints_on_disk, column, essence, first_time, note, notes

SPACE = {"x": bw.uniform(0, 1)}


def counting(config):
    """Its weights hold the id of the trial that last trained them."""
    weights = np.full(1, -1.0)
    for step in bw.steps(2, weights=weights):
        began_with = weights[0]
        weights[0] = bw.context().trial_id
        bw.report(loss=config["x"] + 1 - step, began_with=began_with)


def always(*arguments, **options):
    return bw.WarmStart(*arguments, cold=0, **options)


def test_a_warm_start_loads_the_donors_weights_and_nothing_else(tune, backend):
    def fn(config):
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, config["out"]))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        scheduler, totals = torch.optim.lr_scheduler.StepLR(optimizer, 1), {"seen": 0}
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "totals": totals}
        for _ in bw.steps(3, **state):
            lr, first = optimizer.param_groups[0]["lr"], model[0].weight.sum().item()
            bw.report(first=first, lr=lr, moments=len(optimizer.state), seen=totals["seen"])
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            scheduler.step()
            totals["seen"] += 1
            bw.report(loss=abs(totals["seen"] - 2), warm=bw.context().inherited)

    space = {"out": bw.grid([1, 2])}
    donor, child = tune(fn, space, warm_start=always(), parallel=1, backend=backend).trials
    assert (child.parent, column(child, "step")) == (0, [1, 2, 3])
    expected = {"lr": 0.1, "moments": 0, "seen": 0, "warm": True}
    expected["first"] = donor.checkpoint.load()["model"]["0.weight"].sum().item()
    assert child.history[0].items() >= expected.items() and donor.checkpoint.step == 2
    assert child.weights_taken == ["model.0.weight", "model.0.bias"]


@pytest.mark.parametrize("donor", ["best", "recent"])
def test_the_donor_is_the_best_or_the_most_recent(tune, donor):
    run = tune(counting, SPACE, trials=12, warm_start=always(donor), parallel=1, keep_checkpoints=1)
    for trial in run.trials[1:]:
        best = min(run.trials[: trial.id], key=lambda other: other.score)
        expected = best.id if donor == "best" else trial.id - 1
        assert trial.parent == trial.history[0]["began_with"] == expected
    assert len(checkpoints_on_disk(run.path)) <= 2


@pytest.mark.parametrize("donor", ["best", "recent"])
def test_donors_can_be_those_of_its_own_worker(tune, donor):
    def fn(config):
        time.sleep(config["x"] / 50)
        counting(config)

    run = tune(fn, SPACE, trials=30, warm_start=always(donor, among="own"), parallel=2)
    by_worker = {}
    for trial in run.trials:
        earlier = by_worker.setdefault(trial.history[0]["pid"], [])
        order = earlier[::-1] if donor == "recent" else sorted(earlier, key=lambda t: t.score)
        assert trial.parent == (order[0].id if order else None)
        earlier.append(trial)
    assert len(by_worker) == 2


@pytest.mark.slow
def test_cold_starts_grow_rare_as_the_budget_is_spent(tune):
    run = tune(
        counting, SPACE, trials=400, warm_start=bw.WarmStart(), searcher="random", parallel=1
    )
    for part in range(4):
        ids = range(part * 100, part * 100 + 100)
        expected = sum(math.exp(-4 * index / 400) for index in ids)
        cold = sum(run.trials[index].parent is None for index in ids)
        assert abs(cold - expected) <= 3 * math.sqrt(expected)


def test_failed_and_diverged_trials_give_nothing(tune):
    def fn(config):
        for step in bw.steps(2, weights=np.zeros(1)):
            assert (config["x"], step) != (1, 1)
            bw.report(loss=math.nan if config["x"] == 2 else -config["x"])

    run = tune(fn, {"x": bw.grid([0, 1, 2, 3])}, warm_start=always("recent"), parallel=1)
    assert [trial.parent for trial in run.trials] == [None, 0, 0, 0]


def test_a_damaged_donor_is_passed_over(tune, capsys):
    options = {"warm_start": always(), "parallel": 1, "path": "run"}
    best = tune(counting, {"x": bw.grid([1, 2])}, **options).best
    (best.checkpoint.path / "arrays.safetensors").write_bytes(b"")
    run = tune(counting, {"x": bw.grid([1, 2, 3, 4])}, **options)
    assert [(t.parent, t.status) for t in run.trials[2:]] == [(1, "completed"), (1, "completed")]
    assert "is damaged" in capsys.readouterr().err


def test_a_warm_start_goes_cold_if_its_donor_is_damaged_during_the_run(tune, capsys):
    def fn(config):
        if config["x"] == 3 and first_time("damaged"):
            (bw.load("run").best.checkpoint.path / "arrays.safetensors").write_bytes(b"")
        counting(config)

    run = tune(fn, {"x": bw.grid([1, 2, 3, 4])}, warm_start=always(), parallel=1, path="run")
    assert [(t.parent, t.status) for t in run.trials[2:]] == [(None, "completed"), (1, "completed")]
    assert "is damaged" in capsys.readouterr().err


def test_it_works_with_pausing_and_repeats_exactly(tune):
    def fn(config):
        weights = np.random.rand(2)
        for _ in bw.steps(9, weights=weights):
            weights *= config["x"] + np.random.rand() / 10
            bw.report(loss=weights.sum())

    options = {"trials": 20, "scheduler": bw.ASHA(), "ordered": True, "parallel": 2}
    one, other = (tune(fn, SPACE, warm_start=bw.WarmStart(), **options) for _ in range(2))
    assert essence(one) == essence(other) and sum(t.parent is not None for t in one.trials) > 8
    assert all(column(t, "step") == list(range(1, len(t.history) + 1)) for t in one.trials)
    with pytest.raises(ValueError, match="began with the weights of trial"):
        bw.train(fn, schedule=next(t for t in one.trials if t.parent is not None).schedule)


def test_state_by_hand_asks_for_the_weights(tune):
    def fn(config):
        assert bw.last_checkpoint() is None
        count = (bw.inherited_weights() or {"count": 0})["count"] + 1
        bw.report(loss=-count, checkpoint={"count": count, "own": bw.private(1)})

    run = tune(fn, SPACE, trials=3, warm_start=always(), parallel=1)
    assert (run.best.score, run.best.weights_taken) == (-3, ["count"])


def test_an_estimator_starts_warm_if_its_layers_match(tune, capsys):
    def fn(config):
        model = MLPRegressor(hidden_layer_sizes=config["width"], learning_rate_init=config["lr"])
        for _ in bw.steps(1, model=model):
            bw.report(loss=model.partial_fit([[1]], [1]).predict([[1]])[0])

    first = [{"width": 3, "lr": 0.1}, {"width": 3, "lr": 1e-12}, {"width": 4, "lr": 0.1}]
    run = tune(fn, first=first, trials=3, warm_start=always("recent"), parallel=1)
    assert run.trials[1].score == pytest.approx(run.trials[0].score)
    assert [trial.weights_taken for trial in run.trials] == [[], ["model"], []]
    assert "trial 2: it was to start warm, but took no weights" in capsys.readouterr().err


class Listed(bw.Searcher):
    def __init__(self, *options):
        self.options = options

    def suggest(self, run, count):
        note("donors", [trial.id for trial in run.donors])
        return [
            bw.Suggestion({"x": len(run.trials)}, **o(run))
            for o in self.options[len(run.trials) :][:1]
        ]


def test_a_searcher_says_where_each_trial_starts_and_what_it_leaves(tune):
    searcher = Listed(
        lambda run: {"offer": False},
        lambda run: {},
        lambda run: {"start_from": "scratch", "keep": True},
        lambda run: {"start_from": run.trials[1]},
        lambda run: {},
    )
    options = {"trials": 9, "warm_start": always("recent"), "parallel": 1, "keep_checkpoints": 1}
    run = tune(counting, searcher=searcher, **options)
    assert [trial.parent for trial in run.trials] == [None, None, None, 1, 3]
    assert notes("donors")[-1] == "[1, 2, 4]"
    assert run.trials[2].checkpoint.load()["weights"] == [2] and run.trials[3].checkpoint is None


def test_only_a_donor_can_be_started_from(tune):
    searcher = Listed(lambda run: {}, lambda run: {"start_from": run.trials[0]})
    with pytest.raises(ValueError, match=r"one of run.donors, not <trial 0"):
        tune(counting, searcher=searcher, trials=2, parallel=1)


def test_what_cannot_work_is_refused(tune):
    with pytest.raises(bw.RunFailed, match="the function has no state"):
        tune(lambda config: 1, SPACE, trials=100, warm_start=bw.WarmStart())
    with pytest.raises(ValueError, match="cannot depend on the time that has passed"):
        tune(counting, SPACE, seconds=1, ordered=True, warm_start=bw.WarmStart())
    with pytest.raises(TypeError, match=r"must be a bw.WarmStart"):
        tune(counting, SPACE, trials=1, warm_start=True)
    for options in ({"donor": "worst"}, {"among": "some"}, {"cold": 2}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            bw.WarmStart(**options)


def test_weights_that_turn_out_not_to_fit_lead_to_a_cold_start(tune):
    def fn(config):
        model, settings = MLPRegressor(), {"n": np.float64(config["n"])}
        for _ in bw.steps(1, model=model, settings=settings):
            model.partial_fit([[1] * config["n"]], [1])
            bw.report(loss=settings["n"])

    run = tune(fn, {"n": bw.grid([1, 2])}, warm_start=always(), parallel=1)
    assert [(trial.parent, trial.score) for trial in run.trials] == [(None, 1), (None, 2)]
