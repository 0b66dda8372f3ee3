"""Gives the ranks of `srun` and `mpirun` the variables that `torchrun` would have set."""

import os

from shardopt._native import UsageError

# The rank, the size, and the rank and the size on its machine. mpirun may run inside a Slurm step.
_LAUNCHERS = (
    [f"OMPI_COMM_WORLD_{each}" for each in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""],
)


def follow_launcher() -> None:
    """It must come before accelerate reads them, or each rank would be a job of its own."""
    given = os.environ
    for rank, size, local_rank, local_size in _LAUNCHERS:
        if "WORLD_SIZE" in given or int(given.get(size, 1)) == 1:
            continue
        is_spread = given.get(local_size, given[size]) != given[size]
        if (
            is_spread or int(given.get("SLURM_STEP_NUM_NODES", 1)) > 1
        ) and "MASTER_ADDR" not in given:
            raise UsageError(
                "the job spans several machines, but MASTER_ADDR is not set. "
                "Set it to the name of rank 0's machine, on all ranks"
            )
        given.update(RANK=given[rank], WORLD_SIZE=given[size])
        # `srun --mpi=pmi2` sets only the first two of PMI's.
        given.setdefault("LOCAL_RANK", given.get(local_rank, given.get("SLURM_LOCALID", "0")))
        given.setdefault("MASTER_ADDR", "127.0.0.1")
        given.setdefault("MASTER_PORT", "29500")
