"""Candidates are dropped early, and the results say so."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest

from budwood.integrations.sklearn import SearchCV
from tests.integrations.sklearn_search.models import ROWS, SPACE, Parabola, assert_same_results


def search(**options):
    return SearchCV(Parabola(), SPACE, **{"n_iter": 15, "random_state": 0} | options).fit(ROWS)


@pytest.mark.parametrize("n_jobs", [1, 2, 8])
def test_a_dropped_candidate_has_no_mean_and_ranks_behind_every_whole_one(n_jobs):
    with joblib.parallel_config(backend="threading"):
        found = search(n_iter=25, n_jobs=n_jobs, return_train_score=True)
    results = found.cv_results_
    is_whole = results["n_splits_run"] == 5
    assert len(is_whole) == 25
    assert is_whole[found.best_index_] and not is_whole.all()
    assert found.best_params_["x"] == pytest.approx(0.3, abs=0.02)
    assert found.best_score_ == pytest.approx(found.best_estimator_.score(ROWS))
    assert results["rank_test_score"][is_whole].max() < results["rank_test_score"][~is_whole].min()
    for fold in range(5):
        was_run = results["n_splits_run"] > fold
        np.testing.assert_array_equal(np.isfinite(results[f"split{fold}_test_score"]), was_run)
    for key in ("mean_test_score", "std_test_score", "mean_train_score"):
        np.testing.assert_array_equal(np.isfinite(results[key]), is_whole)
    assert np.isfinite(results["mean_fit_time"]).all()


def test_the_first_candidates_cover_the_range_evenly():
    drawn = search(n_iter=4).cv_results_["param_x"]
    assert sorted(int(4 * x) for x in drawn) == [0, 1, 2, 3]


def test_the_metric_that_refit_names_is_the_one_that_is_searched():
    scoring = {"large": lambda model, rows: model.x, "small": lambda model, rows: -model.x}
    assert search(scoring=scoring, refit="small").best_params_["x"] < 0.02


def test_no_candidate_is_dropped_if_the_user_chooses_the_winner():
    chosen = search(n_iter=6, refit=lambda results: results["mean_test_score"].argmin())
    assert chosen.cv_results_["rank_test_score"][chosen.best_index_] == 6
    undecided = search(n_iter=6, scoring=lambda model, rows: {"a": model.x, "b": 0}, refit=False)
    for each in (chosen, undecided):
        assert set(each.cv_results_["n_splits_run"]) == {5}


def test_the_best_candidate_is_whole_even_if_no_score_is_finite():
    with pytest.warns(UserWarning, match="3 of 3 candidates have a non-finite test_score"):
        found = search(n_iter=3, scoring=lambda model, rows: np.nan)
    assert found.cv_results_["n_splits_run"][found.best_index_] == 5
    assert np.isnan(found.best_score_)


def test_random_state_alone_decides_the_search_even_on_threads():
    with ThreadPoolExecutor(3) as threads:
        one, same, other = threads.map(lambda seed: search(random_state=seed), [0, 0, 1])
    assert_same_results(one.cv_results_, same.cv_results_)
    assert one.cv_results_["params"] != other.cv_results_["params"]
    first, second = (search(n_iter=2, random_state=np.random.RandomState(0)) for _ in range(2))
    assert_same_results(first.cv_results_, second.cv_results_)


def test_a_search_with_no_path_leaves_no_folder_even_if_it_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    search(n_iter=2)
    with pytest.raises(ZeroDivisionError):
        search(scoring=lambda model, rows: 1 / 0, error_score="raise")
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_it_works_with_joblibs_processes_and_inside_them(scripts, request):
    source = """
    from sklearn.model_selection import cross_val_score
    from budwood.integrations.sklearn import SearchCV
    from tests.integrations.sklearn_search.models import *

    search = SearchCV(Parabola(), SPACE, random_state=0)
    nested = cross_val_score(search, ROWS, cv=2, n_jobs=2, error_score="raise")
    assert nested.tolist() == cross_val_score(search, ROWS, cv=2).tolist()

    search.set_params(n_jobs=2, pre_dispatch=3)
    assert_same_results(search.fit(ROWS).cv_results_, search.fit(ROWS).cv_results_)
    search.set_params(n_iter=2, scoring=lambda model, rows: os.getpid()).fit(ROWS)
    assert os.getpid() not in search.cv_results_["split0_test_score"]
    """
    root = request.config.rootpath
    scripts.run(source, env={"PYTHONPATH": f"{root / 'src'}:{root}"})
