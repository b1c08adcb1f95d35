"""What `mpiexec` or Slurm's `srun` has told this process through its environment.

None of this starts MPI, or needs it to be installed.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

# Slurm numbers the steps that srun did not start, such as salloc's shell, from here up.
FIRST_SPECIAL_STEP = 0xFFFFFFF0

HEAD_START_SECONDS = 2


@dataclass(frozen=True)
class Launcher:
    """This process's place among those that were started together. None stands for not told."""

    name: str
    rank: int
    size: int | None
    local_rank: int | None = None  # Slurm's number for it among the tasks on its machine


def detect() -> Launcher | None:
    """The launcher that started this process, if any did.

    mpiexec comes first. In a Slurm job it starts its own helpers through srun, and so its ranks
    inherit Slurm's variables, which describe those helpers.
    """
    if (rank := _number("OMPI_COMM_WORLD_RANK")) is not None:  # Open MPI
        return Launcher("mpiexec", rank, _number("OMPI_COMM_WORLD_SIZE"))
    if "MPI_LOCALRANKID" in os.environ:  # MPICH
        return Launcher("mpiexec", _number("PMI_RANK") or 0, _number("PMI_SIZE"))
    if (rank := _number("SLURM_PROCID")) is not None and _in_srun_step():
        size = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
        return Launcher("srun", rank, size, _number("SLURM_LOCALID"))
    if (rank := _number("PMI_RANK", "PMIX_RANK")) is not None:
        return Launcher("the MPI launcher", rank, _number("PMI_SIZE"))
    return None


def _in_srun_step() -> bool:
    """A batch script or an interactive shell also has a rank and a task count, but runs once."""
    if "SLURM_PTY_PORT" in os.environ:  # as in `srun --pty bash`
        return False
    step = _number("SLURM_STEP_ID", "SLURM_STEPID")
    if step is None:
        return "SLURM_STEP_NUM_TASKS" in os.environ
    return step < FIRST_SPECIAL_STEP


def _number(*names: str) -> int | None:
    """The first of these variables that holds a number."""
    for name in names:
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return None


def started_several() -> bool:
    launcher = detect()
    return launcher is not None and (launcher.size or 1) > 1


def expects_mpi() -> bool:
    """Whether this process is one rank of a job. The only process of a job can fork its own."""
    launcher = detect()
    return launcher is not None and launcher.size != 1


def is_first() -> bool:
    launcher = detect()
    return launcher is None or launcher.rank == 0


def speaks_for_all() -> bool:
    """Whether to print the error with which every process is about to exit.

    The others linger here, because a launcher may kill the first as soon as any has failed.
    """
    if is_first():
        return True
    time.sleep(HEAD_START_SECONDS)
    return False


def copies(backend: str) -> str | None:
    """Why a command on this backend would run several times over, and what to do; or None."""
    launcher = detect()
    if launcher is None or not started_several() or backend not in ("shm", "threads"):
        return None
    return (
        f"{launcher.name} has started {launcher.size} processes, and on the {backend} backend each "
        "would run the whole job and write the same files; add --backend mpi (or nccl, for GPUs) "
        "to make them the ranks of one job, or start a single process"
    )


def choose_gpu(views: Sequence[str | None], own: int) -> tuple[int, int]:
    """This process's number among those that see its GPUs, and how many GPUs they need.

    `views` holds the CUDA_VISIBLE_DEVICES of each process on this machine, and `own` is our index.
    """
    sharers = [index for index, view in enumerate(views) if view == views[own]]
    if len(sharers) < len(views):  # the scheduler has shared the GPUs out
        return sharers.index(own), len(sharers)
    launcher = detect()
    if launcher is None or launcher.local_rank is None:
        return own, len(views)
    # Slurm can confine each task to its own GPUs, which every task then numbers from 0.
    sees_one = views[own] is not None and "," not in str(views[own])
    if sees_one or "SLURM_GPUS_PER_TASK" in os.environ:
        return launcher.local_rank, 1
    return launcher.local_rank, len(views)
