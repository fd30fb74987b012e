"""Changing the class's name ports a `RandomizedSearchCV`."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import make_scorer, r2_score
from sklearn.model_selection import GroupKFold, KFold, RandomizedSearchCV, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC
from sklearn.utils import estimator_checks

import budwood as bw
from budwood.integrations.sklearn import SearchCV
from tests.integrations.sklearn_search.models import ROWS, SPACE, Parabola

X, Y = make_classification(40, n_features=5, random_state=0)
WEIGHTS = np.linspace(0.1, 3, 40)
GROUPS = np.arange(40) % 4
ALPHAS = {"alpha": [0.1, 10.0, 1000.0]}


def two_metrics(estimator, x, y):
    return {"error": -abs(estimator.predict(x) - y).mean(), "score": estimator.score(x, y)}


def assert_like_randomized_search(estimator, space, x, fit_params, **options):
    """Both searches try the three candidates of `space`, and must agree on every fold they ran."""
    options = {"n_iter": 3, "cv": 3, "random_state": 0, "return_train_score": True} | options
    ours = SearchCV(estimator, space, **options).fit(x, Y, **fit_params)
    theirs = RandomizedSearchCV(estimator, space, **options).fit(x, Y, **fit_params)

    def attributes(search):
        return {name for name in dir(search) if not name.startswith("_") and hasattr(search, name)}

    assert attributes(ours) == attributes(theirs) | {"path"}
    assert set(ours.cv_results_) == {*theirs.cv_results_, "n_splits_run"}
    assert (ours.n_splits_, ours.multimetric_) == (theirs.n_splits_, theirs.multimetric_)
    assert type(ours.scorer_) is type(theirs.scorer_)
    for row, params in enumerate(ours.cv_results_["params"]):
        their_row = theirs.cv_results_["params"].index(params)
        splits_run = ours.cv_results_["n_splits_run"][row]
        prefixes = tuple(f"split{fold}_" for fold in range(splits_run))
        if splits_run == ours.n_splits_:
            prefixes += ("mean_test", "std_test", "mean_train", "std_train")
        for key, column in theirs.cv_results_.items():
            assert getattr(column, "dtype", None) == getattr(ours.cv_results_[key], "dtype", None)
            if key.startswith(prefixes):
                assert ours.cv_results_[key][row] == pytest.approx(column[their_row]), key
    if hasattr(theirs, "best_score_"):
        assert ours.best_score_ == pytest.approx(theirs.best_score_)
    if hasattr(theirs, "best_estimator_") and ours.best_params_ == theirs.best_params_:
        np.testing.assert_array_equal(ours.predict(x), theirs.predict(x))
    return ours


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"refit": False},
        {"scoring": "neg_mean_absolute_error"},
        {"scoring": ["neg_max_error", "r2"], "refit": "r2"},
        {"scoring": {"a": "r2", "b": make_scorer(r2_score)}, "refit": False},
        {"scoring": two_metrics, "refit": "score"},
        {"scoring": two_metrics, "refit": False},
        {"cv": [(np.arange(25), np.arange(25, 40))]},
        {"return_train_score": False},
    ],
)
def test_each_option_gives_the_scores_and_attributes_of_a_randomized_search(options):
    assert_like_randomized_search(Ridge(), ALPHAS, X, {}, **options)


@pytest.mark.parametrize("x", [pd.DataFrame(X, columns=list("abcde")), sparse.csr_array(X)])
def test_data_frames_and_sparse_matrices_are_taken(x):
    assert_like_randomized_search(Ridge(), ALPHAS, x, {})


def test_a_precomputed_kernel_is_split_along_both_axes():
    assert_like_randomized_search(SVC(kernel="precomputed"), {"C": [1e-4, 1e-3, 1]}, X @ X.T, {})


def test_groups_and_weights_reach_the_splitter_the_estimator_and_the_scorer():
    fit_params = {"groups": GROUPS, "sample_weight": WEIGHTS}
    assert_like_randomized_search(Ridge(), ALPHAS, X, fit_params, cv=GroupKFold(4))


def test_metadata_is_routed_as_requested():
    with sklearn.config_context(enable_metadata_routing=True):
        assert_like_randomized_search(
            Ridge().set_fit_request(sample_weight="for_fit"),
            ALPHAS,
            X,
            {"groups": GROUPS, "for_fit": WEIGHTS, "for_score": WEIGHTS[::-1]},
            cv=GroupKFold(4),
            scoring=make_scorer(r2_score).set_score_request(sample_weight="for_score"),
        )


def test_a_pipeline_is_searched_over_a_list_of_dicts_with_estimators_as_values():
    ridge = RidgeClassifier()
    space = [
        {"model": [ridge], "model__class_weight": [None, {0: 1, 1: 5}], "scale": ["passthrough"]},
        {"model": [GaussianNB()], "scale": [MinMaxScaler()]},
    ]
    pipeline = Pipeline([("scale", StandardScaler()), ("model", SVC())])
    search = assert_like_randomized_search(pipeline, space, X, {})
    assert search.cv_results_["param_model__class_weight"].mask.sum() == 1
    assert not hasattr(ridge, "coef_")
    copy = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(copy.predict(X), search.predict(X))
    assert not hasattr(clone(search), "cv_results_")


class Layers:
    def rvs(self, random_state):
        return (8,) * random_state.randint(1, 4)


class PowersOfTwo:
    def rvs(self, random_state):
        return 2 ** random_state.randint(30)


@pytest.mark.parametrize(
    ("values", "is_allowed"),
    [
        (stats.randint(3, 6), lambda value: type(value) is int and 3 <= value < 6),
        (stats.expon(5), lambda value: value >= 5),
        (stats.uniform, lambda value: 0 <= value <= 1),
        (stats.dirichlet([1, 1]), lambda value: value.shape == (1, 2)),
        (stats.norm([0, 0]), lambda value: value.shape == (2,)),
        (Layers(), lambda value: value in [(8,), (8, 8), (8, 8, 8)]),
        (PowersOfTwo(), lambda value: value.bit_count() == 1),
        (range(10**9, 0, -7), lambda value: value in range(10**9, 0, -7)),
        (np.logspace(-3, 3, 500), lambda value: value in np.logspace(-3, 3, 500)),
        (np.array(["a", "b"]), lambda value: value in ("a", "b")),
        ([1, 1.0, True, None, np.nan], lambda value: repr(value) in "1.0 True None nan"),
        ([[1], [1, 2]], lambda value: value in ([1], [1, 2])),
        (bw.integer(1, 99, log=True), lambda value: value in range(1, 100)),
    ],
)
def test_each_kind_of_distribution_gives_its_own_values(values, is_allowed):
    search = SearchCV(Parabola(), SPACE | {"other": values}, n_iter=9, cv=2, random_state=0)
    drawn = [params["other"] for params in search.fit(ROWS).cv_results_["params"]]
    assert all(map(is_allowed, drawn))
    assert len(set(map(repr, drawn))) > 1


@pytest.mark.parametrize("space", [{}, {"x": [0.5]}, [{}, {"x": [0.1, 0.1]}]])
def test_a_space_with_fewer_candidates_than_n_iter_is_tried_once_with_a_warning(space, capsys):
    with pytest.warns(UserWarning, match=r"only [12] different candidates.*n_iter=10"):
        search = SearchCV(Parabola(), space).fit(ROWS)
    assert len(search.cv_results_["params"]) == max(len(space), 1)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"other": "rbf"}, {}, "'rbf' for 'other'.*Put a single value in a list"),
        ({"x": 0.5}, {}, "needs a list or a distribution"),
        ({"x": []}, {}, "no values for 'x'"),
        ([], {}, "empty list"),
        ({"z": [1]}, {}, "Invalid parameter 'z'"),
        (SPACE, {"n_iter": 0}, "'n_iter' parameter of SearchCV"),
        (SPACE, {"path": 3}, "'path' parameter of SearchCV"),
        (SPACE, {"cv": iter([])}, "cv gave no splits"),
        (SPACE, {"scoring": ["r2", "neg_max_error"]}, "refit must be set"),
        (SPACE, {"scoring": lambda *_: {"a": 1}, "refit": "b"}, "refit must be set"),
    ],
)
def test_a_mistake_is_named(space, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SearchCV(Parabola(), space, **options).fit(ROWS)


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_a_fit_that_fails_gets_the_error_score_or_raises():
    def search(**options):
        space = {"x": [0.2, 0.9]}
        return SearchCV(Parabola(fails_above=0.5), space, n_iter=2, **options).fit(ROWS)

    with pytest.warns(FitFailedWarning, match="x is too large"):
        assert search().best_params_ == {"x": 0.2}
    with pytest.warns(FitFailedWarning):
        results = search(error_score=-99, scoring=lambda *_: {"a": 1}, refit="a").cv_results_
    assert sorted(results["split0_test_a"]) == [-99, 1]
    with pytest.raises(ArithmeticError, match="x is too large"):
        search(error_score="raise")
    with pytest.raises(ValueError, match="All the 15 fits failed"):
        SearchCV(Parabola(fails_above=-1), SPACE, n_iter=3).fit(ROWS)


def test_verbose_says_how_many_fits_were_run_and_then_lists_them(capsys):
    search = SearchCV(Parabola(), SPACE, n_iter=3, verbose=2).fit(ROWS)
    output = capsys.readouterr().out
    fit_count = search.cv_results_["n_splits_run"].sum()
    assert f"took {fit_count} of 15 fits" in output
    assert output.count("[CV] END") == fit_count


def test_callbacks_are_not_ignored_in_silence():
    callback = pytest.importorskip("sklearn.callback").ProgressBar()
    with pytest.warns(UserWarning, match="does not call the callbacks"):
        SearchCV(Parabola(), SPACE, n_iter=1).set_callbacks(callback).fit(ROWS)


def test_a_nested_search_scores_as_it_does_by_hand():
    search = SearchCV(Ridge(), {"alpha": stats.loguniform(0.1, 100)}, n_iter=3, random_state=0)
    by_hand = [
        clone(search).fit(X[train], Y[train]).score(X[test], Y[test])
        for train, test in KFold(2).split(X)
    ]
    assert cross_val_score(search, X, Y, cv=2).tolist() == by_hand


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [Ridge(), RidgeClassifier()])
def test_it_passes_the_estimator_checks_that_a_randomized_search_passes(estimator):
    arguments = {"n_iter": 2, "cv": 2, "error_score": "raise", "random_state": 0}
    ours = SearchCV(estimator, {"alpha": [0.1, 1.0]}, **arguments)
    theirs = RandomizedSearchCV(estimator, {"alpha": [0.1, 1.0]}, **arguments)
    outcomes = estimator_checks.check_estimator(ours, on_fail=None)
    failed = {each["check_name"] for each in outcomes if each["status"] == "failed"}
    assert sum(each["status"] == "passed" for each in outcomes) > 40
    for search, check in estimator_checks.estimator_checks_generator(theirs):
        if check.func.__name__ in failed:
            with pytest.raises(Exception):  # noqa: B017
                check(search)


def test_the_arguments_are_those_of_a_randomized_search():
    def defaults(cls):
        return {name: each.default for name, each in inspect.signature(cls).parameters.items()}

    assert defaults(SearchCV) == defaults(RandomizedSearchCV) | {"path": None}
