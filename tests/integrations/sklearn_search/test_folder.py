"""With a `path`, a search continues, and never with the scores of another problem."""

import runpy
import signal

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import sparse, stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_score

import budwood as bw
from budwood.cli.main import main
from budwood.integrations.sklearn import SearchCV
from tests.integrations.sklearn_search.models import ROWS, SPACE, Parabola, assert_same_results


def search(rows=ROWS, y=None, **options):
    arguments = {"estimator": Parabola(), "param_distributions": SPACE, "n_iter": 3, "path": "run"}
    return SearchCV(**arguments | options).fit(rows, y)


def test_a_search_that_was_killed_ends_as_an_unbroken_one(scripts, request, monkeypatch):
    script = scripts.write("""
    from budwood.integrations.sklearn import SearchCV
    from tests.integrations.sklearn_search.models import *

    def scoring(model, rows):
        with open("fits", "a") as file:
            file.write(".")
        if str(os.path.getsize("fits")) == os.environ["KILL_AT"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return model.score(rows)

    space = SPACE | {"other": [Parabola(x=1), Parabola(x=2)]}
    options = {"n_iter": 12, "scoring": scoring, "random_state": 0, "return_train_score": True}
    continued = SearchCV(Parabola(), space, path="run", **options).fit(ROWS)
    fits = os.path.getsize("fits")
    unbroken = SearchCV(Parabola(), space, **options).fit(ROWS)
    """)
    root = request.config.rootpath
    environment = {"PYTHONPATH": f"{root / 'src'}:{root}", "KILL_AT": "25"}
    scripts.finish(scripts.start(script, env=environment), code=-signal.SIGKILL)
    status = CliRunner().invoke(main, ["status", "run", "--once"]).output
    state, counts = status.splitlines()[:2]
    assert "not running" in state
    assert "pending" in counts and "running" not in counts and counts.endswith(" steps")

    monkeypatch.setenv("KILL_AT", "")
    found = runpy.run_path(script, run_name="__main__")
    results = found["continued"].cv_results_
    assert_same_results(results, found["unbroken"].cv_results_)
    # Each fit is scored twice, and at most the folds of one candidate are done again.
    assert found["fits"] <= 2 * (results["n_splits_run"].sum() + 5)

    run = bw.load("run")
    assert run.best.id == found["continued"].best_index_
    assert run.best.score == pytest.approx(found["continued"].best_score_)
    assert [len(trial.history) for trial in run.trials] == results["n_splits_run"].tolist()
    assert {trial.status for trial in run.trials} == {"completed", "stopped"}


@pytest.mark.filterwarnings("ignore")
def test_a_finished_search_is_read_back_whole_with_its_metrics_and_failures():
    options = {
        "estimator": Parabola(fails_above=0.5),
        "param_distributions": {"x": [0.1, 0.3, 0.9]},
        "scoring": lambda model, rows: {"a": model.score(rows), "b": np.inf},
        "refit": "a",
    }
    first = search(**options).cv_results_
    with pytest.warns(match="x is too large"):
        second = search(**options).cv_results_
    assert_same_results(first, second)
    np.testing.assert_array_equal(first["mean_fit_time"], second["mean_fit_time"])


def test_a_higher_n_iter_goes_on_with_the_seed_and_the_folds_that_were_drawn_at_first(capsys):
    first = search(cv=KFold(2, shuffle=True)).cv_results_
    second = search(cv=KFold(2, shuffle=True), n_iter=6).cv_results_
    assert second["params"][:3] == first["params"]
    ease_of_first_fold = second["split0_test_score"] + (second["param_x"].data - 0.3) ** 2
    assert ease_of_first_fold == pytest.approx([ease_of_first_fold[0]] * 6)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"rows": ROWS + np.eye(20, 1)}, "X"),
        ({"y": np.zeros(20)}, "y"),
        ({"estimator": Parabola(other=1)}, "estimator"),
        ({"param_distributions": {"x": stats.uniform(0, 0.5)}}, "param_distributions"),
        ({"cv": 4}, "cv"),
        ({"cv": KFold(5, shuffle=True)}, "cv"),
        ({"scoring": lambda model, rows: 0}, "scoring"),
        ({"refit": lambda results: 0}, "refit"),
        ({"return_train_score": True}, "return_train_score"),
    ],
)
def test_a_call_whose_scores_would_differ_is_refused_and_changes_nothing(change, name):
    first = search(n_iter=1)
    with pytest.raises(ValueError, match=f"other values of {name}, so"):
        search(**change)
    assert_same_results(first.cv_results_, search(n_iter=1).cv_results_)


@pytest.mark.parametrize("convert", [pd.DataFrame, sparse.csr_matrix])
def test_data_are_known_by_their_values(convert):
    options = {"estimator": Ridge(), "param_distributions": {"alpha": stats.expon()}, "n_iter": 1}
    rows = convert(ROWS)
    for each in (rows, rows, convert(ROWS)):
        search(each, ROWS[:, 0], **options)
    with pytest.raises(ValueError, match="other values of X, so"):
        search(convert(ROWS * 2), ROWS[:, 0], **options)


@pytest.mark.parametrize("convert", [list, pd.DataFrame])
def test_one_changed_text_among_more_than_a_digest_reads_is_noticed(convert, monkeypatch):
    monkeypatch.setattr("budwood.identity.data._MOST_PLAIN_ITEMS", 2)
    texts = list("abcdefghij")
    options = {"n_iter": 1, "scoring": lambda model, rows: 0}
    search(convert(texts), **options)
    search(convert(texts), **options)
    texts[1] = "changed"
    with pytest.raises(ValueError, match="other values of X, so"):
        search(convert(texts), **options)


def test_the_outer_folds_of_a_nested_search_cannot_share_a_path():
    nested = SearchCV(Parabola(), SPACE, n_iter=1, path="run")
    with pytest.raises(ValueError, match="Leave path out"):
        cross_val_score(nested, ROWS, cv=2, error_score="raise")


def test_a_folder_that_is_in_use_or_holds_something_else_is_refused(tmp_path):
    with pytest.raises(bw.StorageError, match="another search is running"):
        search(scoring=lambda model, rows: search(), error_score="raise")
    with bw.Tuner({"x": bw.uniform(0, 1)}, maximize="score", score="mean", path="other") as tuner:
        tuner.tell(tuner.ask(), 1.0)
    with pytest.raises(ValueError, match="not made by SearchCV"):
        search(path="other")
    with pytest.raises(bw.StorageError, match="not a run folder"):
        search(path=tmp_path)
