"""From the outcome of a fit to its report, and from all the reports to `cv_results_`."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.model_selection._search import _yield_masked_array_for_each_param

from budwood import limits
from budwood.integrations._sklearn.race import OBJECTIVE, Candidate, Report


def to_report(outcome: dict[str, Any], refit: Any) -> Report:
    """Flatten what scikit-learn says of one fit. Of several metrics, `refit` is the objective."""
    report: Report = {"fit_time": outcome["fit_time"], "score_time": outcome["score_time"]}
    test_scores = outcome["test_scores"]
    if isinstance(test_scores, dict):
        followed = refit if isinstance(refit, str) else next(iter(test_scores))
        report[OBJECTIVE] = float(test_scores[followed])
        report |= {f"test_{name}": float(score) for name, score in test_scores.items()}
    else:
        report[OBJECTIVE] = float(test_scores)

    train_scores = outcome.get("train_scores", {})
    if not isinstance(train_scores, dict):
        train_scores = {"score": train_scores}
    report |= {f"train_{name}": float(score) for name, score in train_scores.items()}
    if outcome["fit_error"] is not None:
        report["fit_error"] = outcome["fit_error"][-limits.METRIC_TEXT_CHARACTERS :]
    return report


def metric_names(candidates: list[Candidate]) -> list[str]:
    """Return the names of the metrics, or an empty list if the scorer gives a single number."""
    keys = dict.fromkeys(key for each in candidates for report in each.folds for key in report)
    return [key.removeprefix("test_") for key in keys if key.startswith("test_")]


def tabulate(candidates: list[Candidate], n_splits: int, has_train_scores: bool) -> dict[str, Any]:
    """Return `cv_results_`. A fold that was not run is NaN, and so is the mean of its row."""

    def by_fold(key: str) -> np.ndarray:
        table = np.full((len(candidates), n_splits), np.nan)
        for row, candidate in zip(table, candidates, strict=True):
            # If a callable that gives several metrics has failed, there is only the `error_score`.
            values = [report.get(key, report[OBJECTIVE]) for report in candidate.folds]
            row[: len(values)] = values
        return table

    results: dict[str, Any] = {}
    for key in ("fit_time", "score_time"):
        seconds = by_fold(key)
        results[f"mean_{key}"] = np.nanmean(seconds, axis=1)
        results[f"std_{key}"] = np.nanstd(seconds, axis=1)
    params = [candidate.params for candidate in candidates]
    results.update(_yield_masked_array_for_each_param(params))
    results["params"] = params
    splits_run = np.array([len(candidate.folds) for candidate in candidates])
    results["n_splits_run"] = splits_run

    parts = ("test", "train") if has_train_scores else ("test",)
    for name in metric_names(candidates) or ["score"]:
        for part in parts:
            key = f"{part}_{name}"
            scores = by_fold(key)
            _warn_unless_finite(key, scores, splits_run)
            results |= {f"split{fold}_{key}": scores[:, fold] for fold in range(n_splits)}
            with np.errstate(invalid="ignore"):
                results[f"mean_{key}"] = scores.mean(axis=1)
                results[f"std_{key}"] = scores.std(axis=1)
            if part == "test":
                results[f"rank_{key}"] = _ranks(results[f"mean_{key}"])
    return results


def _warn_unless_finite(key: str, scores: np.ndarray, splits_run: np.ndarray) -> None:
    count = np.count_nonzero(np.isfinite(scores).sum(axis=1) < splits_run)
    if count:
        warnings.warn(
            f"{count} of {len(scores)} candidates have a non-finite {key} on some fold",
            stacklevel=4,
        )


def _ranks(means: np.ndarray) -> np.ndarray:
    """Rank from 1. The candidates with no mean share the place behind all the others."""
    has_mean = ~np.isnan(means)
    ranks = np.full(len(means), np.count_nonzero(has_mean) + 1, dtype=np.int32)
    ranks[has_mean] = rankdata(-means[has_mean], method="min")
    return ranks
