"""An in-place float32 all-reduce, beside gloo's and MPICH's.

gloo runs in ref3d's own processes, by turns. MPICH runs under mpiexec, between those launches.
Last comes how the time of small collectives grows with the number of ranks.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import header, launch, one_thread, row, seconds_of, spread, verdict

KIB, MIB = 2**10, 2**20
SIZES = 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB
ROUNDS = 5
OVER_MPICH = {4 * KIB: 4} | {size: 1.5 for size in SIZES if size >= MIB}  # the targets

# 16 is the largest group with no hub, and 17 the smallest with one.
GROUPS = 16, 17, 128


def time_all_reduce(all_reduce, barrier, rank, size, count, most=1000):
    """The seconds of one call. A first call warms up, and must give the sum."""
    x = np.full(count // 4, rank + 1, np.float32)
    call = all_reduce(x)
    call()
    assert (x == size * (size + 1) / 2).all()
    x[:] = 0
    barrier()
    return seconds_of(call, min(most, max(3, 64 * MIB // count)))


def race(comm, store):
    import torch
    import torch_gpt

    torch_gpt.join(comm.rank, comm.size, store)
    who = comm.barrier, comm.rank, comm.size

    def ours(x):
        return partial(comm.all_reduce, x, out=x)

    def gloo(x):
        return partial(torch.distributed.all_reduce, torch.from_numpy(x))

    return [(time_all_reduce(ours, *who, n), time_all_reduce(gloo, *who, n, 30)) for n in SIZES]


def under_mpiexec():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    who = world.Barrier, world.rank, world.size
    times = [
        time_all_reduce(lambda x: partial(world.Allreduce, MPI.IN_PLACE, x), *who, n) for n in SIZES
    ]
    if world.rank == 0:
        print(json.dumps(times))


def mpich():
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    with one_thread():
        return json.loads(subprocess.check_output([mpiexec, "-n", "2", sys.executable, __file__]))


def time_small_calls(comm):
    few, page = np.zeros(4, np.float32), np.zeros(KIB, np.float32)
    calls = {
        "all_reduce of 16 bytes": partial(comm.all_reduce, few),
        "all_reduce of 4 KiB": partial(comm.all_reduce, page),
        "reduce_scatter of 4 KiB": partial(comm.reduce_scatter, page),
        "all_to_all of 4 KiB": partial(comm.all_to_all, page),
        "all_gather of 16 bytes": partial(comm.all_gather, few),
        "broadcast of 16 bytes": partial(comm.broadcast, few),
        "split": partial(comm.split, comm.rank % 2, comm.rank),
        "barrier": comm.barrier,
    }
    times = max(1, 1024 // comm.size)
    seconds = {}
    for name, call in calls.items():
        seconds_of(call, times)  # to warm up
        seconds[name] = seconds_of(call, times)
    comm.barrier()  # or ranks that have finished would take the cores, in order to exit
    return seconds


def many_ranks():
    columns = [f"{ranks} ranks" for ranks in GROUPS]
    header("Small collectives, in ms", "Call", *columns, "128 over 16", "Target", "128 over 17")
    rounds = [[launch(time_small_calls, ranks) for ranks in GROUPS] for _ in range(3)]
    for name in rounds[0][0]:
        times = 1e3 * np.array([[seconds[name] for seconds in each] for each in rounds]).T
        on_16, on_17, on_128 = times
        medians = [f"{np.median(each):.2f}" for each in times]
        row(name, *medians, *verdict(on_128 / on_16, at_most=16), spread(on_128 / on_17, ".0f"))


def name_of(count):
    return f"{count // MIB} MiB" if count >= MIB else f"{count // KIB} KiB"


def micro(seconds):
    return f"{np.median(seconds) * 1e6:,.0f}"


def run():
    header("All-reduce, in µs", "Ranks", "Size", "ref3d", "gloo", "gloo's over ours", "Target")
    rounds, by_mpich = {2: [], 4: []}, []
    for ranks, own in rounds.items():
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as folder:
                own.append(launch(race, ranks, f"{folder}/store"))
            by_mpich += [mpich()] if ranks == 2 else []
        for count, (ours, gloo) in zip(SIZES, np.transpose(own, (1, 2, 0))):
            target = 20 if count <= 64 * KIB else 2.5
            row(ranks, name_of(count), micro(ours), micro(gloo), *verdict(gloo / ours, target))

    header("On two ranks, in µs", "Size", "MPICH", "Ours over MPICH's", "Target")
    for count, ours, peer in zip(SIZES, np.array(rounds[2])[..., 0].T, np.transpose(by_mpich)):
        ratios, met = verdict(ours / peer, at_most=OVER_MPICH.get(count, np.inf))
        row(name_of(count), micro(peer), ratios, met if count in OVER_MPICH else "none")

    many_ranks()


if __name__ == "__main__":
    under_mpiexec()
