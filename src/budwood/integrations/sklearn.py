"""`SearchCV`, which takes the place of scikit-learn's `RandomizedSearchCV`."""

from __future__ import annotations

import numbers
import os
import tempfile
import time
import warnings
from contextlib import ExitStack
from typing import Any, ClassVar, Self

import numpy as np

from budwood.api.tuner import Tuner
from budwood.errors import needs
from budwood.files import AnyPath

with needs("sklearn", "budwood.integrations.sklearn"):
    from joblib import effective_n_jobs
    from sklearn.base import clone
    from sklearn.model_selection import RandomizedSearchCV
    from sklearn.model_selection._validation import _warn_or_raise_about_fit_failures
    from sklearn.utils import check_random_state, indexable
    from sklearn.utils.validation import _check_method_params

    from budwood.integrations._sklearn.algorithms import CandidateSearcher, FoldScheduler
    from budwood.integrations._sklearn.folder import open_folder
    from budwood.integrations._sklearn.race import OBJECTIVE, Candidate, Race
    from budwood.integrations._sklearn.results import metric_names, tabulate
    from budwood.integrations._sklearn.space import SearchSpace
    from budwood.integrations._sklearn.validation import CrossValidation

__all__ = ["SearchCV"]

_FITS_PER_WORKER = 2
"""A round has so many fits for each worker, so that one slow fit leaves the others less idle."""


