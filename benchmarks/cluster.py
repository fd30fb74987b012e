"""Budwood on a Ray cluster of two one-core nodes, and on virtual workers with the same costs."""

import os
from contextlib import closing
from unittest.mock import patch

from benchmarks import overhead
from benchmarks.compare import Comparison, compare
from benchmarks.launch import Launch
from benchmarks.many_workers import rows
from benchmarks.many_workers.costs import Costs
from benchmarks.ray_cluster import RayCluster


def main(rounds):
    with closing(RayCluster()) as cluster, patch.dict(os.environ, cluster.env):
        for _ in range(2):
            cluster.add(num_cpus=1)
        title = "Empty trials a second, on one Ray cluster"
        compare([Comparison(overhead.empty, title, ["Budwood on Ray", "Ray Tune"])], rounds)
        with Launch() as launch:
            launch.start("tools.with_budwood", "costs")
            launch.finish()
            round_trip_seconds, cpu_seconds = launch.numbers("out")
    rows.main(Costs(read=cpu_seconds, round_trip=round_trip_seconds))
