"""A real Ray cluster of several nodes on this machine, for the benchmarks and the tests."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil

from benchmarks.launch import ROOT
from benchmarks.offline import go_offline

LEAN_VARIABLES = {
    # Ray's workers would give way to every other process, and tests have short time limits.
    "RAY_worker_niceness": "0",
    # Ray would start idle workers for each driver, and each takes a second of a core.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
"""Settings that spare a small machine the parts of Ray which no test looks at."""
LEAN_HEAD_OPTIONS = {"include_log_monitor": False, "no_monitor": True}
_THIS_CHECKOUT = os.pathsep.join([str(ROOT), str(ROOT / "src")])


def kill_tree(pid):
    with suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


class RayCluster:
    """A cluster to which nodes can be added, and from which they can be removed.

    A separate process holds the cluster, as Ray's threads would keep later tests from forking.
    """

    def __init__(self, lean=False, python_path=_THIS_CHECKOUT):
        """A `lean` cluster is for tests. A benchmark measures Ray with its own defaults."""
        # The name is short, since the paths of Ray's sockets have a limit.
        self._folder = tempfile.mkdtemp(prefix="ray")
        self.env = go_offline() | {"RAY_TMPDIR": self._folder, "PYTHONPATH": str(python_path)}
        self.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
        head_options = {}
        if lean:
            self.env |= LEAN_VARIABLES
            head_options = LEAN_HEAD_OPTIONS
        self._holder = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps(head_options)],
            env=os.environ | self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.env["RAY_ADDRESS"] = self._read_answer()
        self.nodes = []
        """The process id of each node's raylet."""

    def _read_answer(self):
        """Read the holder's next answer. A leading "=" tells it from Ray's own output."""
        return next(line for line in self._holder.stdout if line.startswith("="))[1:].strip()

    def add(self, **options):
        """Start a node with the options of Ray's `add_node`, and return its raylet's id."""
        print(json.dumps({"num_cpus": 2} | options), file=self._holder.stdin, flush=True)
        self.nodes.append(int(self._read_answer()))
        return self.nodes[-1]

    def node_of(self, pid):
        """Return the node on which a process runs."""
        ancestors = psutil.Process(pid).parents()
        return next(ancestor.pid for ancestor in ancestors if ancestor.pid in self.nodes)

    def remove(self, node):
        """End a node without warning, as a power cut would."""
        self.nodes.remove(node)
        kill_tree(node)

    def close(self):
        kill_tree(self._holder.pid)
        self._holder.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


def _hold_a_cluster(head_options):
    """Start a cluster, and add a node for each line of input.

    The head has no cores, so that any node that runs trials can be removed.
    """
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 200_000_000, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **small, **head_options})
    print(f"={cluster.address}", flush=True)
    for line in sys.stdin:
        node = cluster.add_node(wait=False, **small | json.loads(line))
        print(f"={node.all_processes['raylet'][0].process.pid}", flush=True)


if __name__ == "__main__":
    _hold_a_cluster(json.loads(sys.argv[1]))
