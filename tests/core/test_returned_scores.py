"""A score that a function returns is compared only with other returned scores."""

from contextlib import suppress
from pathlib import Path

import pytest

import budwood as bw
from budwood.search.random import RandomSearch
from tests.helpers import column, statuses

FOLDS = [0.0, -0.10, 0.05, 0.03, 0.02]
SPACE = {"x": bw.uniform(0, 1)}
QUICK = {"backend": "inline", "searcher": "random", "scheduler": "auto", "ordered": True}


def cross_validate(config):
    """The second fold is so easy that it beats every mean."""
    state = {"losses": []}
    for fold in bw.steps(5, state=state):
        state["losses"].append(0.2 * abs(config["x"] - 0.5) + FOLDS[fold])
        bw.report(loss=state["losses"][-1])
    return sum(state["losses"]) / 5


class Watching(RandomSearch):
    """Keeps what the run's rankings held when the last trial was asked for."""

    def suggest(self, run, count):
        self.steps_give_scores = run.steps_give_scores
        self.ranked = {run.trials[trial_id].status for _, trial_id in run.ranking()}
        self.estimates = {run.trials[each].config["x"]: loss for loss, each in run.estimates()}
        self.at_last_step = [loss for loss, _ in run.ranking(5)]
        return super().suggest(run, count)


def test_a_trial_that_did_not_get_to_return_cannot_win(tune):
    run = tune(cross_validate, SPACE, trials=20, keep_checkpoints=1, **QUICK)
    completed = [trial for trial in run.trials if trial.status == "completed"]
    winner = min(completed, key=lambda trial: trial.score)
    assert min(trial.score for trial in run.trials) < winner.score
    assert [trial.partial for trial in run.trials] == [t not in completed for t in run.trials]
    for results in (run, bw.load(run.path)):
        assert results.best.id == winner.id
        assert [trial.id for trial in results.front] == [winner.id]
        assert len(results.best.checkpoint.load()["state"]["losses"]) == 5


def test_searchers_see_one_scale_also_in_a_continued_run(tune):
    def offset(config):
        for fold in bw.steps(5):
            bw.report(loss=config["x"] + FOLDS[fold])
        return 100 + config["x"]

    for trials in (12, 13):
        searcher = Watching()
        run = tune(offset, SPACE, trials=trials, path="run", **QUICK | {"searcher": searcher})
        assert "stopped" in statuses(run)
        assert not searcher.steps_give_scores
        assert searcher.ranked == {"completed"}
        assert len(searcher.estimates) == trials - 1
        assert min(searcher.estimates.values()) > 100
        worst = max(searcher.estimates)
        assert searcher.estimates[worst] == pytest.approx(100 + worst)
        assert max(searcher.at_last_step) < 2


@pytest.mark.parametrize("searcher", ["auto", "tpe"])
def test_returning_the_reported_metric_changes_no_decision(tune, searcher):
    def train(config, returns):
        for step in bw.steps(8):
            loss = abs(config["x"] - 0.3) + 1 / (step + 1)
            bw.report(loss=loss)
        return loss if returns else None

    options = QUICK | {"searcher": searcher, "total_steps": 70}
    runs = [tune(train, SPACE, args={"returns": flag}, **options) for flag in (False, True)]
    plain, returning = [[(t.config, t.status, t.score) for t in run.trials] for run in runs]
    assert plain == returning
    assert runs[1].best.status == "completed"


def test_a_target_counts_only_the_returned_score(tune):
    options = QUICK | {"scheduler": bw.Target(0.01), "first": [{"x": 0.0}, {"x": 0.9}, {"x": 0.5}]}

    def hard_at_first(config):
        if config["x"] == 0:
            for _ in bw.steps(5):
                bw.report(loss=1)
            return 2
        return cross_validate(config)

    run = tune(hard_at_first, SPACE, trials=9, **options)
    assert statuses(run) == ["completed"] * 3
    assert run.reason == "trial 2 reached the target of 0.01"


