"""`score="mean"`: the steps are separate measurements, and trials are compared on the same ones."""

import math
import random

import pytest

import budwood as bw
from budwood.search.random import RandomSearch
from tests.helpers import statuses

FOLDS = [-0.3, 0.2, 0.0, 0.15, -0.05]
SPACE = {"x": bw.uniform(0, 1)}
MEAN = {"score": "mean", "backend": "inline"}
PAIRED = MEAN | {"scheduler": "auto", "searcher": "random"}


def fold_loss(config, fold):
    return config["x"] + FOLDS[fold] + random.Random(f"{config['x']} {fold}").gauss(0, 0.01)


def true_mean(config):
    return sum(fold_loss(config, fold) for fold in range(5)) / 5


def cross_validate(config):
    for fold in bw.steps(5):
        bw.report(loss=fold_loss(config, fold), fold=fold)


def with_no_known_length(config):
    for fold in range(5):
        bw.report(loss=fold_loss(config, fold), fold=fold)


@pytest.mark.parametrize("fn", [cross_validate, with_no_known_length])
def test_the_best_mean_wins_in_half_the_steps(tune, fn):
    run = tune(fn, SPACE, trials=30, **PAIRED)
    winner = min(run.trials, key=lambda trial: true_mean(trial.config))
    assert (run.best.id, bw.load(run.path).best.id) == (winner.id, winner.id)
    assert run.best.score == pytest.approx(true_mean(winner.config))
    assert run.best.standard_error == pytest.approx(0.088, abs=0.01)
    assert sum(len(trial.history) for trial in run.trials) < 30 * 5 / 2
    assert all(trial.partial == (trial.status == "stopped") for trial in run.trials)
    row = run._rows[winner.id]
    assert (row["loss"], row["fold"], row["score.partial"]) == (winner.score, 2, False)


def test_a_searcher_sees_a_stopped_trial_without_the_ease_of_its_folds(tune):
    estimates = {}

    class Watching(RandomSearch):
        def suggest(self, run, count):
            estimates.update({trial_id: loss for loss, trial_id in run.estimates()})
            return super().suggest(run, count)

    run = tune(cross_validate, SPACE, trials=15, **PAIRED | {"searcher": Watching()})
    assert "stopped" in statuses(run)[:-1]
    expected = {trial.id: true_mean(trial.config) for trial in run.trials[:-1]}
    assert estimates == pytest.approx(expected, abs=0.04)


def test_importance_is_not_misled_by_the_folds_that_a_trial_has_done(tune):
    run = tune(cross_validate, SPACE | {"idle": bw.uniform(0, 1)}, trials=20, **PAIRED)
    assert run.importance()["x"] > 0.98


def test_a_grid_is_measured_in_full_unless_the_scheduler_is_named(tune):
    space = {"x": bw.grid([0, 1, 2])}
    assert set(statuses(tune(cross_validate, space, scheduler="auto", **MEAN))) == {"completed"}
    assert statuses(tune(cross_validate, space, scheduler="paired", **MEAN))[1:] == ["stopped"] * 2


@pytest.mark.parametrize("flaw", ["breaks", "skips", "diverges", "gives up"])
def test_a_trial_that_lacks_a_measurement_cannot_win(tune, flaw):
    def fn(config):
        for fold in bw.steps(5):
            loss = fold_loss(config, fold)
            if config["x"] == 0 and fold == 2:
                if flaw == "breaks":
                    break
                if flaw == "gives up":
                    bw.stop("no use")
                loss = None if flaw == "skips" else math.nan
            bw.report(loss=loss)

    assert tune(fn, {"x": bw.grid([0, 1])}, **MEAN).best.config == {"x": 1}


def test_nobody_wins_until_a_trial_has_made_all_its_measurements(tune):
    def with_state(config):
        state = {}
        for fold in bw.steps(5, state=state):
            state["fold"] = fold
            bw.report(loss=fold_loss(config, fold))

    run = tune(with_state, {"x": bw.grid([0])}, total_steps=3, path="run", **MEAN)
    assert run.best is None
    assert run.findings == ["No trial has got to its end, so none can win yet."]
    best = tune(with_state, {"x": bw.grid([0])}, total_steps=9, path="run", **MEAN).best
    assert best.score == pytest.approx(true_mean({"x": 0}))
    assert best.checkpoint.load() == {"state": {"fold": 4}}


@pytest.mark.parametrize("returns", [False, True])
def test_a_summary_after_the_loop_is_no_measurement(tune, returns):
    def fn(config):
        for loss in bw.steps(range(1, 4)):
            bw.report(loss=loss)
        return 2 if returns else bw.report(loss=2)

    best = tune(fn, trials=1, **MEAN).best
    assert (best.score, best.standard_error) == (2, pytest.approx(3**-0.5))


def test_objectives_and_constraints_are_means_too(tune):
    def fn(config):
        for fold in bw.steps(5):
            loss = fold_loss(config, fold) + config["waste"]
            bw.report(loss=loss, cost=config["waste"] - config["x"] - FOLDS[fold])

    space = {"waste": bw.grid([0, 5]), "x": bw.grid([0, 1, 2])}
    options = MEAN | {"scheduler": "paired"}
    run = tune(fn, space, minimize=["loss", "cost"], **options)
    assert [trial.id for trial in run.front] == [0, 1, 2]
    assert statuses(run)[3:] == ["stopped"] * 3
    assert tune(fn, space, constraints="cost <= -0.9", **options).best.id == 1


