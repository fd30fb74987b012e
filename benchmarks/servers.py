"""Parameter servers, beside Ray actors and DDP."""

import os

from benchmarks import training
from benchmarks.compare import Comparison

TOOLS = {
    "Budwood": "budwood sync",
    "Budwood, async": "budwood async",
    "Ray, dict": "ray_dict",
    "Ray, dict, waits": "ray_dict waits",
    "Ray, hash": "ray_hash",
    "Ray, hash, waits": "ray_hash waits",
    "Ray, hash, prefetches": "ray_hash prefetches",
}
"""For each tool, the arguments of `benchmarks.tools.servers`."""


def _figure(launch, case):
    launch.start("tools.servers", "servers", *case.split())
    launch.finish()
    return launch.numbers("figure")[0]


def embeddings(launch, tool):
    return _figure(launch, TOOLS[tool])


def rows(launch, tool):
    return _figure(launch, "memory")


def dense(launch, tool):
    launch.start("tools.servers", "servers", "dense_memory")
    launch.finish()
    return tuple(launch.numbers("figure"))


def uneven(launch, tool):
    os.environ["BENCHMARK_SLOW"] = "4"
    try:
        return training.speed(launch, tool)
    finally:
        del os.environ["BENCHMARK_SLOW"]


CASES = [
    Comparison(embeddings, "Embedding ids a second, pulled and pushed", list(TOOLS)),
    Comparison(
        rows, "A server's peak memory for 10 million rows, over their raw bytes", ["Budwood"]
    ),
    Comparison(
        dense,
        "The first of 4 servers' peak memory, over the bytes of a dense model with Adam's state",
        ["Budwood"],
        further_titles=("The second server's", "The third server's", "The fourth server's"),
    ),
    Comparison(
        uneven,
        "Samples a second, with one of two workers 4x slower",
        ["Budwood, async", "DDP on gloo", "DDP on gloo, tuned"],
    ),
]
