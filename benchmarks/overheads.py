"""Starting ranks, and the cost of one small op, beside PyTorch's. Then a tiny run on many ranks."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import header, launch, row, seconds_of, spread, verdict

from ref3d import Mesh, ParallelTensor, Shard

# Each is a whole program: it starts 8 ranks, which meet once and end.
OURS = "import ref3d; ref3d.launch(lambda comm: comm.barrier(), 8, backend='shm')"
PEER = """
import os, sys, torch.distributed as dist, torch.multiprocessing as mp

def rank(index, store):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", rank=index, world_size=8, init_method=f"file://{store}")
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    mp.spawn(rank, (sys.argv[0] + ".store",), 8)
"""

TINY_RUN = "train --steps 4 --layers 5 --width 30 --heads 3 --seq-len 16 --backend shm"
LAYOUTS = "--tp 1", "--dp 15", "--tp 3 --pp 5", "--tp 5 --dp 3", "--tp 15"


def time_program(text):
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "start.py")).write_text(text)
        return seconds_of(partial(subprocess.run, [sys.executable, script], check=True))


def race_ops(comm, store):
    """What each library adds to its own plain 8×8 matmul, in µs."""
    import torch
    import torch_gpt
    from torch.distributed import tensor as dtensor

    torch_gpt.join(comm.rank, comm.size, store)
    mesh, peer_mesh = Mesh(comm, tp=2), torch.distributed.init_device_mesh("cpu", (2,))
    dense = np.arange(64, dtype=np.float32).reshape(8, 8)
    ours = [ParallelTensor.from_dense(dense, mesh, cut) for cut in ({"tp": Shard(0)}, {})]
    peers = [
        dtensor.distribute_tensor(torch.from_numpy(dense), peer_mesh, [cut])
        for cut in (dtensor.Shard(0), dtensor.Replicate())
    ]
    np.testing.assert_array_equal((ours[0] @ ours[1]).local, (peers[0] @ peers[1]).to_local())
    pairs = ours, [x.local for x in ours], peers, [x.to_local() for x in peers]
    times = 1e6 * np.array(
        [[seconds_of(lambda a=a, b=b: a @ b, 2000) for a, b in pairs] for _ in range(15)]
    )
    return times[:, 0] - times[:, 1], times[:, 2] - times[:, 3]


def time_tiny_run(layout):
    """The whole command, with its validation and its sample."""
    command = [sys.executable, "-m", "ref3d", *TINY_RUN.split(), *layout.split()]
    return seconds_of(partial(subprocess.run, command, check=True, capture_output=True))


def tiny_runs():
    header("Four steps of a tiny model", "Layout", "Seconds", "Target")
    rounds = [[time_tiny_run(layout) for layout in LAYOUTS] for _ in range(3)]
    for layout, seconds in zip(LAYOUTS, np.transpose(rounds)):
        row(f"`{layout}`", *verdict(seconds, at_most=15))


def run():
    header("Overheads", "Measure", "ref3d", "PyTorch", "PyTorch's over ours", "Target")
    ours, peer = np.array([[time_program(text) for text in (OURS, PEER)] for _ in range(4)])[1:].T
    row("Starting 8 ranks, s", spread(ours, ".2f"), spread(peer, ".1f"), *verdict(peer / ours, 10))
    with tempfile.TemporaryDirectory() as folder:
        ours, peer = launch(race_ops, 2, f"{folder}/store")
    row("An 8×8 matmul, µs", spread(ours, ".1f"), spread(peer, ".1f"), *verdict(peer / ours, 1))

    tiny_runs()
