"""Fitting and scoring a candidate on one fold, exactly as scikit-learn's own searches do."""

from __future__ import annotations

import numbers
from typing import Any

from sklearn.base import clone, is_classifier
from sklearn.model_selection import RandomizedSearchCV, check_cv
from sklearn.model_selection._validation import _fit_and_score
from sklearn.utils.parallel import Parallel, delayed

from budwood.integrations._sklearn.folder import Splits, with_all_objects
from budwood.integrations._sklearn.race import Fit, Report
from budwood.integrations._sklearn.results import to_report


class CrossValidation:
    """The data, splits and scorer of one call of `fit`. It fits candidates on single folds."""

    def __init__(self, search: RandomizedSearchCV, X: Any, y: Any, params: dict[str, Any]) -> None:
        self._search = search
        self._X = X
        self._y = y
        self._params = params
        self._estimator = clone(search.estimator)
        self.scorer, _ = search._get_scorers()
        self._has_several_metrics = isinstance(search.scoring, list | tuple | dict)
        self.routed = search._get_routed_params_for_fit(params)
        self.parallel = Parallel(n_jobs=search.n_jobs, pre_dispatch=search.pre_dispatch)

        self._splitter = check_cv(search.cv, y, classifier=is_classifier(search.estimator))
        # The data are split once, since candidates can be compared only on the same folds.
        self.splits: Splits = list(self._splitter.split(X, y, **self.routed.splitter.split))
        if not self.splits:
            raise ValueError(
                "cv gave no splits. If it is a generator, it may be used up: give a list instead"
            )

    @property
    def draws_splits_anew(self) -> bool:
        """True if the splitter shuffles, and has no fixed seed."""
        seed = getattr(self._splitter, "random_state", 0)
        return getattr(self._splitter, "shuffle", True) and not isinstance(seed, numbers.Integral)

    def may_drop(self) -> bool:
        """Return False if the user may choose by something else than the objective."""
        refit = self._search.refit
        return not callable(refit) and (bool(refit) or not self._has_several_metrics)

    def what_scores_depend_on(self) -> dict[str, Any]:
        """Return all that must stay the same in a continued search, by the user's names for it."""
        search = self._search
        followed_metric = search.refit if isinstance(search.refit, str) else None
        return {
            "X": with_all_objects(self._X),
            "y": with_all_objects(self._y),
            "the arguments of fit": self._params,
            "estimator": self._estimator,
            "cv": [self.splits, repr(self._splitter) if self.draws_splits_anew else None],
            "scoring": search.scoring,
            "refit": [followed_metric, callable(search.refit)],
            "error_score": search.error_score,
            "return_train_score": search.return_train_score,
        }

    def run(self, fits: list[Fit]) -> list[Report]:
        search = self._search
        outcomes = self.parallel(self._task(fit) for fit in fits)
        for outcome in outcomes:
            # Only its result shows whether a callable gives several metrics.
            if isinstance(outcome["test_scores"], dict):
                self._has_several_metrics = True
                search._check_refit_for_multimetric(outcome["test_scores"])
        return [to_report(outcome, search.refit) for outcome in outcomes]

    def _task(self, fit: Fit) -> Any:
        search = self._search
        train, test = self.splits[fit.fold]
        return delayed(_fit_and_score)(
            clone(self._estimator),
            self._X,
            self._y,
            parameters=fit.candidate.params,
            train=train,
            test=test,
            fit_params=self.routed.estimator.fit,
            scorer=self.scorer,
            score_params=self.routed.scorer.score,
            error_score=search.error_score,
            return_train_score=search.return_train_score,
            return_times=True,
            verbose=search.verbose,
            candidate_progress=(fit.candidate.id, search.n_iter),
            split_progress=(fit.fold, len(self.splits)),
        )
