"""Parameter servers, beside Ray actors and DDP."""

import os

from benchmarks import training
from benchmarks.compare import Comparison

SYNC_TOOLS = {
    "Budwood": "budwood sync",
    "Ray, hash": "ray_hash",
    "Ray, hash, one call": "ray_hash one_call",
    "Ray, dict": "ray_dict",
}
"""The arguments of `benchmarks.tools.servers`, for the tools whose rows are always fresh."""
ASYNC_TOOLS = {
    "Budwood": "budwood async",
    "Ray, hash": "ray_hash async",
    "Ray, hash, one call": "ray_hash one_call async",
}
"""The same for the tools whose rows may lack the update of the step before."""


def _figure(launch, case):
    launch.start("tools.servers", "servers", *case.split())
    launch.finish()
    return launch.numbers("figure")[0]


def embeddings(launch, tool):
    return _figure(launch, SYNC_TOOLS[tool])


def embeddings_async(launch, tool):
    return _figure(launch, ASYNC_TOOLS[tool])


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
    Comparison(embeddings, "Embedding ids a second, pulled and pushed", list(SYNC_TOOLS)),
    Comparison(embeddings_async, "Embedding ids a second, one update behind", list(ASYNC_TOOLS)),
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
