"""Real partitions, between Ray nodes or MPI ranks that have network namespaces of their own.

Starting the hosts is dear, so each test takes one run through several faults.
"""

import signal
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import budwood as bw
from tests.cluster import partitioned
from tests.cluster.engines import HOSTS, MpiRanks, RayNodes
from tests.cluster.network import Network, why_unavailable
from tests.helpers import column, notes, statuses, wait_for

SILENCE = 8
"""The runs' value of `limits.HOST_SILENCE`, with which an outage may last 3.7 s."""
SHORT_OUTAGE = 2


def new_network():
    if reason := why_unavailable():
        pytest.skip(reason)
    return closing(Network(HOSTS))


@pytest.fixture(scope="module")
def ray_nodes():
    with new_network() as network:
        yield RayNodes(network)


@pytest.fixture
def cluster(request):
    """The parameter is "ray", or one of MPICH's network modules."""
    if request.param == "ray":
        nodes = request.getfixturevalue("ray_nodes")
        yield nodes
        nodes.network.repair()
    else:
        with new_network() as network:
            yield MpiRanks(network, module=request.param)


@pytest.fixture
def network(cluster):
    return cluster.network


@pytest.fixture
def start(cluster, scripts):
    """`start(program)` returns once the program is at work on all hosts."""

    def start_program(program):
        run = Run(cluster, scripts, program)
        run.wait_for_work_on(*HOSTS)
        return run

    return start_program


class Run:
    """A program of `partitioned` that is under way, as seen from outside."""

    def __init__(self, cluster, scripts, program):
        self._network = cluster.network
        self._arguments = ["-m", partitioned.__name__, program, cluster.backend, str(SILENCE)]
        with open("output", "w") as file:
            options = {"stdout": file, "stderr": subprocess.STDOUT}
            self._process = cluster.start(scripts, *self._arguments, **options)

    @property
    def output(self):
        return Path("output").read_text()

    def wait_for(self, condition):
        def has_happened():
            assert self._process.poll() is None, "the program has ended"
            time.sleep(0.05)  # The conditions are dear, and the hosts need the cores.
            return condition()

        try:
            wait_for(has_happened, seconds=120)
        except AssertionError as error:
            error.add_note(self.output)
            raise

    def wait_for_work_on(self, *hosts, group_size=None):
        """Waits until each of the hosts has made two more steps, so one had its answer."""
        earlier = len(notes("progress"))

        def have_all_worked():
            steps = [line.split() for line in notes("progress")[earlier:]]
            workers = [host for host, size, _ in steps if group_size in (None, int(size))]
            return all(workers.count(host) >= 2 for host in hosts)

        self.wait_for(have_all_worked)

    def _processes(self, host, is_wanted):
        found = set()
        for process in self._network.processes(host):
            with suppress(psutil.Error):
                if is_wanted(process.cmdline()):
                    found.add(process)
        return found

    def agent_and_workers(self, host):
        return self._processes(host, lambda words: "budwood.backends" in " ".join(words))

    @property
    def driver(self):
        (process,) = self._processes(HOSTS[0], lambda words: words[1:] == self._arguments)
        return process

    def go_through_a_short_outage(self):
        before = self.agent_and_workers("south")
        assert before
        self._network.separate("south")
        time.sleep(SHORT_OUTAGE)
        self._network.repair()
        self.wait_for_work_on(*HOSTS)
        assert "lost" not in self.output
        assert self.agent_and_workers("south") == before

    def finish(self):
        Path("hurry").touch()
        assert self._process.wait(120) == partitioned.EXIT_STATUS, self.output
        return bw.load("run")


def assert_the_search_is_exact(result):
    assert statuses(result) == ["completed"] * 3
    for trial in result.trials:
        steps = range(1, partitioned.SEARCH_STEPS + 1)
        assert column(trial, "loss") == [trial.config["x"] * step for step in steps]


@pytest.mark.slow_except("ucx")
@pytest.mark.parametrize("cluster", ["ray", "ucx"], indirect=True)
def test_a_search_outlives_a_short_outage_and_a_permanent_one(start, network):
    run = start("search")
    run.go_through_a_short_outage()

    network.separate("south")
    run.wait_for(lambda: "the host south was lost" in run.output)
    run.wait_for(lambda: not run.agent_and_workers("south"))
    result = run.finish()
    assert_the_search_is_exact(result)
    assert sorted(len(set(column(trial, "host"))) for trial in result.trials) == [1, 1, 2]


@pytest.mark.parametrize("cluster", ["ofi"], indirect=True)
def test_only_a_host_that_is_cut_off_leaves_a_stopped_driver_and_it_comes_back(start, network):
    run = start("search")
    kept = run.agent_and_workers("north")
    run.driver.send_signal(signal.SIGSTOP)
    network.unplug("south")
    run.wait_for(lambda: not run.agent_and_workers("south"))
    network.repair()
    run.driver.send_signal(signal.SIGCONT)

    run.wait_for_work_on(*HOSTS)
    assert run.agent_and_workers("north") == kept
    result = run.finish()
    assert_the_search_is_exact(result)
    assert sorted(len(trial._record.attempts) for trial in result.trials) == [1, 1, 2]
    assert "aborted" not in run.output


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["ofi", "ray"], indirect=True)
def test_an_elastic_job_goes_on_with_the_hosts_that_reach_each_other(start, network):
    from tests.parallel.training import assert_like_a_plain_loop, classifier

    run = start("elastic_job")
    run.wait_for_work_on(*HOSTS, group_size=3)
    run.go_through_a_short_outage()

    network.separate("north", "south")
    run.wait_for(lambda: "was lost" in run.output)
    assert "cannot reach the host" in run.output
    kept = "south" if "the host north was lost" in run.output else "north"
    run.wait_for_work_on("head", kept, group_size=2)
    assert "can be reached again" not in run.output

    network.repair()
    run.wait_for_work_on(*HOSTS, group_size=3)

    network.separate("south")
    run.wait_for_work_on("head", "north", group_size=2)
    job = run.finish().best
    assert run.output.count("budwood: the host") == 3
    assert len(job._record.attempts) == 1
    assert_like_a_plain_loop(classifier, partitioned.JOB_CONFIG, job)
