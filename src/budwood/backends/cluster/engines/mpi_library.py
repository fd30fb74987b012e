"""Loading MPI. The other modules import it from here, so that its settings always come first."""

from __future__ import annotations

import os
import sys

import mpi4py

from budwood.errors import BudwoodError

__all__ = ["MPI", "set_abort_status", "start_mpi"]

# UCX would give an idle connection up after an outage of some 15 s, and crash at its next use.
os.environ.setdefault("UCX_TCP_KEEPIDLE", "inf")

_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
    "PMI_SIZE": "MPICH's mpiexec or srun --mpi=pmi2",
    "SLURM_STEP_NUM_TASKS": "srun",
}
"""The variables that hold the number of ranks. srun is last, as an mpiexec may run under it."""
_LAUNCHER_SPEAKS_PMIX = "PMIX_RANK" in os.environ and "PMI_SIZE" not in os.environ

if _LAUNCHER_SPEAKS_PMIX and "mpi4py.MPI" not in sys.modules:
    # The import would start MPI, and a library that lacks PMIx would abort before we could say why.
    mpi4py.rc.initialize = False
    if mpi4py.rc.finalize is None:
        mpi4py.rc.finalize = True

try:
    from mpi4py import MPI
    from mpi4py.run import set_abort_status
except RuntimeError as error:  # This is how mpi4py says that it found no library.
    raise BudwoodError(
        f'backend="mpi" needs an MPI library. mpi4py says: {error}\n'
        "To install one, run: pip install mpich"
    ) from None


def start_mpi() -> None:
    """Start MPI unless it has started. Raises if the library cannot work with the launcher."""
    variable = next((name for name in _LAUNCHERS if name in os.environ), "")
    launcher = _LAUNCHERS.get(variable, "a launcher")
    if not MPI.Is_initialized():
        if _LAUNCHER_SPEAKS_PMIX and _is_mpich_without_pmix():
            raise _mismatch(launcher, "which was built without the launcher's protocol, PMIx")
        MPI.Init_thread(getattr(MPI, f"THREAD_{mpi4py.rc.thread_level.upper()}"))
    size = os.environ.get(variable, "1")
    if MPI.COMM_WORLD.size == 1 and size != "1":
        raise _mismatch(launcher, f"in which each of the {size} ranks is alone")


def _is_mpich_without_pmix() -> bool:
    """MPICH's description of itself holds the options that it was built with."""
    description = MPI.Get_library_version()
    return "MPICH configure:" in description and "pmix" not in description.lower()


def _mismatch(launcher: str, symptom: str) -> BudwoodError:
    vendor, version = MPI.get_vendor()
    library = f"{vendor} {'.'.join(map(str, version))}"
    protocol = "pmix" if vendor == "Open MPI" else "pmi2"
    return BudwoodError(
        f"the launcher does not match the MPI library: {launcher} has started the program, but "
        f"mpi4py has loaded {library}, {symptom}. Use that library's own mpiexec, or "
        f"srun --mpi={protocol}. To load another library, set MPI4PY_LIBMPI to its path"
    )