def test_a_tuner_advises_to_drop_a_trial_with_no_max_steps():
    with bw.Tuner(SPACE, minimize="loss", score="mean", trials=8, seed=0, path="run") as tuner:
        while trial := tuner.ask():
            for fold in range(5):
                if not tuner.report(trial, fold_loss(trial.config, fold)):
                    break
            tuner.tell(trial)
    run = tuner.run
    assert "stopped" in statuses(run)
    lowest = min(true_mean(trial.config) for trial in run.trials)
    assert run.best.score == pytest.approx(lowest, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "mean", "scheduler": "plateau"}, "steps are separate measurements"),
        ({"score": "mean", "scheduler": "pbt"}, "score='mean' cannot be combined with PBT"),
        ({"scheduler": "paired"}, 'give score="mean" too'),
    ],
)
def test_what_makes_no_sense_for_a_mean_is_refused(tune, options, message):
    with pytest.raises(ValueError, match=message):
        tune(cross_validate, SPACE, trials=50, **options)


@pytest.mark.parametrize("steps", [bw.steps, range])
@pytest.mark.parametrize("when", ["after", "returned", "with the mean", "late", "apart", "summed"])
def test_each_metric_is_the_mean_of_its_own_reports(tune, steps, when):
    def fn(config):
        for fold in steps(4):
            has_size = (when == "late" and fold >= 2) or (when == "summed" and fold < 2)
            size = {"size": 1 + 2 * (fold % 2)} if has_size else {}
            bw.report(loss=[1, 1, 1, 9][fold], **size)
            if when == "apart":
                bw.report(size=[0, 0, 0, 8][fold])
        if when == "after":
            bw.report(size=2)
        returned = {"returned": {"size": 2}, "with the mean": {"loss": 3, "size": 2}}
        return returned.get(when, {"loss": 3} if when == "summed" else None)

    best = tune(fn, trials=1, constraints="size <= 2.5", **MEAN).best
    assert best.scores == pytest.approx({"loss": 3, "size": 2})
    assert best._record.measurements == 4


@pytest.mark.parametrize(("limit", "low"), [("total_steps", 7), ("max_steps", 2)])
@pytest.mark.parametrize("fn", [cross_validate, with_no_known_length])
def test_a_trial_with_no_state_is_run_again_under_a_higher_limit(tune, fn, limit, low):
    for value in (low, 100):
        run = tune(fn, {"x": bw.grid([1, 0, 2])}, path="run", **MEAN | {limit: value})
    assert [len(trial.history) for trial in run.trials] == [5, 5, 5]
    assert run.best.score == pytest.approx(true_mean({"x": 0}))


def test_a_higher_max_steps_that_cannot_be_used_gets_a_warning(tune, capsys):
    for max_steps in (2, 5):
        tune(
            cross_validate,
            {"x": bw.grid([1, 0])},
            path="run",
            max_steps=max_steps,
            backend="inline",
        )
    assert "This holds for 2 trials, as the function has no state" in capsys.readouterr().err


def test_a_first_fold_that_disagrees_with_the_rest_does_not_stop_the_winner(tune):
    def fn(config):
        for fold in bw.steps(5):
            noise = random.Random(f"{config['x']} {fold}").gauss(0, 0.002)
            bw.report(loss=(config["x"] if fold == 0 else -config["x"]) + noise)

    first = [{"x": x} for x in (0.5, 0.499, 0.501, 0.498, 0.502, 1)]
    assert tune(fn, SPACE, first=first, trials=6, **PAIRED).best.config == {"x": 1}


def test_a_metric_that_is_reported_twice_in_a_step_counts_once(tune):
    def fn(config):
        for fold in (1, 2, 3):
            bw.report(size=100, step=fold)
            bw.report(size=fold, step=fold)
            bw.report(loss=fold, step=fold)

    best = tune(fn, trials=1, constraints="size <= 5", **MEAN).best
    assert best.scores == {"loss": 2, "size": 2}


@pytest.mark.parametrize(("questions", "slips"), [(12, 1), (100, 2)])
def test_a_clear_winner_survives_a_wrong_answer_to_the_first_questions(tune, questions, slips):
    def fn(config):
        for question in bw.steps(questions):
            if config["kind"] == "best":
                is_right = question >= slips
            elif config["kind"] == "poor":
                is_right = False
            else:
                is_right = question < 0.7 * questions or question == questions - config["kind"]
            bw.report(accuracy=int(is_right))

    space = {"kind": bw.grid([1, 2, "poor", "best"])}
    run = tune(fn, space, maximize="accuracy", scheduler="paired", **MEAN)
    assert run.best.config == {"kind": "best"}
    assert len(run.trials[2].history) <= slips + 2


@pytest.mark.parametrize("summary", [{"loss": 100}, {"size": 100}, {"loss": 100, "size": 100}])
@pytest.mark.parametrize("returns", [True, False])
def test_a_summary_is_no_measurement_once_max_steps_is_raised(tune, summary, returns):
    def fn(config):
        for fold in bw.steps(6, state={}):
            bw.report(loss=fold, size=fold)
        if bw.context().step < 6:
            return summary if returns else bw.report(summary)
        return None

    options = MEAN | {"trials": 1, "constraints": "size <= 200", "path": "run"}
    for max_steps in (2, 4, 6):
        best = tune(fn, max_steps=max_steps, **options).best
    assert best.scores == {"loss": 2.5, "size": 2.5}
    assert [row["loss"] for row in best.history] == [0, 1, 2, 3, 4, 5]
