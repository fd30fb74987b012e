import os
from functools import partial
from unittest import mock

import pytest

from benchmarks.launch import ROOT
from benchmarks.offline import go_offline
from benchmarks.ray_cluster import RayCluster
from budwood.api.backend_factory import BackendFactory
from budwood.backends.cluster import user_modules
from budwood.backends.cluster.engines.base import HostSpec
from budwood.backends.cluster.engines.local_engine import LocalEngine
from budwood.protocol.hosts import Host
from tests.cluster.engines import python_path_in
from tests.cluster.launcher import mpiexec
from tests.helpers import WITHOUT_COMPILER


@pytest.fixture(autouse=True)
def _repository_counts_as_installed(monkeypatch):
    """Spares each run in this process from sending its hosts the repository's hundreds of files."""

    def holds_installed_packages(root, original=user_modules.holds_installed_packages):
        return root == ROOT or original(root)

    monkeypatch.setattr(user_modules, "holds_installed_packages", holds_installed_packages)


@pytest.fixture(scope="session")
def python_path(tmp_path_factory):
    return python_path_in(tmp_path_factory.mktemp("python-path"))


@pytest.fixture(scope="session")
def _ray_head(python_path):
    with mock.patch.dict(os.environ, WITHOUT_COMPILER):
        cluster = RayCluster(lean=True, python_path=python_path)
    yield cluster
    cluster.close()


@pytest.fixture
def ray_cluster(_ray_head):
    while len(_ray_head.nodes) < 2:
        _ray_head.add()
    return _ray_head


@pytest.fixture
def on(request, scripts, python_path):
    """`on(backend)` gives a `scripts.start` for programs that are to use that backend."""

    def starter(backend, hosts=2, **more):
        env = go_offline() | {"PYTHONPATH": python_path}
        if backend != "local":
            env |= WITHOUT_COMPILER
        if backend == "ray":
            env |= request.getfixturevalue("ray_cluster").env
        prefix = mpiexec(hosts) if backend == "mpi" else ()
        return partial(scripts.start, prefix=prefix, env=env | more)

    return starter


@pytest.fixture
def two_hosts(monkeypatch):
    """Options for a run on two real agents, with no engine in between. Each host has two cores."""

    def host_specs(self):
        return [HostSpec(Host(name, 2), "127.0.0.1") for name in ("north", "south")]

    for name, value in WITHOUT_COMPILER.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(BackendFactory, "_find_host_specs", host_specs)
    monkeypatch.setattr(
        BackendFactory, "_engine", lambda self, has_groups: LocalEngine(self.host_specs)
    )
    return {"backend": "mpi"}
