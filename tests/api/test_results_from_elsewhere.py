import math
from dataclasses import dataclass

import optuna
import pandas
import pytest

import budwood as bw
from budwood.results.export import FORMATS
from budwood.results.table import columns_of

SPACE = {"x": bw.uniform(0, 1)}
ROWS = [
    {"x": 0.1, "loss": 0.50},
    {"x": 0.1, "loss": 0.52},
    {"x": 0.9, "loss": 0.01},
    {"x": 0.4, "loss": 0.30},
]
OUR_ROW = {"config.x": 0.1, "loss": 1, "steps_done": 1}


def distance(config):
    return 1 + abs(config["x"] - 0.7)


@pytest.fixture
def search(tune):
    def call(fn=distance, space=SPACE, **options):
        defaults = {"backend": "inline", "seed": 0, "minimize": "loss", "scheduler": "auto"}
        return tune(fn, space, **defaults | options)

    return call


def known(run):
    return [trial for trial in run.trials if (trial.reason or "").startswith("known from")]


def pairs(trials):
    return [(trial.config["x"], trial.score) for trial in trials]


def new_study(objective, trials, **options):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), **options)
    study.optimize(objective, trials, catch=ZeroDivisionError)
    return study


def test_known_results_count_as_trials_and_can_win(search):
    run = search(known_results=ROWS, trials=6)
    assert pairs(run.trials[:4]) == [(row["x"], row["loss"]) for row in ROWS]
    assert (len(run.trials), len(known(run))) == (6, 4)
    assert (run.trials[0].repeats, run.trials[0].mean) == (2, 0.51)
    assert (run.best.id, run.best.checkpoint) == (2, None)
    assert "The winner is known from row 3 of the table" in run.findings[0]
    assert pairs(bw.load(run.path).trials) == pairs(run.trials)


def test_a_continued_run_adds_only_the_results_that_are_new(search, capsys):
    search(known_results=ROWS[:2], trials=3, path="run")
    run = search(known_results=ROWS[::-1], trials=6, path="run")
    assert sorted(pairs(known(run))) == sorted((row["x"], row["loss"]) for row in ROWS)
    assert len(run.trials) == 6
    assert not capsys.readouterr().err
    search(known_results=ROWS[:3], trials=6, path="run")
    assert "or taken out (1 in all)" in capsys.readouterr().err


def test_a_grid_runs_only_what_is_not_known(search):
    run = search(space={"x": bw.grid([0.1, 0.2, 0.4, 0.9])}, known_results=ROWS)
    assert [trial.config["x"] for trial in run.trials[4:]] == [0.2]


def test_the_searcher_learns_from_known_results(search):
    rows = [{"x": index / 20, "loss": (index / 20 - 0.72) ** 2} for index in range(21)]
    run = search(known_results=rows, trials=22)
    assert run.trials[-1].config["x"] == pytest.approx(0.72, abs=0.05)


def test_known_results_cost_no_steps_and_are_no_first_steps(search):
    def fn(config):
        for step in bw.steps(4, state={}):
            bw.report(loss=config["x"] + 1 / (step + 1))

    for total_steps in (12, 20):
        run = search(fn, known_results=ROWS, total_steps=total_steps, path="run", ordered=True)
        assert sum(len(trial.history) for trial in run.trials[4:]) == total_steps
    assert any(trial.status == "completed" for trial in run.trials[4:])


def test_a_known_mean_competes_with_whole_means_and_folds_are_still_raced(search):
    def fn(config):
        for fold in bw.steps(5):
            bw.report(loss=1 + config["x"] + fold)

    rows = [{"x": index / 100, "loss": index / 100} for index in range(40)]
    run = search(fn, known_results=rows, score="mean", trials=52, searcher="random")
    assert (run.best.id, run.best.partial) == (0, False)
    assert any(trial.status == "stopped" for trial in run.trials[40:])


def test_known_results_do_not_hide_a_broken_function(search):
    with pytest.raises(bw.RunFailed, match="all 2 trials failed"):
        search(lambda config: 1 / 0, known_results=ROWS, trials=6, path="run")
    run = search(known_results=ROWS, trials=6, path="run")
    assert [trial.status for trial in run.trials] == ["completed"] * 6


def test_outdated_known_results_are_run_again_and_not_added_twice(search):
    search(known_results=ROWS, trials=5, path="run")
    for _ in range(2):
        run = search(
            lambda c: c["x"], known_results=ROWS, trials=5, path="run", rerun_outdated=True
        )
        assert len(run.trials) == 5
        assert all(x == score for x, score in pairs(run.trials))


