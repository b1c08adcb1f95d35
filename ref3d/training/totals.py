"""The loss and the gradient's norm: two sums over the whole model, taken in one all-reduce.

Each rank adds up what it holds. A shard, or a term of a Partial tensor, is held by no other rank
and always counts. A replicated tensor has copies, of which only the first counts. Placements say
which is which, so every element is in the total exactly once.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ref3d.arrays import Array, widen
from ref3d.kernels import replaceable
from ref3d.pipeline.stage import Microbatch
from ref3d.tensor import Mesh, ParallelTensor


def is_first_copy(x: ParallelTensor) -> bool:
    copies = x.mesh.group(*x.sharding.copied_along())
    return copies.rank == 0


def term_of_loss(microbatches: Sequence[Microbatch], losses: Sequence[ParallelTensor]) -> Array:
    """Only the last stage has any losses. The others add 0."""
    return sum(
        microbatch.share * loss.local.astype(np.float64)
        for microbatch, loss in zip(microbatches, losses)
        if is_first_copy(loss)
    )


def term_of_squared_norm(gradients: Iterable[ParallelTensor]) -> Array:
    """The gradients must be fully summed: the square of a sum is not the sum of the squares."""
    return sum(sum_of_squares(widen(each.local)) for each in gradients if is_first_copy(each))


@replaceable
def sum_of_squares(x: Array) -> Array:
    return (x * x).sum(dtype=np.float64)


def sum_over_ranks(mesh: Mesh, *terms: Array) -> list[float]:
    """On a GPU, this is the one time in a step that the host waits."""
    own = mesh.xp.zeros(len(terms), np.float64)
    for index, term in enumerate(terms):
        own[index] = term
    return mesh.comm.all_reduce(mesh.to_host(own)).tolist()
