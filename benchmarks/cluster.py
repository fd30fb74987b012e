"""Budwood on a Ray cluster of two one-core nodes, and on virtual workers with the same costs."""

import os
import shutil
import time
from contextlib import closing
from unittest.mock import patch

from benchmarks import overhead
from benchmarks.compare import Comparison, compare
from benchmarks.launch import Launch
from benchmarks.ray_cluster import RayCluster


def main(rounds, results, by_cpu_time):
    from benchmarks.many_workers import rows  # Few cases need Ray in this process.

    results.mkdir(parents=True, exist_ok=True)
    with closing(RayCluster()) as cluster, patch.dict(os.environ, cluster.env):
        for _ in range(2):
            cluster.add(num_cpus=1)
        title = "Empty trials a second, on one Ray cluster"
        comparison = Comparison(overhead.empty, title, ["Budwood on Ray", "Ray Tune"])
        compare([comparison], rounds, results / "comparisons.csv")
        with Launch() as launch:
            launch.start("many_workers.measure")
            launch.finish()
            for path in launch.folder.glob("costs*.json"):
                shutil.copy(path, results)
    rows.main(results, time.thread_time if by_cpu_time else time.perf_counter)
