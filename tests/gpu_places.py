"""Where a GPU test's ranks run, given how many GPUs the machine has."""


def most_on_nccl(gpus):
    return min(gpus, 8)


def where(gpus, ranks):
    """On NCCL if it can have that many ranks, and else staged through the host."""
    return {"backend": "nccl" if ranks <= most_on_nccl(gpus) else "shm", "device": "cuda"}
