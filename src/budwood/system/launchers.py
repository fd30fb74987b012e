"""The variables by which mpiexec and srun tell a process that it is one rank of a job."""

from __future__ import annotations

import os

_RANK_NUMBERS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_MPI_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "HYDI_")
"""With these, a trial that starts MPI, as Lightning does unasked, would pass for that rank."""
_SLURM_NAMES = ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_STEP_ID")
"""With the first two, Lightning would take each trial for one rank of a job that spans all the
tasks. With the last, Open MPI 4 would look for srun's server, and abort the trial."""


def rank_variables() -> list[str]:
    """Returns the names of this process's variables that a trial must not inherit."""
    names = [name for name in _SLURM_NAMES if name in os.environ]
    if any(name in os.environ for name in _RANK_NUMBERS):
        names += [name for name in os.environ if name.startswith(_MPI_PREFIXES)]
    return names