def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    trial.set_user_attr("folds", [x, 2 * x])
    if trial.number == 1:
        trial.report(-5, 0)
        raise optuna.TrialPruned
    return x / (trial.number != 2)


@pytest.mark.parametrize("as_table", [False, True])
def test_a_study_brings_its_attributes_and_no_pruned_value_wins(search, as_table):
    study = new_study(objective, 6)
    run = search(known_results=study.trials_dataframe() if as_table else study, trials=6)
    assert [trial.status for trial in run.trials[:3]] == ["completed", "stopped", "completed"]
    assert (len(known(run)), run.trials[1].score) == (5, None)
    assert (run.best.config, run.best.score) == (study.best_params, study.best_value)
    assert run.best.notes["folds"] == study.best_trial.user_attrs["folds"]


def test_a_study_serves_a_space_that_is_written_as_code(search):
    def theirs(trial):
        kind = trial.suggest_categorical("kind", ["flat", "deep"])
        return trial.suggest_int("depth", 1, 3) if kind == "deep" else 5

    def ours(config):
        kind = bw.suggest("kind", bw.choice(["flat", "deep"]))
        return bw.suggest("depth", bw.integer(1, 3)) if kind == "deep" else 5

    study = new_study(theirs, 3)
    run = search(ours, None, known_results=study)
    assert [trial.config for trial in run.trials[:3]] == [trial.params for trial in study.trials]
    tried = {str(trial.params) for trial in study.trials}
    assert len(run.trials) - 3 == 4 - len(tried)
    guided = search(ours, None, related_results=study, trials=3)
    assert guided.trials[0].config == study.best_params


def test_the_values_of_a_study_pair_up_by_direction(search):
    def theirs(trial):
        return trial.suggest_float("x", 0, 1), 7

    study = new_study(theirs, 1, directions=["maximize", "minimize"])
    run = search(lambda c: {"loss": 0, "gain": 0}, maximize="gain", known_results=study, trials=2)
    assert run.trials[0].scores == {"loss": 7, "gain": study.trials[0].params["x"]}
    with pytest.raises(ValueError, match=r"directions are \['maximize'\].*minimize='loss'"):
        search(known_results=new_study(objective, 1, direction="maximize"), trials=2)


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_value_of_a_study_with_one_of_our_names_keeps_it(search):
    study = new_study(lambda t: (7, t.suggest_float("x", 0, 0)), 1, directions=["minimize"] * 2)
    study.set_metric_names(["size", "val_loss"])
    options = {"minimize": ["loss", "size"], "known_results": study, "trials": 2}
    run = search(lambda c: {"loss": 1, "size": 1}, **options)
    assert run.trials[0].scores == {"loss": 0, "size": 7}


def test_the_steps_of_a_history_are_not_taken_for_trials(search):
    history = search(trials=1).to_pandas(history=True)
    with pytest.raises(ValueError, match="has a row for each step"):
        search(known_results=history, trials=2)


def test_a_parameter_that_related_results_lack_is_named(search, capsys):
    space = SPACE | {"dropout": bw.uniform(0, 1)}
    search(space=space, related_results=[{"x": 0, "drop_out": 0, "loss": 1}], trials=1)
    assert "no value for dropout, so that is drawn at random. Did you" in capsys.readouterr().err


@dataclass
class Optimizer:
    lr: float


RICH_SPACE = {
    "optimizer": Optimizer(lr=bw.loguniform(1e-5, 1)),
    "model": bw.choice(
        [{"kind": "tree", "depth": bw.integer(1, 9)}, {"kind": "svm", "C": bw.uniform(0, 1)}]
    ),
    "features": bw.choice(["sqrt", 0.5, None, "-all"]),
    "hidden": bw.choice([(8,), (8, 8)]),
    "layers": [bw.integer(1, 3), bw.integer(1, 3)],
    "activation": bw.choice([math.sin, math.cos]),
    "bias": bw.choice([True, False]),
    "dropout": bw.choice([None, {"rate": bw.uniform(0, 1)}]),
    "epochs": 3,
}


