"""Loading MPI. The other modules import it from here, so that its settings always come first."""

from __future__ import annotations

import os

from budwood.errors import BudwoodError

__all__ = ["MPI", "set_abort_status"]

# UCX would give an idle connection up after an outage of some 15 s, and crash at its next use.
os.environ.setdefault("UCX_TCP_KEEPIDLE", "inf")

try:
    from mpi4py import MPI
    from mpi4py.run import set_abort_status
except RuntimeError as error:  # This is how mpi4py says that it found no library.
    raise BudwoodError(
        f'backend="mpi" needs an MPI library; for one, pip install mpich. mpi4py says: {error}'
    ) from None
