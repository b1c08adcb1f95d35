"""x @ w by hand, in ways that between them use every collective of `local_map`."""

import numpy as np

from ref3d import Partial, Shard, local_map

ROWS = {"tp": Shard(0)}
COLUMNS = {"tp": Shard(1)}


@local_map(inputs=[COLUMNS, ROWS], output={})
def row_parallel(mesh, x, w):
    return mesh.group("tp").all_reduce(x @ w)


@local_map(inputs=[COLUMNS, ROWS], output={"tp": Partial()})
def left_pending(mesh, x, w):
    return x @ w


@local_map(inputs=[{"dp": Shard(0), **COLUMNS}, ROWS], output={"dp": Shard(0), **COLUMNS})
def scattered(mesh, x, w):
    tp = mesh.group("tp")
    return tp.reduce_scatter(x @ w, 1, "avg") * tp.size


@local_map(inputs=[ROWS, COLUMNS], output=COLUMNS)
def gathered(mesh, x, w):
    return mesh.group("tp").all_gather(x) @ w


@local_map(inputs=[ROWS, ROWS], output={})
def traded(mesh, x, w):
    tp = mesh.group("tp")
    return tp.all_reduce(tp.all_to_all(x, split_dim=1, concat_dim=0) @ w, "avg") * tp.size


@local_map(inputs=[{"tp": Partial()}, {}], output={})
def of_terms(mesh, x, w):
    return mesh.group("tp").all_reduce(x) @ w


@local_map(inputs=[ROWS, COLUMNS], output=COLUMNS)
def round_a_ring(mesh, x, w):
    tp = mesh.group("tp")
    products = {}
    for hop in range(tp.size):
        arriving = tp.isendrecv(x, (tp.rank + 1) % tp.size, (tp.rank - 1) % tp.size)
        products[(tp.rank - hop) % tp.size] = x @ w
        x = arriving.wait()  # the last one is never used
    return np.concatenate([products[rank] for rank in range(tp.size)])


@local_map(inputs=[ROWS, {}], output=ROWS)
def all_on_the_last_rank(mesh, x, w):
    """Lists of unequal pieces. Most ranks send constants, and never touch `w`."""
    tp = mesh.group("tp")
    last = tp.size - 1
    rows = tp.all_to_all(
        [x if rank == last else np.zeros((0, x.shape[1])) for rank in range(tp.size)]
    )
    return np.concatenate(rows) @ w if tp.rank == last else np.zeros((0, w.shape[1]))


@local_map(inputs=[ROWS], output=ROWS)
def halo(mesh, x):
    """No matmul, but twice the element before plus three times the one after, round a ring."""
    tp = mesh.group("tp")
    left, right = (tp.rank - 1) % tp.size, (tp.rank + 1) % tp.size
    first = tp.isendrecv(x[:1], left, left)
    last = tp.isendrecv(x[-1:], right, right)
    if tp.rank % 2:
        last.wait()
    # With one or two ranks, both neighbours are the same rank, and its first element comes first.
    before, after = (first, last) if tp.size > 2 else (last, first)
    padded = np.concatenate([before.wait(), x, after.wait()])
    return 2 * padded[:-2] + 3 * padded[2:]


MATMULS = [row_parallel, left_pending, scattered, gathered, traded, of_terms, round_a_ring]
MATMULS += [all_on_the_last_rank]
