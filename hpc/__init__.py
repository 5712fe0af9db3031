"""Batch machinery that knows no astrophysics: MPI ranks, a kill-safe HDF5 store, a task pool, training and Slurm.

A function that is marked "Collective" must be called by every MPI rank, in the same order.
"""

import os

# Use huge pages for torch's large tensors, whose page faults otherwise take up to 40% of a training step.
# The variable takes effect only if it is set before torch allocates its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# Horovod's background thread polls MPI. Unless a waiting call yields, that takes a third of each rank's core.
os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
