"""Where a GPU test's ranks run, given how many GPUs the machine has."""

from ref3d.backends.cuda import nccl_may_share_gpus


def most_on_nccl(gpus):
    """With REF3D_NCCL_SHARE_GPUS=1, one GPU is enough to try NCCL on any number of ranks."""
    return 8 if nccl_may_share_gpus() else min(gpus, 8)


def where(gpus, ranks):
    """On NCCL if it can have that many ranks, and else staged through the host."""
    return {"backend": "nccl" if ranks <= most_on_nccl(gpus) else "shm", "device": "cuda"}
