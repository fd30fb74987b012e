from functools import partial

import pytest

from benchmarks.offline import go_offline
from tests.cluster.engines import ROOT, TWO_MPI_HOSTS, RayCluster, mpiexec


@pytest.fixture(scope="session")
def _ray_head():
    cluster = RayCluster()
    yield cluster
    cluster.close()


@pytest.fixture
def ray_cluster(_ray_head):
    while len(_ray_head.nodes) < 2:
        _ray_head.add()
    return _ray_head


@pytest.fixture
def on(request, scripts):
    """`on(backend)` gives a `scripts.start` for programs that are to use that back end."""

    def starter(backend, **more):
        env = go_offline() | {"PYTHONPATH": str(ROOT)}
        if backend == "ray":
            env |= request.getfixturevalue("ray_cluster").env
        prefix = mpiexec(3) if backend == "mpi" else ()
        return partial(scripts.start, prefix=prefix, env=env | TWO_MPI_HOSTS | more)

    return starter
