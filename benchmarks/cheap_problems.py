"""The problems of the case `cheap`. Importing them loads neither a tuner nor numpy."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

TRIALS = 500


class Problem(NamedTuple):
    """A function to minimise. Its least value is 0, and does not lie in the middle of the space."""

    space: dict[str, tuple]
    """For each parameter, the name of Budwood's distribution, and its arguments."""
    loss: Callable[[dict], float]


def _in_a_box(fn, size, low, high):
    space = {f"x{n}": ("uniform", low, high) for n in range(size)}
    return Problem(space, lambda config: fn(list(config.values())))


def sphere(x):
    return sum(each**2 for each in x)


def rosenbrock(x):
    return sum(100 * (b - a**2) ** 2 + (1 - a) ** 2 for a, b in pairwise(x))


def six_hump_camel(x):
    a, b = x
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + 4 * (b**2 - 1) * b**2 + 1.0316284535


def schwefel(x):
    return sum(418.9828873 - each * math.sin(abs(each) ** 0.5) for each in x)


def zakharov(x):
    import numpy as np

    weighted = np.arange(1, len(x) + 1) @ x / 2
    return float(np.square(x).sum() + weighted**2 + weighted**4)


def dixon_price(x):
    later = sum(n * (2 * b**2 - a) ** 2 for n, (a, b) in enumerate(pairwise(x), start=2))
    return (x[0] - 1) ** 2 + later


def alpine(x):
    return sum(abs(each * math.sin(each) + 0.1 * each) for each in x)


def mixed(config):
    """The best rate depends on the rule and on the number of layers."""
    floor, best_exponent = _RULES[config["rule"]]
    rate = math.log10(config["rate"]) - best_exponent + config["layers"] / 8
    size = math.log2(config["layers"] * config["width"] / 480)
    shape = abs(config["layers"] - 5) / 20
    return floor + rate**2 / 2 + size**2 / 10 + shape + (config["dropout"] - 0.2) ** 2


_RULES = {"sgd": (0.1, -1), "adam": (0, -3), "rmsprop": (0.05, -3.5), "adagrad": (0.2, -2)}
_MIXED = {
    "rule": ("choice", list(_RULES)),
    "rate": ("loguniform", 1e-6, 1),
    "layers": ("integer", 1, 12),
    "width": ("integer", 8, 512),
    "dropout": ("uniform", 0, 0.8),
}

TUNED_ON = {
    "Rosenbrock 4": _in_a_box(rosenbrock, 4, -5, 10),
    "Sphere 20": _in_a_box(sphere, 20, -3, 5),
}
"""These are among `benchmarks.search.problems`, on which the default searcher was tuned."""
HELD_OUT = {
    "Six-hump camel 2": _in_a_box(six_hump_camel, 2, -2, 3),
    "Mixed 5": Problem(_MIXED, mixed),
    "Schwefel 6": _in_a_box(schwefel, 6, -500, 500),
    "Zakharov 6, in numpy": _in_a_box(zakharov, 6, -5, 10),
    "Dixon-Price 10": _in_a_box(dixon_price, 10, -10, 10),
    "Alpine 30": _in_a_box(alpine, 30, -6, 10),
}
PROBLEMS = TUNED_ON | HELD_OUT
