"""Five ordinary searches, as users of scikit-learn write them. A fit takes about 20 ms."""

from typing import Any, NamedTuple

from scipy.stats import loguniform, randint, uniform
from sklearn import datasets
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR


class Problem(NamedTuple):
    """The arguments of a search, and of its `fit`."""

    estimator: Any
    distributions: dict
    scoring: str
    data: tuple


def _first_rows(data, count):
    x, y = data
    return x[:count], y[:count]


PROBLEMS = {
    "SVM, digits": Problem(
        make_pipeline(StandardScaler(), SVC()),
        {
            "svc__C": loguniform(1e-2, 1e3),
            "svc__gamma": loguniform(1e-5, 1),
            "svc__kernel": ["rbf", "poly", "sigmoid"],
        },
        "accuracy",
        _first_rows(datasets.load_digits(return_X_y=True), 500),
    ),
    "Random forest, breast cancer": Problem(
        RandomForestClassifier(n_estimators=8, random_state=0),
        {
            "max_depth": randint(2, 16),
            "min_samples_leaf": randint(1, 20),
            "max_features": uniform(0.05, 0.35),
            "criterion": ["gini", "entropy"],
            "bootstrap": [True, False],
        },
        "roc_auc",
        datasets.load_breast_cancer(return_X_y=True),
    ),
    "Boosted trees, diabetes": Problem(
        GradientBoostingRegressor(n_estimators=20, random_state=0),
        {
            "learning_rate": loguniform(0.01, 1),
            "max_depth": randint(1, 7),
            "min_samples_leaf": randint(1, 50),
            "subsample": uniform(0.4, 0.6),
            "max_features": uniform(0.1, 0.9),
        },
        "r2",
        datasets.load_diabetes(return_X_y=True),
    ),
    "Neural network, wine": Problem(
        make_pipeline(StandardScaler(), MLPClassifier(max_iter=35, random_state=0)),
        {
            "mlpclassifier__hidden_layer_sizes": [(16,), (64,), (32, 32)],
            "mlpclassifier__activation": ["relu", "tanh"],
            "mlpclassifier__alpha": loguniform(1e-6, 10),
            "mlpclassifier__learning_rate_init": loguniform(1e-4, 0.3),
        },
        "neg_log_loss",
        datasets.load_wine(return_X_y=True),
    ),
    "SVR, Friedman 1": Problem(
        make_pipeline(StandardScaler(), SVR()),
        {
            "svr__C": loguniform(1e-2, 1e2),
            "svr__gamma": loguniform(1e-4, 1),
            "svr__epsilon": loguniform(1e-2, 3),
        },
        "r2",
        datasets.make_friedman1(500, noise=1, random_state=0),
    ),
}