@pytest.mark.parametrize("form", ["run", "folder", "frame", "csv", "csv through pandas"])
def test_a_run_comes_back_whole_in_each_of_its_forms(search, form):
    def fn(config):
        return {"loss": config["optimizer"].lr, "size": 2.5}

    old = search(fn, RICH_SPACE, trials=12, searcher="random", path="old")
    with open("old.csv", "wb") as file:
        file.write(FORMATS["csv"](old._rows, columns_of(old._rows)))
    exact_floats = {"float_precision": "round_trip"} if pandas.__version__ < "3" else {}
    sources = {
        "run": old,
        "folder": "old",
        "frame": old.to_pandas(),
        "csv": "old.csv",
        "csv through pandas": pandas.read_csv("old.csv", **exact_floats),
    }
    run = search(fn, RICH_SPACE, known_results=sources[form], trials=13)
    assert [(t.config, t.score) for t in known(run)] == [(t.config, t.score) for t in old.trials]
    assert (run.trials[0].history[0]["size"], run.trials[0].notes) == (2.5, {})


def test_a_result_counts_once_by_whichever_way_it_comes(search):
    old = search(trials=2, path="old")
    new = search(known_results=[old, old.to_pandas()], trials=3, path="new")
    assert len(known(new)) == 2
    old = search(known_results=new, trials=4, path="old")
    assert pairs(old.trials[:3]) == pairs(new.trials)
    assert known(old) == [old.trials[2]]


def test_a_run_with_another_max_steps_is_only_related(search):
    old = search(trials=1, max_steps=3)
    with pytest.raises(ValueError, match="had max_steps=3, but this call has max_steps=9"):
        search(known_results=old, trials=2, max_steps=9)


def test_known_results_take_no_place_among_the_kept_checkpoints(search):
    def fn(config):
        for _ in bw.steps(1, state={}):
            bw.report(loss=distance(config))

    run = search(fn, known_results=ROWS, trials=6, keep_checkpoints=1)
    better, worse = sorted(run.trials[4:], key=lambda trial: trial.score)
    assert (better.checkpoint.step, worse.checkpoint) == (1, None)


@pytest.mark.parametrize("column", ["optimizer", "name", "params.optimizer"])
def test_a_word_picks_its_branch_whatever_the_other_branches_have(search, column):
    options = [{"name": "adam"}, {"name": "sgd", "momentum": bw.uniform(0, 1)}]
    rows = [
        {column: name, "params.momentum": momentum, "metrics.loss": 1}
        for name, momentum in [("adam", 0.1), ("adam", 0.2), ("sgd", 0.3)]
    ]
    run = search(len, {"optimizer": bw.choice(options)}, known_results=rows, trials=4)
    assert [trial.config["optimizer"] for trial in known(run)] == [
        {"name": "adam"},
        {"name": "adam"},
        {"name": "sgd", "momentum": 0.3},
    ]


def test_an_int_is_not_taken_for_the_float_that_a_table_has_made_of_it(search):
    space = {"features": bw.choice([1, 1.0, 2])}
    table = {"param_features": [1.0, 1.0], "loss": [0.1, 0.2]}
    with pytest.raises(ValueError, match="could be any of 2 options"):
        search(space=space, known_results=table)
    cv_results = table | {"params": [{"features": 1}, {"features": 1.0}]}
    run = search(len, space, known_results=cv_results)
    assert [repr(trial.config["features"]) for trial in run.trials] == ["1", "1.0", "2"]


def test_a_spreadsheet_with_decimal_commas_and_further_columns_is_read(search, tmp_path):
    path = tmp_path / "old.csv"
    path.write_text("\ufeffName;x; loss \r\n=a;0,25;0,5\r\nb;0,75;\r\n;;\r\n", encoding="utf-8")
    run = search(known_results=path, trials=2)
    assert (pairs(known(run)), run.best.notes) == ([(0.25, 0.5)], {"Name": "=a"})


