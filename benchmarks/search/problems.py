"""Problems with no steps. Each is a space, and a function that gives the loss."""

import functools
import math
import warnings

import numpy as np

import budwood as bw


def _box(size, low, high):
    return {f"x{n}": bw.uniform(low, high) for n in range(size)}


def _of_vector(fn):
    return lambda config: float(fn(np.array(list(config.values()))))


def branin(x):
    valley = x[1] - 5.1 / (4 * math.pi**2) * x[0] ** 2 + 5 / math.pi * x[0] - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x[0]) + 10


def hartmann(x):
    widths = [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14]]
    widths += [[3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
    centres = [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991]]
    centres += [[2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]]
    return -np.exp(-(widths * (x - np.array(centres) / 1e4) ** 2).sum(1)) @ [1, 1.2, 3, 3.2]


def ackley(x):
    ripples = np.exp(np.cos(2 * math.pi * x).mean())
    return 20 + math.e - 20 * np.exp(-0.2 * np.sqrt((x**2).mean())) - ripples


def branches(config):
    """Only one branch and one option lead to 0."""
    kind, bowl = config["kind"], (math.log10(config["rate"]) + 2) ** 2 / 4
    inner = sum((value - 0.7) ** 2 for value in kind.values() if not isinstance(value, str))
    base = {"a": 0.4, "b": 0, "c": 0.2}[kind["name"]] + 0.1 * "wxyz".index(config["option"])
    return base + inner + bowl + abs(config["depth"] - 6) / 20


_KINDS = [{"name": "a"}, {"name": "b", **_box(3, 0, 1)}, {"name": "c", **_box(1, 0, 1)}]
_BRANCHES = {
    "kind": bw.choice(_KINDS),
    "option": bw.choice(["y", "w", "z", "x"]),
    "rate": bw.loguniform(1e-5, 1),
    "depth": bw.integer(1, 12),
}
_BRANIN = {"x0": bw.uniform(-5, 10), "x1": bw.uniform(0, 15)}
# No optimum lies in the middle of its box.
FUNCTIONS = {
    "Branin 2": (_BRANIN, _of_vector(branin)),
    "Hartmann 6": (_box(6, 0, 1), _of_vector(hartmann)),
    "Rosenbrock 4": (
        _box(4, -5, 10),
        _of_vector(lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()),
    ),
    "Ackley 5": (_box(5, -15, 30), _of_vector(ackley)),
    "Rastrigin 5": (
        _box(5, -3.5, 5.12),
        _of_vector(lambda x: (x**2 + 10 - 10 * np.cos(2 * math.pi * x)).sum()),
    ),
    "Styblinski-Tang 8": (
        _box(8, -5, 5),
        _of_vector(lambda x: (x**4 - 16 * x**2 + 5 * x).sum() / 2),
    ),
    "Sphere 20": (_box(20, -3, 5), _of_vector(lambda x: (x**2).sum())),
    "Branches": (_BRANCHES, branches),
}
NOISY = {
    "Branin 2, noisy": (*FUNCTIONS["Branin 2"], 2),
    "Hartmann 6, noisy": (*FUNCTIONS["Hartmann 6"], 0.2),
    "Branches, noisy": (*FUNCTIONS["Branches"], 0.1),
}
"""With the deviation of the noise. A search is judged by the true loss of its pick."""


@functools.cache
def _split(name):
    from sklearn import datasets, model_selection, preprocessing

    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x = preprocessing.scale(x)
    return model_selection.train_test_split(x, y, train_size=min(len(y) // 2, 400), random_state=0)


def _fitted(data, module, name, metric, **fixed):
    def loss(config):
        import sklearn

        x, valid_x, y, valid_y = _split(data)
        settings = {key: value for key, value in config.items() if key != "branch"}
        model = getattr(getattr(sklearn, module), name)(
            **fixed | settings | config.get("branch", {})
        )
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            model.fit(x, y)
            return -sklearn.metrics.get_scorer(metric)(model, valid_x, valid_y)

    return loss


_GAMMA = bw.loguniform(1e-5, 10)
_KERNELS = [
    {"kernel": "linear"},
    {"kernel": "rbf", "gamma": _GAMMA},
    {"kernel": "poly", "gamma": _GAMMA, "degree": bw.integer(2, 5), "coef0": bw.uniform(0, 2)},
]
_SVM = {"C": bw.loguniform(1e-3, 1e3), "branch": bw.choice(_KERNELS)}
_TREES = {
    "max_depth": bw.integer(1, 8),
    "min_samples_leaf": bw.integer(1, 50, log=True),
    "max_features": bw.uniform(0.05, 1),
}
_BOOSTING = _TREES | {"learning_rate": bw.loguniform(1e-3, 1), "subsample": bw.uniform(0.2, 1)}
_NETWORK = {
    "hidden_layer_sizes": bw.integer(4, 64, log=True),
    "activation": bw.choice(["relu", "tanh", "logistic"]),
    "alpha": bw.loguniform(1e-6, 10),
    "learning_rate_init": bw.loguniform(1e-4, 1),
    "batch_size": bw.choice([32, 64, 128]),
}
_ERROR, _LOG_LOSS = "neg_mean_squared_error", "neg_log_loss"
MODELS = {
    "SVM, digits": (_SVM, _fitted("digits", "svm", "SVC", "accuracy", max_iter=2000)),
    "SVM, diabetes": (
        _SVM | {"epsilon": bw.loguniform(0.01, 100)},
        _fitted("diabetes", "svm", "SVR", _ERROR, max_iter=20_000),
    ),
    "Boosting, diabetes": (
        _BOOSTING,
        _fitted(
            "diabetes",
            "ensemble",
            "GradientBoostingRegressor",
            _ERROR,
            n_estimators=25,
            random_state=0,
        ),
    ),
    "Forest, breast cancer": (
        _TREES | {"criterion": bw.choice(["gini", "entropy"])},
        _fitted(
            "breast_cancer",
            "ensemble",
            "ExtraTreesClassifier",
            _LOG_LOSS,
            n_estimators=15,
            random_state=0,
        ),
    ),
    "Network, digits": (
        _NETWORK,
        _fitted("digits", "neural_network", "MLPClassifier", _LOG_LOSS, max_iter=8, random_state=0),
    ),
}


def zdt(config, power):
    first, *rest = config.values()
    far = 1 + 9 * np.mean((np.array(rest) - 0.3) ** 2)
    return {"a": first, "b": far * (1 - (first / far) ** power)}


def cut_hartmann(config):
    x = np.array(list(config.values()))
    return {"a": float(hartmann(x)), "size": float(x.sum())}


FRONTS = {"Convex front": 0.5, "Concave front": 2}
FRONT_SPACE = _box(6, 0, 1)