def test_a_configuration_that_is_turned_down_at_once_does_not_shut_out_the_others(tune):
    def train(config):
        if config["x"] == 0:
            return 1e9
        for _ in bw.steps(100):
            bw.report(loss=config["x"])
        return None

    run = tune(train, {"x": bw.grid([0, 2, 1])}, backend="inline", scheduler=bw.Plateau(2))
    assert (run.best.config, run.best.status) == ({"x": 1}, "stopped")


@pytest.mark.parametrize("odd_one", ["returns nothing", "returns a score"])
def test_most_trials_decide_whether_the_function_returns_its_score(tune, odd_one):
    def train(config):
        is_odd = config["x"] == 1
        for step in bw.steps(3):
            bw.report(loss=config["x"])
            if is_odd and step == 1:
                return None if odd_one == "returns nothing" else 1e9
        return config["x"] if odd_one == "returns nothing" else None

    run = tune(train, {"x": bw.grid([1, 3, 2])}, backend="inline")
    assert run.best.config == {"x": 2}


def test_the_winners_line_says_that_it_was_stopped_early(tune, capsys):
    def train(config):
        for _ in bw.steps(100):
            bw.report(loss=config["x"])

    tune(train, {"x": bw.grid([1])}, backend="inline", scheduler=bw.Plateau(2), quiet=False)
    printed = capsys.readouterr().out
    assert "Best: trial 0, loss=1 at step 1 (stopped early, after step 3)" in printed


def test_a_tuners_trial_that_was_told_to_stop_cannot_win():
    with bw.Tuner(SPACE, minimize="loss", trials=20, max_steps=5, seed=0, path="run") as tuner:
        while trial := tuner.ask():
            losses = []
            for offset in FOLDS:
                losses.append(0.01 * trial.config["x"] + offset)
                if not tuner.report(trial, losses[-1]):
                    break
            tuner.tell(trial, sum(losses) / len(losses))
    run = tuner.run
    assert run.best.status == "completed"
    assert min(trial.score for trial in run.trials) < run.best.score


def test_two_views_of_a_trial_are_equal(train):
    seen = []

    class Looks(bw.Scheduler):
        def after_step(self, run, trial):
            seen.append((trial in run.running, len({trial, run.trials[0]}), trial == 0))

    train(lambda config: bw.report(loss=1), minimize="loss", scheduler=Looks(), backend="inline")
    assert seen == [(True, 1, False)]


@pytest.mark.parametrize("searcher", ["auto", "tpe", "optuna"])
def test_no_searcher_is_drawn_to_the_trials_that_only_reported(tune, searcher):
    """Any report is far below any returned score, and the poor trials are stopped at once."""

    def fn(config):
        for _ in bw.steps(2):
            bw.report(loss=config["x"])
        return 100 + config["x"]

    class StopsThePoor(bw.Scheduler):
        def after_step(self, run, trial):
            return bw.Decision.stop("poor") if trial.config["x"] > 0.5 else None

    if searcher == "optuna":
        searcher = pytest.importorskip("optuna").samplers.TPESampler(seed=0)
    options = {"searcher": searcher, "scheduler": StopsThePoor(), "backend": "inline"}
    run = tune(fn, SPACE, trials=20, **options)
    assert statuses(run)[10:].count("completed") >= 7


@pytest.mark.parametrize("steps", [bw.steps, range])
def test_the_one_trial_that_does_not_give_up_can_win(tune, steps):
    def train(config):
        for step in steps(5):
            bw.report(loss=config["x"])
            if step == 2 and config["x"] > 1:
                return config["x"]
        return None

    assert tune(train, {"x": bw.grid([2, 1, 3])}, backend="inline").best.config == {"x": 1}


def test_a_reopened_trial_keeps_its_returned_score_until_it_gets_further(tune):
    def train(config):
        for step in bw.steps(4, state={}):
            if Path("broken").exists():
                raise KeyError("a typo")
            bw.report(loss=10 - step)
        return 0.5 if step == 1 else None

    options = {"trials": 1, "backend": "inline", "path": "run"}
    tune(train, max_steps=2, **options)
    Path("broken").touch()
    with suppress(bw.RunFailed):
        tune(train, **options)
    assert bw.load("run").best.score == 0.5
    Path("broken").unlink()
    best = tune(train, **options).best
    assert (best.score, column(best, "loss")) == (7, [10, 9, 8, 7])