class SearchCV(RandomizedSearchCV):  # type: ignore[misc]
    """A replacement for `RandomizedSearchCV` that learns as it goes, and drops poor candidates.

    Each candidate is chosen from the scores so far, and is dropped once its first folds show that
    it is behind the leader. The attributes are those of `RandomizedSearchCV`. In `cv_results_`, the
    extra column `n_splits_run` says how many folds each candidate ran. A dropped candidate has NaN
    for its other folds and for its mean, and is never the best.

    Args:
        estimator, scoring, refit, cv, verbose, error_score, return_train_score: These mean the same
            as in `RandomizedSearchCV`.
        param_distributions: The space, as for `RandomizedSearchCV`. It may also hold Budwood's own
            distributions.
        n_iter: The number of candidates.
        n_jobs: The number of fits that joblib runs at once.
        pre_dispatch: This can only lower the number of fits that are sent to joblib at once.
        random_state: The seed, which makes the search repeatable for one value of `n_jobs`.
        path: A run folder. The same call then continues the search, whether it finished or was
            killed, and the dashboard can show the search. With None, no folder is left behind.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **RandomizedSearchCV._parameter_constraints,
        "path": [str, os.PathLike, None],
    }

    def __init__(
        self,
        estimator: Any,
        param_distributions: Any,
        *,
        n_iter: int = 10,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        random_state: Any = None,
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        path: AnyPath | None = None,
    ) -> None:
        super().__init__(
            estimator,
            param_distributions,
            n_iter=n_iter,
            scoring=scoring,
            n_jobs=n_jobs,
            refit=refit,
            cv=cv,
            verbose=verbose,
            pre_dispatch=pre_dispatch,
            random_state=random_state,
            error_score=error_score,
            return_train_score=return_train_score,
        )
        self.path = path

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Run the search on `X` and `y`, and with `refit` fit the best candidate on all the data.

        `params` go to the estimator, the scorer and the splitter, as in `RandomizedSearchCV`.
        """
        self._validate_params()
        if getattr(self, "_skl_callbacks", None):
            warnings.warn(
                "SearchCV does not call the callbacks of set_callbacks. To follow the search, "
                "give verbose=, or give path= and open the dashboard",
                stacklevel=2,
            )
        X, y = indexable(X, y)
        validation = CrossValidation(self, X, y, _check_method_params(X, params=params))
        candidates = self._search(validation)
        _warn_or_raise_about_fit_failures(
            [{"fit_error": fold.get("fit_error")} for each in candidates for fold in each.folds],
            self.error_score,
        )

        self.n_splits_ = len(validation.splits)
        self.multimetric_ = bool(metric_names(candidates))
        self.scorer_ = getattr(validation.scorer, "_scorers", validation.scorer)
        results = tabulate(candidates, self.n_splits_, self.return_train_score)
        if self.refit or not self.multimetric_:
            self._choose_best(results)
        if self.refit:
            self._refit(X, y, validation.routed.estimator.fit)
        self.cv_results_ = results
        return self

    def _search(self, validation: CrossValidation) -> list[Candidate]:
        with ExitStack() as stack:
            if self.path is None:
                seed = self._draw_seed()
                space = SearchSpace(self.param_distributions, seed)
                path = stack.enter_context(tempfile.TemporaryDirectory(prefix="budwood-"))
            else:
                seed, space = self._open_folder(stack, self.path, validation)
                path = os.fspath(self.path)
            tuner = Tuner(
                space.tree,
                maximize=OBJECTIVE,
                score="mean",
                trials=self.n_iter,
                max_steps=len(validation.splits),
                searcher=CandidateSearcher(),
                scheduler=FoldScheduler(validation.may_drop),
                path=path,
                seed=seed,
            )
            stack.enter_context(tuner)
            stack.enter_context(validation.parallel)
            return self._race(tuner, space, validation)

    def _draw_seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _open_folder(
        self, stack: ExitStack, path: AnyPath, validation: CrossValidation
    ) -> tuple[int, SearchSpace]:
        """Begin the search in the folder, or make sure that the folder holds this very search."""
        folder = stack.enter_context(open_folder(path))
        has_fixed_seed = isinstance(self.random_state, numbers.Integral)
        seed = self._draw_seed() if has_fixed_seed or folder.seed is None else folder.seed
        space = SearchSpace(self.param_distributions, seed)
        if validation.draws_splits_anew:
            validation.splits = folder.keep_splits(validation.splits)
        parts = validation.what_scores_depend_on()
        folder.require_same_search(
            parts | {"param_distributions": space.tree, "random_state": seed}, seed
        )
        return seed, space

    def _race(
        self, tuner: Tuner, space: SearchSpace, validation: CrossValidation
    ) -> list[Candidate]:
        n_splits = len(validation.splits)
        workers = effective_n_jobs(self.n_jobs)
        width = 1 if workers == 1 else _FITS_PER_WORKER * workers
        if self.verbose > 0:
            print(f"Racing {self.n_iter} candidates, each on up to {n_splits} folds")
        race = Race(
            tuner, space, validation.run, n_iter=self.n_iter, n_splits=n_splits, width=width
        )
        candidates = race.run()
        if self.verbose > 0:
            fit_count = sum(len(candidate.folds) for candidate in candidates)
            print(f"The search took {fit_count} of {len(candidates) * n_splits} fits")
        if len(candidates) < self.n_iter:
            warnings.warn(
                f"param_distributions has only {len(candidates)} different candidates, which is "
                f"fewer than n_iter={self.n_iter}",
                stacklevel=4,
            )
        return candidates

    def _choose_best(self, results: dict[str, Any]) -> None:
        metric = self.refit if self.multimetric_ else "score"
        self.best_index_ = self._select_best_index(self.refit, metric, results)
        self.best_params_ = results["params"][self.best_index_]
        if not callable(self.refit):
            self.best_score_ = results[f"mean_test_{metric}"][self.best_index_]

    def _refit(self, X: Any, y: Any, fit_params: dict[str, Any]) -> None:
        # A value may be an estimator of the user's, which must stay unfitted.
        best = clone(self.estimator).set_params(**clone(self.best_params_, safe=False))
        data = (X,) if y is None else (X, y)
        began = time.perf_counter()
        best.fit(*data, **fit_params)
        self.refit_time_ = time.perf_counter() - began
        self.best_estimator_ = best
        if hasattr(best, "feature_names_in_"):
            self.feature_names_in_ = best.feature_names_in_
