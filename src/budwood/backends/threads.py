"""Sizing the thread pools of numerical libraries to a trial's cores."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
)


def thread_count_variables(count: int) -> dict[str, str]:
    """Returns the environment variables that tell libraries to start `count` threads."""
    return dict.fromkeys(_THREAD_COUNT_VARIABLES, str(count))


def loaded_pools() -> list[Any]:
    """Returns threadpoolctl's controllers for the BLAS and OpenMP libraries in this process."""
    # The search takes milliseconds, so it is skipped where it cannot find anything.
    if "numpy" not in sys.modules and "torch" not in sys.modules:
        return []
    import threadpoolctl

    return list(threadpoolctl.ThreadpoolController().lib_controllers)


class ThreadPools:
    """Resizes the thread pools of this process, and skips that work if the size is unchanged."""

    def __init__(self) -> None:
        self._count = 0
        self._pools: list[Any] = []
        self._module_count = 0
        """The number of modules when the pools were last looked for. An import may add a pool."""

    def resize(self, cpus: float) -> bool:
        """Returns whether the size is another than at the last call."""
        count = max(int(cpus), 1)
        has_changed = count != self._count
        torch = sys.modules.get("torch")
        # The previous trial may have resized a pool itself.
        if torch is not None and (has_changed or torch.get_num_threads() != count):
            torch.set_num_threads(count)
        if has_changed:
            self._count = count
            # The variables are for libraries that are imported later, and for child processes.
            os.environ.update(thread_count_variables(count))
        if has_changed or self._module_count != len(sys.modules):
            self._pools = loaded_pools()
            self._module_count = len(sys.modules)
        for pool in self._pools:
            if has_changed or pool.get_num_threads() != count:
                pool.set_num_threads(count)
        return has_changed


@contextmanager
def environment_preserved(*other_variables: str) -> Iterator[None]:
    """After this block, put the pools, their variables and `other_variables` back as they were."""
    names = (*_THREAD_COUNT_VARIABLES, *other_variables)
    old_values = {name: os.environ.get(name) for name in names}
    torch = sys.modules.get("torch")
    old_torch_threads = None if torch is None else torch.get_num_threads()
    old_pool_sizes = {pool: pool.get_num_threads() for pool in loaded_pools()}
    try:
        yield
    finally:
        for name, value in old_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if torch is not None:
            torch.set_num_threads(old_torch_threads)
        for pool, size in old_pool_sizes.items():
            pool.set_num_threads(size)