def test_results_outside_the_space_are_left_out_aloud(search, capsys):
    rows = [*ROWS, {"x": 2, "loss": 0}]
    run = search(known_results=rows, conditions="x > 0.2", trials=3)
    assert pairs(known(run)) == [(0.9, 0.01), (0.4, 0.3)]
    assert "3 of 5 results are left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([{"x": 0.1, "los": 1}], {}, "no column 'loss'.*Did you mean 'los'"),
        ([{"y": 0.1, "loss": 1}], {}, "row 1 of the table: it has no value for x"),
        ([{"x": 0.1, "loss": "93%"}], {}, "row 1 of the table has loss='93%'"),
        ([{"x": 0.1, "loss": None}], {}, "none of its 1 trials or rows has a finished result"),
        ([{"x": 0.1, "loss": 1, "State": "odd"}], {}, "State='odd'"),
        ([{"x": 0, "param_y": y, "loss": 1} for y in (1, 2)], {}, "differ in the parameter 'y'"),
        ([{"x": 0, "n": 2, "loss": 1}], {"space": SPACE | {"n": 3}}, "n is 2, where the space"),
        (
            [{"x": 0, "n": 2, "loss": 1}],
            {"space": SPACE | {"net": {"n": 3}}},
            "n is 2, .* has net.n=3",
        ),
        ([{"x": 0, "loss": "1,234.5"}], {}, "loss='1,234.5'.*A comma"),
        ([{"x": 0, "loss": 1, "system_attrs_constraints": "(-1, 2)"}], {}, "breaks a constraint"),
        ([{"x": 0, "loss": 1, "system_attrs_constraints:size": 2}], {}, "breaks a constraint"),
        ([OUR_ROW | {"feasible": False}], {}, "breaks a constraint"),
        ([OUR_ROW | {"parent": 0}], {}, "began from a checkpoint"),
        ({"x": 0.1}, {}, "first="),
        (ROWS, {"space": None}, "the call needs a space"),
        (ROWS, {"trials": 4}, "For 4 new trials, give trials=8"),
        (ROWS, {"scheduler": bw.PBT(), "trials": 20}, "Give them as related_results"),
        ("lost.csv", {}, "there is no file or run folder"),
        ("sqlite:///study.db", {}, "optuna.load_study"),
        ("run", {}, "it is this very run"),
    ],
)
def test_results_that_cannot_count_are_refused_before_work(
    search, tmp_path, source, options, message
):
    with pytest.raises((TypeError, ValueError), match=f"known_results: .*{message}"):
        search(known_results=source, **{"trials": 9, "path": "run"} | options)
    assert not (tmp_path / "run").exists()


def test_a_run_with_another_objective_is_only_related(search):
    old = search(lambda c: c["x"], minimize=None, maximize="gain", trials=9, searcher="random")
    with pytest.raises(ValueError, match="give it as related_results"):
        search(known_results=old, trials=20)
    run = search(related_results=old, trials=3)
    assert run.trials[0].config == old.best.config
    assert run.trials[0].score == distance(old.best.config)


def test_related_results_give_the_best_configurations_that_differ(search):
    best = [0.5, 0.51, 0.9, 7, 0.2]
    rows = [{"x": x, "loss": rank} for rank, x in enumerate(best + [0] * 10)]
    space = SPACE | {"new": bw.choice([1])}
    search(space=space, related_results=rows, trials=9, path="run")
    run = search(space=space, related_results=rows, trials=15, path="run")
    assert [trial.config["x"] for trial in run.trials[:3]] == [0.5, 0.9, 0.2]
    assert not known(run)
    assert len({trial.config["x"] for trial in run.trials}) == 15


def test_a_related_number_beyond_the_space_moves_to_its_edge(search):
    space = SPACE | {"width": bw.choice([8, 64])}
    run = search(space=space, related_results=[{"x": 7, "width": 50, "loss": 1}], trials=1)
    assert run.trials[0].config == {"x": 1, "width": 64}
    with pytest.raises(ValueError, match="has none of the space's parameters"):
        search(related_results=[{"y": 7, "loss": 1}], trials=1)


def test_tuners_that_share_a_folder_take_the_results_in_once(tmp_path):
    options = {"minimize": "loss", "path": tmp_path / "run", "known_results": ROWS}
    for guess in (0.3, 0.6):
        with bw.Tuner(SPACE, related_results=[{"x": guess, "loss": 9}], **options) as tuner:
            tuner.tell(tuner.ask(), 1)
    assert pairs(tuner.run.trials) == [
        *((row["x"], row["loss"]) for row in ROWS),
        (0.3, 1),
        (0.6, 1),
    ]


def test_a_repeated_configuration_in_first_is_pointed_out(tmp_path, capsys):
    bw.Tuner(SPACE, minimize="loss", first=[{"x": 0}, {"x": 0}], path=tmp_path / "run").close()
    assert "first[1] equals first[0]" in capsys.readouterr().err


@pytest.mark.parametrize(("guess", "random_trials"), [(0.7, 3), (0, 4)])
def test_only_a_guide_that_beats_chance_spares_random_trials(search, guess, random_trials):
    related = [{"x": guess, "loss": 1}]
    guided = search(related_results=related, trials=6)
    at_random = search(related_results=related, trials=6, searcher="random")
    are_equal = [
        one.config == other.config
        for one, other in zip(guided.trials, at_random.trials, strict=True)
    ]
    assert are_equal.index(False) == 1 + random_trials
