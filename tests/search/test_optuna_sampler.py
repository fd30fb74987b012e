"""Optuna's samplers as searchers."""

import pytest
from optuna import samplers

import budwood as bw
from tests.helpers import essence, query, statuses

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
SPACE = {"x": bw.uniform(-3, 3), "y": bw.uniform(-3, 3)}
MAKERS = {
    "random": lambda: samplers.RandomSampler(seed=1),
    "tpe": lambda: samplers.TPESampler(n_startup_trials=4),
    "cma-es": lambda: samplers.CmaEsSampler(seed=1),
    "nsga-ii": lambda: samplers.NSGAIISampler(population_size=5, seed=1),
    "qmc": lambda: samplers.QMCSampler(seed=1),
    "fixed": lambda: samplers.PartialFixedSampler({"y": 0.5}, samplers.TPESampler()),
}


def bowl(config):
    return (config["x"] - 1) ** 2 + config["y"] ** 2


@pytest.mark.parametrize("name", MAKERS)
def test_a_continued_run_is_the_same_as_an_unbroken_one(tune, name):
    for trials in (3, 14, 24):
        run = tune(bowl, SPACE, trials=trials, searcher=MAKERS[name](), path="run", parallel=1)
    assert essence(run) == essence(
        tune(bowl, SPACE, trials=24, searcher=MAKERS[name](), parallel=1)
    )
    reasons = query("run", "SELECT reason FROM decisions WHERE action = 'create'")
    assert reasons.count((type(MAKERS[name]()).__name__,)) > 20  # NSGA-II may repeat a parent.


def test_the_samplers_own_seed_counts(tune):
    runs = [
        tune(bowl, SPACE, trials=2, searcher=samplers.RandomSampler(seed)) for seed in (1, 1, 2)
    ]
    assert essence(runs[0]) == essence(runs[1]) != essence(runs[2])


def test_it_learns_from_paused_trials_and_in_the_right_direction(tune):
    def fn(config):
        for step in bw.steps(8, state={}):
            bw.report(score=step - bowl(config))

    options = {"maximize": "score", "scheduler": "auto", "ordered": True, "backend": "inline"}
    run = tune(fn, SPACE, trials=40, searcher=samplers.TPESampler(), **options)
    assert sorted(bowl(trial.config) for trial in run.trials[20:])[10] < 4  # Chance gives 6.


def test_every_kind_of_space_and_of_trial_is_translated(tune):
    space = {
        "n": bw.integer(2, 65, step=4, log=True),
        "m": bw.integer(0, 10, step=3),
        "normal": bw.normal(0, 1),
        "tenth": bw.uniform(0, 0.35, step=0.1),
        "shape": bw.choice([(3, 3), int, {"deep": bw.loguniform(1e-3, 1)}]),
        "cell": bw.grid(["A", "B"]),
    }

    def fn(config):
        extra = bw.suggest("extra", bw.choice([1, 2, 3]))
        return {"loss": 1 / config["m"], "other": extra, "size": config["n"]}

    options = {"minimize": ["loss", "other"], "constraints": "size < 20", "first": [{"m": 0}]}
    run = tune(fn, space, trials=30, searcher=samplers.TPESampler(), repeats=2, **options)
    assert statuses(run)[:2] == ["failed"] * 2
    assert all(t.status == "completed" or not t.config["m"] for t in run.trials)
    assert {t.config["tenth"] for t in run.trials} <= {0, 0.1, 0.2, 0.3}
    assert {t.config["cell"] for t in run.trials} == {"A", "B"}
    assert run.front


def test_a_grid_sampler_ends_the_run_when_it_is_done(tune):
    grid = {"x": [-1, 0, 1], "y": [0, 2]}
    for trials in (4, 99, 99):
        run = tune(bowl, SPACE, trials=trials, searcher=samplers.GridSampler(grid), path="run")
    points = sorted((trial.config["x"], trial.config["y"]) for trial in run.trials)
    assert points == [(x, y) for x in grid["x"] for y in grid["y"]]


def test_a_finite_space_is_used_up_with_no_repeat(tune):
    space = {"x": bw.integer(0, 4), "y": bw.integer(0, 3)}
    run = tune(bowl, space, trials=99, searcher=samplers.TPESampler())
    assert len({repr(trial.config) for trial in run.trials}) == len(run.trials) == 20


def test_the_options_of_a_suggestion_may_differ_between_trials(tune):
    def fn(config):
        first = bw.suggest("a", bw.integer(1, 3))
        return bw.suggest("b", bw.choice([first, 10 * first]))

    assert len(tune(fn, trials=9, searcher=samplers.TPESampler()).trials) == 6


def test_an_ordered_run_with_pauses_is_the_same_after_a_crash(tune):
    class Crash(bw.Callback):
        reports = 0

        def on_report(self, trial, metrics):
            self.reports += 1
            if self.reports == 25:
                raise SystemExit

    def fn(config):
        for step in bw.steps(8, state={}):
            bw.report(loss=bowl(config) + 1 / (step + 1))

    def search(**more):
        options = {"scheduler": "auto", "ordered": True, "parallel": 2, "trials": 24}
        return tune(fn, SPACE, searcher=MAKERS["tpe"](), **options, **more)

    with pytest.raises(SystemExit):
        search(path="run", callbacks=[Crash()])
    assert essence(search(path="run")) == essence(search())
