"""Sizing the thread pools of numerical libraries to a trial's cores."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
)


def loaded_pools() -> list[Any]:
    """The BLAS and OpenMP libraries in this process. Looking takes milliseconds."""
    if not any(name in sys.modules for name in ("numpy", "torch")):
        return []
    import threadpoolctl

    return list(threadpoolctl.ThreadpoolController().lib_controllers)


class ThreadPools:
    def __init__(self) -> None:
        self._count = 0

    def resize(self, cpus: float) -> None:
        """The variables are for libraries that are imported later, and for child processes."""
        count = max(int(cpus), 1)
        torch = sys.modules.get("torch")
        if torch is not None and (count != self._count or torch.get_num_threads() != count):
            torch.set_num_threads(count)
        if count != self._count:
            self._count = count
            os.environ.update(dict.fromkeys(VARIABLES, str(count)))
            for pool in loaded_pools():
                pool.set_num_threads(count)


@contextmanager
def environment_preserved(*more: str) -> Iterator[None]:
    """Put the pools, their variables and `more` variables back as they were."""
    variables = {name: os.environ.get(name) for name in (*VARIABLES, *more)}
    torch = sys.modules.get("torch")
    torch_threads = torch and torch.get_num_threads()
    sizes = [(pool, pool.get_num_threads()) for pool in loaded_pools()]
    try:
        yield
    finally:
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if torch is not None:
            torch.set_num_threads(torch_threads)
        for pool, size in sizes:
            pool.set_num_threads(size)
