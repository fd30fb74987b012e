"""`SearchCV` against the search classes that users of scikit-learn have, by the time they take.

Every search runs on one core, with the same five folds. It is judged by the mean, over all folds of
all the data, of the parameters that it returns. No search refits its winner.
"""

import time
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.metrics import get_scorer
from sklearn.model_selection import (
    HalvingRandomSearchCV,
    KFold,
    RandomizedSearchCV,
    StratifiedKFold,
    cross_val_score,
)
from threadpoolctl import threadpool_limits

from benchmarks.search.intervals import resampled_means, with_interval
from benchmarks.search.results import SEARCH_SOURCES, Results
from benchmarks.search.sklearn_problems import PROBLEMS
from budwood.integrations.sklearn import SearchCV

CANDIDATES = 100
_FOLDS = 5
_SOURCES = (*SEARCH_SOURCES, "integrations/sklearn.py", "integrations/_sklearn/*.py")
_SHARES = np.arange(1, 201) / 200
"""The shares of a peer's time at which the score of `SearchCV` is read."""


def _clocks():
    return np.array([time.perf_counter(), time.process_time()])


def _arguments(problem, seed):
    """Return what all the searches are given. Each seed has folds of its own."""
    splitter = StratifiedKFold if is_classifier(problem.estimator) else KFold
    folds = splitter(_FOLDS, shuffle=True, random_state=seed)
    return {"scoring": problem.scoring, "cv": folds, "refit": False, "random_state": seed}


def _randomized(problem, count, arguments):
    return RandomizedSearchCV(problem.estimator, problem.distributions, n_iter=count, **arguments)


def _halving(problem, count, arguments):
    # With its default `min_resources`, the last round need not get near all the data.
    return HalvingRandomSearchCV(
        problem.estimator,
        problem.distributions,
        n_candidates=count,
        min_resources="exhaust",
        return_train_score=False,
        **arguments,
    )


def _optuna(problem, count, arguments):
    import optuna
    from optuna_integration import OptunaSearchCV

    def convert(values):
        if isinstance(values, list):
            return optuna.distributions.CategoricalDistribution(values)
        low, high = values.support()
        if values.dist.name == "randint":
            return optuna.distributions.IntDistribution(int(low), int(high))
        is_log = values.dist.name == "loguniform"
        return optuna.distributions.FloatDistribution(low, high, log=is_log)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {name: convert(values) for name, values in problem.distributions.items()}
    return OptunaSearchCV(problem.estimator, distributions, n_trials=count, **arguments)


PEERS = {
    "RandomizedSearchCV": (_randomized, 1 / 5),
    "OptunaSearchCV": (_optuna, 1 / 2),
    "HalvingRandomSearchCV": (_halving, 1 / 2),
}
"""How each peer is made, and the share of its time in which `SearchCV` is to reach its score."""


def peer_search(make_search, problem, seed, count=CANDIDATES):
    """Return the seconds by the wall clock, the seconds of CPU time, and the score."""
    arguments = _arguments(problem, seed)
    search = make_search(problem, count, arguments)
    began = _clocks()
    search.fit(*problem.data)
    seconds = _clocks() - began
    winner = clone(problem.estimator).set_params(**search.best_params_)
    scores = cross_val_score(winner, *problem.data, cv=arguments["cv"], scoring=problem.scoring)
    return [*seconds, scores.mean()]


def budwood_search(problem, seed, count=CANDIDATES):
    """Return a row like that of `peer_search` for each `n_iter` up to `count`.

    On one core, a search with a lower `n_iter` is the beginning of this one. Its time is that up
    to its last fold, and all that this search took after its own last fold.
    """
    scorer = get_scorer(problem.scoring)
    fold_ends = []

    def timed_scorer(estimator, x, y):
        score = scorer(estimator, x, y)
        fold_ends.append(_clocks())
        return score

    arguments = _arguments(problem, seed) | {"scoring": timed_scorer, "error_score": "raise"}
    search = SearchCV(problem.estimator, problem.distributions, n_iter=count, **arguments)
    began = _clocks()
    search.fit(*problem.data)
    closing_seconds = _clocks() - fold_ends[-1]
    last_folds = np.cumsum(search.cv_results_["n_splits_run"]) - 1
    seconds = np.array(fold_ends)[last_folds] - began + closing_seconds
    return np.column_stack([seconds, np.fmax.accumulate(search.cv_results_["mean_test_score"])])


def _warm_up():
    """Have each tool import what it imports late, which a user pays for only once."""
    problem = PROBLEMS["SVR, Friedman 1"]
    problem = problem._replace(data=tuple(each[:60] for each in problem.data))
    budwood_search(problem, 0, count=12)
    for make_search, _ in PEERS.values():
        peer_search(make_search, problem, 0, count=12)


def _measure(results, seeds):
    """Return each tool's results by problem and seed. The tools take turns."""
    searches = {"Budwood SearchCV": budwood_search}
    searches |= {name: partial(peer_search, make) for name, (make, _) in PEERS.items()}
    measured = {tool: [[] for _ in PROBLEMS] for tool in searches}
    for seed in seeds:
        for row, (name, problem) in enumerate(PROBLEMS.items()):
            for tool, search in searches.items():
                result = results.get(tool, ("sklearn", name, seed), partial(search, problem, seed))
                measured[tool][row].append(result)
    return [np.array(each) for each in measured.values()]


class _Comparison(NamedTuple):
    """`SearchCV` against one peer. The first axes of each array are the problem and the seed."""

    peer_seconds: np.ndarray
    peer_scores: np.ndarray
    scores: np.ndarray
    """The score of `SearchCV` after each of `_SHARES` of the peer's time, or -inf."""

    @property
    def leads(self):
        return self.scores - self.peer_scores[..., None]


def _compare(ours, theirs, clock):
    peer_seconds = theirs[..., clock]
    allowed = peer_seconds[..., None] * _SHARES
    is_in_time = ours[:, :, None, :, clock] <= allowed[..., None]
    scores = np.where(is_in_time, ours[:, :, None, :, -1], -np.inf).max(-1)
    return _Comparison(peer_seconds, theirs[..., -1], scores)


def _share_needed(leads):
    """Return the first share at which the mean lead is not negative, with its interval, as text."""

    def first_share(mean_leads):
        is_reached = mean_leads >= -1e-12
        return _SHARES[is_reached.argmax()] if is_reached.any() else np.inf

    means = [resampled_means(leads[..., index]) for index in range(len(_SHARES))]
    resampled = [first_share(each) for each in np.transpose(means)]
    low, high = np.quantile(resampled, [0.025, 0.975], method="nearest")
    shares = (first_share(leads.mean((0, 1))), low, high)
    return "{} ({} to {})".format(*(f"{each:.2f}" if each <= 1 else "over 1" for each in shares))


def _print_table(peer, comparison, share, scales):
    """`scales` has the difference of scores that counts as 1, in the row of all problems."""
    index = int(abs(_SHARES - share).argmin())

    def print_row(name, means, leads):
        lead = with_interval(leads[..., index].mean(), resampled_means(leads[..., index]), digits=4)
        not_behind = f"{(leads[..., index] >= -1e-12).sum()} of {leads[..., index].size}"
        print(f"  {name:30}{means:>30}{lead:>32}{not_behind:>12}{_share_needed(leads):>28}")

    print(f"\n{peer} with {CANDIDATES} candidates, and SearchCV after {share:g} of its time")
    print(
        f"  {'':30}{'Seconds':>10}{'Its score':>10}{'SearchCV':>10}{'Lead':>32}{'Not behind':>12}"
        f"{'Share of its time needed':>28}"
    )
    for row, name in enumerate(PROBLEMS):
        means = (
            f"{comparison.peer_seconds[row].mean():10.1f}{comparison.peer_scores[row].mean():10.4f}"
            f"{comparison.scores[row, :, index].mean():10.4f}"
        )
        print_row(name, means, comparison.leads[row : row + 1])
    print_row("All, in standard deviations", "", comparison.leads / scales[:, None, None])


def main(folder, seeds, uses_cpu_time):
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        _warm_up()
        ours, *peers = _measure(Results(folder, _SOURCES), seeds)
    # A problem's unit is the scatter of the scores that the peers return on the same folds.
    peer_scores = np.array([each[..., -1] for each in peers])
    scales = np.sqrt(peer_scores.var(0, ddof=1).mean(-1))
    print(f"\n{len(seeds)} seeds, by {'CPU time' if uses_cpu_time else 'the wall clock'}")
    for (peer, (_, share)), theirs in zip(PEERS.items(), peers, strict=True):
        _print_table(peer, _compare(ours, theirs, clock=int(uses_cpu_time)), share, scales)
